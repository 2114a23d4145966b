"""The plan, as it is printed before a sweep and by `--dry-run`."""

from collections import Counter

from orchestrator.driver.plan import CheckedStudy, Plan
from orchestrator.driver.smoke import IMAGES_PER_CLASS
from orchestrator.ledger.stages import STAGES, Stage
from orchestrator.terminal import on_stdout, say
from orchestrator.training.model_spec import ModelSpec

MOST_ARMS_LISTED = 12
PREDICTION_BYTES = 140


@on_stdout()
def print_plan(plan: Plan, every_arm: bool = False) -> None:
    study, arms = plan.study, [arm for arm, _ in plan.arms]
    images = min(plan.images, IMAGES_PER_CLASS * plan.classes) if plan.smoke else plan.images
    source = "demo (synthetic leaves)" if study.data.source == "demo" else study.data.source
    say(f"Study    {study.name}", style="bold")
    say(f"Data     {source}: {images:,} images in {plan.classes} classes")
    say(f"Arms     {len(arms)}")
    listed = arms if every_arm or len(arms) <= MOST_ARMS_LISTED else []
    for arm in listed:
        say(f"           {arm.name}" + (f" (searching {', '.join(arm.search)})" if arm.search else ""))
    say(trials_line(plan))
    where = f", on the cluster at {plan.address}; nodes that join get work too" if plan.address else ""
    say(f"Workers  {plan.capacity}{where}")
    cache, output = _size(_cache_bytes(plan, images)), _size(_output_bytes(plan, images))
    say(f"Disk     about {cache} of cache and {output} of output")
    say(f"Output   {plan.out}")


def trials_line(checked: CheckedStudy) -> str:
    study, arms = checked.study, [arm for arm, _ in checked.arms]
    trials, epochs = Counter[Stage](), 0
    for stage in STAGES.values():
        for arm in arms[:1] if stage.winner_only else arms:
            trials[stage] += (
                count := stage.count(arm, study) * (1 if stage.winner_only else arm.recipe.cohort.folds)
            )
            epochs += count * (1 if stage.probes else max(arm.extremes("epochs")))
    kinds = ", ".join(f"{count:,} {stage.name}" for stage, count in trials.items() if count)
    return f"Trials   {trials.total():,} ({kinds}), at most {epochs:,} epochs"


def _cache_bytes(plan: Plan, images: int) -> float:
    pixels = {(net.info.image_size, net.recipe.preprocess) for net in plan.specs}
    features = {
        part.feature_set: _feature_bytes(part)
        for net in plan.specs
        for part in net.backbones
        if net.recipe.freeze
    }
    return images * (sum(3 * size**2 for size, _ in pixels) + sum(features.values()))


def _feature_bytes(net: ModelSpec) -> int:
    return net.info.feature_values * (4 + 2 * net.recipe.stored_views)


def _output_bytes(plan: Plan, images: int) -> float:
    """A model for each arm, the winner's twice more, a checkpoint for each worker, and the test predictions."""
    models = [4 * max(net.info.parameters for net in networks) for _, networks in plan.arms]
    trained = 4 * max(net.info.trained_parameters for net in plan.specs)
    tested = images * sum((arm.recipe.cohort.shares or (0.2,))[-1] for arm, _ in plan.arms)
    predictions = PREDICTION_BYTES * tested * plan.study.repeats
    return sum(models) + 2 * max(models) + plan.capacity.slots * 5 * trained + predictions


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):,.0f} MB"

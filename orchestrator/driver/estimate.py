"""How long a study will take, and which options would shorten it most."""

import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from orchestrator.driver.plan import Plan
from orchestrator.ledger.stages import STAGES
from orchestrator.runtime.capacity import THREAD_SCALING
from orchestrator.search.forecast import USUAL_SHARE_RUN
from orchestrator.study.arms import Arm
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.study.schema import Study
from orchestrator.terminal import duration, on_stdout, say
from orchestrator.training.model_spec import ModelSpec

if TYPE_CHECKING:
    from orchestrator.training.timing import Pace

LONG_SECONDS = 12 * 3600
START_AND_REPORT_SECONDS = 20
PASSES = 1.2
"""Of a frozen backbone over the plain images. Some are run again, to be tested in full precision or described."""
SMALL = {"image_size": 128, "epochs": 8, "trials": 4, "repeats": 3, "per_class": 100}
"""Values that still give a usable answer."""


@on_stdout()
def print_estimate(plan: Plan) -> float:
    """Time a few steps of each network, and print each arm's time as soon as it is known. Returns the total."""
    slots, seconds = plan.capacity.slots, {}
    once: dict[object, float] = {}
    with _pace_measurer(plan) as measure:
        for arm, specs in plan.arms:
            paces = [(spec, measure(_typical(plan, arm, spec), **spec.code)) for spec in specs]
            seconds[arm.name] = _arm_seconds(plan, arm, paces)
            before = sum(once.values())  # Features count for the first arm that needs them.
            once |= {
                part.feature_set: plan.images * pace.features * (PASSES + part.recipe.stored_views)
                for spec in specs
                for part in spec.backbones
                if (pace := measure(_typical(plan, arm, part), **part.code)).features
            }
            own = sum(seconds[arm.name][False]) + sum(once.values()) - before
            say(f"{duration(own / slots):>10}  {arm.name}")
    shared = [trial for each in seconds.values() for trial in each[False]]
    # Workers stand idle while the last trials run, and any arm may be the winner.
    total = (sum(shared) + sum(once.values()) + (slots - 1) * fmean(shared) / 2) / slots
    cpus = plan.capacity.resources.cpus
    wider = ((plan.capacity.lone_threads or cpus) / cpus) ** THREAD_SCALING
    total = max(total, max(shared)) + fmean(sum(each[True]) for each in seconds.values()) / wider
    total += START_AND_REPORT_SECONDS
    say(f"{duration(total):>10}  in all, on {plan.capacity}, once the images are prepared", style="bold")
    if total > LONG_SECONDS:
        costs = {name: sum(each[False]) for name, each in seconds.items()}
        say(ways_to_shorten(plan, costs, total))
    return total


def ways_to_shorten(plan: Plan, costs: dict[str, float], total: float) -> str:
    """The options that would save most of `total`, given the time of each arm by its name."""
    whole = sum(costs.values())

    def left(share: Callable[[Arm, list[ModelSpec]], float]) -> float:
        return sum(costs[arm.name] * min(share(arm, specs), 1) for arm, specs in plan.arms) / whole

    options = {
        f"train.image_size={SMALL['image_size']}": left(
            lambda _, specs: (SMALL["image_size"] / specs[0].info.image_size) ** 2
        ),
        f"train.epochs={SMALL['epochs']}": left(
            lambda arm, _: SMALL["epochs"] / fmean(arm.extremes("epochs"))
        ),
        f"data.per_class={SMALL['per_class']}": min(SMALL["per_class"] * plan.classes / plan.images, 1),
        f"trials={SMALL['trials']}": left(
            lambda arm, _: _runs(plan.study, SMALL["trials"]) / _runs(plan.study, arm.trials)
        ),
        f"repeats={SMALL['repeats']}": left(
            lambda arm, _: _runs(plan.study, arm.trials, SMALL["repeats"]) / _runs(plan.study, arm.trials)
        ),
    }
    for name, values in plan.study.compare.items():
        shares = [
            (left(partial(_has, name, value)), value)
            for value in values
            if isinstance(value, str | int | float)
        ]
        if len(values) > 1 and (kept := [each for each in shares if each[0]]):
            share, value = min(kept, key=lambda each: each[0])
            options[f"compare.{name}=[{value}]"] = share
    best = sorted((each for each in options.items() if each[1] < 0.9), key=lambda each: each[1])[:4]
    lines = [f"  --set {shlex.quote(option)}: about {duration(total * share)}" for option, share in best]
    return "\n".join(["Each of these would shorten it, and their effects multiply:", *lines]) if best else ""


def _has(name: str, value: Any, arm: Arm, _: object) -> float:
    return float(arm.compared[name] == value)


def _runs(study: Study, trials: int, repeats: int | None = None) -> float:
    """An arm's work, in trials that run to their end."""
    return trials * _share_run(study, trials) + (study.repeats if repeats is None else repeats)


def _share_run(study: Study, trials: int) -> float:
    """The share of a search's epochs that run. Its first two trials have nothing to be pruned against."""
    return (
        1 if study.pruner == "none" or trials <= 2 else (2 + (trials - 2) * (USUAL_SHARE_RUN - 0.1)) / trials
    )


def _typical(plan: Plan, arm: Arm, spec: ModelSpec) -> ResolvedRecipe:
    """The recipe to time. Only what changes its pace is kept, so that arms share a measurement."""
    batch = round(fmean(arm.extremes("batch_size"))) if "batch_size" in arm.search else spec.recipe.batch_size
    most = min(plan.capacity.micro_batch([spec]), batch)
    same = {"weights": None, "split": "80/20", "epochs": 1, "dropout": 0.2, "lr": 1e-4}
    return plan.defaults.resolve(spec.recipe.replace(**same), False, batch_size=batch, micro_batch=most)


def _arm_seconds(plan: Plan, arm: Arm, paces: list[tuple[ModelSpec, Pace]]) -> dict[bool, list[float]]:
    """The time of each of the arm's trials on one worker, by whether only the winner runs it."""
    cohort = arm.recipe.cohort
    test = cohort.shares[-1] if cohort.shares else 1 / cohort.folds if cohort.folds > 1 else 0.1
    validation = cohort.shares[1] if len(cohort.shares) == 3 else (1 - test) * cohort.validation
    sizes = {"test": test, "validation": validation, "train": 1 - test - validation}
    images = {part: share * plan.images / plan.capacity.resources.ranks for part, share in sizes.items()}
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for stage in STAGES.values():
        count, split = stage.count(arm, plan.study), len(paces) - arm.screened
        trained, times = sum(images[part] for part in stage.trains_on), []
        for spec, pace in paces[split:] if stage.probes else paces[:split]:
            epoch = trained * pace.training + images["validation"] * pace.scoring * stage.validated
            epochs = spec.recipe.epochs if stage.probes else fmean(arm.extremes("epochs"))
            share = _share_run(plan.study, count) if stage.pruned else 1
            times.append(epoch * epochs * share + 2 * images["test"] * pace.scoring * stage.tested)
        seconds[stage.winner_only] += (
            [fmean(times or [0])] * count * (1 if stage.winner_only else cohort.folds)
        )
    return seconds


@contextmanager
def _pace_measurer(plan: Plan) -> Iterator[Callable[..., Pace]]:
    """Measures here, or on a worker of the cluster."""
    from orchestrator.training.timing import measure_pace

    resources = plan.capacity.resources
    threads = max(resources.cpus // resources.ranks_per_worker, 1)
    measure = partial(
        measure_pace, classes=plan.classes, threads=threads, on_gpu=bool(resources.gpus), images=plan.images
    )
    if not plan.address:
        yield cache(measure)
        return
    from orchestrator.runtime.cluster import connected_ray, on_a_worker

    with connected_ray(plan.address):
        yield cache(partial(on_a_worker, threads, math.ceil(min(resources.gpus, 1)), measure))

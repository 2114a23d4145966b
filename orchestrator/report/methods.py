"""A methods paragraph and its bibliography, from the trials that ran and not from what the study file asked for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.data.sources.listing import PARTS
from orchestrator.ledger.records import Trial
from orchestrator.ledger.stages import STAGES
from orchestrator.ledger.standings import Standing
from orchestrator.report.evidence import SMOKE, Evidence
from orchestrator.report.rows import external_sets, varied_settings
from orchestrator.report.standings_text import trained_on
from orchestrator.report.trial_tables import pruning_sentence, screening_stages
from orchestrator.study.recipe import AUGMENTATIONS, RIDGE_PENALTY, TEXTURE_CHANNELS, shown
from orchestrator.terminal import counted, listed

BIBLIOGRAPHY = "references.bib"
SAMPLERS = {
    "tpe": "proposed by a tree-structured Parzen estimator (Bergstra et al., 2011)",
    "random": "drawn at random",
    "grid": "taken from a grid",
    "default": "with the default recipe",
}
LIBRARIES = {
    "orchestrate": "orchestrate {}",
    "torch": "PyTorch {} (Paszke et al., 2019)",
    "timm": "timm {} (Wightman, 2019)",
    "ray": "Ray Tune {} (Liaw et al., 2018)",
    "optuna": "Optuna {} (Akiba et al., 2019)",
    "scikit-learn": "scikit-learn {}",
}
PRUNERS = {
    "halving": "successive halving",
    "median": "the median rule",
    "hyperband": "Hyperband (Li et al., 2018)",
}
# Settings that are worth a mention only when they are switched on.
EXTRAS = {
    "head_lr_scale": ("the head's learning rate multiplied by {}", 1),
    "weight_decay": ("weight decay {}", 0),
    "dropout": ("dropout {}", 0),
    "label_smoothing": ("label smoothing {}", 0),
    "l1": ("an L1 penalty of {}", 0),
    "l2": ("an L2 penalty of {}", 0),
    "class_weights": ("class weights {}", "none"),
    "loss": ("the loss {}", "cross_entropy"),
    "sampling": ("{} sampling of the classes", "natural"),
    "mixup": ("mixup with alpha {}", 0),
    "cutmix": ("CutMix with alpha {}", 0),
    "color_jitter": ("colour jitter {}", 0),
    "random_crop": ("random crops that leave out up to {} of the area", 0),
    "random_erasing": ("random erasing with probability {}", 0),
    "drop_path": ("stochastic depth {}", 0),
    "patience": ("early stopping after {} epochs without gain", None),
    "head": ("classifier head {}", "original"),
}
SWITCHES = {
    "freeze": "the backbone was frozen",
    "separable": "spatial convolutions were made depthwise separable",
    "average": "a running average of the weights was validated and tested",
}


def methods(evidence: Evidence) -> str:
    sentences = [SMOKE * evidence.study.smoke, *_data(evidence)]
    if ran := [arm for arm in evidence.arms if _ended(arm.trials)]:
        if len(ran) > 1:
            compared = varied_settings(evidence.study.arms) or ["what they search"]
            sentences.append(f"We compared {len(ran):,} arms, which differ in {listed(compared)}.")
        for part in (_screening, _search, _training, _testing, _final_fit, _statistics, _machine):
            sentences += part(evidence)
    return " ".join(filter(None, sentences))


def bibliography(paragraph: str) -> str:
    """The BibTeX entries that the paragraph cites. Each stands under a comment that says how it is cited."""
    entries = Path(__file__).with_name("templates").joinpath(BIBLIOGRAPHY).read_text(encoding="utf-8")
    cited = [
        entry for entry in entries.split("\n\n") if entry.partition("\n")[0].removeprefix("% ") in paragraph
    ]
    return "\n".join(f"{entry.strip()}\n" for entry in cited)


def _ended(trials: Iterable[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.status != "running"]


def _data(evidence: Evidence) -> Iterator[str]:
    data = evidence.study.data
    yield f"We used {evidence.data_name}: {counted(data.images, 'image')} in {counted(len(data.classes), 'class')}."
    yield f"Credit: {data.credit.rstrip('.')}." if data.credit else ""
    if excluded := evidence.images.excluded:
        yield f"Another {counted(len(excluded), 'file')} had been left out."
    for cohort, arms in evidence.cohorts.items():
        folds, fixed = evidence.folds[cohort], arms[0].arm.fixed
        how = "the data's own parts" if fixed["split"] == "given" else "stratified"
        unit = "each group kept in one part" if fixed["grouping"] == "auto" else "image by image"
        if fixed["grouping"] == "auto" and (leaked := int(evidence.leaks(cohort).sum())):
            unit = f"with {counted(leaked, 'test image')} in groups that span parts"
        counts = [Counter(fold.names()) for fold in folds]
        sizes = {part: _either((each[part] for each in counts), "{:,}".format) for part in PARTS}
        parts = f"{sizes['train']} training, {sizes['validation']} validation and {sizes['test']} test images"
        if len(folds) == 1:
            yield f"The {cohort} ({how}, {unit}) gave {parts}."
        else:
            yield (
                f"In {len(folds)}-fold cross-validation ({how}, {unit}), each fold had {parts}. Each fold chose "
                "its recipe and epoch without its test images, and a repeat's predictions were pooled "
                "over the folds and then scored."
            )
    if any(arm.recipe.grouping == "auto" for arm in evidence.study.arms):
        yield data.grouping or "A group is one leaf with any copies of its photos."
        yield f"The leaf was known for {data.known_leaf_share:.0%} of the images."


def _chosen(arm: Standing) -> list[Trial]:
    """The trials that trained the recipe which the arm's results are for."""
    return _ended(arm.repeats) or ([arm.chosen] if arm.chosen else [])


def _training(evidence: Evidence) -> Iterator[str]:
    def used(setting: str) -> str:
        return _either(trial.recipe.plain(setting) for trial in trials)

    if not (trials := [trial for arm in evidence.arms for trial in _chosen(arm)]):
        return
    ran = len({trial.arm for trial in trials})
    if any(arm.chosen for arm in evidence.arms):
        yield f"The chosen {'recipes were' if ran > 1 else 'recipe was'} as follows."
    starts = _either(map(_start, trials))
    yield (
        f"The networks ({used('model')}) started from {starts}, and read images of {used('image_size')} px "
        f"with preprocessing {used('preprocess')}. Training images were augmented as follows: "
        f"{_either(_augmentation(trial.recipe.plain('augment')) for trial in trials)}."
    )
    extras = [
        text.format(_either(on)) + (" where set" if len(on) < len(trials) else "")
        for name, (text, off) in EXTRAS.items()
        if (on := [trial.recipe.plain(name) for trial in trials if trial.recipe.plain(name) != off])
    ]
    if momenta := [trial.recipe.momentum for trial in trials if trial.recipe.optimizer == "sgd"]:
        extras.insert(0, f"SGD momentum {_either(momenta)}")
    basics = [
        f"a {used('schedule')} schedule",
        f"batch size {used('batch_size')}",
        f"learning rate {used('lr')}",
    ]
    if ridge := [t for t in trials if t.recipe.freeze and t.recipe.head == "multiscale"]:
        yield (
            f"In {counted(len({t.arm for t in ridge}), 'arm')}, the head read the backbone's pooled output and the "
            "mean and maximum of its last four stages. For a convolutional network it also read the square root of "
            f"the covariance of up to {TEXTURE_CHANNELS} channels, in each of those stages but the last. All were "
            "standardised. The head was fitted by ridge regression on one-hot "
            f"labels, with a penalty of {RIDGE_PENALTY} times the number of features, and then trained further."
        )
    arguments = sorted({name for trial in trials for name in trial.recipe.model_extra or ()})
    extras += [
        f"{name} {_either(value for t in trials if (value := t.recipe.plain(name)) is not None)}"
        for name in arguments
    ]
    epochs = "1 epoch" if used("epochs") == "1" else f"up to {used('epochs')} epochs"
    yield f"Training ran for {epochs} with {used('optimizer')}, {listed(basics + extras)}."
    for name, text in SWITCHES.items():
        if count := len({trial.arm for trial in trials if trial.recipe.plain(name)}):
            yield f"{text.capitalize()}." if count == ran else f"In {counted(count, 'arm')}, {text}."
    if partly := [t for t in trials if t.recipe.in_effect().get("trained_stages", "all") != "all"]:
        where = "" if len(partly) == len(trials) else f" in {counted(len({t.arm for t in partly}), 'arm')}"
        yield (
            f"The last {_either(t.recipe.trained_stages for t in partly)} of the backbone's stages were "
            f"fine-tuned{where}; the pretrained layers before them were frozen, with their batch-norm statistics."
        )
    if viewed := [trial for trial in trials if "views" in trial.recipe.in_effect()]:
        yield (
            f"A frozen backbone saw a fixed set of {_either(trial.recipe.views for trial in viewed)} augmented views "
            "of each training image, of which one was drawn in each epoch."
        )
    if sizes := [t.recipe.micro_batch for t in trials if t.recipe.micro_batch < t.recipe.batch_size]:
        yield f"In {counted(len(sizes), 'trial')}, batches ran in micro-batches of at most {_either(sizes)} images."


def _screening(evidence: Evidence) -> Iterator[str]:
    for stage in screening_stages():
        if trials := _ended(trial for arm in evidence.arms for trial in arm.stages[stage]):
            models = dict.fromkeys(trial.recipe.model for trial in trials)
            frozen = ", each with a frozen backbone," * all(trial.recipe.freeze for trial in trials)
            yield (
                f"First, {counted(len(models), 'model')} ({listed(models)}){frozen} went through "
                f"{counted(len(trials), stage.noun)}, judged by validation {evidence.metric.label}."
            )
            if any(trial.recipe.joined for trial in trials):
                yield (
                    "A name with + stands for those backbones' features, concatenated. That model was chosen unless "
                    "a single backbone beat it by two standard errors."
                )


def _search(evidence: Evidence) -> Iterator[str]:
    if not (arms := [arm for arm in evidence.arms if _ended(arm.searches)]):
        return
    spaces = dict.fromkeys(
        f"{name} ({_range(span)})"
        for arm in arms
        for name, span in arm.arm.search.items()
        if name != "model" or not arm.arm.screened
    )
    pruner = PRUNERS.get(evidence.study.settings.pruner)
    samplers = Counter(trial.sampler for arm in arms for trial in _ended(arm.searches))
    origins = [f"{samplers[name]:,} {text}" for name, text in SAMPLERS.items() if samplers[name]]
    yield (
        f"A search over {listed(spaces)} sought the best validation {evidence.metric.label} (trials per arm: "
        f"{_either(len(_ended(arm.searches)) for arm in arms)}). It ran {counted(samplers.total(), 'trial')}: "
        f"{listed(origins)}."
    )
    if pruner and any(trial.status == "pruned" for arm in arms for trial in arm.searches):
        yield f"Trials were pruned by {pruner}. {pruning_sentence(evidence)}"


def _testing(evidence: Evidence) -> Iterator[str]:
    failed = Counter(t.stage for arm in evidence.arms for t in arm.trials if t.status == "failed")
    if failed:
        yield f"{listed(counted(failed[stage], stage.noun) for stage in STAGES.values() if failed[stage])} failed."
    if not (repeats := [trial for arm in evidence.arms for trial in arm.complete]):
        yield "No repeat was completed, so the test images were not scored."
        return
    kept = _either(
        "the last epoch whose validation score was within two standard errors of the best"
        if any(epoch.margin for epoch in trial.epochs)
        else "its best validation epoch"
        for trial in repeats
    )
    yield (
        f"Each arm's recipe was trained with fresh seeds, the same in every arm (complete repeats per arm: "
        f"{_either(len(arm.complete) for arm in evidence.arms if arm.complete)}). Each repeat scored the test images "
        f"once, with the weights of {kept}, and with probabilities calibrated on the validation images by "
        "temperature scaling (Guo et al., 2017)."
    )
    if any(len(arms) > 1 for arms in evidence.cohorts.values()):
        shared = any(len(arm.scored) < len(arm.complete) for arm in evidence.arms)
        basis = ", on the repeats that they share" * shared
        yield f"Arms were ranked by mean validation {evidence.metric.label} alone{basis}."
        if any(arm.folds for arm in evidence.arms):
            yield "That mean is over all folds, whose validation images are other folds' test images."
    if names := external_sets(repeats):
        yield f"Repeats were also scored on external images ({listed(names)}), which chose nothing."
        yield from map(str, evidence.study.external.values())


def _final_fit(evidence: Evidence) -> Iterator[str]:
    for trial in evidence.best.trials if evidence.best else ():
        if trial.stage.winner_only and trial.status == "complete":
            yield (
                f"In a {trial.stage.noun}, the best arm's recipe was trained on {trained_on(trial)} "
                f"for {counted(len(trial.epochs), 'epoch')}, and "
                + ("scored its test images once; it is in no mean." if trial.test else "not tested.")
            )


def _statistics(evidence: Evidence) -> Iterator[str]:
    if not evidence.tested:
        return
    kind = "Student's t" if evidence.metric.bounds[1] > 1 else "Jeffreys"
    seeds = max(len(tested.numbers) for tested in evidence.tested.values()) > 1
    yield (
        f"The 95% intervals of test {evidence.metric.label} are {kind} intervals"
        + " (Brown et al., 2001)" * (kind == "Jeffreys")
        + " on the test set's effective size, which allows for related images erring together"
        + (
            ", widened for the variation between seeds."
            if seeds
            else "; they leave out the variation between seeds."
        )
    )
    if family := max(map(len, evidence.against_leader.values())):
        corrected = ", and corrected within each table by Holm's method (Holm, 1979)" * (family > 1)
        yield f"Differences were paired by seed and test image{corrected}."


def _machine(evidence: Evidence) -> Iterator[str]:
    machine, searched = evidence.study.environment, any(_ended(arm.searches) for arm in evidence.arms)
    gpus = [f"{count} × {name}" for name, count in Counter(machine["gpus"]).items()]
    hardware = listed([counted(machine["cpus"], "CPU core"), *gpus])
    software = [
        text.format(machine["libraries"][name])
        for name, text in LIBRARIES.items()
        if name in machine["libraries"] and (searched or name != "optuna")
    ]
    yield (
        f"The study (seed {evidence.study.settings.seed}) last ran on {hardware} ({counted(machine['nodes'], 'node')}, "
        f"{machine['memory_gb']:g} GB of memory, {machine['system']}), with Python {machine['python']}, "
        f"{listed(software)}."
    )


def _start(trial: Trial) -> str:
    if trial.recipe.init == "scratch":
        return "random weights"
    if "model" in trial.recipe.code:
        return "the pretrained weights that their own code loads"
    weights = trial.recipe.weights
    return f"the weights in {shown(weights)}" if weights else "timm's pretrained weights"


def _augmentation(value: Any) -> str:
    named = isinstance(value, str) and value != "none"
    return f"{value} {shown(AUGMENTATIONS[value].model_dump())}" if named else shown(value)


def _range(dimension: Any) -> str:
    if isinstance(dimension, list):
        return listed(map(shown, dimension), "or")
    return f"{shown(dimension['low'])} to {shown(dimension['high'])}" + ", log scale" * dimension.get(
        "log", False
    )


def _either(values: Iterable[Any], show: Callable[[Any], str] = shown) -> str:
    """The distinct values or, of many numbers, their range."""
    distinct = {show(value): value for value in values}
    if all(isinstance(value, int | float) for value in distinct.values()):
        names = sorted(distinct, key=distinct.__getitem__)
        return f"{names[0]} to {names[-1]}" if len(names) > 2 else listed(names, "or")
    return listed(distinct, "or")

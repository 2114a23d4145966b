"""A methods paragraph, written from the trials that ran and not from what the study file hoped for."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from orchestrator.ledger.records import Trial
from orchestrator.metrics import METRICS
from orchestrator.report.effort import pruning_sentence
from orchestrator.report.evidence import Evidence
from orchestrator.study.recipe import AUGMENTATIONS, shown
from orchestrator.terminal import counted, listed

SAMPLERS = {"tpe": "tree-structured Parzen estimator", "random": "random sampler", "grid": "grid sampler"}
PRUNERS = {"halving": "successive halving", "median": "the median rule", "hyperband": "Hyperband"}
# Settings that are worth a mention only when they are switched on.
EXTRAS = {
    "head_lr_scale": ("the head's learning rate multiplied by {}", 1),
    "weight_decay": ("weight decay {}", 0),
    "dropout": ("dropout {}", 0),
    "label_smoothing": ("label smoothing {}", 0),
    "l1": ("an L1 penalty of {}", 0),
    "l2": ("an L2 penalty of {}", 0),
    "class_weights": ("class weights {}", "none"),
    "patience": ("early stopping after {} epochs without gain", None),
    "head": ("classifier head {}", "original"),
}
SWITCHES = {
    "freeze": "the backbone was frozen",
    "separable": "spatial convolutions were made depthwise separable",
    "average": "a running average of the weights was validated and tested",
}


def methods(evidence: Evidence) -> str:
    trials = [t for arm in evidence.arms for t in arm.trials if t.status != "running"]
    sentences = [*_data(evidence)]
    if trials:
        sentences += [
            *_training(evidence, trials),
            *_search(evidence),
            *_testing(evidence),
            _machine(evidence),
        ]
    return " ".join(filter(None, sentences))


def _data(evidence: Evidence) -> Iterator[str]:
    data = evidence.study.data
    yield f"We used {evidence.data_name}: {counted(data.images, 'image')} in {counted(len(data.classes), 'class')}."
    yield f"Credit: {data.credit.rstrip('.')}." if data.credit else ""
    if excluded := evidence.images.excluded:
        yield f"Another {counted(len(excluded), 'file')} had been left out."
    for cohort, arms in evidence.cohorts.items():
        sizes, fixed = Counter(evidence.parts[cohort]), arms[0].arm.fixed
        how = "the data's own parts" if fixed["split"] == "given" else "stratified"
        unit = "each group kept in one part" if fixed["grouping"] == "auto" else "image by image"
        yield (
            f"The {cohort} ({how}, {unit}) gave {sizes['train']:,} training, {sizes['validation']:,} validation "
            f"and {sizes['test']:,} test images."
        )
    yield "A group is one leaf with any copies of its photos."
    yield f"The leaf was known for {data.known_leaf_share:.0%} of the images."


def _training(evidence: Evidence, trials: list[Trial]) -> Iterator[str]:
    def used(setting: str) -> str:
        return _either(trial.recipe.plain(setting) for trial in trials)

    compared = listed(dict.fromkeys(name for arm in evidence.study.arms for name in arm.compared))
    ran = len({trial.arm for trial in trials})
    if ran > 1:
        yield f"We compared {ran:,} arms, which differ in {compared}."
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
    yield f"Training ran for up to {used('epochs')} epochs with {used('optimizer')}, {listed(basics + extras)}."
    for name, text in SWITCHES.items():
        if count := len({trial.arm for trial in trials if trial.recipe.plain(name)}):
            yield f"{text.capitalize()}." if count == ran else f"In {counted(count, 'arm')}, {text}."
    if pieces := [t.recipe.micro_batch for t in trials if t.recipe.micro_batch < t.recipe.batch_size]:
        yield f"In {counted(len(pieces), 'trial')}, batches ran in pieces of at most {_either(pieces)} images."


def _search(evidence: Evidence) -> Iterator[str]:
    settings = evidence.study.settings
    arms = [arm for arm in evidence.arms if any(trial.status != "running" for trial in arm.searches)]
    if not arms:
        return
    spaces = dict.fromkeys(
        f"{name} ({_range(span)})" for arm in arms for name, span in arm.arm.search.items()
    )
    counts = _either(sum(trial.status != "running" for trial in arm.searches) for arm in arms)
    pruner = f", pruned by {PRUNERS[settings.pruner]}" if settings.pruner in PRUNERS else ""
    yield (
        f"Optuna's {SAMPLERS[settings.sampler]} searched {listed(spaces)} for the best validation "
        f"{METRICS[evidence.study.metric].label} (trials per arm: {counts}{pruner})."
    )
    yield pruning_sentence(evidence) if pruner else ""


def _testing(evidence: Evidence) -> Iterator[str]:
    failed = Counter(t.stage.name for arm in evidence.arms for t in arm.trials if t.status == "failed")
    if failed:
        yield f"{counted(failed['search'], 'search trial')} and {counted(failed['repeat'], 'repeat')} failed."
    if not (counts := [len(tested.numbers) for tested in evidence.tested.values()]):
        yield "No repeat was completed, so the test images were not scored."
        return
    metric = METRICS[evidence.study.metric].label
    yield (
        f"Each arm's recipe was trained with fresh seeds, the same in every arm (complete repeats per arm: "
        f"{_either(counts)}). Each repeat scored the test images once, with the weights of its best validation "
        f"epoch, and arms were ranked by mean validation {metric} alone."
    )
    yield (
        "The 95% intervals are Clopper–Pearson intervals on the test set's effective size, which allows for "
        "images of one group erring together"
        + (
            ", combined in quadrature with Student's t interval over seeds."
            if max(counts) > 1
            else "; with one repeat, they leave out the variation between seeds."
        )
    )
    if any(evidence.against_leader.values()):
        yield "Differences were paired by seed and test group, with a Bonferroni correction within each table."


def _machine(evidence: Evidence) -> str:
    machine = evidence.study.environment
    cards = [f"{count} × {name}" for name, count in Counter(machine["gpus"]).items()]
    versions = machine["libraries"]
    libraries = [f"{name} {versions[name]}" for name in ("orchestrate", "torch", "timm", "optuna", "ray")]
    hardware = listed([counted(machine["cpus"], "CPU core"), *cards])
    return (
        f"The study (seed {evidence.study.settings.seed}) last ran on {hardware}, with {listed(libraries)}."
    )


def _start(trial: Trial) -> str:
    if trial.recipe.init == "scratch":
        return "random weights"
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


def _either(values: Iterable[Any]) -> str:
    """The distinct values or, of many numbers, their range."""
    distinct = {shown(value): value for value in values}
    if all(isinstance(value, int | float) for value in distinct.values()):
        names = sorted(distinct, key=distinct.__getitem__)
        return f"{names[0]} to {names[-1]}" if len(names) > 2 else listed(names, "or")
    return listed(distinct, "or")

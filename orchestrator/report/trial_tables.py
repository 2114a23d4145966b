"""The tables of what screening and the search chose, what training cost, and what failed."""

from collections import Counter
from typing import Any

from orchestrator.ledger.records import Trial
from orchestrator.ledger.stages import SEARCH, STAGES, Stage
from orchestrator.ledger.standings import best_first
from orchestrator.metrics import METRICS
from orchestrator.report.evidence import Evidence
from orchestrator.report.rows import arm_figures
from orchestrator.report.table import COUNT, TEXT, Column, Table
from orchestrator.study.recipe import shown

OUTCOMES = ("complete", "pruned", "failed")


def epochs_saved(trials: list[Trial]) -> int:
    return sum(trial.recipe.epochs - len(trial.epochs) for trial in trials if trial.status == "pruned")


def pruning_sentence(evidence: Evidence) -> str:
    ended = [trial for arm in evidence.arms for trial in arm.searches if trial.status != "running"]
    if not (saved := epochs_saved(ended)):
        return "No search trial was pruned." if ended else ""
    whole = saved + sum(len(trial.epochs) for trial in ended)
    # Early stopping might have ended a pruned trial before its last epoch anyway.
    bound = "at most " if any(trial.recipe.patience for trial in ended) else ""
    return (
        f"Pruning stopped {sum(trial.status == 'pruned' for trial in ended):,} of {len(ended):,} search trials, "
        f"and saved {bound}{saved:,} of the search's {whole:,} epochs ({saved / whole:.0%})."
    )


def screening_stages() -> list[Stage]:
    """The stages, other than the search, whose trials each try a model of their own."""
    return [stage for stage in STAGES.values() if stage.explores and stage is not SEARCH]


def screening_table(evidence: Evidence, stage: Stage) -> Table:
    metric, rows = evidence.metric, []
    for arm in evidence.arms:
        ranked = best_first(arm.stages[stage], evidence.study.settings)
        for trial in ranked + [trial for trial in arm.stages[stage] if trial.status == "failed"]:
            score = trial.best.validation[evidence.study.metric] if trial.status == "complete" else None
            rows.append(
                [
                    arm.arm.name + f", fold {trial.fold + 1}" * bool(arm.folds),
                    trial.recipe.model,
                    trial.status,
                    score,
                    trial.parameters,
                ]
            )
    columns = [
        Column("arm"),
        Column("model"),
        Column("status"),
        Column(metric.label, metric.format, "validation"),
    ]
    note = "Each arm's choice first. No test image was used, and the best score is optimistic."
    if any(trial.recipe.joined for arm in evidence.arms for trial in arm.stages[stage]):
        note += " Joined backbones give way only to one that is clearly better."
    return Table(
        stage.name, f"The {stage.noun}s", note, [*columns, Column("parameters", COUNT)], rows, len(rows) > 12
    )


def search_table(evidence: Evidence) -> Table:
    arms = [arm for arm in evidence.arms if arm.arm.search]
    tuned = list(dict.fromkeys(name for arm in arms for name in arm.arm.search))
    columns = [
        Column("arm"),
        *(Column(name, TEXT, "chosen") for name in tuned),
        *(Column(status, COUNT, "trials") for status in OUTCOMES),
        *(Column(name, COUNT, "epochs") for name in ("run", "saved")),
    ]
    rows: list[list[Any]] = [
        [
            arm.arm.name,
            *(
                shown((arm.arm.fixed | arm.tuned)[name]) if name in arm.arm.fixed | arm.tuned else None
                for name in tuned
            ),
            *(sum(trial.status == status for trial in arm.searches) for status in OUTCOMES),
            sum(len(trial.epochs) for trial in arm.searches if trial.status != "running"),
            epochs_saved(arm.searches),
        ]
        for arm in arms
    ]
    note = "Saved epochs are those that pruned trials did not run."
    if any(arm.folds for arm in arms):
        note += " Each fold chose for itself: the settings shown are the first fold's, and trials.csv has them all."
    return Table("search", "The search in each arm", note, columns, rows, folded=len(rows) > 12)


def cost_table(evidence: Evidence) -> Table:
    figures = {arm.arm.name: arm_figures(arm) for arm in evidence.arms if arm.scored}
    columns = {"n": Column("n", COUNT), "failed": Column("failed", COUNT)}
    for name, metric in METRICS.items():
        if any(each[f"test_{name}_mean"] is not None for each in figures.values()):
            group = "test, macro" if metric.label.startswith("macro ") else "test"
            columns[f"test_{name}_mean"] = Column(metric.label.removeprefix("macro "), metric.format, group)
    columns["parameters"] = Column("parameters", COUNT)
    columns["seconds_per_epoch"] = Column("seconds per epoch", ",.2f")
    rows = [[name, *(each[key] for key in columns)] for name, each in figures.items()]
    note = (
        "Means over n repeats, each on its cohort's test set. Times depend on what else shared the machine."
    )
    return Table(
        "cost", "Scores, size and speed", note, [Column("arm"), *columns.values()], rows, len(rows) > 12
    )


def failure_table(evidence: Evidence) -> Table:
    causes = Counter(
        (arm.arm.name, trial.stage.name, trial.error)
        for arm in evidence.arms
        for trial in arm.trials
        if trial.status == "failed"
    )
    columns = [Column("arm"), Column("stage"), Column("trials", COUNT), Column("cause")]
    rows = [[arm, stage, count, cause] for (arm, stage, cause), count in causes.items()]
    note = "No mean includes them, and an arm with failed repeats ranks after those without."
    return Table("failures", "Failed trials", note, columns, rows)

"""The tables of what the search chose, what training cost, and what failed."""

from collections import Counter
from typing import Any

from orchestrator.ledger.records import Trial
from orchestrator.report.evidence import Evidence
from orchestrator.report.rows import arm_figures
from orchestrator.report.table import COUNT, DECIMAL, PERCENT, TEXT, Column, Table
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
    return Table("search", "The search in each arm", note, columns, rows, folded=len(rows) > 12)


def cost_table(evidence: Evidence) -> Table:
    scores = {
        "test_accuracy_mean": Column("accuracy", PERCENT, "test"),
        "test_loss_mean": Column("loss", DECIMAL, "test"),
        "test_macro_precision_mean": Column("precision", PERCENT, "test, macro"),
        "test_macro_recall_mean": Column("recall", PERCENT, "test, macro"),
        "test_macro_f1_mean": Column("F1", PERCENT, "test, macro"),
        "parameters": Column("parameters", COUNT),
        "seconds_per_epoch": Column("seconds per epoch", ",.2f"),
    }
    columns = {"n": Column("n", COUNT), "failed": Column("failed", COUNT)} | scores
    figures = {arm.arm.name: arm_figures(arm) for arm in evidence.arms if arm.scored}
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

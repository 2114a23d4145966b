"""The tables and the winner's model, rebuilt from the ledger."""

from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path

import pandas as pd

from orchestrator.ledger.models import CARD, copy_model, model_folder, remove_model
from orchestrator.ledger.records import StudyRecord
from orchestrator.ledger.stages import STAGES
from orchestrator.ledger.standings import in_order, ranking, winner
from orchestrator.ledger.store import Ledger
from orchestrator.metrics import score_text
from orchestrator.report.evidence import SMOKE, add_missing_scores
from orchestrator.report.rows import image_columns, summary_rows, trial_columns, trial_rows
from orchestrator.report.spreadsheet import write_csv


@dataclass(frozen=True)
class Results:
    out: Path
    summary: pd.DataFrame
    trials: pd.DataFrame
    winner: str | None
    """The best arm's name. A smoke run has none."""
    failures: dict[str, str]
    """The arms that ended without a result, each with the first cause."""
    metric: str

    def _repr_html_(self) -> str:
        """The ranking, as Jupyter shows it."""
        scores = dict.fromkeys([f"val_{self.metric}_mean", f"test_{self.metric}_mean"], self.metric)
        scores |= dict.fromkeys(["test_accuracy_mean", "test_accuracy_sd"], "accuracy")
        shown = self.summary.filter(["rank", "arm", "cohort", "n", *scores, "parameters", "note"])
        formats = {column: partial(score_text, metric) for column, metric in scores.items()}
        table = shown.dropna(axis="columns", how="all").to_html(index=False, na_rep="–", formatters=formats)
        state = "Provisional ranking" if self.summary["provisional"].any() else "Ranking"
        return f"<p>{state}, by validation score. The report is {escape(str(self.out / 'report.html'))}.</p>{table}"


def write_outputs(ledger: Ledger, study: StudyRecord) -> Results:
    images = ledger.images(study.data.fingerprint)
    add_missing_scores(ledger, study, images)
    cohorts, out = ranking(study), study.folder
    arms, best = in_order(cohorts), winner(cohorts)
    summary = pd.DataFrame(summary_rows(cohorts)).astype({"rank": "Int64", "parameters": "Int64"})
    trials = pd.DataFrame(trial_rows(arms), columns=trial_columns(arms)).astype(
        {"best_epoch": "Int64", "fold": "Int64"}
    )
    if study.smoke:
        summary, trials = summary.assign(rank=pd.NA, note=SMOKE), trials.assign(note=SMOKE)
    write_csv(summary, out / "summary.csv")
    write_csv(trials, out / "trials.csv")
    write_csv(pd.DataFrame(image_columns(images, ledger.folds(study))), out / "images.csv")
    for name in {stage.folder for stage in STAGES.values()}:
        if not (trial := best and best.model_for(name)):
            if all(arm.finished for arm in arms):  # Until then, an earlier run's model is better than none.
                remove_model(out / name)
        elif (model_folder(out, trial) / CARD).is_file():
            copy_model(model_folder(out, trial), out / name)
    failures = {arm.arm.name: arm.first_error for arm in arms if arm.finished and not arm.scored}
    return Results(
        out, summary, trials, best.arm.name if best and not study.smoke else None, failures, study.metric
    )

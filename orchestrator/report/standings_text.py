"""A study's progress and standings in words, for the terminal and for the top of the report."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from rich import box
from rich.segment import Segments
from rich.table import Table

from orchestrator.ledger.records import StudyRecord, Trial
from orchestrator.ledger.stages import STAGES
from orchestrator.ledger.standings import Standing, winner
from orchestrator.ledger.store import open_ledger
from orchestrator.metrics import METRICS, score_text
from orchestrator.report.evidence import SMOKE, Evidence, gather
from orchestrator.report.rows import arm_figures
from orchestrator.study.recipe import shown
from orchestrator.terminal import console, counted, listed, printable, say, some


def show_ranking(study: StudyRecord) -> None:
    with open_ledger(study.folder) as ledger:
        evidence = gather(ledger, study, ledger.images(study.data.fingerprint), winner_only=True)
    for cohort, arms in evidence.cohorts.items():
        say(f"\n{study.name} on {study.data.name}, {cohort}", style="bold")
        # A log has no width to keep to, and a row that is cut up cannot be searched for.
        options = console.options if console.is_terminal else console.options.update_width(10_000)
        console.print(Segments(console.render(_table(arms, study), options)), crop=False)
    if study.smoke:
        say(f"{SMOKE} There is no winner; run the study without --smoke to find one.", style="bold")
        return
    say(f"Ranked by validation {evidence.metric.label}, which is optimistic. Report the test scores.")
    for line in shared_repeat_lines(evidence):
        say(line)
    if unfinished := sum(not arm.finished for arm in evidence.arms):
        say(
            f"These standings are provisional: {unfinished} of {len(study.arms)} arms have trials left to run."
        )
    if best := winner(evidence.cohorts):
        say(f"{'Winner' if not unfinished else 'Leading'}: {best.arm.name}", style="bold")
        for line in [*model_lines(best, study.metric), *baseline_lines(evidence)]:
            say(line)
        for line in warning_lines(evidence):
            say(line, style="bold red")


def shared_repeat_lines(evidence: Evidence) -> Iterator[str]:
    """A line for each cohort whose arms are ranked on fewer repeats than they have."""
    for cohort, arms in evidence.cohorts.items():
        if counts := [len(arm.scored) for arm in arms if len(arm.scored) < len(arm.complete)]:
            yield (
                f"In {cohort}, arms have unequal repeats, and are ranked on the {counted(counts[0], 'repeat')} "
                "that they share. Test scores use all of an arm's repeats."
            )


def baseline_lines(evidence: Evidence) -> Iterator[str]:
    """What a model that ignores the image would score on the winner's test images."""
    if (best := evidence.best) and best.complete:
        largest, found = evidence.baseline(best)
        texts = (f"{METRICS[name].label} of {score_text(name, value)}" for name, value in found.items())
        yield f"Majority baseline: always answering “{largest}” gives a test {listed(texts)}."


def warning_lines(evidence: Evidence) -> Iterator[str]:
    """Warnings that the winner is no better than the majority baseline, or never predicts a class."""
    if not (best := evidence.best) or not best.complete:
        return
    tested, (_, baseline) = evidence.tested[best.arm.id], evidence.baseline(best)
    gain = tested.sample.scores.mean() - baseline[evidence.study.metric]
    if (-gain if evidence.metric.lower_is_better else gain) < 1e-9:
        yield (
            f"The winner does not beat the majority baseline on test {evidence.metric.label}, so this result is no "
            "evidence that it has learnt anything."
        )
    answers, named = [("The winner", tested.truth, tested.predicted)], set[int]()
    if model := evidence.best_model:
        answers.append(("model/", np.take(evidence.images.labels, model.rows), model.predicted))
    for who, truth, predicted in answers:
        if unsaid := sorted(set(np.setdiff1d(truth, predicted).tolist()) - named):
            names = [f"“{evidence.images.classes[label]}”" for label in unsaid]
            yield f"{who} never predicts {some(names, 5)} on the test images."
            named.update(unsaid)


def model_lines(best: Standing, metric: str = "accuracy") -> Iterator[str]:
    """What each of the winner's model folders holds, with that very model's test score."""
    for folder in dict.fromkeys(stage.folder for stage in best.stages):
        if trial := best.model_for(folder):
            names = [name for name in dict.fromkeys(["accuracy", metric]) if name in trial.test]
            own = listed(f"{METRICS[name].label} is {score_text(name, trial.test[name])}" for name in names)
            score = f"Its own test {own}" if own else "It is untested"
            yield f"{folder}/ is trial {trial.id}, a {trial.stage.noun} on {trained_on(trial)}. {score}."
    for trial in best.trials:
        if trial.stage.winner_only and trial.error:
            yield f"The {trial.stage.noun} failed: {trial.error}"


def trained_on(trial: Trial) -> str:
    first_fold = trial.recipe.cohort.folds > 1 and "test" not in trial.stage.trains_on
    return f"the {listed(trial.stage.trains_on)} images" + f" of fold {trial.fold + 1}" * first_fold


def _table(arms: list[Standing], study: StudyRecord) -> Table:
    metric = study.metric
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("#", justify="right")
    table.add_column("arm", overflow="fold")
    for heading in ("n", "failed", "validation", "test accuracy ± sd"):
        table.add_column(heading, justify="right", no_wrap=True)
    tuned = any(arm.arm.search for arm in arms)
    if tuned:
        table.add_column("tuned", overflow="fold")
    for place, arm in enumerate(arms, start=1):
        figures = arm_figures(arm)
        mean, sd = figures["test_accuracy_mean"], figures["test_accuracy_sd"]
        validation = score_text(metric, arm.validation(metric)) if arm.scored else "–"
        cells = [
            str(place) if arm.scored and not study.smoke else "–",
            arm.arm.name,
            str(figures["n"]),
            str(arm.failed)
            + (f" (+{figures['search_failed']} in search)" if figures["search_failed"] else ""),
            validation + (" (search)" if arm.scored and not arm.complete else ""),
            "–" if mean is None else f"{mean:.2%}" + ("" if sd is None else f" ± {sd * 100:.2f}"),
        ]
        chosen = ", ".join(f"{name}={shown(value)}" for name, value in arm.tuned.items())
        table.add_row(*map(printable, [*cells, chosen] if tuned else cells))
    return table


def progress_lines(arms: list[Standing]) -> list[str]:
    """How many arms, and trials of each stage, are done. `arms` are in order of rank."""
    lines = [f"Arms: {sum(arm.finished for arm in arms):,} of {len(arms):,} finished."]
    for stage in STAGES.values():
        owed = arms[:1] if stage.winner_only else arms
        counts = Counter(trial.status for arm in owed for trial in arm.stages[stage])
        begun = counts.pop("running", 0)
        outcomes = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
        if asked := sum(arm.wanted[stage] for arm in owed):
            lines.append(
                f"{stage.noun.capitalize()}s: {counts.total():,} of {asked:,} done"
                + (f" ({outcomes})" if outcomes else "")
                + (f", {begun:,} begun." if begun else ".")
            )
    return lines

"""The ranking as a terminal shows it."""

from collections.abc import Iterator

from rich import box
from rich.segment import Segments
from rich.table import Table

from orchestrator.ledger.records import StudyRecord
from orchestrator.ledger.standings import Standing, in_order, ranking, winner
from orchestrator.metrics import METRICS, score_text
from orchestrator.report.rows import arm_figures
from orchestrator.study.recipe import shown
from orchestrator.terminal import console, listed, printable, say


def show_ranking(study: StudyRecord) -> None:
    cohorts = ranking(study)
    for cohort, arms in cohorts.items():
        say(f"\n{study.name} on {study.data.name}, {cohort}", style="bold")
        # A log has no width to keep to, and a row that is cut up cannot be searched for.
        options = console.options if console.is_terminal else console.options.update_width(10_000)
        console.print(Segments(console.render(_table(arms, study.metric), options)), crop=False)
    say(f"Ranked by validation {METRICS[study.metric].label}, which is optimistic. Report the test scores.")
    if unfinished := sum(not arm.finished for arm in in_order(cohorts)):
        say(
            f"These standings are provisional: {unfinished} of {len(study.arms)} arms have trials left to run."
        )
    if best := winner(cohorts):
        say(f"{'Winner' if not unfinished else 'Leading'}: {best.arm.name}", style="bold")
        for line in model_lines(best):
            say(line)


def model_lines(best: Standing) -> Iterator[str]:
    """What each of the winner's model folders holds, with that very model's test score."""
    for folder in dict.fromkeys(stage.folder for stage in best.stages):
        if trial := best.model_for(folder):
            images = listed(trial.stage.trains_on)
            score = (
                f"Its own test accuracy is {trial.test['accuracy']:.2%}" if trial.test else "It is untested"
            )
            yield f"{folder}/ is trial {trial.id}, a {trial.stage.noun} on the {images} images. {score}."
    for trial in best.trials:
        if trial.stage.winner_only and trial.error:
            yield f"The {trial.stage.noun} failed: {trial.error}"


def _table(arms: list[Standing], metric: str) -> Table:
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
            str(place) if arm.scored else "–",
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

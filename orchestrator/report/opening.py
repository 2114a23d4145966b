"""The report's opening: the winner, its test score, and the arms that cannot be told from it."""

from collections.abc import Iterator

from orchestrator.ledger.standings import Standing
from orchestrator.metrics import score_text
from orchestrator.report.evidence import SMOKE, Comparison, Evidence
from orchestrator.report.rows import arm_figures, external_sets
from orchestrator.report.standings_text import baseline_lines, model_lines, shared_repeat_lines, warning_lines
from orchestrator.terminal import counted, listed, some

NAMED = 4


def opening_sentence(evidence: Evidence) -> str:
    if evidence.study.smoke:
        return f"{SMOKE} It only shows which arms run, and has no winner."
    if not (best := evidence.best):
        return (
            "No arm has a result yet."
            if evidence.provisional
            else "No arm has a result: see the failed trials."
        )
    lead, metric = _lead(evidence, best), evidence.study.metric
    if not (tested := evidence.tested.get(best.arm.id)):
        return (
            f"{lead} a validation {evidence.metric.label} of {score_text(metric, best.validation(metric))} in "
            "its best search trial, which is optimistic; no repeat has scored the test images."
        )
    mean, low, high = (score_text(metric, value) for value in tested.sample.interval)
    return (
        f"{lead} a test {evidence.metric.label} of {mean} (95% interval {low} to {high}, "
        f"{counted(len(tested.numbers), 'repeat')}){_rivals(evidence, best)}."
    )


def warnings(evidence: Evidence) -> list[str]:
    """What would make the opening sentence mislead."""
    if evidence.study.smoke or not (best := evidence.best) or not best.complete:
        return []
    lines, (_, baseline) = list(warning_lines(evidence)), evidence.baseline(best)
    _, low, high = evidence.tested[best.arm.id].sample.interval
    if not lines and low <= baseline[evidence.study.metric] <= high:
        return [
            "The winner is not clearly better than the majority baseline, which lies within its interval."
        ]
    return lines


def caveats(evidence: Evidence) -> Iterator[str]:
    """The points under the opening sentence."""
    if evidence.study.smoke or not (best := evidence.best):
        return
    yield from model_lines(best, evidence.study.metric)
    if not best.complete:
        return
    yield from baseline_lines(evidence)
    figures = arm_figures(best)
    for name in external_sets(best.complete):
        if (accuracy := figures[f"external_{name}_accuracy_mean"]) is not None:
            yield (
                f"On the external set “{name}” the winner's accuracy is {accuracy:.2%}, against "
                f"{figures['test_accuracy_mean']:.2%} on the test images."
            )
    tested = set(evidence.tested[best.arm.id].truth.tolist())
    if absent := [f"“{name}”" for label, name in enumerate(evidence.images.classes) if label not in tested]:
        yield f"No test image is of {some(absent, 5)}, so no score covers that."
    yield from shared_repeat_lines(evidence)
    comparisons = evidence.against_leader[best.arm.cohort]
    if better := [each for each in comparisons if each.difference.excludes_zero and each.first_is_better]:
        yield f"{_names(better)} scored clearly better on the test images, but those do not choose the winner."
    if alike := [each for each in comparisons if not each.difference.excludes_zero]:
        yield f"If the gap is real, telling {_names(alike[:1])} from the winner would take {alike[0].what_would_help}."
    if unpaired := len(evidence.cohorts[best.arm.cohort]) - 1 - len(comparisons):
        yield f"{counted(unpaired, 'arm')} had no complete repeat to pair with the winner's."
    if len(best.complete) == 1 or any(each.pairs == 1 for each in comparisons):
        yield "With one repeat, nothing is known about other seeds: such intervals take in the test images only."
    if len(evidence.cohorts) > 1:
        yield f"This is the answer for {best.arm.cohort}. Each cohort has its own test set and its own ranking."
    if failed := sum(trial.status == "failed" for arm in evidence.arms for trial in arm.trials):
        yield f"{counted(failed, 'trial')} failed; the causes are listed below."


def _lead(evidence: Evidence, best: Standing) -> str:
    if len(evidence.cohorts[best.arm.cohort]) == 1:
        return f"The only arm{' of its cohort' * (len(evidence.arms) > 1)}, “{best.arm.name}”, has"
    return f"“{best.arm.name}” {'leads so far' if evidence.provisional else 'wins'} on validation, with"


def _rivals(evidence: Evidence, best: Standing) -> str:
    comparisons = evidence.against_leader[best.arm.cohort]
    if alike := [each for each in comparisons if not each.difference.excludes_zero]:
        return f"; {_names(alike)} cannot be told from it"
    if comparisons and all(not each.first_is_better for each in comparisons):
        return "; every arm compared with it scored clearly worse"
    return ""


def _names(comparisons: list[Comparison]) -> str:
    names = [f"“{each.first.arm.name}”" for each in comparisons]
    if len(names) > NAMED:
        names[NAMED - 1 :] = [f"{len(names) - NAMED + 1} more arms"]
    return listed(names)

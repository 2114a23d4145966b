"""The report's opening: the winner, its test score, and the arms that cannot be told from it."""

from collections.abc import Iterator

from orchestrator.ledger.standings import Standing
from orchestrator.metrics import METRICS, score_text
from orchestrator.report.evidence import Comparison, Evidence
from orchestrator.terminal import counted

NAMED = 4
FEW_REPEATS = 5


def answer(evidence: Evidence) -> str:
    if not (best := evidence.best):
        return (
            "No arm has a result yet."
            if evidence.provisional
            else "No arm has a result: see the failed trials."
        )
    lead = _lead(evidence, best)
    if not (tested := evidence.tested.get(best.arm.id)):
        metric = evidence.study.metric
        return (
            f"{lead} a validation {METRICS[metric].label} of {score_text(metric, best.validation(metric))} in "
            "its best search trial, which is optimistic; no repeat has scored the test images."
        )
    mean, low, high = tested.interval
    return (
        f"{lead} a test accuracy of {mean:.2%} (95% interval {low:.2%} to {high:.2%}, "
        f"{counted(len(tested.numbers), 'repeat')}){_rivals(evidence, best)}."
    )


def caveats(evidence: Evidence) -> Iterator[str]:
    if not (best := evidence.best) or not best.complete:
        return
    comparisons = evidence.against_leader[best.arm.cohort]
    if better := [each for each in comparisons if each.difference.low > 0]:
        yield f"{_names(better)} scored clearly higher on the test images, but those do not choose the winner."
    if unpaired := len(evidence.cohorts[best.arm.cohort]) - 1 - len(comparisons):
        yield f"{counted(unpaired, 'arm')} had no complete repeat to pair with the winner's."
    if len(best.complete) == 1 or any(each.pairs == 1 for each in comparisons):
        yield "With one repeat, nothing is known about other seeds: such intervals take in the test images only."
    elif len(best.complete) < FEW_REPEATS:
        yield f"With only {len(best.complete)} repeats the intervals are wide. Raise repeats to narrow them."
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
    if comparisons and all(each.difference.high < 0 for each in comparisons):
        return "; every arm compared with it scored clearly lower"
    return ""


def _names(comparisons: list[Comparison]) -> str:
    names = [f"“{each.first.arm.name}”" for each in comparisons]
    if len(names) > NAMED:
        names[NAMED - 1 :] = [f"{len(names) - NAMED + 1} more arms"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

"""How far a study has got."""

from collections import Counter

from orchestrator.ledger.stages import STAGES
from orchestrator.ledger.standings import Standing


def progress_lines(arms: list[Standing]) -> list[str]:
    """`arms` are in order of rank."""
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

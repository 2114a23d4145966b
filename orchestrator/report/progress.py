"""How far a study has got."""

from collections import Counter

from orchestrator.ledger.standings import Standing


def progress_lines(arms: list[Standing], repeats: int) -> list[str]:
    stages = {
        "Search trials": (sum(arm.arm.trials for arm in arms), [t for arm in arms for t in arm.searches]),
        "Repeats": (
            # An arm whose whole search failed has nothing to repeat.
            sum(len(arm.repeats) if arm.finished else repeats for arm in arms),
            [t for arm in arms for t in arm.repeats],
        ),
    }
    lines = [f"Arms: {sum(arm.finished for arm in arms):,} of {len(arms):,} finished."]
    for stage, (asked, trials) in stages.items():
        counts = Counter(trial.status for trial in trials)
        begun = counts.pop("running", 0)
        outcomes = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
        if asked:
            lines.append(
                f"{stage}: {counts.total():,} of {asked:,} done"
                + (f" ({outcomes})" if outcomes else "")
                + (f", {begun:,} begun." if begun else ".")
            )
    return lines

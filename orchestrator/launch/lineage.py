"""Whether one output folder holds all that another does."""

from pathlib import Path

from orchestrator.hashing import key_of
from orchestrator.ledger.store import FILE, open_ledger


def finished_trials(out: Path) -> set[str]:
    """A mark for each finished trial, which copies of a folder share and other runs do not."""
    if not (out / FILE).exists():
        return set()
    with open_ledger(out) as ledger:
        return {
            key_of(trial.id, trial.arm, trial.seed, trial.started, trial.ended)
            for trial in ledger.trials()
            if trial.status in ("complete", "pruned")
        }

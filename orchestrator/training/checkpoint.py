"""The version of a trainer's saved state, and the steps that bring an older one up to it."""

from typing import Any

from orchestrator.errors import UserError

State = dict[str, Any]


def _group_validation_scores(state: State) -> None:
    for epoch in state["history"]:
        epoch["validation"] = {key[4:]: epoch.pop(key) for key in list(epoch) if key.startswith("val_")}


MIGRATIONS = [_group_validation_scores]
CHECKPOINT_VERSION = len(MIGRATIONS) + 1


def upgraded(state: State) -> State:
    """`state` in today's form. The first version did not say which it was."""
    if (version := state.get("version", 1)) > CHECKPOINT_VERSION:
        raise UserError(f"A checkpoint has format version {version}. Upgrade orchestrate to go on from it.")
    for migrate in MIGRATIONS[version - 1 :]:
        migrate(state)
    return state

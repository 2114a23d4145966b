"""A trainer's saved state as bytes, its version, and the steps that bring an older one up to it."""

import io
from typing import Any

import torch

from orchestrator.errors import UserError

State = dict[str, Any]


def _group_validation_scores(state: State, _: list[str]) -> None:
    for epoch in state["history"]:
        epoch["validation"] = {key[4:]: epoch.pop(key) for key in list(epoch) if key.startswith("val_")}


def _name_optimizer_state(state: State, numbered: list[str]) -> None:
    state["optimizer"] = {numbered[index]: held for index, held in state["optimizer"]["state"].items()}
    state["lowered_micro_batch"] = None


MIGRATIONS = [_group_validation_scores, _name_optimizer_state]
CHECKPOINT_VERSION = len(MIGRATIONS) + 1


def dumps(state: State) -> bytes:
    written = io.BytesIO()
    torch.save(state | {"version": CHECKPOINT_VERSION}, written)
    return written.getvalue()


def loads(checkpoint: bytes, numbered: list[str]) -> State:
    """The state in today's form, on the CPU. `numbered` names the parameters as versions 1 and 2 counted them."""
    state: State = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
    if (version := state.get("version", 1)) > CHECKPOINT_VERSION:
        raise UserError(f"A checkpoint has format version {version}. Upgrade orchestrate to go on from it.")
    for migrate in MIGRATIONS[version - 1 :]:
        migrate(state, numbered)
    return state

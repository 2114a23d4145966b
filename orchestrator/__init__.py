"""Fair, fast model comparisons for leaf-disease classifiers."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import UserError

if TYPE_CHECKING:
    from orchestrator.inference.model import Model
    from orchestrator.report.outputs import Results

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Torch's threads would spin while they wait for each other. On a shared machine that makes training ten times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

__all__ = ["UserError", "load_model", "sweep"]


def sweep(
    study: str | Path | Mapping[str, Any],
    data: str | Path | Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    *,
    set: Sequence[str] = (),
    smoke: bool = False,
    address: str | None = None,
) -> "Results":
    """Run a study, or go on with it. `study` is a YAML file or its content, a bundled one, or a folder of photos.

    The keywords are the options of `orchestrate sweep`. The result's `summary` and `trials` are data frames.
    """
    started = time.time()
    from orchestrator.driver.plan import make_plan

    plan = make_plan(study, data, out, set, smoke, address)
    from orchestrator.driver.sweep import run_sweep

    return run_sweep(plan, started)


def load_model(dir: str | Path, arm: str | None = None, trust_code: bool = False) -> "Model":
    """The winner of the study in `dir`, another of its arms, or the model in a model folder.

    A model that carries a user's Python file is refused without `trust_code`.
    """
    from orchestrator.inference import model

    return model.load_model(dir, arm, trust_code)

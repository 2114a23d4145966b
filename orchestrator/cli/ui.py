"""The command that opens MLflow's UI."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def ui(
    folder: Annotated[Path, Argument(metavar="DIR", help="A study's output folder.")],
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 5000,
) -> None:
    """Open MLflow's UI on the study."""
    from orchestrator.ledger.store import read_study
    from orchestrator.tracking.relocation import STORE

    study = read_study(folder.resolve())
    if not os.environ.get("MLFLOW_TRACKING_URI") and not (folder / STORE).exists():
        _rebuild(study.folder)
    from orchestrator.tracking.ui import show

    show(study, port)


def _rebuild(folder: Path) -> None:
    from orchestrator.driver.folder import claimed
    from orchestrator.terminal import say
    from orchestrator.tracking.artifacts import attach
    from orchestrator.tracking.tracker import Tracker

    say("Rebuilding MLflow's store from the ledger ...")
    with claimed(folder, source=Path()) as ledger:
        study = ledger.read()
        tracker = Tracker(study)
        tracker.sync_study(study, live=False)
        attach(tracker, study)

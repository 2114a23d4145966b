"""The command that opens MLflow's UI."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def ui(
    folder: Annotated[Path, Argument(metavar="DIR", help="A study's output folder.")],
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 5000,
) -> None:
    """Open MLflow's UI on the study."""
    from orchestrator.ledger.store import read_study

    study = read_study(folder.resolve())
    from orchestrator.tracking.ui import show

    show(study, port, _locked(study.folder))


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Hold the folder's lock, if it is free and can be written. Gives whether it was."""
    from filelock import FileLock

    from orchestrator.driver.folder import LOCK

    with ExitStack() as stack:
        try:
            held = bool(stack.enter_context(FileLock(folder / LOCK, blocking=False)))
        except OSError:
            held = False
        yield held

"""The commands that read a study's output folder."""

import sys
import time
from contextlib import redirect_stderr
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.errors import UserError

Folder = Annotated[Path, Argument(metavar="DIR", help="The output folder of a sweep.")]


def status(folder: Folder) -> None:
    """Show the progress and standings of a running or finished study."""
    from orchestrator.ledger.standings import in_order, ranking
    from orchestrator.ledger.store import read_study
    from orchestrator.report.standings_text import progress_lines, show_ranking
    from orchestrator.terminal import say

    study = read_study(folder)
    arms = in_order(ranking(study))
    with redirect_stderr(sys.stdout):  # Here the standings are the result, and can be piped.
        for line in progress_lines(arms):
            say(line)
        for arm in arms:
            for trial in arm.trials:
                if trial.status == "running":
                    heard = trial.epochs[-1].ended if trial.epochs else trial.started
                    say(
                        f"  Trial {trial.id} ({trial.stage}, {arm.arm.name}): {len(trial.epochs)} of "
                        f"{trial.recipe.epochs} epochs, last heard from "
                        f"{timedelta(seconds=max(round(time.time() - heard), 0))} ago."
                    )
        show_ranking(study)
        for arm in arms:
            if arm.finished and not arm.scored:
                say(f"The arm '{arm.arm.name}' ended without a result. The first cause: {arm.first_error}")


def report(
    folder: Folder,
    trust_code: Annotated[
        bool,
        Option("--trust-code", help="Run the study's own code, to picture a leaf and time its networks."),
    ] = False,
) -> None:
    """Write the tables and report.html from what has finished so far."""
    from orchestrator.ledger.store import open_ledger
    from orchestrator.report.outputs import write_outputs
    from orchestrator.report.writer import write_report

    with open_ledger(folder) as ledger:
        study = ledger.read()
        try:
            write_outputs(ledger, study)
            print(write_report(ledger, study, trust_code))
        except OSError as error:
            raise UserError(f"Cannot write the report in {folder}: {error.strerror or error}.") from None

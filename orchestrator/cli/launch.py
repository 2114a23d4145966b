"""The command that runs a study on a cluster of its own making."""

import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.errors import UserError


def launch(
    cluster_file: Annotated[Path, Argument(help="A filled-in copy of ssh.yaml, aws.yaml or gcp.yaml.")],
    study: Annotated[str, Argument(help="A YAML file, or the name of a bundled study such as demo.")],
    data: Annotated[str | None, Option(metavar="SOURCE", help="Replaces the study's whole data key.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The output folder, on this machine. [default: runs/<name>]")
    ] = None,
    sets: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change one key, as in train.epochs=5. Repeatable."),
    ] = None,
    down: Annotated[bool, Option("--down", help="Tear the cluster down once the results are back.")] = False,
    stop: Annotated[
        bool, Option("--stop", help="Start nothing: end the study if it runs, and fetch what it has.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check both files and print the steps only.")] = False,
) -> None:
    """Bring up a cluster, run a study there, and bring the results back. Run again, it reattaches."""
    from orchestrator.launch.steps import Launch
    from orchestrator.terminal import on_stdout, say

    options = [("--data", data), ("--out", out), *(("--set", assignment) for assignment in sets or ())]
    same = [cluster_file, study, *(word for option in options if option[1] for word in option)]
    warning = (
        "The cluster's machines are still running. To stop them: "
        f"orchestrate launch {shlex.join(map(str, same))} --stop --down"
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with on_stdout():
        run = Launch(cluster_file, study, data, out, sets or ())
        if dry_run:
            run.dry_run(stop, down)
            return
        try:
            status = run.run(stop, down)
        except KeyboardInterrupt:
            status = 130
            say("Detached. A study that has started goes on, and the same command reattaches.")
        except Exception as error:
            if run.machines_running and isinstance(error, UserError):
                raise UserError(f"{error}\n{warning}") from None
            if run.machines_running:
                error.add_note(warning)
            raise
        if run.machines_running:
            say(warning, style="yellow")
    raise typer.Exit(status)

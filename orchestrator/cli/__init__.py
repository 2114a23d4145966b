"""The `orchestrate` command. Each command imports what it needs itself, so that `--help` is instant."""

import atexit
import gc
import os
import sys

import typer

from orchestrator.cli import data, launch, model, results, sweep, ui
from orchestrator.errors import UserError

app = typer.Typer(
    help="Fair, fast model comparisons for leaf-disease classifiers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    sweep.sweep,
    launch.launch,
    data.init,
    data.audit,
    ui.ui,
    model.predict,
    model.evaluate,
    model.export,
    results.status,
    results.report,
    sweep.schema,
):
    app.command()(command)


def _fall_silent() -> None:
    """Triton, which torch loads, would list every object that was not collected at exit as a leak."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    atexit.register(_fall_silent)  # First in, so it runs after the libraries' own handlers.
    gc.set_threshold(50_000)  # At Python's 700, collecting takes a quarter of the time that imports do.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="orchestrate")
    except UserError as error:
        from orchestrator.terminal import say

        say(f"Error: {error}", style="red")
        sys.exit(2)
    finally:
        gc.freeze()  # Or Python would spend a second at exit on collecting the libraries' objects.

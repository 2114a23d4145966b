"""The commands about a study file."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import orchestrator


def sweep(
    study: Annotated[str, Argument(help="A YAML file, a bundled study such as demo, or a folder of photos.")],
    data: Annotated[str | None, Option(metavar="SOURCE", help="Replaces the study's whole data key.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The output folder. [default: runs/<name>]")
    ] = None,
    sets: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change one key, as in train.epochs=5. Repeatable."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the study and print the plan only.")] = False,
    estimate: Annotated[
        bool,
        Option(
            "--estimate", help="Time a few steps of each network, and print how long the study would take."
        ),
    ] = False,
    smoke: Annotated[
        bool, Option("--smoke", help="Run every arm once on a few small images, into <out>-smoke.")
    ] = False,
    address: Annotated[
        str | None, Option(metavar="RAY_ADDRESS", help="Run on this Ray cluster: auto, or HOST:PORT.")
    ] = None,
) -> None:
    """Run a study, or go on with it."""
    from orchestrator.terminal import say

    if dry_run or estimate:
        from orchestrator.driver.plan import make_plan
        from orchestrator.driver.plan_text import print_plan

        plan = make_plan(study, data, out, sets or (), smoke, address, dry_run=True)
        print_plan(plan, every_arm=dry_run)
        if estimate:
            from orchestrator.driver.estimate import print_estimate

            print_estimate(plan)
        return
    try:
        results = orchestrator.sweep(study, data, out, set=sets or (), smoke=smoke, address=address)
    except KeyboardInterrupt:
        say("Interrupted. The same command goes on from here.")
        raise typer.Exit(130) from None
    if results.failures:
        raise typer.Exit(1)


def schema() -> None:
    """Print the JSON Schema of study files, for your editor."""
    from orchestrator.study.json_schema import json_schema

    print(json.dumps(json_schema(), indent=2))

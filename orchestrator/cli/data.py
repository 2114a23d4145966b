"""The commands that look at a data set."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Source = Annotated[str, Argument(help="A folder, a .zip, a labels .csv, demo or plantvillage.")]
DataKeys = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="A key of the data mapping, as in data.label_column=disease. Repeatable.",
    ),
]


def audit(
    source: Source,
    sets: DataKeys = None,
    as_json: Annotated[bool, Option("--json", help="Print every finding as JSON.")] = False,
    labels: Annotated[
        bool, Option("--labels", help="Also list the labels that look wrong. Downloads a small network once.")
    ] = False,
) -> None:
    """Say what is in a data set and what is wrong with it, and draw a contact sheet of its groups."""
    from orchestrator.data import audit as auditing
    from orchestrator.study.reader import data_spec
    from orchestrator.terminal import printable

    spec = data_spec(source, sets)
    findings: dict[str, Any] = auditing.audit(spec)
    if not as_json:
        print(printable(auditing.describe(findings)), flush=True)
    if labels:
        from orchestrator.data.catalogue import catalogue
        from orchestrator.inference import label_audit
        from orchestrator.training.allocator import keep_freed_pages

        keep_freed_pages()
        findings |= label_audit.audit_labels(catalogue(spec, pooled=True))
        if not as_json:
            print(f"\n{label_audit.describe(findings)}")
    if as_json:
        print(json.dumps(findings, indent=2))


def init(
    source: Source,
    sets: DataKeys = None,
    out: Annotated[Path, Option(metavar="FILE", help="The study file to write.")] = Path("study.yaml"),
) -> None:
    """Write a short study file that suits this data and this machine."""
    from orchestrator.driver.first_study import write_first_study
    from orchestrator.study.reader import data_spec
    from orchestrator.terminal import say

    write_first_study(data_spec(source, sets), out)
    say(f"Wrote {out}. Read it, then run:\n  orchestrate sweep {shlex.quote(str(out))}")

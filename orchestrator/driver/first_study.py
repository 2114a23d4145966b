"""A study for data that has none yet: what `init` writes, and `sweep` runs when it is given the data itself."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.data.starter import starter_study, study_name
from orchestrator.errors import UserError
from orchestrator.ledger.store import FILE
from orchestrator.runtime.machine import this_machine
from orchestrator.study.document import Document, from_file, from_text
from orchestrator.study.reader import StudySource, bundled, open_study, read_study
from orchestrator.study.source import DataSpec
from orchestrator.terminal import say


def write_first_study(spec: DataSpec, file: Path) -> None:
    if file.exists():
        raise UserError(f"{file} exists already. Pass another name as --out.")
    if Path(spec.source).is_absolute() and file.resolve().is_relative_to(spec.source):
        raise UserError(
            f"{file.resolve()} lies inside the data, which is never written to. Work from another folder."
        )
    text = _text(spec, file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Pass another place as --out.") from None


def study_for(source: StudySource, data: Any, sets: Sequence[str], dry_run: bool) -> StudySource | Document:
    """`source` itself if it is a study. For data, the study file in the working folder, written if need be."""
    path = (
        Path(source).expanduser() if isinstance(source, str | Path) and str(source) not in bundled() else None
    )
    if not path or not (
        path.is_dir() or (path.is_file() and path.suffix.lower() in (".zip", ".csv", ".tsv"))
    ):
        return source
    if (path / FILE).exists():
        raise UserError(
            f"{source} is an output folder. To go on with it, give its study file and --out {source}."
        )
    if data is not None:
        raise UserError(f"{source} is data already. Leave --data out, or give a study file.")
    keys = [key for key in ([sets] if isinstance(sets, str) else sets) if key.startswith("data.")]
    spec = read_study(open_study({}, path, keys)).data
    names = itertools.chain(["study", name := study_name(spec)], (f"{name}-{n}" for n in itertools.count(2)))
    file = next(
        file for file in (Path(f"{name}.yaml") for name in names) if not file.exists() or _reads(file, spec)
    )
    if file.exists():
        say(f"Running {file}, the study of this data.")
    elif dry_run:
        return from_text(_text(spec, file).encode(), file)
    else:
        write_first_study(spec, file)
        say(f"Wrote the study to {file}. Edit it and run again to try more.")
    return file


def _text(spec: DataSpec, file: Path) -> str:
    machine = this_machine()
    return starter_study(spec, file.resolve(), len(machine.gpus), machine.cpus)


def _reads(file: Path, spec: DataSpec) -> bool:
    with suppress(UserError):
        return read_study(from_file(file)).data.source == spec.source
    return False

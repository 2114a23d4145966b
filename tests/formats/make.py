"""Write the fixture for a new format version: `python -m tests.formats.make`. Never rewrite a released one."""

import contextlib
import json
import os
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import orchestrator
from orchestrator.ledger.migrations import FORMAT_VERSION
from orchestrator.study.writer import as_yaml
from orchestrator.training.trial import run_trial
from tests.toys import CPU, sweep_here, toy_study, write_images


def stopped_at_a_checkpoint(job):
    yield next(update for update in run_trial(replace(job, checkpoint_seconds=0), CPU) if update.checkpoint)
    raise KeyboardInterrupt


def write_study(folder):
    """With complete, pruned and failed trials, and a second repeat that is under way."""
    write_images(folder / "images")
    study = toy_study(
        "images",
        {"model": "test_efficientnet", "epochs": 10, "optimizer": "sgd", "average": False},
        search={"lr": [0.05, 0.03, 1e-9, 2e-9, 1e9]},
        sampler="grid",
    )
    (folder / "toy.yaml").write_text(as_yaml(study))
    results = orchestrator.sweep(folder / "toy.yaml", out=folder / "out")
    assert set(results.trials.status) == {"complete", "pruned", "failed"}
    with contextlib.suppress(KeyboardInterrupt):
        sweep_here(folder / "toy.yaml", folder / "out", stopped_at_a_checkpoint, set=["repeats=2"])
    predicted = orchestrator.load_model(folder / "out").predict(folder / "images")
    (folder / "predicted.json").write_text(json.dumps(predicted[["label", "confidence"]].to_dict("list")))
    (folder / "out/sweep.log").unlink()


def main():
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        os.environ["ORCHESTRATE_CACHE"] = f"{temporary}/cache"
        write_study(folder := Path(temporary, "study"))
        with tarfile.open(Path(__file__).with_name(f"v{FORMAT_VERSION}.tar.xz"), "x:xz", preset=9) as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    main()

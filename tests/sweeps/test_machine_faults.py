"""Faults of the machine, injected into the workers of the real stack."""

import re
import sys

import psutil
import pytest

from orchestrator.ledger.store import read_study
from tests.sweeps.watching import injecting, started
from tests.toys import command, run, toy_study

# Only the driver sees a GPU.
WITH_A_GPU = """
import orchestrator.cli, orchestrator.runtime.machine as machine
machine._gpus = lambda: (("fake", 16 * 10**9),)
orchestrator.cli.main()
"""


@pytest.mark.parametrize(
    ("workers", "faults"), [(1, ["cublas", "enomem"]), pytest.param(2, ["nccl"], marks=pytest.mark.slow)]
)
def test_the_trial_goes_on_with_fresh_workers(toy_images, toy_weights, tmp_path, workers, faults):
    """With two workers, one also takes longer over its features than a collective may."""
    if len(psutil.Process().cpu_affinity()) < workers:
        pytest.skip("needs two cores")
    for name in [f"{fault}.due" for fault in faults] + ["slow"] * (workers > 1):
        (tmp_path / name).touch()
    frozen = {"init": "transfer", "weights": toy_weights, "freeze": True, "views": 1}
    arguments = command(toy_study(toy_images, frozen, resources={"workers": workers}), tmp_path)
    with started(
        arguments, tmp_path / "said", injecting("machine_faults") | {"FAULTS": str(tmp_path)}
    ) as sweep:
        assert sweep.wait() == 0
    assert [trial.status for trial in read_study(tmp_path / "out").trials] == ["complete"]
    log = (tmp_path / "out/sweep.log").read_text()
    assert log.count("lost its worker") == len(faults) <= log.count("WorkerFault")
    struck = {file.suffix[1:] for fault in faults for file in tmp_path.glob(f"{fault}.*")}
    finishers = set(re.findall(r"Worker (\d+) is on node", log))
    assert len(struck) == len(faults) and len(finishers) == workers and not struck & finishers
    assert not (tmp_path / "slow").exists() and "Traceback" not in (tmp_path / "said").read_text()


def test_a_worker_that_cannot_use_its_gpu_stops_the_sweep_and_says_why(toy_images, tmp_path):
    import torch

    if torch.cuda.is_available():
        pytest.skip("needs a machine without GPUs")
    done = run([sys.executable, "-c", WITH_A_GPU, *command(toy_study(toy_images), tmp_path)[3:]])
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert re.search(r"cannot use its GPU\. torch \S+ says: .*(driver|CUDA)", done.stderr)
    assert [(trial.status, trial.epochs) for trial in read_study(tmp_path / "out").trials] == [
        ("running", [])
    ]

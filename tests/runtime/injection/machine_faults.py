"""A trial's last rank meets the faults that files in FAULTS name, once each, and can be slow with its features."""

import errno
import os
import time
from datetime import timedelta
from pathlib import Path

import torch

from orchestrator.runtime import worker
from orchestrator.training import trial

FAULTS = {
    "cublas": RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "nccl": torch.distributed.DistBackendError("NCCL error: unhandled system error"),
    "enomem": OSError(errno.ENOMEM, "Cannot allocate memory"),
}
COLLECTIVE_SECONDS = 20
worker.COLLECTIVE_TIMEOUT = timedelta(seconds=COLLECTIVE_SECONDS)
run_trial = trial.run_trial


def faulty(job, device, ranks, store):
    last = ranks.rank == ranks.size - 1
    due = [file for file in Path(os.environ["FAULTS"]).glob("*.due") if last]

    def slow_store(*arguments):
        if (slow := Path(os.environ["FAULTS"]) / "slow").exists() and last and not due:
            slow.unlink()
            time.sleep(COLLECTIVE_SECONDS + 5)
        return store(*arguments)

    for file in due:
        file.rename(file.with_suffix(f".{os.getpid()}"))
        raise FAULTS[file.stem]
    yield from run_trial(job, device, ranks=ranks, store=slow_store)


trial.run_trial = faulty

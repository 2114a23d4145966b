"""Catching a sweep in the middle of a write, by the scratch file that the write leaves."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SIGNS = {
    "decoding": "cache/pixels/.meta/*.building",
    "features": "cache/features/.meta/*.building",
    "checkpoint": "out/checkpoints/.part-*",
    "model": "out/models/.part-*",
    "ledger": "out/ledger.db-journal",
    "mlflow": "out/mlflow.db-journal",
    "tables": "out/.part-*.csv",
    "report": "out/.part-*-figures",
}


@dataclass
class Moment:
    """`folder` holds `cache` and `out`. What is older than `since` was left by an earlier kill."""

    name: str
    folder: Path
    since: float

    def evidence(self):
        with contextlib.suppress(FileNotFoundError):
            found = self.folder.glob(SIGNS[self.name])
            return next((file for file in found if file.stat().st_mtime >= self.since), None)

    def freeze(self, sweep, victims):
        """Stops `victims()` while the write is under way and returns them, or nothing if the sweep ends first."""
        while sweep.poll() is None:
            if not self.evidence():
                time.sleep(0.0005)
                continue
            frozen = victims()
            for process in frozen:
                process.suspend()
            while any(process.status() != psutil.STATUS_STOPPED for process in frozen):
                time.sleep(0.001)
            time.sleep(0.02)  # Its other threads stop when their system calls return.
            if frozen and self.evidence():
                return frozen
            for process in frozen:
                process.resume()
        return []

"""Sends what the libraries log, warn and print to a file."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from orchestrator.terminal import console
from orchestrator.tracking.credentials import redact_logs

# These install handlers of their own, which write to the terminal.
NOISY = ("ray", "ray.tune", "ray.air", "ray.train", "optuna", "mlflow", "alembic", "huggingface_hub")


class _Redacting(logging.Formatter):
    """For the passwords in other addresses than the tracking URI, such as a proxy's."""

    def format(self, record: logging.LogRecord) -> str:
        return re.sub(r"://[^/\s]*@", "://***@", super().format(record))


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A log that cannot be written, on a full disk, is no reason to stop or to print."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class _Printed:
    """Stands in for standard output and error."""

    def write(self, text: str) -> int:
        if text.strip():
            logging.getLogger("orchestrator.printed").info(text.rstrip())
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        return getattr(sys.__stderr__, name)


@contextlib.contextmanager
def logging_to(file: Path) -> Iterator[None]:
    redact_logs()
    handler = _LogFile(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    ours = logging.getLogger("orchestrator")
    with contextlib.ExitStack() as stack:
        stack.callback(handler.close)
        stack.enter_context(mock.patch.object(logging.root, "handlers", [handler]))
        for name in NOISY:
            stack.enter_context(mock.patch.multiple(logging.getLogger(name), handlers=[], propagate=True))
        stack.callback(ours.setLevel, ours.level)
        ours.setLevel(logging.INFO)
        if not console.is_jupyter:  # There the console draws through the notebook, not through a stream.
            stack.enter_context(mock.patch.object(console, "_file", console.file))
            stack.enter_context(mock.patch.multiple(sys, stdout=_Printed(), stderr=_Printed()))
        yield

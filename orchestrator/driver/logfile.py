"""Sends what a sweep and its libraries log, warn and print to a file.

Output is told apart by thread. The sweep's threads are the one that runs it and those that these start. Every other
thread, and the caller's handlers, see no change.
"""

import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO
from weakref import WeakSet

from orchestrator.patching import replaced
from orchestrator.terminal import console
from orchestrator.tracking.credentials import redact_logs


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        """Hides the passwords in other addresses than the tracking URI too, such as a proxy's."""
        return re.sub(r"://[^/\s]*@", "://***@", super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A log that cannot be written, on a full disk, is no reason to stop or to print."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _Stream:
    """Stands in for standard output or error. It logs what the sweep's threads write, and passes on the rest."""

    def __init__(self, stream: TextIO, handler: logging.Handler, in_sweep: Callable[[], bool]) -> None:
        self._stream, self._handler, self._in_sweep = stream, handler, in_sweep
        # Rich writes straight to this, so the sweep's own messages reach the terminal.
        self.rich_proxied_file = getattr(stream, "rich_proxied_file", stream)

    def write(self, text: str) -> int:
        if not self._in_sweep():
            return self._stream.write(text)
        if text.strip():
            make_record = logging.getLogRecordFactory()  # It hides credentials.
            self._handler.handle(make_record("printed", logging.INFO, "", 0, text.rstrip(), (), None))
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """For the length of the block, send the output of this thread and of the threads that it starts to `file`."""
    redact_logs()
    handler = _LogFile(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    threads = WeakSet([threading.current_thread()])
    start, call_handlers = threading.Thread.start, logging.Logger.callHandlers

    def in_sweep() -> bool:
        return threading.current_thread() in threads

    def start_thread(thread: threading.Thread) -> None:
        if in_sweep():
            threads.add(thread)
        start(thread)

    def route(logger: logging.Logger, record: logging.LogRecord) -> None:
        """Comes ahead of all handlers, since libraries add their own for the terminal as they are imported."""
        if in_sweep():
            handler.handle(record)
        else:
            call_handlers(logger, record)

    with ExitStack() as stack:
        stack.callback(handler.close)
        stack.callback(threads.clear)
        stack.enter_context(replaced(threading.Thread, "start", start_thread))
        stack.enter_context(replaced(logging.Logger, "callHandlers", route))
        if not (ours := logging.getLogger("orchestrator")).isEnabledFor(logging.INFO):
            stack.callback(ours.setLevel, ours.level)
            ours.setLevel(logging.INFO)
        if not console.is_jupyter:  # There the console draws through the notebook, not through a stream.
            for name in ("stdout", "stderr"):
                stack.enter_context(replaced(sys, name, _Stream(getattr(sys, name), handler, in_sweep)))
        yield

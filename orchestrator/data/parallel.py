"""Work on many images at once.

Threads, because hashing, decoding and resizing release the GIL, and because they work in a notebook and in a
script without a `__main__` guard, and die with their process.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.terminal import track

MAX_THREADS = 16
MAX_CHUNK = 16


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def in_parallel[T, R](work: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> Iterator[R]:
    """`map`, in order, with only a few results waiting in memory."""
    threads = threads or thread_count()
    step = max(1, min(MAX_CHUNK, len(items) // (8 * threads)))
    pool = ThreadPoolExecutor(threads, "images")
    waiting: deque[Future[list[R]]] = deque()
    try:
        for start in range(0, len(items), step):
            waiting.append(pool.submit(list, map(work, items[start : start + step])))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def ticks(description: str, total: int) -> Generator[int, None, None]:
    """A progress bar that appears at the first `next` and moves on at each. Close it when the work ends."""
    yield from track(range(total), description, total)

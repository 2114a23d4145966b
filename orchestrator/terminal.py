"""Messages and progress bars. By default they go to standard error, which leaves standard output for results."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.console import Console

# Markup is off because class names and paths may hold brackets.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


@contextmanager
def on_stdout() -> Iterator[None]:
    """Send messages to standard output, for commands whose messages are their result."""
    before, console.stderr = console.stderr, False
    try:
        yield
    finally:
        console.stderr = before


def printable(text: str) -> str:
    """`text` without the control characters through which a file name could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def track[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items` under a progress bar, or after one plain line when there is no terminal."""
    if console.is_terminal or console.is_jupyter:
        yield from progress.track(items, description, total=total, console=console, transient=True)
    else:
        say(f"{description} ...")
        yield from items


def some(names: Sequence[str], limit: int = 3) -> str:
    """`a, b, c and 12 more`."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def listed(items: Iterable[str], word: str = "and") -> str:
    """`a, b and c`."""
    *others, last = [*items] or [""]
    return f"{', '.join(others)} {word} {last}" if others else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def duration(seconds: float) -> str:
    """Such as `45 s`, `12 min` or `3 days`."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"

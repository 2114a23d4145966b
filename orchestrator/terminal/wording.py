"""Counts and lists, as messages give them."""

from collections.abc import Sequence


def some(names: Sequence[str], limit: int = 3) -> str:
    """`a, b, c and 12 more`."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")

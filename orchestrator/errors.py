"""The one error type that users are meant to see."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the remedy; the command line shows it and exits with 2."""


class UnusableSetting(UserError):
    """A recipe setting that cannot work. Whoever read the study adds where it was written."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(problem)
        self.setting = setting


def did_you_mean(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them when there are few."""
    names = list(valid)
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if len(names) <= 40 else ""

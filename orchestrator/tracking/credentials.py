"""Keeps the credentials of the tracking store out of messages.

Libraries quote the tracking URI in their errors, whole, re-encoded, or in the pieces that a parser cut it into.
No pattern of URIs finds all of those, so the secrets themselves are looked for.
"""

import base64
import logging
import os
import re
import traceback
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, unquote_plus

HIDDEN = "***"
_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
_USER_INFO = re.compile(r"(?P<scheme>[\w+.-]+:/{1,2}(?!/))?(?P<login>[^/].*)@", re.DOTALL)
# To the end of the URI, since a value may hold an unescaped &.
_IN_QUERY = re.compile(
    r"[?&;][\w.-]*(?:pass|pwd|secret|token|key|sig|auth|credential|connect=|dsn)[\w.-]*=?(.+)",
    re.IGNORECASE | re.DOTALL,
)
_WHERE_PARSERS_CUT = re.compile(r"[@:/\\?#&;=\[\]\s]+")

# Only ever added to: a thread may still be trying a store after the environment has moved on.
_secrets: set[str] = set()


def redacted(text: str) -> str:
    _secrets.update(_current_secrets())
    return _pattern(frozenset(_secrets)).sub(HIDDEN, text) if _secrets else text


def redact_logs() -> None:
    """For every handler and for good, since MLflow's thread can outlive a sweep and its log file."""
    _secrets.update(_current_secrets())
    if _secrets:
        _wrap_record_factory()


@cache
def _wrap_record_factory() -> None:
    make = logging.getLogRecordFactory()

    def make_redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        with suppress(Exception):  # A call with the wrong arguments is for its handler to report.
            if (clean := redacted(message := record.getMessage())) != message:
                record.msg, record.args = clean, ()
        if record.exc_info and record.exc_info[1]:
            trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
            if (clean := redacted(trace)) != trace:
                record.exc_info, record.exc_text = None, clean
        return record

    logging.setLogRecordFactory(make_redacted)


def _current_secrets() -> set[str]:
    whole = {os.environ.get(name, "") for name in _VARIABLES}
    return (whole | _secrets_in(os.environ.get("MLFLOW_TRACKING_URI", ""))) - {""}


@cache
def _secrets_in(uri: str) -> frozenset[str]:
    whole, cut = set(), set()
    if (found := _USER_INFO.match(uri)) and not re.match(r"[\w+.-]+:///", uri):
        user, colon, password = found["login"].partition(":")
        if colon:
            # The second is the Authorization header, which an error page may echo.
            whole = {found["login"], base64.b64encode(os.fsencode(unquote(found["login"]))).decode()}
            cut.add(password)
        elif uri.lower().startswith("http"):
            cut.add(user)  # A token.
    if found := _IN_QUERY.search(uri):
        # An ODBC connection string is itself a list of settings, and percent-encoded.
        cut |= {found[1], unquote_plus(found[1])}
    pieces = {piece for secret in cut for piece in _WHERE_PARSERS_CUT.split(secret)}
    return frozenset(form for secret in whole | cut | pieces for form in (secret, unquote(secret)))


@cache
def _pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    """Whole words only, or a short password would riddle the text."""
    longest_first = sorted(secrets, key=len, reverse=True)
    any_secret = "|".join("".join(map(_spellings, secret)) for secret in longest_first)
    return re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{{2}}))(?:{any_secret})(?![A-Za-z0-9])")


def _spellings(character: str) -> str:
    """As it is, lowered like a host name, as `repr` escapes it, or percent-encoded."""
    encoded = "".join(f"%{byte:02x}" for byte in os.fsencode(character))
    escaped = "\\'" if character == "'" else ascii(character)[1:-1]
    forms = {character, character.lower(), escaped, encoded, encoded.upper()}
    return f"(?:{'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})"

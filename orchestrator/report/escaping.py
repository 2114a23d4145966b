"""Users' text as plain text in Markdown and LaTeX."""

import re
import unicodedata

from orchestrator.terminal import printable

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After a row's end, a bracket or a star would be read as its argument. Hyphens would join into dashes.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "-": "-{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "–": "--",
    "−": "$-$",
    "×": r"$\times$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "æ": r"\ae{}",
    "ł": r"\l{}",
}
# The combining accents that every LaTeX font encoding has, and the command for each.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def one_line(text: str) -> str:
    return re.sub(r"[\t\n\x85\u2028\u2029]", " ", printable(text))


def markdown(text: str) -> str:
    """An underscore inside a word is left alone, since it cannot start emphasis there."""
    signs = r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(signs, r"\\\g<0>", one_line(text))


def latex(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", one_line(text))))


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    # XeLaTeX and LuaLaTeX take any character. pdfLaTeX would stop at it, so there it shows as its number.
    return f"{{\\ifdefined\\Umathcode {character}\\else(U+{ord(character):04X})\\fi}}"

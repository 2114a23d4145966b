"""The fonts for figures, in whatever script the user has named things."""

from contextlib import suppress

from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager, ttfFontProperty
from matplotlib.ft2font import FT2Font

# Embedding DejaVu, the default, costs each PDF 0.1 s. It only fills in the characters that STIX lacks.
BUNDLED = ("STIXGeneral", "DejaVu Sans")


def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The families that draw `text`, and the letters that no installed font has."""
    families, lacking = list(BUNDLED), {letter for letter in text if letter.isalpha()}
    for family in BUNDLED:
        lacking -= _held(FT2Font(findfont(FontProperties(family=family))), lacking)
    # Matplotlib's own list is made once, and misses the fonts that were installed since.
    for file in sorted(findSystemFonts(), key=lambda file: ("Regular" not in file, file)) if lacking else ():
        with suppress(RuntimeError, OSError):  # Such as a font of bitmaps.
            if held := _held(font := FT2Font(file), lacking):
                fontManager.addfont(file)
                families.append(ttfFontProperty(font).name)
                lacking -= held
    return families, lacking


def _held(font: FT2Font, letters: set[str]) -> set[str]:
    return {letter for letter in letters if font.get_char_index(ord(letter))}

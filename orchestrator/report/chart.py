"""A figure, its fonts and its two files. Panels are placed by hand, in inches: a layout engine draws twice."""

import math
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager, ttfFontProperty
from matplotlib.ft2font import FT2Font
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from orchestrator.metrics import METRICS
from orchestrator.report.table import one_line

WIDTH = 9.0
DPI = 150
# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#999999"
COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, "#000000", GREY)
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "pdf.compression": 1,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    note: str
    figure: Figure
    folded: bool = False

    def save(self, folder: Path, provenance: str) -> None:
        width, height = self.figure.get_size_inches()
        self.figure.text(0.08 / width, 0.06 / height, clipped(provenance, 150), size=7.5, color="#555555")
        self.figure.savefig(folder / f"{self.name}.png", dpi=DPI, pil_kwargs={"compress_level": 1})
        self.figure.savefig(folder / f"{self.name}.pdf", dpi=DPI, metadata={"CreationDate": None})


@contextmanager
def house_style(fonts: list[str]) -> Iterator[None]:
    """The report's style, over Matplotlib's defaults: a user's `text.usetex` would send class names through TeX."""
    # Many publishers refuse Type 3, but the other type makes a faulty PDF of some installed fonts.
    lettering = {"font.family": fonts, "pdf.fonttype": 42 if fonts == list(BUNDLED) else 3}
    with matplotlib.style.context(["default", STYLE, lettering]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def place(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    across, down = figure.get_size_inches()
    axes = figure.add_axes((left / across, bottom / down, width / across, height / down))
    # With the labels' places fixed, Matplotlib need not measure every tick to find them.
    axes.xaxis.set_label_coords(0.5, -0.28 / height)
    axes.yaxis.set_label_coords(-0.5 / width, 0.5)
    return axes


def panels(
    count: int, columns: int, height: float = 2.5, top: float = 0.3, shared: bool = False
) -> tuple[Figure, list[Axes]]:
    """A grid of panels. `top` is the room for a legend; `shared` scales need none for labels between panels."""
    columns, (left, bottom) = min(columns, count), (0.7, 0.45)
    gap_x, gap_y = (0, 0.1) if shared else (left, bottom)
    rows, width = math.ceil(count / columns), (WIDTH - left + gap_x) / max(columns, 2)
    figure = Figure((WIDTH, rows * height + top + 0.2 + bottom - gap_y))
    corners = [
        (left + i % columns * width, 0.2 + bottom + (rows - 1 - i // columns) * height) for i in range(count)
    ]
    return figure, [place(figure, x, y, width - gap_x - 0.15, height - gap_y - 0.35) for x, y in corners]


def legend(figure: Figure, entries: list[tuple[str, str, str, Any]], columns: int = 5) -> None:
    """Each entry is a label, a colour, a marker and a line style."""
    handles = [
        Line2D([], [], color=colour, marker=mark, linestyle=line, ms=5) for _, colour, mark, line in entries
    ]
    figure.legend(handles, [entry[0] for entry in entries], loc="upper left", ncols=columns)


def score_axis(axis: Axis, metric: str = "accuracy") -> None:
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(_percent if METRICS[metric].format.endswith("%") else "{x:.4g}")


def _percent(share: float, _: float) -> str:
    """A tick's label. The margin around a perfect score gets none, as if more were possible."""
    return f"{share * 100:.4g}%" if 0 <= round(share, 9) <= 1 else ""


def clipped(text: str, length: int) -> str:
    """`text` on one line of that length, cut in the middle, since long names tend to differ at their ends."""
    text = one_line(text)
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


def label_room(labels: list[str], size: float) -> float:
    """Inches that the longest label needs, near enough."""
    return 0.2 + max(sum(map(_ems, text)) for text in labels) * size / 72


def _ems(letter: str) -> float:
    if unicodedata.east_asian_width(letter) == "W":
        return 1
    return 0.75 if letter.isupper() or letter in "mw" else 0.48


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

"""The figures that are sheets of leaves."""

import math
import re
import textwrap

import numpy as np
from matplotlib.figure import Figure

from orchestrator.ledger.standings import Standing
from orchestrator.report.chart import DPI, GREY, WIDTH, Chart, clipped
from orchestrator.report.classes import Mistake
from orchestrator.report.evidence import Evidence
from orchestrator.report.pictures import DRAWS, SIZE, Album

Tile = tuple[np.ndarray | None, list[str]]
LINE_LENGTH = 28
LINE_INCHES = 0.14


def mistake_chart(evidence: Evidence, album: Album, arm: Standing, mistakes: list[Mistake]) -> Chart:
    tiles = [
        (
            album.leaf(each.row),
            [f"label: {each.label}", f"said: {each.predicted}", f"{each.confidence:.1%} sure"],
        )
        for each in mistakes
    ]
    note = f"By its saved model (trial {arm.complete[0].id}), one for each group. Some may be wrong labels."
    return Chart("mistakes", f"The most confident mistakes, {arm.arm.name}", note, _sheet([tiles], evidence))


def sample_chart(evidence: Evidence, album: Album) -> Chart:
    blocks: list[list[Tile]] = [
        [(picture, [f"preprocess: {name}"]) for name, picture in album.preprocessed()]
    ]
    for name, draws in album.augmented():
        blocks.append([(draw, [] if index else [f"augment: {name}"]) for index, draw in enumerate(draws)])
    note = (
        f"The training image {evidence.images.paths[album.sample]}. Each augmentation is drawn {DRAWS} times."
    )
    if any(picture is None for block in blocks for picture, _ in block):
        note += " A missing picture needs the image to be where it was, and your own preprocessing needs --trust-code."
    return Chart("leaf", "A leaf under each preprocessing and augmentation", note, _sheet(blocks, evidence))


def _sheet(blocks: list[list[Tile]], evidence: Evidence) -> Figure:
    """Each block starts a new row."""
    rows = [block[start : start + DRAWS] for block in blocks for start in range(0, len(block), DRAWS)]
    captions = [[_wrapped(lines) for _, lines in row] for row in rows]
    side = SIZE / DPI
    heights = [side + 0.15 + LINE_INCHES * max(map(len, row)) for row in captions]
    credit = textwrap.wrap(clipped(evidence.study.data.credit, 600), 170)
    top = sum(heights) + 0.25 + 0.11 * len(credit)
    figure = Figure((WIDTH, math.ceil((top + 0.08) * 10) / 10))
    figure.suppressComposite = True  # The PDF holds each leaf, and not one picture of the whole sheet.
    inches = figure.dpi_scale_trans
    figure.text(0.08, 0.2, "\n".join(credit), size=7.5, color="#555555", transform=inches)
    for row, texts, height in zip(rows, captions, heights, strict=True):
        for column, ((picture, _), lines) in enumerate(zip(row, texts, strict=True)):
            left = 0.08 + column * (WIDTH - 0.08) / DRAWS
            if picture is None:
                figure.text(left, top - side / 2, "(no picture)", color=GREY, transform=inches)
            else:
                figure.figimage(picture, round(left * DPI), round((top - side) * DPI))
            figure.text(
                left, top - side - 0.05, "\n".join(lines), size=8, va="top", linespacing=1.2, transform=inches
            )
        top -= height
    return figure


def _wrapped(lines: list[str]) -> list[str]:
    """Class names often have underscores for spaces, so a line may break after those too."""
    spaced = [re.sub("_+", "\\g<0>\t", clipped(line, 3 * LINE_LENGTH)) for line in lines]
    wrapper = textwrap.TextWrapper(LINE_LENGTH, expand_tabs=False, replace_whitespace=False)
    return [part.replace("\t", "") for line in spaced for part in wrapper.wrap(line)]

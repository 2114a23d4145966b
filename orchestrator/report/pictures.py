"""The figures that are sheets of leaves, and the store that keeps each picture after the data has gone."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from orchestrator.cache import cached
from orchestrator.data.images import load_image
from orchestrator.errors import UserError
from orchestrator.files import remove, replacing
from orchestrator.hashing import key_of
from orchestrator.ledger.standings import Standing
from orchestrator.report.chart import DPI, GREY, WIDTH, Chart, clipped
from orchestrator.report.class_tables import Mistake
from orchestrator.report.evidence import Evidence
from orchestrator.study.code import CodeRef
from orchestrator.study.recipe import PREPROCESSORS, Augmentation, Recipe, shown
from orchestrator.study.writer import as_mapping

SIZE = 192
DRAWS = 6


class PictureStore:
    """Makes each picture once and keeps it in `pictures/`. One that is not kept and cannot be made now is None."""

    def __init__(self, evidence: Evidence, trust_code: bool) -> None:
        self.evidence, self.trust_code = evidence, trust_code
        self.folder = evidence.study.folder / "pictures"
        self.lacking = False
        self._used: set[Path] = set()
        self.sample = next(iter(evidence.folds.values()))[0].names().index("train")

    def leaf(self, row: int) -> np.ndarray | None:
        return self._kept(("leaf", row), lambda: load_image(self.evidence.images.files[row], SIZE))

    def preprocessed(self) -> Iterator[tuple[str, np.ndarray | None]]:
        leaf, study = self.leaf(self.sample), self.evidence.study
        yield "color", leaf
        # The study's own settings name the folder's copy of a user's function, where the arms name the original.
        names = [name for name in self._in_use("preprocess") if name in PREPROCESSORS and name != "color"]
        for name in dict.fromkeys([*names, *_users_functions(as_mapping(study.settings))]):
            yield Path(name).name, self._kept(("preprocess", self.sample, name), self._preprocess, leaf, name)

    def augmented(self) -> Iterator[tuple[str, list[np.ndarray | None]]]:
        leaf = self.leaf(self.sample)
        for value in self._in_use("augment"):
            if (ranges := Recipe(augment=value).augmentation) != Augmentation():
                strip = self._kept(("augment", self.sample, ranges.model_dump()), _augment, leaf, ranges)
                yield shown(value), [None] if strip is None else [*np.split(strip, DRAWS)]

    def discard_unused(self) -> None:
        for file in set(self.folder.glob("[0-9a-f]" * 16 + ".png")) - self._used:
            remove(file)

    def _in_use(self, setting: str) -> list[Any]:
        values = [
            v for arm in self.evidence.study.arms for v in arm.search.get(setting) or [arm.fixed[setting]]
        ]
        return list({key_of(value): value for value in values}.values())

    def _preprocess(self, leaf: np.ndarray, name: str) -> np.ndarray | None:
        from orchestrator.data.preprocess import preprocessor

        if name in PREPROCESSORS:
            return preprocessor(name)(leaf)
        return preprocessor(str(self.evidence.study.folder / name))(leaf) if self.trust_code else None

    def _kept(
        self, what: tuple[Any, ...], make: Callable[..., np.ndarray | None], *inputs: Any
    ) -> np.ndarray | None:
        file = self.folder / f"{key_of(self.evidence.study.data.fingerprint, what)}.png"
        self._used.add(file)
        if file.exists():
            return np.asarray(Image.open(file))
        try:
            picture = None if any(each is None for each in inputs) else make(*inputs)
        except UserError:  # The image has gone, or the user's function will not take it.
            picture = None
        if picture is None:
            self.lacking = True
        else:
            with replacing(file) as scratch:
                Image.fromarray(picture).save(scratch, compress_level=1)
        return picture


def _users_functions(settings: Any) -> Iterator[str]:
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _users_functions(value)
    elif isinstance(settings, str) and settings.startswith("code/") and CodeRef.parse(settings):
        yield settings


def _augment(leaf: np.ndarray, ranges: Augmentation) -> np.ndarray:
    """The draws, one above the other. Cached, so that only the first study of these images imports torch."""

    def paint(path: Path) -> None:
        import torch

        from orchestrator.training.augment import as_input, augment, draw

        batch = augment(
            as_input(torch.from_numpy(np.stack([leaf] * DRAWS))),
            ranges,
            draw(np.random.default_rng(0), DRAWS),
        )
        path.write_bytes(batch.permute(0, 2, 3, 1).mul(255).round().byte().numpy().tobytes())

    entry = cached("pictures", key_of(leaf.tobytes().hex(), ranges.model_dump(), DRAWS) + ".rgb", paint)
    return np.fromfile(entry, np.uint8).reshape(-1, SIZE, 3)


Tile = tuple[np.ndarray | None, list[str]]
LINE_LENGTH = 28
LINE_INCHES = 0.14


def mistake_chart(
    evidence: Evidence, pictures: PictureStore, arm: Standing, mistakes: list[Mistake]
) -> Chart:
    tiles = [
        (
            pictures.leaf(each.row),
            [f"label: {each.label}", f"said: {each.predicted}", f"{each.confidence:.1%} sure"],
        )
        for each in mistakes
    ]
    assert arm.model
    note = f"By its saved model (trial {arm.model.id}), one for each group. Some may be wrong labels."
    return Chart("mistakes", f"The most confident mistakes, {arm.arm.name}", note, _sheet([tiles], evidence))


def sample_chart(evidence: Evidence, pictures: PictureStore) -> Chart:
    blocks: list[list[Tile]] = [
        [(picture, [f"preprocess: {name}"]) for name, picture in pictures.preprocessed()]
    ]
    for name, draws in pictures.augmented():
        blocks.append([(draw, [] if index else [f"augment: {name}"]) for index, draw in enumerate(draws)])
    note = f"The training image {evidence.images.paths[pictures.sample]}. Each augmentation is drawn {DRAWS} times."
    if any(picture is None for block in blocks for picture, _ in block):
        note += " A missing picture needs the image to be where it was, and your own preprocessing needs --trust-code."
    return Chart("leaf", "A leaf under each preprocessing and augmentation", note, _sheet(blocks, evidence))


def _sheet(blocks: list[list[Tile]], evidence: Evidence) -> Figure:
    """Pictures with captions, in which each block starts a new row."""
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

"""A saved model as one ONNX file, kept only if ONNX Runtime gives the same answers as torch."""

import json
import logging
import os
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from shutil import copyfile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import UserError
from orchestrator.files import replacing
from orchestrator.inference.graph_preprocess import OPERATIONS, in_graph
from orchestrator.inference.locate import Labelled
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.saved import SavedModel
from orchestrator.ledger.card_text import SMOKE_WARNING

if TYPE_CHECKING:
    from orchestrator.inference.int8 import Comparison

INPUT, OUTPUTS = "images", ["probabilities", "logits", "familiar"]
TOLERANCE = 1e-3
"""Of a logit, as a share of the largest one."""
SIGNATURE = {"classes", "image_size", "resize", "temperature", "arm"}
"""The metadata by which an earlier export is known."""


class Exported(NamedTuple):
    difference: float
    """The largest between a probability from the float file and one from torch."""
    int8: Comparison | None


class _Graph(nn.Module):
    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self.predictor = Predictor(saved).to(memory_format=torch.contiguous_format)
        self.preprocess, self.outputs = saved.recipe.preprocess, OUTPUTS[: 2 + saved.card.knows_familiar]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        probabilities, logits, novelty = self.predictor(in_graph(self.preprocess, images))
        return (probabilities, logits, novelty <= 1)[: len(self.outputs)]


def check_target(file: Path) -> None:
    """Refuse, before anything slow, an export that could not be written or would replace a file of the user's."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"Exporting needs the onnx extra. Add it with: pip install {' '.join(missing)}")
    if file.suffix.lower() != ".onnx" or os.path.isdir(file):  # noqa: PTH112 - Path's can raise
        raise UserError(f"--onnx takes the name of a file that ends in .onnx, and {file} is not one.")
    if os.path.lexists(file) and not _is_export(file):
        raise UserError(
            f"{file} exists, and is not a model that orchestrate exported. Give --onnx another name."
        )


def export_onnx(saved: SavedModel, file: Path, int8_on: tuple[Labelled, Labelled] | None = None) -> Exported:
    """`int8_on` holds training images to calibrate an int8 file on, and validation images to check it on."""
    check_target(file)
    from orchestrator.inference.int8 import write_int8

    graph = _Graph(saved).eval()
    try:
        with replacing(file) as scratch, tempfile.TemporaryDirectory(prefix="orchestrate-") as temporary:
            scratch.touch()  # An unwritable place shows before the slow part.
            floats, integers = Path(temporary, "float.onnx"), Path(temporary, "int8.onnx")
            _write(graph, saved, floats)
            found = Exported(
                _checked(graph, saved, floats), int8_on and write_int8(floats, integers, *int8_on)
            )
            copyfile(integers if int8_on else floats, scratch)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give --onnx another place.") from None
    return found


def left_to_app(saved: SavedModel) -> str:
    """The preprocessing that the graph does not hold. `color` is none."""
    return "color" if saved.recipe.preprocess in OPERATIONS else saved.recipe.preprocess


def metadata(saved: SavedModel) -> dict[str, str]:
    return {
        "classes": json.dumps(saved.card.classes),
        "image_size": str(saved.size),
        "resize": "the whole upright photo, squashed to a square, bilinear with antialiasing",
        "preprocess": left_to_app(saved),
        "trained_with_preprocess": saved.recipe.preprocess,
        "input": "float32, batch x 3 x image_size x image_size, sRGB from 0 to 1; normalised in the graph",
        "temperature": str(saved.card.temperature),
        "model": saved.recipe.model,
        "arm": saved.card.arm,
        "data": saved.card.data,
    } | ({"warning": SMOKE_WARNING} if saved.card.smoke else {})


def _is_export(file: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return {entry.key for entry in onnx.load(file, load_external_data=False).metadata_props} >= SIGNATURE
    except OSError, DecodeError:
        return False


def _write(graph: _Graph, saved: SavedModel, file: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (_samples(2, saved.size),),
                input_names=[INPUT],
                output_names=graph.outputs,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot export {saved.recipe.model} to ONNX ({cause}).") from None
    assert program
    written = program.model.graph
    parts: list[Any] = [written, *written.all_nodes(), *written.initializers.values()]
    for part in parts:
        part.metadata_props.clear()  # Notes for debugging, with the paths of this machine.
    program.model.metadata_props.update(metadata(saved))
    program.save(file, external_data=False)


def _checked(graph: _Graph, saved: SavedModel, file: Path) -> float:
    from orchestrator.inference.int8 import open_session

    session, worst = open_session(file), 0.0
    for images in (_samples(1, saved.size), _samples(5, saved.size)):
        probabilities, logits, *_ = (output.numpy() for output in graph(images))
        found = session.run(None, {INPUT: images.numpy()})
        # Logits are compared, because probabilities near 0 and 1 would hide a difference.
        if not np.abs(found[1] - logits).max() <= TOLERANCE * max(np.abs(logits).max(), 1):
            raise UserError(
                f"Under ONNX Runtime, {saved.recipe.model} gives other answers than under torch, so no file "
                "was written. Export another arm with --arm."
            )
        worst = max(worst, float(np.abs(found[0] - probabilities).max()))
    return worst


def _samples(count: int, size: int) -> Tensor:
    """Smooth patches of colour, which stir a network more as photos do than noise would."""
    patches = torch.rand(count, 3, 12, 12, generator=torch.Generator().manual_seed(count))
    return (nn.functional.interpolate(patches, size, mode="bilinear") * 255).round() / 255

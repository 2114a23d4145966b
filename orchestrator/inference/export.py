"""A saved model as one ONNX file, kept only if ONNX Runtime gives the same answers as torch."""

import json
import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import UserError
from orchestrator.files import replacing
from orchestrator.inference.saved import SavedModel

INPUT, OUTPUTS = "images", ["probabilities", "logits"]
TOLERANCE = 1e-3
"""Of a logit, as a share of the largest one."""


class _Calibrated(nn.Module):
    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self.network = saved.network().to(memory_format=torch.contiguous_format)
        self.temperature = saved.card.temperature

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images)
        return (logits / self.temperature).softmax(1), logits


def export_onnx(saved: SavedModel, file: Path) -> float:
    """Returns the largest difference between a probability from the file and one from torch."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"Exporting needs the onnx extra. Add it with: pip install {' '.join(missing)}")
    if file.suffix.lower() != ".onnx" or os.path.isdir(file):  # noqa: PTH112 - Path's can raise
        raise UserError(f"--onnx takes the name of a file that ends in .onnx, and {file} is not one.")
    network = _Calibrated(saved).eval()
    try:
        with replacing(file) as scratch:
            scratch.touch()  # An unwritable place shows before the slow part.
            _write(network, saved, scratch)
            return _checked(network, saved, scratch)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give --onnx another place.") from None


def metadata(saved: SavedModel) -> dict[str, str]:
    return {
        "classes": json.dumps(saved.card.classes),
        "image_size": str(saved.size),
        "resize": "the whole upright photo, squashed to a square, bilinear with antialiasing",
        "preprocess": saved.recipe.preprocess,
        "input": "float32, batch x 3 x image_size x image_size, sRGB from 0 to 1; normalised in the graph",
        "temperature": str(saved.card.temperature),
        "model": saved.recipe.model,
        "arm": saved.card.arm,
        "data": saved.card.data,
    }


def _write(network: nn.Module, saved: SavedModel, file: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                (_samples(2, saved.size),),
                input_names=[INPUT],
                output_names=OUTPUTS,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot export {saved.recipe.model} to ONNX ({cause}).") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    program.model.metadata_props.update(metadata(saved))
    program.save(file, external_data=False)


def _checked(network: nn.Module, saved: SavedModel, file: Path) -> float:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    worst = 0.0
    for images in (_samples(1, saved.size), _samples(5, saved.size)):
        probabilities, logits = (output.numpy() for output in network(images))
        found = session.run(OUTPUTS, {INPUT: images.numpy()})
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
    return nn.functional.interpolate(patches, size, mode="bilinear")

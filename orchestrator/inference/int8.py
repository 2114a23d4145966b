"""An ONNX model in 8-bit integers, and what that costs on real photos."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.helper import make_node
from onnxruntime import quantization

from orchestrator.data.parallel import in_parallel
from orchestrator.errors import UserError
from orchestrator.inference.locate import Labelled

MOST_LOST = 0.01
TIMED_PHOTOS = 9
FEWEST_INPUTS = 32
"""Weights with fewer for each output, as in depthwise layers, stay floats: they take little room and round badly."""


@dataclass(frozen=True)
class Measured:
    """One ONNX file on labelled photos."""

    size: int
    seconds: float
    """For one photo on one core."""
    probabilities: np.ndarray
    familiar: np.ndarray
    accuracy: float


@dataclass(frozen=True)
class Comparison:
    quantised: str
    before: Measured
    after: Measured

    @property
    def lost(self) -> float:
        return round(self.before.accuracy - self.after.accuracy, 9)

    @property
    def same_label(self) -> float:
        return float(np.mean(self.before.probabilities.argmax(1) == self.after.probabilities.argmax(1)))

    @property
    def same_familiar(self) -> float:
        return float(np.mean(self.before.familiar == self.after.familiar))

    @property
    def moved(self) -> float:
        """The mean probability that changes class. It shows damage that accuracy on easy photos would hide."""
        return float(np.abs(self.before.probabilities - self.after.probabilities).sum(1).mean() / 2)

    def table(self) -> str:
        rows = [
            f"{name:<8}{file.size / 1e6:>8.1f} MB{file.seconds * 1e3:>8.1f} ms{file.accuracy:>11.1%}"
            for name, file in (("float32", self.before), ("int8", self.after))
        ]
        agreement = (
            f"They agree on the label of {self.same_label:.1%} of {len(self.before.familiar):,} validation images, "
            f"and on whether {self.same_familiar:.1%} are familiar. Latency is for one photo on one core here."
        )
        return "\n".join([f"{'size':>19}{'latency':>11}{'accuracy':>11}", *rows, agreement])


def write_int8(source: Path, target: Path, training: Labelled, validation: Labelled) -> Comparison:
    """Integer activations run faster, but many networks cannot bear them. Those get integer weights only."""
    before = measured(source, validation)
    _quantise_convolutions(source, target, training.pixels)
    _quantise_weights(target, target)
    found = Comparison("weights and activations", before, measured(target, validation))
    if max(found.lost, found.moved, 1 - found.same_familiar) > MOST_LOST:
        _quantise_weights(source, target)
        found = Comparison("weights", before, measured(target, validation))
    if found.lost > MOST_LOST:
        raise UserError(
            f"In int8, accuracy on {len(validation.labels):,} validation images falls from {before.accuracy:.1%} to "
            f"{found.after.accuracy:.1%}, so no file was written. Export without --int8, or another arm with --arm."
        )
    return found


def open_session(file: Path) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def measured(file: Path, photos: Labelled) -> Measured:
    run = partial(open_session(file).run, None)
    outputs = list(in_parallel(lambda photo: run(_feed(photo)), list(photos.pixels)))
    seconds = [timeit(partial(run, _feed(photo)), number=1) for photo in photos.pixels[:TIMED_PHOTOS]]
    probabilities, _, *familiar = map(np.concatenate, zip(*outputs, strict=True))
    accuracy = float(np.mean(probabilities.argmax(1) == photos.labels))
    passed = familiar[0] if familiar else np.ones(len(probabilities), bool)
    return Measured(file.stat().st_size, float(np.median(seconds)), probabilities, passed, accuracy)


def _feed(photo: np.ndarray) -> dict[str, np.ndarray]:
    return {"images": photo.transpose(2, 0, 1)[None] / np.float32(255)}


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, pixels: np.ndarray) -> None:
        self._feeds = map(_feed, pixels)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def _quantise_convolutions(source: Path, target: Path, pixels: np.ndarray) -> None:
    logging.disable(logging.WARNING)  # It logs advice on every call, through the root logger.
    try:
        quantization.quantize_static(
            source,
            target,
            _Calibration(pixels),
            op_types_to_quantize=["Conv", "Relu", "Clip"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(logging.NOTSET)


def _quantise_weights(source: Path, target: Path) -> None:
    """Store the float weights of convolutions and matrix products as int8, with a scale for each output."""
    model = onnx.load(source)
    graph, stored = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]:
        if not (tensor := stored.pop(node.input[1], None)) or len(tensor.dims) < 2:
            continue
        if ".familiarity." in tensor.name:  # Novelty is a small difference of two large sums.
            continue
        transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        axis = 0 if node.op_type == "Conv" or transposed else len(tensor.dims) - 1
        weights, name = numpy_helper.to_array(tensor), tensor.name
        if weights.size < FEWEST_INPUTS * weights.shape[axis]:
            continue
        others = tuple(other for other in range(weights.ndim) if other != axis)
        scale = np.abs(weights).max(others, keepdims=True).clip(min=1e-20) / 127
        tensor.CopyFrom(numpy_helper.from_array((weights / scale).round().astype(np.int8), f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        # A runtime works these out once, as it loads the file. It would run a DequantizeLinear for every photo.
        graph.node.insert(0, make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]))
        graph.node.insert(
            0, make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=onnx.TensorProto.FLOAT)
        )
    onnx.save(model, target)

"""Replay the training step as a CUDA graph, and compile it where that pays, if it agrees with the eager step."""

import gc
import logging
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.training.step import Forward, Step, generator_of

log = logging.getLogger(__name__)

# Recording and checking a graph runs the step several times over, which fewer steps would not repay.
FEWEST_STEPS = 12
CHECKED_STEPS = 2
# Of the size of an eager step's change. Rounding differs, while a step that is missed or doubled is off by 1.
TOLERANCE = 0.5
LOSS_TOLERANCE = 0.05
# Compiling can take minutes and saves only part of each step, so it needs this much replaying to repay it.
COMPILE_AFTER_SECONDS = 600.0
# Other code may choose its path in Python, which a graph would fix unnoticed.
KNOWN_LAYERS = ("torch.", "timm.", "torchvision.", "orchestrator.training.")

Replay = Callable[..., Tensor]

_planned_seconds: dict[tuple[Any, ...], float] = {}
"""The replaying that this worker's trials have set out to do, by what a compiled network depends on."""


class _Rejected(Exception):
    pass


@dataclass
class _Graph:
    replay: Replay
    compiled: bool
    checks_left: int = CHECKED_STEPS
    seconds: float = math.inf


class GraphedStep:
    """Takes a trial's steps by the fastest way that has proved right, with one graph for each size of batch.

    While a graph is being checked, training goes on from the eager result. So a wrong one leaves no trace.
    """

    def __init__(self, step: Step, planned: Mapping[int, int], deadline: float | None = None) -> None:
        """`planned` is the number of steps to come, by batch size."""
        self.step, self.planned, self.deadline = step, planned, deadline or math.inf
        self.enabled = can_capture(step)
        self.taken: Counter[int] = Counter()
        self.trusted: dict[int, _Graph] = {}
        self.candidates: dict[int, _Graph] = {}
        self.to_compile: set[int] = set()

    def __call__(self, size: int, *tensors: Tensor) -> Tensor:
        """Takes one step. What it returns is valid until the next."""
        # The first is eager, so that the libraries choose their kernels and make their state.
        first_graph = self.taken[size] == 1 and self.planned[size] >= FEWEST_STEPS
        if self.enabled and (first_graph or size in self.to_compile or size in self.candidates):
            totals = self._checked(size, tensors)
        elif size in self.trusted:
            totals = self.trusted[size].replay(*tensors)
        else:
            totals = self.step(self.step.parallel, size, *tensors)
        self.taken[size] += 1
        return totals

    def release(self) -> bool:
        """Frees the graphs' memory and goes on eagerly. Says whether there was any to free."""
        held = bool(self.trusted or self.candidates or (self.enabled and self.taken))
        self.enabled, self.trusted, self.candidates = False, {}, {}
        return held

    def _checked(self, size: int, tensors: tuple[Tensor, ...]) -> Tensor:
        """Takes the step eagerly, and then from the same state by the candidate, which it records if need be."""
        before, after = _Snapshot(self.step), _Snapshot(self.step)
        expected = self.step(self.step.network, size, *tensors)
        after.save()
        compiled = size in self.trusted  # Only a compiled graph can follow one that is trusted.
        try:
            graph = self.candidates.pop(size, None) or self._record(size, tensors, compiled)
            before.restore()
            _synchronize(expected)
            started = time.perf_counter()
            totals = graph.replay(*tensors)
            _synchronize(totals)
            graph.seconds = min(graph.seconds, time.perf_counter() - started)
            errors = after.errors(before)
            log.debug("Batch %d, compiled %s: %.2f ms, %s", size, compiled, graph.seconds * 1e3, errors)
            off = [kind for kind, error in errors.items() if not error <= TOLERANCE]
            if off or not (totals - expected).norm() <= LOSS_TOLERANCE * expected.norm():
                raise _Rejected(f"it differs from the eager step in {', '.join(off) or 'the loss'}")
            self._passed(size, graph)
        # Recording and compiling fail in many ways, and the eager step has worked.
        except Exception as error:
            # As text: a log record that held the error would hold the step's activations too.
            log.info("A faster step is not used for batches of %d: %s", size, str(error))
            if compiled:
                _planned_seconds[self._compiled_for(size)] = -math.inf  # Later trials need not try.
        after.restore()
        return expected

    def _record(self, size: int, tensors: tuple[Tensor, ...], compiled: bool) -> _Graph:
        self.to_compile.discard(size)
        run = partial(self.step, _compiled(self.step.network) if compiled else self.step.network, size)
        # Each kind of network is a recompilation of one `forward`, and torch gives up after eight.
        with torch._dynamo.config.patch(recompile_limit=256):
            if compiled:
                run(*tensors)
            others = [graph.replay for graph in (*self.trusted.values(), *self.candidates.values())]
            return _Graph(capture(run, tensors, others), compiled)

    def _passed(self, size: int, graph: _Graph) -> None:
        graph.checks_left -= 1
        if graph.checks_left:
            self.candidates[size] = graph
            return
        if graph.compiled and graph.seconds > self.trusted[size].seconds:
            raise _Rejected("compiling made it no faster")
        self.trusted[size] = graph
        if not graph.compiled and self._compiling_pays(size, graph.seconds):
            self.to_compile.add(size)

    def _compiling_pays(self, size: int, seconds: float) -> bool:
        """Whether this worker does enough such steps. Its later trials reuse what torch has compiled."""
        if not hasattr(self.step.network, "backbone"):
            return False
        key = self._compiled_for(size)
        _planned_seconds[key] = _planned_seconds.get(key, 0) + seconds * self.planned[size]
        return min(_planned_seconds[key], self.deadline - time.time()) > COMPILE_AFTER_SECONDS

    def _compiled_for(self, size: int) -> tuple[Any, ...]:
        step, recipe = self.step, self.step.recipe
        network = recipe.model, recipe.head, recipe.separable, recipe.image_size, step.half
        return (
            *network,
            repr(recipe.arguments("model")),
            recipe.drop_path,
            size,
            min(size, step.micro_batch),
        )


def can_capture(step: Step) -> bool:
    known = all(type(layer).__module__.startswith(KNOWN_LAYERS) for layer in step.network.modules())
    known = known and "loss" not in step.recipe.code
    allowed = os.environ.get("ORCHESTRATE_CUDA_GRAPHS") != "0"
    return allowed and known and step.ranks.size == 1 and has_graphs(step.device)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _compiled(network: Any) -> Forward:
    """The network with its backbone compiled. The head is left out, since its dropout differs between trials."""
    backbone = torch.compile(network.backbone, dynamic=False, options={"fallback_random": True})
    return lambda images: network.head(backbone(images))


class _CudaGraph:
    """Records `run` on copies of `tensors`, after one run to warm up. Calling it replays that on new values."""

    def __init__(self, run: Replay, tensors: tuple[Tensor, ...], others: list[Any]) -> None:
        """`others` are graphs whose memory this one shares. They never run at the same time."""
        self.inputs, self.graph = [tensor.clone() for tensor in tensors], torch.cuda.CUDAGraph()
        with _recording_stream():
            with _refusing_to_wait():
                run(*self.inputs)
            torch.cuda.empty_cache()
            self.graph.capture_begin(others[0].graph.pool() if others else None, "thread_local")
            try:
                self.output = run(*self.inputs)
            finally:
                self.graph.capture_end()

    def __call__(self, *tensors: Tensor) -> Tensor:
        for mine, given in zip(self.inputs, tensors, strict=True):
            mine.copy_(given)
        self.graph.replay()
        return self.output


capture: Callable[[Replay, tuple[Tensor, ...], list[Any]], Replay] = _CudaGraph
_side_stream = cache(torch.cuda.Stream)


@contextmanager
def _recording_stream() -> Iterator[None]:
    """Moves work to a stream that can be recorded. The collector pauses, since freeing a graph would spoil that."""
    collecting = gc.isenabled()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    gc.disable()
    try:
        with torch.cuda.stream(_side_stream()):
            yield
    finally:
        if collecting:
            gc.enable()
        torch.cuda.synchronize()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raises where the host would wait for the GPU. During a recording, that would be a CUDA error."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _synchronize(tensor: Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize()


class _Snapshot:
    """A copy of all that a step changes, the random generator included."""

    def __init__(self, step: Step) -> None:
        self.live = step.state()
        self.copies = {kind: [torch.empty_like(each) for each in live] for kind, live in self.live.items()}
        self.generator = generator_of(step.device)
        self.save()

    def save(self) -> None:
        self.random_state = self.generator.get_state()
        for kind, live in self.live.items():
            torch._foreach_copy_(self.copies[kind], live)

    def restore(self) -> None:
        self.generator.set_state(self.random_state)
        for kind, live in self.live.items():
            torch._foreach_copy_(live, self.copies[kind])

    def errors(self, before: "_Snapshot") -> dict[str, float]:
        """How far each kind of live tensor is from this copy, as a share of how far this is from `before`."""
        return {
            kind: _distance(self.live[kind], copies) / max(_distance(before.copies[kind], copies), 1e-30)
            for kind, copies in self.copies.items()
        }


def _distance(these: list[Tensor], those: list[Tensor]) -> float:
    differences = [difference.float() for difference in torch._foreach_sub(these, those)]
    return nn.utils.get_total_norm(differences).item()

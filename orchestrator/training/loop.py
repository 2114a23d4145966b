"""The one training loop. It yields; the caller logs, saves and stops."""

import copy
import gc
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.hashing import seed_of
from orchestrator.metrics import SELECTING, Predictions, scores, standard_error
from orchestrator.training import checkpoint, precision, regularisers
from orchestrator.training.augment import draw
from orchestrator.training.distributed import SINGLE_RANK, DistributedContext, accumulating
from orchestrator.training.folding import fold_batch_norms
from orchestrator.training.graphs import GraphedStep
from orchestrator.training.inputs import Inputs, chunks, evict_pixels, upload
from orchestrator.training.job import Epoch, Job, best_epoch
from orchestrator.training.optimizers import Average, Schedule, parameter_groups
from orchestrator.training.step import Step, generator_of

# Far above anything that a learning network reaches. Normalisation can keep a wrecked one finite.
DIVERGED = 1e3
# Folding the batch norms costs about as much as it saves on this many pixels.
WORTH_FOLDING = 32 * 224**2
# A CPU scores batches of about this many pixels: more would leave its cache, and fewer would add calls.
CPU_SCORING_PIXELS = 8 * 224**2
# Without gradients a GPU has room for this many micro-batches at once, and needs them to be kept busy.
GPU_SCORING_FACTOR = 8


class Diverged(Exception):
    pass


class Trainer:
    def __init__(
        self,
        job: Job,
        network: nn.Module,
        head: nn.Module,
        inputs: Inputs,
        device: torch.device,
        ranks: DistributedContext = SINGLE_RANK,
    ) -> None:
        """`network` maps `inputs` to logits. It ends in `head`, or is `head`."""
        self.job, self.recipe, self.inputs, self.device, self.ranks = job, job.recipe, inputs, device, ranks
        self.network, self.head = network.to(device), head
        self.step = Step(job, network, head, inputs, device, ranks)
        self.batch_sizes = Counter(map(len, chunks(job.train, job.recipe.batch_size)))
        self.schedule = Schedule(
            job.recipe, self.step.optimizer, self.batch_sizes.total() * job.recipe.epochs
        )
        self.average = Average(network) if job.recipe.average else None
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] = {}
        self.best_logits = torch.empty(0)
        self.lowered_micro_batch: int | None = None
        self._use_micro_batch(job.recipe.micro_batch)

    @property
    def best(self) -> Epoch:
        return best_epoch(self.history, self.job.metric)

    @property
    def finished(self) -> bool:
        done, patience = len(self.history), self.recipe.patience
        return done == self.recipe.epochs or bool(done and patience and done - self.best.epoch >= patience)

    def run(self) -> Iterator[int | Epoch]:
        """Yields the number of images after each batch, and a record after each epoch."""
        if self.ranks.size > 1:
            self._agree_on_micro_batch()
        while not self.finished:
            # Each epoch is seeded afresh, so a checkpoint needs no generator's state.
            seed = seed_of(self.job.seed, len(self.history))
            # `torch.manual_seed` would format a traceback for each absent device: slower than a small epoch.
            generator_of(self.device).manual_seed(seed + self.ranks.rank)
            started = self.ranks.now()
            trained = yield from self._train(np.random.default_rng(seed))
            yield self._validate(trained, started)

    def _train(self, random: np.random.Generator) -> Generator[int, None, dict[str, float]]:
        self.network.train()
        totals = torch.zeros(2, device=self.device)
        losses = [epoch.validation.get("loss", epoch.train_loss) for epoch in self.history]
        order = regularisers.epoch_rows(self.recipe, random, self.job.train, self.job.labels)
        batches = chunks(order, self.recipe.batch_size)
        for number, rows in enumerate(batches, start=len(self.history) * len(batches)):
            factor = self.schedule.apply(number, losses)
            step = partial(self._take_step, rows, self._draw(random, len(rows)))
            # A rank cannot take back the gradients that it has begun to exchange.
            totals += step() if self.ranks.size > 1 else _retried(step, self._make_room_to_train)
            if self.average:
                self.average.update(number)
            yield len(rows)
        loss, accuracy = (self.ranks.summed(totals) / len(self.job.train)).tolist()
        return {"train_loss": loss, "train_accuracy": accuracy, "lr": factor * self.recipe.lr}

    def _draw(self, random: np.random.Generator, images: int) -> list[np.ndarray]:
        """A row for each image: for its augmentation, and then for the regularisers if there are any."""
        draws = [draw(random, images)]
        if regularisers.in_use(self.recipe):
            # From a generator of their own, so that arms with and without them are augmented alike.
            draws.append(regularisers.draw_amounts(self.recipe, random.spawn(1)[0], images))
        return draws

    def _take_step(self, rows: np.ndarray, draws: list[np.ndarray]) -> Tensor:
        return self.graphed(len(rows), *self._fetch(rows, draws))

    def _fetch(self, rows: np.ndarray, draws: list[np.ndarray]) -> list[Tensor]:
        """The labels and inputs of this rank's share of a batch."""
        share, _ = self.ranks.batch_share(len(rows))
        labels = upload(self.job.labels[rows[share]], self.device)
        own, *amounts = (each[: len(rows)][share] for each in draws)
        return [
            labels,
            *self.inputs.fetch(rows[share], own),
            *(upload(each, self.device) for each in amounts),
        ]

    def _validate(self, trained: dict[str, float], started: float) -> Epoch:
        rows, number = self.job.validation, len(self.history) + 1
        judged = self.average.network if self.average else self.network
        may_be_kept = len(rows) > 0 or number == self.recipe.epochs
        with precision.mixed(self.device, self.step.half):
            self.ranks.align_statistics(judged)
            logits = self.logits(judged, rows)
        largest = max((weight.abs().max().item() for weight in self.head.parameters()), default=0)
        if not (trained["train_loss"] < DIVERGED and largest < DIVERGED and logits.isfinite().all()):
            raise Diverged(f"diverged in epoch {number} at lr {self.recipe.lr:g}; try a lower lr")
        now = self.ranks.now()
        truth = self.job.labels[rows]
        said = Predictions.from_logits(rows, truth, logits.numpy())
        found = scores(truth, said, SELECTING) if len(rows) else {}
        settles = len(rows) and self.recipe.settles
        margin = self.job.margin * standard_error(self.job.metric, truth, said) if settles else 0
        epoch = Epoch(
            epoch=number, validation=found, seconds=now - started, ended=now, margin=margin, **trained
        )
        self.history.append(epoch)
        if may_be_kept and self.best is epoch:
            self.best_weights = {name: value.clone() for name, value in judged.state_dict().items()}
            self.best_logits = logits
        return epoch

    @torch.no_grad()
    def logits(self, network: nn.Module, rows: np.ndarray) -> Tensor:
        """What `network` says of these rows, on the CPU. The ranks share the work."""
        share, logits = self.ranks.share(len(rows)), torch.zeros(len(rows), self.job.classes)
        network.eval()
        if len(rows[share]):
            logits[share] = _retried(partial(self._score, network, rows[share]), self._make_room_to_score)
        return self.ranks.summed(logits)

    def _score(self, network: nn.Module, rows: np.ndarray) -> Tensor:
        most, area = self.scoring_batch, self.recipe.image_size**2
        if self.step.images_on_cpu:
            most = min(most, max(CPU_SCORING_PIXELS // area, 2))
            if len(rows) * area >= WORTH_FOLDING:
                with precision.mixed(self.device, None):
                    network = fold_batch_norms(copy.deepcopy(network), self.recipe.image_size)
        return torch.cat([network(self.inputs.batch(part)) for part in chunks(rows, most)]).float().cpu()

    def _use_micro_batch(self, size: int) -> None:
        """Sets the micro-batch, and starts afresh all that depends on it."""
        self.step.micro_batch = size
        self.scoring_batch = size * (GPU_SCORING_FACTOR if self.device.type == "cuda" else 1)
        self.lowered_micro_batch = size if size < self.recipe.micro_batch else None
        epochs = self.recipe.epochs - len(self.history)
        planned = {batch: count * epochs for batch, count in self.batch_sizes.items()}
        self.graphed = GraphedStep(self.step, planned, self.job.deadline)

    def _make_room_to_train(self) -> bool:
        """Frees memory, if any can be. Halving the micro-batch comes last, since batch norm feels it."""
        if evict_pixels() or self.graphed.release():
            return True
        share, _ = self.ranks.batch_share(largest := max(self.batch_sizes))
        if (size := min(self.step.micro_batch, len(range(largest)[share]))) <= 2:
            return False
        self._use_micro_batch((size + 1) // 2)
        return True

    def _make_room_to_score(self) -> bool:
        if self.scoring_batch <= self.step.micro_batch and (evict_pixels() or self.graphed.release()):
            return True
        self.scoring_batch //= 2
        return self.scoring_batch >= 2

    def _agree_on_micro_batch(self) -> None:
        """Has each rank try a batch on its own, which changes nothing. All then take the smallest that fitted."""
        rows = self.job.train
        draws = self._draw(np.random.default_rng(0), max(self.batch_sizes))
        buffers = [buffer.clone() for buffer in self.network.buffers()]

        def attempt() -> None:
            try:
                with accumulating(self.step.parallel, more_to_come=True):
                    # The smaller batch can have the larger micro-batches, and later ones hold gradients too.
                    for size in (max(self.batch_sizes), min(self.batch_sizes)):
                        self.step.accumulate(self.step.parallel, size, *self._fetch(rows[:size], draws))
            finally:
                self.step.drop_gradients()

        self.network.train()
        _retried(attempt, self._make_room_to_train)
        for buffer, before in zip(self.network.buffers(), buffers, strict=True):
            buffer.copy_(before)
        self._use_micro_batch(self.ranks.least(self.step.micro_batch))

    def checkpoint(self) -> bytes:
        """All that `resume` needs, on any device. Valid between epochs."""
        state: checkpoint.State = {name: part.state_dict() for name, part in self._stateful().items()}
        state["optimizer"] = self._optimizer_state()
        state["history"] = [asdict(epoch) for epoch in self.history]
        state["best"] = self.best_weights, self.best_logits
        state["lowered_micro_batch"] = self.lowered_micro_batch
        return checkpoint.dumps(state)

    def resume(self, saved: bytes) -> None:
        old_groups = parameter_groups(self.recipe, self.network, self.head, undecayed=set())
        state = checkpoint.loads(saved, numbered=list(chain(*old_groups.values())))
        for name, part in self._stateful().items():
            if state[name]:  # A scaler that was not needed has no state, and the next GPU may need one.
                part.load_state_dict(state[name])
        live = self._optimizer_state()
        for name, held in state["optimizer"].items():
            for kind, tensor in live[name].items():
                tensor.copy_(held[kind])
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.best_weights, self.best_logits = state["best"]
        self._use_micro_batch(
            min(self.recipe.micro_batch, state["lowered_micro_batch"] or self.recipe.micro_batch)
        )

    def _optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        """The optimiser's tensors by parameter name, so that a checkpoint outlives a change in the groups."""
        held = self.step.optimizer.state
        return {name: held[weight] for name, weight in self.network.named_parameters() if weight in held}

    def _stateful(self) -> dict[str, Any]:
        parts = {"network": self.network, "scaler": self.step.scaler}
        return parts | ({"average": self.average.network} if self.average else {})


def _retried[T](work: Callable[[], T], make_room: Callable[[], bool]) -> T:
    """Does `work`, and again each time that the GPU's memory runs out, for as long as room can be made."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            if not make_room():
                raise
        gc.collect()  # Only here has the error let go of the activations.
        torch.cuda.empty_cache()

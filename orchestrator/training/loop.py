"""The one training loop. It yields; the caller logs, saves and stops."""

import copy
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.hashing import seed_of
from orchestrator.metrics import SELECTING, Predictions, scores
from orchestrator.training import precision
from orchestrator.training.augment import draw
from orchestrator.training.averaging import Average
from orchestrator.training.checkpoint import CHECKPOINT_VERSION, upgraded
from orchestrator.training.cpu_kernels import CpuKernels
from orchestrator.training.distributed import SINGLE_RANK, DistributedContext, accumulating
from orchestrator.training.folding import fold_batch_norms
from orchestrator.training.inputs import Images, Inputs, chunks, upload
from orchestrator.training.job import Epoch, Job
from orchestrator.training.optimizers import Schedule, optimizer_for

# Far above anything that a learning network reaches. Normalisation can keep a wrecked one finite.
DIVERGED = 1e3
# Folding the batch norms costs about as much as it saves on this many pixels.
WORTH_FOLDING = 32 * 224**2
# A CPU scores batches of about this many pixels: more would leave its cache, and fewer would add calls.
SCORED_AT_ONCE = 8 * 224**2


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
        self.job, self.recipe, self.inputs, self.device = job, job.recipe, inputs, device
        self.network, self.head = network.to(device), head
        self.ranks, self.parallel = ranks, ranks.parallel(self.network)
        self.piece = job.recipe.micro_batch
        self.batches = len(chunks(job.train, job.recipe.batch_size))
        self.optimizer = optimizer_for(job.recipe, network, head)
        self.schedule = Schedule(job.recipe, self.optimizer, self.batches * job.recipe.epochs)
        # A head on stored features is too small to gain from half precision or shortcuts.
        on_images = isinstance(inputs, Images)
        self.half = precision.half_type(device, job.recipe.precision) if on_images else None
        if ranks.summed(torch.tensor(int(self.half is torch.float16))):
            self.half = torch.float16  # Ranks on unlike cards must all scale their gradients, or none.
        self.images_on_cpu = on_images and device.type == "cpu"
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.half is torch.float16)
        self.average = Average(network) if job.recipe.average else None
        self.class_weights = _class_weights(job).to(device)
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] = {}
        self.best_logits = torch.empty(0)

    @property
    def best(self) -> Epoch:
        return max(self.history, key=lambda epoch: epoch.selection_key(self.job.metric))

    @property
    def finished(self) -> bool:
        done, patience = len(self.history), self.recipe.patience
        return done == self.recipe.epochs or bool(done and patience and done - self.best.epoch >= patience)

    def run(self) -> Iterator[int | Epoch]:
        """Yields the number of images after each batch, and a record after each epoch."""
        while not self.finished:
            # Each epoch is seeded afresh, so a checkpoint needs no generator's state.
            seed = seed_of(self.job.seed, len(self.history))
            torch.manual_seed(seed + self.ranks.rank)
            started, random = self.ranks.now(), np.random.default_rng(seed)
            trained = yield from self._train(random)
            yield self._validate(trained, random, started)

    def _train(self, random: np.random.Generator) -> Generator[int, None, dict[str, float]]:
        self.network.train()
        totals = torch.zeros(2, device=self.device)
        losses = [epoch.validation.get("loss", epoch.train_loss) for epoch in self.history]
        batches = chunks(random.permutation(self.job.train), self.recipe.batch_size)
        for step, batch in enumerate(batches, start=len(self.history) * self.batches):
            factor = self.schedule.apply(step, losses)
            totals += self._accumulate(batch, draw(random, len(batch)))
            self._step(step)
            yield len(batch)
        loss, accuracy = (self.ranks.summed(totals) / len(self.job.train)).tolist()
        return {"train_loss": loss, "train_accuracy": accuracy, "lr": factor * self.recipe.lr}

    def _accumulate(self, batch: np.ndarray, draws: np.ndarray) -> Tensor:
        """The gradients of the whole batch. Returns this rank's part of the summed loss and of the hits."""
        share, weight = self.ranks.batch_share(len(batch))
        pieces = chunks(np.arange(len(batch))[share], self.piece)
        # DDP averages over the ranks what ought to be added up.
        scale, totals = weight * self.ranks.size / len(batch), []
        for piece in pieces:
            with accumulating(self.parallel, more_to_come=piece is not pieces[-1]):
                totals.append(self._backward(batch[piece], draws[piece], scale))
        return weight * sum(totals[1:], totals[0])

    def _backward(self, rows: np.ndarray, draws: np.ndarray, scale: float) -> Tensor:
        inputs, labels = self.inputs.batch(rows, draws), upload(self.job.labels[rows], self.device)
        with precision.mixed(self.device, self.half), CpuKernels() if self.images_on_cpu else nullcontext():
            logits = self.parallel(inputs).float()
        each = functional.cross_entropy(
            logits, labels, reduction="none", label_smoothing=self.recipe.label_smoothing
        )
        loss = (each * self.class_weights[labels]).sum()
        self.scaler.scale(loss * scale).backward()
        return torch.stack([loss.detach(), (logits.argmax(1) == labels).sum()])

    def _step(self, step: int) -> None:
        if self.recipe.l1 or self.recipe.l2:
            kernels = [weight for weight in self.head.parameters() if weight.ndim > 1]
            penalties = [self.recipe.l1 * w.abs().sum() + self.recipe.l2 * w.square().sum() for w in kernels]
            self.scaler.scale(torch.stack(penalties).sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(step)

    def _validate(self, trained: dict[str, float], random: np.random.Generator, started: float) -> Epoch:
        judged = self.network
        with precision.mixed(self.device, self.half):
            if self.average:
                judged = self.average.settled(self.inputs, random.permutation(self.job.train), self.piece)
            self.ranks.align_statistics(judged)
            logits = self.logits(judged, self.job.validation)
        largest = max(weight.abs().max().item() for weight in self.head.parameters())
        if not (trained["train_loss"] < DIVERGED and largest < DIVERGED and logits.isfinite().all()):
            raise Diverged(
                f"diverged in epoch {len(self.history) + 1} at lr {self.recipe.lr:g}; try a lower lr"
            )
        rows, now = self.job.validation, self.ranks.now()
        said = Predictions.from_logits(rows, self.job.labels[rows], logits.numpy())
        found = scores(self.job.labels[rows], said, SELECTING) if len(rows) else {}
        epoch = Epoch(
            epoch=len(self.history) + 1, validation=found, seconds=now - started, ended=now, **trained
        )
        self.history.append(epoch)
        if self.best is epoch:
            self.best_weights, self.best_logits = copy.deepcopy(judged.state_dict()), logits
        return epoch

    @torch.no_grad()
    def logits(self, network: nn.Module, rows: np.ndarray) -> Tensor:
        share, logits = self.ranks.share(len(rows)), torch.zeros(len(rows), self.job.classes)
        network.eval()
        if len(rows[share]):
            piece, area = self.piece, self.recipe.image_size**2
            if self.images_on_cpu:
                piece = min(piece, max(SCORED_AT_ONCE // area, 2))
                network = self._folded(network) if len(rows[share]) * area >= WORTH_FOLDING else network
            parts = chunks(rows[share], piece)
            logits[share] = torch.cat([network(self.inputs.batch(part)) for part in parts]).float().cpu()
        return self.ranks.summed(logits)

    def _folded(self, network: nn.Module) -> nn.Module:
        with precision.mixed(self.device, None):
            return fold_batch_norms(copy.deepcopy(network), self.recipe.image_size)

    def state_dict(self) -> dict[str, Any]:
        """Valid between epochs."""
        return {name: part.state_dict() for name, part in self._stateful().items()} | {
            "version": CHECKPOINT_VERSION,
            "history": [asdict(epoch) for epoch in self.history],
            "best": (self.best_weights, self.best_logits),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded(state)
        for name, part in self._stateful().items():
            if state[name]:  # A scaler that was not needed has no state, and the next card may need one.
                part.load_state_dict(state[name])
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.best_weights, self.best_logits = state["best"]

    def _stateful(self) -> dict[str, Any]:
        parts = {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}
        return parts | ({"average": self.average.network} if self.average else {})


def _class_weights(job: Job) -> Tensor:
    """They average 1 over the training images."""
    counts = torch.from_numpy(np.bincount(job.labels[job.train], minlength=job.classes)).float()
    balanced = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
    return balanced if job.recipe.class_weights == "balanced" else torch.ones(job.classes)

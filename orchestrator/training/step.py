"""The one training step: augmentation, forward pass, loss, backward pass and the optimiser's update."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.training import precision, regularisers
from orchestrator.training.cpu_kernels import CpuKernels
from orchestrator.training.distributed import DistributedContext, accumulating
from orchestrator.training.inputs import Inputs, slices
from orchestrator.training.job import Job
from orchestrator.training.losses import loss_for
from orchestrator.training.optimizers import optimizer_for

Forward = Callable[[Tensor], Tensor]


class Step:
    """On a GPU this is recorded once and replayed, so two rules hold for all that it runs.

    Whatever changes from step to step, random draws included, comes in as a tensor or from torch's generator.
    And nothing reads a tensor's value on the host, or makes a tensor from the host's values.
    """

    def __init__(
        self,
        job: Job,
        network: nn.Module,
        head: nn.Module,
        inputs: Inputs,
        device: torch.device,
        ranks: DistributedContext,
    ) -> None:
        self.recipe, self.network, self.head, self.inputs = job.recipe, network, head, inputs
        self.device, self.ranks, self.parallel = device, ranks, ranks.parallel(network)
        self.micro_batch = job.recipe.micro_batch
        self.optimizer = optimizer_for(job.recipe, network, head)
        self.parameters = list(self.optimizer.state)
        # A head on stored features is too small to gain from half precision or other kernels.
        on_images = network is not head
        self.half = precision.half_type(device, job.recipe.precision) if on_images else None
        if ranks.summed(torch.tensor(int(self.half is torch.float16))):
            self.half = torch.float16  # Ranks on unlike GPUs must all scale their gradients, or none.
        self.images_on_cpu = on_images and device.type == "cpu"
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.half is torch.float16)
        self.loss = loss_for(job.recipe, job.code.get("loss"))
        self.class_weights = class_weights(job).to(device) if job.recipe.class_weights == "balanced" else None

    def __call__(self, forward: Forward, batch_size: int, labels: Tensor, *fetched: Tensor) -> Tensor:
        """Trains on this rank's share of a batch. Returns its part of the summed loss and of the hits.

        If it raises `torch.OutOfMemoryError`, no weight has changed and the step can be taken again.
        """
        try:
            totals = self.accumulate(forward, batch_size, labels, *fetched)
            self._penalise()
            try:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            except torch.OutOfMemoryError as error:
                raise MemoryError("The GPU ran out of memory in the middle of an update.") from error
            return totals
        finally:
            self.drop_gradients()

    def accumulate(self, forward: Forward, batch_size: int, labels: Tensor, *fetched: Tensor) -> Tensor:
        """Adds up the gradients, one micro-batch at a time. The regularisers' amounts, if any, are fetched last."""
        _, weight = self.ranks.batch_share(batch_size)
        # DDP averages over the ranks what ought to be added up.
        scale, totals = weight * self.ranks.size / batch_size, []
        for part in slices(len(labels), self.micro_batch):
            with accumulating(self.parallel, more_to_come=part.stop < len(labels)):
                inputs, shares = self._prepare(*(tensor[part] for tensor in fetched))
                totals.append(self._backward(forward, inputs, labels[part], shares, scale))
        total = sum(totals[1:], totals[0])
        return total if weight == 1 else weight * total

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> dict[str, list[Tensor]]:
        """Every tensor that a step changes, by kind."""
        kinds: dict[str, list[Tensor]] = defaultdict(list)
        for parameter, held in self.optimizer.state.items():
            for kind, tensor in (held | {"weights": parameter.detach()}).items():
                kinds[kind].append(tensor)
        for buffer in self.network.buffers():
            kinds[f"{buffer.dtype} buffers"].append(buffer)
        for name in ("_scale", "_growth_tracker"):
            if (tensor := getattr(self.scaler, name, None)) is not None:
                kinds[name].append(tensor)
        return kinds

    def _prepare(self, *fetched: Tensor) -> tuple[Tensor, Tensor | None]:
        if not regularisers.in_use(self.recipe):
            return self.inputs.prepare(*fetched), None
        return regularisers.regularise(self.inputs.prepare(*fetched[:-1]), self.recipe, fetched[-1])

    def _losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        each = self.loss(logits, labels)
        return each if self.class_weights is None else each * self.class_weights[labels]

    def _backward(
        self, forward: Forward, inputs: Tensor, labels: Tensor, shares: Tensor | None, scale: float
    ) -> Tensor:
        with precision.mixed(self.device, self.half), CpuKernels() if self.images_on_cpu else nullcontext():
            logits = forward(inputs).float()
        each = self._losses(logits, labels)
        if shares is not None:  # A mixed image counts as a hit if its larger part is named.
            others = labels.roll(1)
            each = (1 - shares) * each + shares * self._losses(logits, others)
            labels = torch.where(shares > 0.5, others, labels)
        loss = each.sum()
        self.scaler.scale(loss * scale).backward()
        return torch.stack([loss.detach(), (logits.argmax(1) == labels).sum()])

    def _penalise(self) -> None:
        """Adds the gradients of the L1 and L2 penalties on the head."""
        if self.recipe.l1 or self.recipe.l2:
            kernels = [weight for weight in self.head.parameters() if weight.ndim > 1]
            penalties = [self.recipe.l1 * w.abs().sum() + self.recipe.l2 * w.square().sum() for w in kernels]
            self.scaler.scale(torch.stack(penalties).sum()).backward()


def class_weights(job: Job) -> Tensor:
    """Weights under which every class counts the same. They average 1 over the training images."""
    counts = torch.from_numpy(np.bincount(job.labels[job.train], minlength=job.classes)).float()
    return counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))


def generator_of(device: torch.device) -> torch.Generator:
    """The generator that dropout draws from on `device`."""
    if device.type != "cuda":
        return torch.default_generator
    current = torch.cuda.current_device()  # This also makes the generators.
    return torch.cuda.default_generators[current if device.index is None else device.index]

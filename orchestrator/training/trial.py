"""One job from start to finish, as a stream of updates."""

import io
import time
import traceback
from collections.abc import Iterator
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.cache import cached
from orchestrator.errors import UserError
from orchestrator.training import precision
from orchestrator.training.distributed import SINGLE_RANK, DistributedContext
from orchestrator.training.features import Store, features
from orchestrator.training.inputs import Images
from orchestrator.training.job import OUT_OF_MEMORY, Epoch, Job, Outcome, Predictions, Update
from orchestrator.training.loop import Diverged, Trainer
from orchestrator.training.model import Classifier, build, count_parameters

UPDATE_SECONDS = 2.0
CHECKPOINT_SHARE = 0.025
"""Of training time, for taking the state and waiting until the driver has written it."""
LONGEST_PAUSE_SECONDS = 900
"""Or one stall of the disk, or a laptop's sleep, would put off the next checkpoint for hours."""


def run_trial(
    job: Job, device: torch.device, ranks: DistributedContext = SINGLE_RANK, store: Store = cached
) -> Iterator[Update]:
    """The last update holds the outcome. Trouble with the machine is raised, since it is no fault of the trial."""
    try:
        yield from _updates(job, device, ranks, store)
    except (OSError, MemoryError, UserError, torch.AcceleratorError):
        raise
    except Exception as error:
        yield Update(outcome=Outcome("failed", _cause(error), traceback.format_exc()))


def start(
    job: Job, device: torch.device, ranks: DistributedContext = SINGLE_RANK, store: Store = cached
) -> tuple[Classifier, Trainer]:
    recipe = job.recipe
    model = build(recipe, job.classes, job.weights, job.seed)
    if recipe.freeze:
        inputs = features(model.backbone, recipe, job.pixels, job.weights_key, device, store)
        trainer = Trainer(job, model.head, model.head, inputs, device, ranks)
    else:
        images = Images(job.pixels, recipe.augmentation, device, job.resident_bytes)
        trainer = Trainer(job, model, model.head, images, device, ranks)
    if job.checkpoint:
        trainer.load_state_dict(torch.load(io.BytesIO(job.checkpoint), map_location="cpu", weights_only=True))
    return model, trainer


def _updates(job: Job, device: torch.device, ranks: DistributedContext, store: Store) -> Iterator[Update]:
    sent = saved = ranks.now()
    model, trainer = start(job, device, ranks, store)
    if (ready := ranks.now()) - sent > UPDATE_SECONDS:  # Computing features says nothing of the pace to come.
        yield Update(seconds=ready - sent)
        sent = saved = ready
    update, pause = Update(), 0.0
    for event in trainer.run():
        now, wait, saving = ranks.now(), False, False
        if isinstance(event, Epoch):
            update.epochs.append(event)
            if trainer.finished:
                break
            # Save now if waiting for one more epoch would leave too much work at risk.
            saving = now - saved + event.seconds > job.checkpoint_seconds and now - saved >= pause
            saving = saving or bool(job.deadline and now + event.seconds > job.deadline)
            update.checkpoint = _serialised(trainer) if saving and not ranks.rank else None
            wait = saving or (job.judged_from is not None and event.epoch >= job.judged_from)
        else:
            update.images += event
        if job.deadline and now > job.deadline:
            break
        if wait or now - sent > UPDATE_SECONDS:
            update.seconds, sent = now - sent, now
            yield update
            update = Update()
        if saving:
            saved = ranks.now()
            pause = min((saved - now) / CHECKPOINT_SHARE, LONGEST_PAUSE_SECONDS)
    update.outcome = _outcome(job, model, trainer)
    update.seconds = time.time() - sent
    yield update


def _serialised(trainer: Trainer) -> bytes:
    state = io.BytesIO()
    torch.save(trainer.state_dict(), state)
    return state.getvalue()


def _outcome(job: Job, model: Classifier, trainer: Trainer) -> Outcome:
    status = "complete" if trainer.finished else "out of time"
    outcome = partial(Outcome, status, parameters=count_parameters(model))  # type: ignore[arg-type]
    if not trainer.history:
        return outcome()
    trainer.network.load_state_dict(trainer.best_weights)
    temperature = fitted_temperature(trainer.best_logits, torch.from_numpy(job.labels[job.validation]))
    wanted = (
        job.send_model_above is not None and trainer.best.selection_key(job.metric) > job.send_model_above
    )
    tested = job.test is not None and trainer.finished
    return outcome(
        temperature=temperature,
        predictions=_tested(job, trainer, temperature) if tested else None,
        model=_weights(model) if wanted else None,
    )


def _tested(job: Job, trainer: Trainer, temperature: float) -> Predictions:
    assert job.test is not None
    with precision.full(trainer.device):
        logits = trainer.logits(trainer.network, job.test)
    loss = functional.cross_entropy(logits, torch.from_numpy(job.labels[job.test]), reduction="none")
    confidence = (logits / temperature).softmax(1).amax(1)
    predicted = logits.argmax(1).numpy().astype(np.int32)
    return Predictions(job.test.astype(np.int32), predicted, confidence.numpy(), loss.numpy())


def _weights(model: Classifier) -> bytes:
    return safetensors.torch.save(
        {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    )


def fitted_temperature(logits: Tensor, labels: Tensor) -> float:
    """Targets are softened by one image's worth, or a flawless validation set would claim certainty."""

    def loss(temperature: float) -> float:
        return functional.cross_entropy(
            logits / temperature, labels, label_smoothing=1 / (len(labels) + 1)
        ).item()

    coarse = min(np.geomspace(0.01, 100, 21), key=loss)
    return float(min(coarse * np.geomspace(1 / 1.6, 1.6, 21), key=loss))


def _cause(error: Exception) -> str:
    if isinstance(error, Diverged):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"{OUT_OF_MEMORY}; run again when the card is free, or set a smaller micro_batch"
    return f"{type(error).__name__}: {error}".splitlines()[0]

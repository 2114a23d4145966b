"""One job from start to finish, as a stream of updates."""

import math
import time
import traceback
from collections.abc import Iterator, Sequence

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.cache import cached
from orchestrator.errors import UserError
from orchestrator.metrics import Predictions
from orchestrator.study.code import describe
from orchestrator.training import own_network, precision, regularisers
from orchestrator.training.backbone import Backbone
from orchestrator.training.descriptors import describe_training_images
from orchestrator.training.distributed import SINGLE_RANK, DistributedContext
from orchestrator.training.early_stages import EarlyStages
from orchestrator.training.features import Store, features
from orchestrator.training.inputs import Features, Images, Inputs
from orchestrator.training.job import OUT_OF_MEMORY, Epoch, Job, Outcome, TrainedOn, Update, is_machine_fault
from orchestrator.training.loop import Diverged, Trainer
from orchestrator.training.model import Classifier, build, count_parameters, skip_early_stages
from orchestrator.training.ridge import fit_head
from orchestrator.training.step import class_weights

UPDATE_SECONDS = 2.0
DESCRIBED = 1000
"""The most training images by which a model learns what is familiar."""
MOST_STORED_BYTES = 2e9
"""Of early stages' output. Every epoch reads all of it, so it must fit in the page cache."""
CHECKPOINT_SHARE = 0.025
"""The share of training time that may go on taking checkpoints and waiting until they are written."""
LONGEST_PAUSE_SECONDS = 900
"""Without this cap, one stall of the disk, or a laptop's sleep, would put off the next checkpoint for hours."""


def run_trial(
    job: Job, device: torch.device, ranks: DistributedContext = SINGLE_RANK, store: Store = cached
) -> Iterator[Update]:
    """Trains a job. The last update holds the outcome. The machine's faults are raised, to be tried again."""
    try:
        yield from _updates(job, device, ranks, store)
    except (OSError, MemoryError, UserError, torch.AcceleratorError):
        raise
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError) and is_machine_fault(
            f"{type(error).__name__}: {error}"
        ):
            raise
        yield Update(outcome=Outcome("failed", _cause(error), traceback.format_exc()))


def start(
    job: Job, device: torch.device, ranks: DistributedContext = SINGLE_RANK, store: Store = cached
) -> tuple[Classifier, Trainer]:
    """The job's model and its trainer, at the job's checkpoint if it has one."""
    recipe = job.recipe
    model = build(recipe, job.classes, job.weights, job.seed, job.code.get("model"))
    inputs = _inputs(job, model, device, store)
    if isinstance(inputs, Features) and recipe.freeze and recipe.head == "multiscale":
        weights = class_weights(job) if recipe.class_weights == "balanced" else torch.ones(job.classes)
        fit_head(model.head, inputs, job.train, job.labels[job.train], weights)
    trainer = Trainer(job, model.head if recipe.freeze else model, model.head, inputs, device, ranks)
    if job.checkpoint:
        trainer.resume(job.checkpoint)
    return model, trainer


def _inputs(job: Job, model: Classifier, device: torch.device, store: Store) -> Inputs:
    """The stored output of the network's frozen part, where that can stand in for the images."""
    recipe, frozen = job.recipe, frozen_part(job, model, device)
    if not frozen:
        return Images(job.pixels, recipe.augmentation, device, job.resident_bytes)
    tested = None if job.test is None else np.concatenate([job.test, *job.external.values()])
    return features(frozen, recipe, job.pixels, job.weights_key, device, store, tested)


def frozen_part(job: Job, model: Classifier, device: torch.device) -> Sequence[Backbone | EarlyStages]:
    """The networks whose output is to be stored. Early stages that are not stored are still run apart."""
    recipe, code = job.recipe, job.code.get("model")
    if recipe.freeze:
        return model.backbone.parts
    early = skip_early_stages(model, job) if device.type == "cpu" else None
    # `weights_key` does not follow the user's code, and each epoch would need other augmented images.
    if not early or code or recipe.stored_views or regularisers.in_use(recipe):
        return []
    return [early] if 4 * len(job.labels) * math.prod(early.shape) <= MOST_STORED_BYTES else []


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
            update.checkpoint = trainer.checkpoint() if saving and not ranks.rank else None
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
    update.outcome = _outcome(job, model, trainer, store)
    update.seconds = time.time() - sent
    yield update


def _outcome(job: Job, model: Classifier, trainer: Trainer, store: Store) -> Outcome:
    parameters = count_parameters(model)
    if not trainer.best_weights:
        return Outcome("out of time", parameters=parameters, micro_batch=trainer.lowered_micro_batch)
    trainer.network.load_state_dict(trainer.best_weights)
    temperature, evaluated = job.temperature, {}
    if len(job.validation):
        temperature = fitted_temperature(trainer.best_logits, torch.from_numpy(job.labels[job.validation]))
        evaluated["validation"] = job.validation, trainer.best_logits
    if job.test is not None and trainer.finished:
        with precision.full(trainer.device):
            for name, rows in ({"test": job.test} | job.external).items():
                evaluated[name] = rows, trainer.logits(trainer.network, rows)
    predictions = {
        name: Predictions.from_logits(rows, job.labels[rows], logits.numpy(), temperature)
        for name, (rows, logits) in evaluated.items()
    }
    bar = job.send_model_above
    sent = bar is not None and trainer.best.selection_key(job.metric) > bar
    return Outcome(
        "complete" if trainer.finished else "out of time",
        parameters=parameters,
        temperature=temperature,
        predictions=predictions if trainer.finished else {},
        model=_weights(model) if sent else None,
        trained_on=_trained_on(job, model, trainer, store) if sent else None,
        micro_batch=trainer.lowered_micro_batch,
    )


def _trained_on(job: Job, model: Classifier, trainer: Trainer, store: Store) -> TrainedOn:
    most = DESCRIBED if trainer.finished else DESCRIBED // 5  # The time limit has passed.
    described = describe_training_images(job, model.backbone, trainer.inputs, most, trainer.device, store)
    licences = [own_network.config(part.net).get("license") for part in model.backbone.parts]
    known = all(licences) and job.weights and not job.recipe.weights
    return TrainedOn(
        len(job.train), *described, " and ".join(dict.fromkeys(map(str, licences))) if known else ""
    )


def _weights(model: Classifier) -> bytes:
    return safetensors.torch.save(
        {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    )


def fitted_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature that calibrates `logits` best.

    Targets are softened by one image's worth, or a flawless validation set would claim certainty.
    """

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
        return f"{OUT_OF_MEMORY}; run again when the GPU is free, or on a larger one"
    return describe(error)

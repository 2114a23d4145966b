from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

from orchestrator.training.inputs import Images, chunks
from orchestrator.training.job import ANY_SCORE, Epoch, best_epoch, is_machine_fault
from orchestrator.training.loop import Trainer
from orchestrator.training.model import Classifier, build
from orchestrator.training.optimizers import _plateaus
from orchestrator.training.step import class_weights
from orchestrator.training.trial import fitted_temperature, run_trial, start
from tests.toys import CPU, finish, numbers, toy_job

# No batch norm and no dropout, so the size of a micro-batch changes nothing.
PLAIN_NET = {"model": "test_convnext", "dropout": 0, "precision": "full"}


def trained(job, device=CPU):
    model, trainer = start(job, device)
    list(trainer.run())
    return model, trainer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "sgd", "schedule": "constant"},
        {"optimizer": "adam", "schedule": "plateau", "head": "batchnorm"},
    ],
)
def test_it_learns(tmp_path, settings):
    _, outcome = finish(job := toy_job(tmp_path, settings | {"epochs": 8}, count=120))
    assert np.mean(outcome.predictions["test"].predicted == job.labels[job.test]) > 0.85


def test_micro_batches_add_up_to_the_whole_batch(tmp_path):
    settings = PLAIN_NET | {"optimizer": "sgd", "augment": "affine", "l1": 1e-3, "class_weights": "balanced"}
    whole, _ = trained(toy_job(tmp_path, settings, count=49))
    parts, _ = trained(toy_job(tmp_path, settings | {"micro_batch": 5}, count=49))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("schedule", ["cosine", "plateau"])
def test_a_resumed_trial_ends_as_an_uninterrupted_one(tmp_path, schedule):
    job = toy_job(tmp_path, {"epochs": 4, "schedule": schedule}, send_model_above=ANY_SCORE)
    epochs, outcome = finish(job)
    first = next(update for update in run_trial(replace(job, checkpoint_seconds=0), CPU) if update.checkpoint)
    rest, resumed = finish(replace(job, checkpoint=first.checkpoint))
    assert numbers(first.epochs + rest) == numbers(epochs)
    assert resumed.model == outcome.model


def test_a_short_trial_writes_no_checkpoint(tmp_path):
    assert not any(update.checkpoint for update in run_trial(toy_job(tmp_path), CPU))


@pytest.mark.parametrize("batch_size", [2, 30, 500])
def test_a_last_batch_of_one_and_a_batch_larger_than_the_data(tmp_path, batch_size):
    job = toy_job(tmp_path, {"batch_size": batch_size, "head": "batchnorm", "epochs": 1}, count=49)
    updates = list(run_trial(job, CPU))
    assert updates[-1].outcome.status == "complete"
    assert sum(update.images for update in updates) == 31


def test_chunks_hold_every_row_once():
    for count in range(2, 70):
        for most in (3, 7, 32):
            parts = chunks(np.arange(count), most)
            assert np.concatenate(parts).tolist() == list(range(count))
            assert all(2 <= len(part) <= most for part in parts)


@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd"}, {"batch_size": 500}, {"freeze": True}])
def test_a_hopeless_rate_diverges(tmp_path, toy_weights, settings):
    _, outcome = finish(toy_job(tmp_path, settings | {"lr": 1e6}, weights=(toy_weights,)))
    assert (outcome.status, outcome.error[:8], outcome.predictions) == ("failed", "diverged", {})


def test_early_stopping_waits_its_patience(tmp_path):
    settings = PLAIN_NET | {"epochs": 9, "patience": 2, "lr": 1e-30, "average": False}
    epochs, outcome = finish(toy_job(tmp_path, settings))
    assert (len(epochs), outcome.status) == (3, "complete")


def test_the_plateau_schedule_cuts_after_three_idle_epochs():
    losses = [3, 2, 2, 2, 2, 1, 1, 1, 1]
    assert [_plateaus(losses[:count]) for count in range(1, 10)] == [0, 0, 0, 0, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_penalties_shrink_the_head(tmp_path, penalty):
    free, held = (trained(toy_job(tmp_path, {penalty: amount, "lr": 0.02}))[0] for amount in (0, 1))
    assert held.head[-1].weight.abs().mean() < 0.7 * free.head[-1].weight.abs().mean()


def test_balanced_classes_weigh_the_same(tmp_path):
    job = replace(toy_job(tmp_path, {"class_weights": "balanced"}), train=np.array([0, 3, 6, 9, 1, 2]))
    assert class_weights(job).tolist() == [0.5, 2, 2]


@pytest.mark.parametrize(
    ("accuracies", "margin", "kept"),
    [
        ([0.8, 0.9, 0.88, 0.87], 0.05, 4),
        ([0.8, 0.9, 0.88, 0.87], 0, 2),
        ([0.9, 0.86, 0.82, 0.78], 0.05, 2),  # A slow fall is measured from the top.
        ([0.9, 0.5, 0.88], 0.05, 3),
        ([0.9, 0.9], 0, 1),
    ],
)
def test_an_earlier_epoch_is_kept_only_if_it_is_better_beyond_chance(accuracies, margin, kept):
    same = dict.fromkeys(("train_loss", "train_accuracy", "lr", "seconds", "ended"), 0) | {"margin": margin}
    epochs = [
        Epoch(epoch=number, validation={"accuracy": accuracy, "loss": 1}, **same)
        for number, accuracy in enumerate(accuracies, 1)
    ]
    assert best_epoch(epochs, "accuracy").epoch == kept


@pytest.mark.parametrize(
    ("settings", "errors"), [({}, 2), ({"schedule": "constant"}, 0), ({"patience": 1}, 0)]
)
def test_only_a_cosine_that_runs_to_its_end_gets_a_margin(tmp_path, settings, errors):
    first = finish(toy_job(tmp_path, settings | {"lr": 1e-9}, margin=2))[0][0]
    right = first.validation["accuracy"]
    assert 0 < right < 1 and first.margin == pytest.approx(errors * np.sqrt(right * (1 - right) / 9))


def test_the_saved_weights_and_the_test_scores_are_those_of_the_best_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(Epoch, "selection_key", lambda epoch, metric: (float(epoch.epoch == 2), 0))
    job = toy_job(tmp_path, {"epochs": 4, "precision": "full"}, send_model_above=ANY_SCORE)
    job = replace(job, test=job.validation)
    epochs, outcome = finish(job)
    model = build(job.recipe, 3).eval()
    model.load_state_dict(safetensors.torch.load(outcome.model))
    logits = model(Images(job.pixels, job.recipe.augmentation, CPU).batch(job.test))
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(job.labels[job.test])).item()
    assert [loss, outcome.predictions["test"].loss.mean()] == pytest.approx(
        [epochs[1].validation["loss"]] * 2, abs=1e-5
    )
    assert abs(epochs[3].validation["loss"] - loss) > 1e-3


@pytest.mark.parametrize("head", ["original", "batchnorm", "dense"])
def test_a_head_on_cached_features_matches_one_trained_through_the_backbone(tmp_path, toy_weights, head):
    settings = {"init": "transfer", "freeze": True, "augment": "none", "head": head, "epochs": 3}
    job = toy_job(tmp_path, settings | {"precision": "full"}, weights=(toy_weights,), weights_key="toy")
    _, cached = trained(job)
    model = build(job.recipe, 3, job.weights, job.seed)
    before = {name: value.clone() for name, value in model.backbone.state_dict().items()}
    through = Trainer(job, model, model.head, Images(job.pixels, job.recipe.augmentation, CPU), CPU)
    list(through.run())
    torch.testing.assert_close(cached.best_logits, through.best_logits, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(model.backbone.state_dict(), before, atol=0, rtol=0)


def test_features_are_computed_once_for_all_trials(tmp_path, toy_weights, monkeypatch):
    settings = {"init": "transfer", "freeze": True, "augment": "rotate_flip", "views": 3}
    job = toy_job(tmp_path, settings, weights=(toy_weights,), weights_key="toy")
    inputs = trained(job)[1].inputs
    assert len({view[:].tobytes() for view in inputs.views}) == 3
    assert np.array_equal(inputs.batch(job.validation), inputs.plain[job.validation])
    monkeypatch.setattr(Images, "fetch", None)
    other = replace(job, seed=2, recipe=job.recipe.replace(lr=0.1, views=2))
    assert finish(other)[1].status == "complete"


def test_the_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = torch.randn(4000, 5) * 2
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fitted_temperature(logits * 3, labels) == pytest.approx(3, rel=0.08)


def test_without_validation_images_the_last_epoch_is_kept(tmp_path, monkeypatch):
    job = toy_job(tmp_path, {"epochs": 3, "patience": 1}, send_model_above=ANY_SCORE, temperature=2.0)
    with monkeypatch.context() as patch:
        patch.setattr(Epoch, "selection_key", lambda epoch, metric: (epoch.epoch, 0))
        _, validated = finish(job)
    job = replace(job, validation=job.validation[:0])
    epochs, outcome = finish(job)
    assert [epoch.validation for epoch in epochs] == [{}] * 3
    assert (outcome.model, outcome.temperature) == (validated.model, 2)
    assert list(outcome.predictions) == ["test"]
    first = next(update for update in run_trial(replace(job, checkpoint_seconds=0), CPU) if update.checkpoint)
    assert finish(replace(job, checkpoint=first.checkpoint))[1].model == outcome.model
    _, cut_short = finish(replace(job, checkpoint=first.checkpoint, deadline=1))
    assert (cut_short.status, cut_short.model) == ("out of time", None)


@pytest.mark.parametrize(
    "fault",
    [
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        torch.distributed.DistBackendError("the watchdog timed out"),
        torch.distributed.DistNetworkError("Connection reset by peer"),
        MemoryError(),
    ],
)
def test_the_machines_faults_are_raised_to_be_tried_again(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(Classifier, "forward", mock.Mock(side_effect=fault))
    with pytest.raises(type(fault)):
        finish(toy_job(tmp_path))


def test_a_failed_allocation_is_the_machines_fault_and_a_wrong_shape_is_the_recipes(tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match=r"allocate|memory"):
        finish(toy_job(tmp_path))
    monkeypatch.setattr(Classifier, "forward", lambda _, images: images.view(7, 11))
    _, outcome = finish(toy_job(tmp_path))
    assert outcome.status == "failed" and not is_machine_fault(outcome.error)

"""What a GPU adds to a trial. Without one, these run on the CPU, where a stand-in records the graphs."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from orchestrator.training import graphs, inputs, precision
from orchestrator.training.job import ANY_SCORE, OUT_OF_MEMORY, is_machine_fault
from orchestrator.training.model import Classifier, build
from orchestrator.training.trial import run_trial, start
from tests.toys import CPU, numbers, toy_job

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_a_gpu = pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")
PLAIN_NET = {"model": "test_convnext", "dropout": 0, "precision": "full", "optimizer": "sgd"}
FROZEN = {"init": "transfer", "freeze": True, "views": 2}


def capture_on_cpu(run, tensors, others):
    """Like a CUDA graph, it warms up by running, and later reads its own copies of the inputs."""
    held = [tensor.clone() for tensor in tensors]
    run(*held)
    return lambda *given: run(*(mine.copy_(new) for mine, new in zip(held, given, strict=True)))


@pytest.fixture(autouse=True)
def graphs_at_toy_size(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, graphs.log.name)
    monkeypatch.setattr(graphs, "FEWEST_STEPS", 2)
    monkeypatch.setattr(graphs, "_planned_seconds", {})
    if DEVICE == CPU:
        monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
        monkeypatch.setattr(graphs, "capture", capture_on_cpu)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
    inputs.evict_pixels()


def trained(job, graphed=True):
    _, trainer = start(job, DEVICE)
    trainer.graphed.enabled &= graphed
    list(trainer.run())
    return trainer


def ended(job, device=DEVICE):
    updates = list(run_trial(job, device))
    return [epoch for update in updates for epoch in update.epochs], updates[-1].outcome


def first_checkpoint(job, device=DEVICE):
    return next(
        update for update in run_trial(replace(job, checkpoint_seconds=0), device) if update.checkpoint
    )


def assert_same_training(ours, reference):
    np.testing.assert_allclose(numbers(ours.history), numbers(reference.history), atol=1e-4)
    torch.testing.assert_close(
        ours.network.state_dict(), reference.network.state_dict(), atol=1e-4, rtol=1e-3
    )
    torch.testing.assert_close(ours.best_weights, reference.best_weights, atol=1e-4, rtol=1e-3)


def use_half(monkeypatch, half):
    if DEVICE == CPU:  # Most processors emulate these types slowly. The loss is scaled all the same.
        monkeypatch.setattr(precision, "mixed", lambda *_: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(precision, "half_type", lambda *_: half)


@pytest.mark.parametrize(("half", "room"), [(torch.float16, 0), (torch.bfloat16, 1e9)])
def test_it_learns_in_half_precision(tmp_path, monkeypatch, half, room):
    use_half(monkeypatch, half)
    trainer = trained(job := toy_job(tmp_path, {"epochs": 8}, count=120, resident_bytes=room))
    assert trainer.step.scaler.is_enabled() == (half is torch.float16)
    assert sorted(trainer.graphed.trusted) == [14, 15]
    said = trainer.logits(trainer.average.network, job.test).argmax(1).numpy()
    assert np.mean(said == job.labels[job.test]) > 0.85


@pytest.mark.parametrize(
    "settings",
    [
        {"augment": "affine", "dropout": 0.5, "class_weights": "balanced", "l2": 1e-3},
        {"optimizer": "sgd", "micro_batch": 6, "head": "batchnorm", "augment": "none"},
        FROZEN | {"optimizer": "adam"},
        {"mixup": 0.4, "cutmix": 1, "color_jitter": 0.3, "random_crop": 0.5, "random_erasing": 0.5},
        {"drop_path": 0.3, "loss": "focal", "label_smoothing": 0},
        {"init": "transfer", "trained_stages": 2, "head": "multiscale"},
    ],
)
def test_graphed_steps_train_as_eager_ones_do(tmp_path, toy_weights, settings):
    job = toy_job(tmp_path, settings | {"epochs": 5}, count=49, weights=(toy_weights,), weights_key="toy")
    graphed = trained(job)
    assert sorted(graphed.graphed.trusted) == [15, 16]
    assert_same_training(graphed, trained(job, graphed=False))


def stale_inputs(capture, run, tensors, others):
    return partial(lambda replay, *_: replay(*tensors), capture(run, tensors, others))


def twice(capture, run, tensors, others):
    replay = capture(run, tensors, others)
    return lambda *given: [replay(*given).clone(), replay(*given)][0]


def broken(capture, run, tensors, others):
    run(*tensors)
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("fault", [stale_inputs, twice, broken])
def test_a_wrong_graph_is_dropped_and_leaves_no_trace(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(graphs, "capture", partial(fault, graphs.capture))
    job = toy_job(tmp_path, {"epochs": 3})
    trainer = trained(job)
    assert not trainer.graphed.trusted
    assert_same_training(trainer, trained(job, graphed=False))


def test_a_network_with_layers_of_the_users_own_runs_eagerly(tmp_path):
    class Own(torch.nn.Identity):
        pass

    _, trainer = start(toy_job(tmp_path), DEVICE)
    assert graphs.can_capture(trainer.step)
    trainer.head.insert(0, Own())
    assert not graphs.can_capture(trainer.step)


def test_graphs_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CUDA_GRAPHS", "0")
    assert not trained(toy_job(tmp_path)).graphed.trusted


@needs_a_gpu
def test_a_network_that_waits_for_the_gpu_runs_eagerly(tmp_path, monkeypatch):
    forward = Classifier.forward
    monkeypatch.setattr(Classifier, "forward", lambda self, x: forward(self, x + 0 * x.sum().item()))
    job = toy_job(tmp_path, {"epochs": 3})
    trainer = trained(job)
    assert not trainer.graphed.trusted
    assert_same_training(trainer, trained(job, graphed=False))


@pytest.mark.parametrize(("factor", "rival", "kept"), [(1, np.inf, True), (-1, np.inf, False), (1, 0, False)])
def test_compiling_waits_until_it_pays_and_must_be_right_and_faster(
    tmp_path, monkeypatch, factor, rival, kept
):
    compiled = []
    monkeypatch.setattr(graphs, "_compiled", lambda net: compiled.append(net) or (lambda x: factor * net(x)))
    job = toy_job(tmp_path, {"epochs": 4})
    reference = trained(job)
    assert not compiled
    (key,) = graphs._planned_seconds
    graphs._planned_seconds[key] = graphs.COMPILE_AFTER_SECONDS  # As after many trials.
    _, trainer = start(job, DEVICE)
    for _ in trainer.run():
        for graph in trainer.graphed.trusted.values():
            graph.seconds = rival
    assert (len(compiled), trainer.graphed.trusted[15].compiled) == (1, kept)
    assert_same_training(trainer, reference)
    trained(job)
    assert len(compiled) == 1 + kept


def test_a_later_trial_reuses_the_compiled_backbone(tmp_path, monkeypatch):
    traced = []
    backend = lambda graph, *_, **__: traced.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    images = torch.rand(4, 3, 32, 32, device=DEVICE)
    for settings in ({"dropout": 0.3}, {"dropout": 0, "lr": 0.1}):
        model, _ = start(toy_job(tmp_path, settings), DEVICE)
        logits = graphs._compiled(model.train())(images)
    torch.testing.assert_close(logits, model(images))
    assert len(traced) == 1


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_resumed_trial_ends_as_an_uninterrupted_one(tmp_path, monkeypatch, half):
    use_half(monkeypatch, half)
    job = toy_job(tmp_path, {"epochs": 5})
    assert_same_training(trained(replace(job, checkpoint=first_checkpoint(job).checkpoint)), trained(job))


@needs_a_gpu
@pytest.mark.parametrize(("first", "second"), [(CPU, DEVICE), (DEVICE, CPU)])
def test_a_checkpoint_moves_between_a_cpu_and_a_gpu(tmp_path, first, second):
    job = toy_job(tmp_path, PLAIN_NET | {"epochs": 4, "optimizer": "adamw"})
    rest, _ = ended(replace(job, checkpoint=first_checkpoint(job, first).checkpoint), second)
    np.testing.assert_allclose(numbers(rest), numbers(ended(job, CPU)[0][1:]), atol=2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"trained_stages": 1},
        {"trained_stages": 2, "augment": "none"},
        FROZEN,
        FROZEN | {"head": "multiscale", "model": "test_resnet + test_efficientnet"},
    ],
)
def test_the_saved_model_says_on_a_cpu_what_the_trial_reported(tmp_path, toy_weights, settings):
    other = tmp_path / "other.safetensors"
    safetensors.torch.save_file(timm.create_model("test_efficientnet").state_dict(), other)
    weights, key = (
        ((toy_weights, str(other)), "one + other") if "model" in settings else ((toy_weights,), "one")
    )
    job = toy_job(
        tmp_path,
        {"init": "transfer"} | settings,
        weights=weights,
        weights_key=key,
        send_model_above=ANY_SCORE,
    )
    outcome, saved = ended(job)[1], build(job.recipe, 3).eval()
    assert outcome.status == "complete", outcome.error
    saved.load_state_dict(safetensors.torch.load(outcome.model))
    logits = saved(torch.from_numpy(np.load(job.pixels)[job.test]).permute(0, 3, 1, 2) / 255).detach()
    expected = (logits / outcome.temperature).softmax(1)
    np.testing.assert_allclose(outcome.predictions["test"].probabilities(), expected, atol=2e-3)


@needs_a_gpu
def test_pixels_stay_on_the_gpu_while_arms_alternate(tmp_path):
    jobs = [toy_job(tmp_path, count=count) for count in (48, 49, 50)]
    room, rows, places = 100 * 32 * 32 * 3, np.array([5, 40, 7]), []
    for job in jobs * 2:
        images = inputs.Images(job.pixels, job.recipe.augmentation, DEVICE, room)
        assert np.array_equal(images.fetch(rows)[0].cpu(), np.load(job.pixels)[rows])
        places.append(inputs._resident.get(job.pixels))
    assert [place is not None for place in places] == [True, True, False] * 2
    assert places[0] is places[3] and places[1] is places[4]


def limit_memory(monkeypatch, images, after=0, training=True):
    """From call `after` on, memory runs out halfway through the backward pass of more than `images` images."""
    forward, calls = Classifier.forward, []

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limited(self, batch):
        calls.append(len(batch))
        if len(batch) <= images or len(calls) <= after or torch.is_grad_enabled() != training:
            return forward(self, batch)
        features = self.backbone(batch)
        features.register_hook(run_out) if training else run_out()
        return self.head(features)

    monkeypatch.setattr(Classifier, "forward", limited)


@pytest.mark.parametrize("after", [0, 1, 2, 4])
def test_running_out_of_memory_loses_no_step_and_doubles_none(tmp_path, monkeypatch, after):
    job = toy_job(tmp_path, PLAIN_NET | {"epochs": 3, "augment": "affine"}, count=80)
    reference = trained(job, graphed=False)
    limit_memory(monkeypatch, images=5, after=after)
    trainer = trained(job)
    assert trainer.lowered_micro_batch == 4
    assert_same_training(trainer, reference)


def test_running_out_of_memory_in_validation_leaves_the_micro_batch(tmp_path, monkeypatch):
    job = toy_job(tmp_path, PLAIN_NET)
    reference = trained(job)
    limit_memory(monkeypatch, images=4, training=False)
    trainer = trained(job)
    assert trainer.lowered_micro_batch is None
    assert_same_training(trainer, reference)


def test_resuming_on_a_smaller_gpu_lowers_the_micro_batch_and_remembers_it(tmp_path, monkeypatch):
    job = toy_job(tmp_path, PLAIN_NET | {"epochs": 4})
    epochs, outcome = ended(job)
    assert outcome.micro_batch is None
    first = first_checkpoint(job)
    with monkeypatch.context() as smaller:
        limit_memory(smaller, images=8)
        second = first_checkpoint(replace(job, checkpoint=first.checkpoint))
    rest, outcome = ended(replace(job, checkpoint=second.checkpoint))
    assert (outcome.status, outcome.micro_batch) == ("complete", 8)
    np.testing.assert_allclose(numbers(first.epochs + second.epochs + rest), numbers(epochs), atol=1e-4)


def test_a_gpu_too_small_for_two_images_is_the_machines_fault(tmp_path, monkeypatch):
    limit_memory(monkeypatch, images=1)
    _, outcome = ended(toy_job(tmp_path))
    assert outcome.status == "failed" and outcome.error.startswith(OUT_OF_MEMORY)
    assert is_machine_fault(outcome.error)


def test_an_update_that_ran_out_of_memory_halfway_is_not_taken_again(tmp_path, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.amp.GradScaler, "update", run_out)
    with pytest.raises(MemoryError):
        ended(toy_job(tmp_path))


@needs_a_gpu
def test_it_recovers_when_the_memory_really_runs_out(tmp_path):
    settings = {"model": "resnet18", "image_size": 224, "batch_size": 256, "micro_batch": 256, "epochs": 4}
    job = toy_job(tmp_path, settings, count=530, resident_bytes=1e9)
    np.save(job.pixels, np.load(job.pixels).repeat(7, 1).repeat(7, 2))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1.5e9
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        trainer = trained(job)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.lowered_micro_batch < 256
    assert {held["step"].item() for held in trainer.step.optimizer.state.values()} == {8}

"""Refusals that need a look at the model or the machine. All come before Ray starts."""

import sys
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from orchestrator.driver.plan import make_plan
from orchestrator.errors import UserError
from orchestrator.runtime.machine import Machine
from tests.toys import command, run, sweep_here, toy_study


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ({"model": "efficientnet_bo"}, "Did you mean 'efficientnet_b"),
        ({"model": "resnet18.a1_in2k"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"freeze": True}, "init: transfer"),
        ({"init": "transfer", "freeze": True, "separable": True}, "Remove freeze"),
        ({"separable": True}, "no Inception blocks"),
        ({"model": "InceptionV3"}, "cannot take images of 32 px"),
        ({"init": "transfer", "weights": __file__}, "does not hold weights"),
    ],
)
def test_a_network_that_cannot_train_is_refused_with_its_arm(toy_images, train, said):
    with pytest.raises(UserError) as refusal:
        make_plan(toy_study(toy_images, train, compare={"epochs": [1]}))
    assert "in the arm 'epochs=1'" in str(refusal.value)
    assert said in str(refusal.value)


@pytest.mark.parametrize("kept", [lambda name: f"backbone.{name}", lambda name: name.replace("layer4", "x")])
def test_weights_that_leave_part_of_the_network_random_are_refused(toy_images, toy_weights, tmp_path, kept):
    save_file(
        {kept(name): value for name, value in load_file(toy_weights).items()}, tmp_path / "w.safetensors"
    )
    with pytest.raises(UserError, match=r"does not hold weights of timm's test_resnet \(it lacks"):
        make_plan(toy_study(toy_images, {"init": "transfer", "weights": str(tmp_path / "w.safetensors")}))


def test_what_a_notebook_passes(toy_images):
    plan = make_plan(toy_study("demo"), data={"source": toy_images}, sets="repeats=7")
    assert (plan.images, plan.study.repeats) == (60, 7)
    with pytest.raises(UserError, match="Save it in a file"):
        make_plan(toy_study(toy_images, {"preprocess": abs}))


@pytest.mark.parametrize("resource", ["cpus", "gpus"])
def test_more_than_the_machine_has_is_refused(toy_images, resource):
    with pytest.raises(UserError, match=f"999 {resource}, but this machine has"):
        make_plan(toy_study(toy_images, resources={resource: 999}))


def capacity(toy_images, machine, train=(), **keys):
    with mock.patch("orchestrator.driver.plan.this_machine", lambda: machine):
        plan = make_plan(toy_study(toy_images, train, **keys))
    return plan.capacity, plan.specs


def test_workers_fit_the_cores_and_the_cards(toy_images):
    laptop, box = Machine(8, 32e9), Machine(16, 64e9, (("card", 16e9),) * 2)
    shapes = [
        capacity(toy_images, laptop, repeats=40),
        capacity(toy_images, laptop, repeats=1),
        capacity(toy_images, box, repeats=40),
        capacity(toy_images, box, repeats=40, resources={"gpus": 0.25}),
    ]
    assert [(c.slots, c.resources.cpus, c.resources.gpus) for c, _ in shapes] == [
        (8, 1, 0),
        (1, 8, 0),
        (2, 4, 1),
        (8, 2, 0.25),
    ]


def test_batch_180_trains_in_pieces_on_a_laptop(toy_images):
    train = {"model": "mobilenetv2_100", "image_size": 224, "batch_size": 180}
    small, networks = capacity(toy_images, Machine(8, 8e9), train, repeats=40)
    assert small.slots == 1
    assert 8 <= small.micro_batch(networks) <= 40


def test_a_mistake_exits_with_2_and_no_traceback(toy_images, tmp_path):
    done = run(command(toy_study(toy_images, repeets=2), tmp_path))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_prints_the_plan_and_writes_nothing(toy_images, tmp_path):
    study = toy_study(
        toy_images, compare={"dropout": [0, 0.5]}, search={"lr": [0.1, 0.2, 0.3]}, trials=3, repeats=2
    )
    done = run(command(study, tmp_path, "--dry-run", "--data", "plantvillage"))
    assert done.returncode == 0
    for said in (
        "54,305 images",
        "dropout=0.5",
        "10 (6 search, 4 repeat), at most 20 epochs",
        "Workers",
        "Disk",
    ):
        assert said in done.stdout + done.stderr
    assert not (tmp_path / "out").exists()


def test_help_imports_nothing_heavy():
    script = "import sys, orchestrator.cli; print({'numpy', 'torch', 'ray', 'pydantic'} & set(sys.modules))"
    assert run([sys.executable, "-c", script]).stdout.strip() == "set()"


def test_missing_weights_give_one_message_with_the_ways_out(toy_images, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    study = toy_study(
        toy_images,
        compare={"model": ["test_resnet", "test_byobnet"]},
        overrides=[{"when": {"model": "test_byobnet"}, "train": {"init": "transfer"}}],
    )
    with pytest.raises(UserError, match="weights of test_byobnet") as refusal:
        sweep_here(study, tmp_path / "out")
    assert "--set 'compare.model=[test_resnet]'" in str(refusal.value)

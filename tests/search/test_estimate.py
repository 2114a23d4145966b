"""`--estimate`, and the advice for a study that would take too long."""

import re
import shlex

import pytest
import torch

from orchestrator.driver import estimate
from orchestrator.driver.plan import make_plan
from orchestrator.training import timing
from tests.inference.models import orchestrate
from tests.toys import command, resolved, toy_study


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.01)
    monkeypatch.setattr(timing, "keep_freed_pages", lambda: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.mark.parametrize("freeze", [False, True])
def test_real_steps_are_timed(freeze):
    pace = timing.measure_pace(resolved(model="test_resnet", image_size=32, freeze=freeze), 3, 1, False, 100)
    assert pace.training > 0 and pace.scoring > 0 and bool(pace.features) == freeze


def test_it_names_every_arm_and_leaves_nothing(toy_images, tmp_path, capsys):
    study = toy_study(toy_images, compare={"dropout": [0.1, 0.2]})
    done = orchestrate(capsys, *command(study, tmp_path, "--estimate")[3:])
    assert re.search(r"\d s  dropout=0.1\n.*\d s  dropout=0.2\n.*\d s  in all", done.out)
    assert [file.name for file in tmp_path.iterdir()] == ["toy.yaml"]


def seconds(study, monkeypatch, sets=()):
    monkeypatch.setattr(
        timing, "measure_pace", lambda recipe, **_: timing.Pace(recipe.image_size**2 / 1024, 0, 0)
    )
    return (
        estimate.print_estimate(make_plan(study | {"resources": {"cpus": 1}}, sets=sets))
        - estimate.START_AND_REPORT_SECONDS
    )


def test_it_counts_every_stage_and_allows_for_pruning(toy_images, monkeypatch):
    one = toy_study(toy_images, {"epochs": 10})
    assert seconds(one, monkeypatch) == pytest.approx(60 * 0.64 * 10)
    assert seconds(one | {"final_fit": True}, monkeypatch) == pytest.approx(60 * (0.64 + 0.8) * 10)
    searched = toy_study(toy_images, search={"dropout": {"low": 0, "high": 0.5}}, trials=400, repeats=0)
    assert 0.4 < seconds(searched, monkeypatch) / seconds(searched | {"pruner": "none"}, monkeypatch) < 0.7


def test_each_piece_of_advice_can_be_followed_and_saves_what_it_says(toy_images, monkeypatch, capsys):
    study = toy_study(toy_images, {"epochs": 400}, compare={"image_size": [256, 64]}, repeats=100)
    seconds(study, monkeypatch)
    advice = re.findall(r"--set (\S+): about ([\d.,]+) (\w+)", capsys.readouterr().out)
    assert [shlex.split(option)[0] for option, *_ in advice][:3] == [
        "train.epochs=8",
        "repeats=3",
        "compare.image_size=[64]",
    ]
    for option, amount, unit in advice[:3]:
        promised = float(amount.replace(",", "")) * {"days": 86400, "h": 3600}[unit]
        assert seconds(study, monkeypatch, shlex.split(option)) == pytest.approx(promised, rel=0.3)


def test_a_network_and_a_loss_of_the_users_own_are_timed(toy_images):
    small = ["train.model.backbone=test_resnet", "train.init=scratch", "train.image_size=32"]
    plan = make_plan("attention", data=toy_images, sets=small)
    assert estimate.print_estimate(plan) > estimate.START_AND_REPORT_SECONDS

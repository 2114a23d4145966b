"""`model: auto` probes a short list of backbones, and spends the rest of the time on the best."""

from dataclasses import replace

import pytest

from orchestrator.driver import inputs
from orchestrator.errors import UserError
from orchestrator.ledger.models import read_card
from orchestrator.search.forecast import Forecast
from orchestrator.study import backbones
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from tests.scripted import scripted
from tests.toys import sweep_here, toy_study

AUTO = {"model": "auto", "init": "transfer"}
TWO = Defaults(backbones=("a", "b"))
SCORES = {"test_resnet": 0.6, "test_efficientnet": 0.8, "test_vit": 0.7}
by_model = scripted(lambda job, epoch: SCORES[job.recipe.model])


@pytest.fixture
def unfetchable(monkeypatch, toy_weights):
    names = set()

    def fetch(model, info):
        if model in names:
            raise ConnectionError("out of reach")
        return toy_weights

    monkeypatch.setattr(backbones, "BACKBONES", [backbones.Backbone(name, 0.01) for name in SCORES])
    monkeypatch.setattr(inputs, "BACKBONES", backbones.BACKBONES)
    monkeypatch.setattr("orchestrator.training.pretrained.fetch", fetch)
    return names


def test_the_best_probe_gets_the_search_and_the_repeats(toy_images, tmp_path, unfetchable):
    study = toy_study(toy_images, AUTO, search={"dropout": [0.1, 0.3]}, final_fit=True)
    results, jobs = sweep_here(study, tmp_path, by_model)
    ran = [(trial.stage.name, job.recipe.model, job.recipe.freeze, job.test is None) for trial, job in jobs]
    assert ran == [
        *(("screen", name, True, True) for name in SCORES),
        *[("search", "test_efficientnet", False, True)] * 2,
        *((stage, "test_efficientnet", False, False) for stage in ("repeat", "final")),
    ]
    assert results.summary.model[0] == read_card(tmp_path / "model").recipe.model == "test_efficientnet"


@pytest.mark.parametrize(("joined", "chosen"), [(0.76, " + ".join(SCORES)), (0.74, "test_efficientnet")])
def test_joined_backbones_give_way_only_to_a_clearly_better_one(
    toy_images, tmp_path, unfetchable, joined, chosen
):
    def worker(job):
        for update in scripted(lambda job, epoch: SCORES.get(job.recipe.model, joined))(job):
            yield replace(update, epochs=[replace(epoch, margin=0.05) for epoch in update.epochs])

    _, jobs = sweep_here(toy_study(toy_images, AUTO | backbones.PROBE, repeats=0), tmp_path, worker)
    assert [len(job.weights) for _, job in jobs] == [1, 1, 1, 3]
    assert read_card(tmp_path / "model").recipe.model == chosen


@pytest.mark.parametrize(
    ("change", "searched"), [({"augment": "standard"}, []), ({"freeze": False}, []), ({}, ["preprocess"])]
)
def test_backbones_are_not_joined_where_that_would_cost_more_features(change, searched):
    assert backbones.candidates(TWO, Recipe(**backbones.PROBE), ["lr"]) == ["a", "b", "a + b"]
    assert backbones.candidates(TWO, Recipe(**backbones.PROBE | change), searched) == ["a", "b"]


def test_nor_on_so_many_images_that_the_head_would_take_minutes():
    large = Defaults.for_size(54_000).model_copy(update={"backbones": TWO.backbones})
    assert backbones.candidates(large, Recipe(**backbones.PROBE), []) == ["a", "b"]


def test_joined_backbones_win_a_tie_at_a_perfect_score(toy_images, tmp_path, unfetchable):
    worker = scripted(lambda job, epoch: 1.0, loss=lambda job: len(job.weights))
    sweep_here(toy_study(toy_images, AUTO | backbones.PROBE), tmp_path, worker)
    assert read_card(tmp_path / "model").recipe.backbones == list(SCORES)


def test_no_time_left_is_given_while_features_are_computed(toy_images, tmp_path, unfetchable, monkeypatch):
    left, hear = [], Forecast.hear

    def hear_and_ask(forecast, trial, update):
        hear(forecast, trial, update)
        left.extend([(trial.stage.name, forecast.seconds_left() is None)] * (trial.status == "running"))

    monkeypatch.setattr(Forecast, "hear", hear_and_ask)
    sweep_here(toy_study(toy_images, AUTO), tmp_path, by_model)
    assert set(left) == {("screen", True), ("repeat", False)}


def test_a_backbone_that_cannot_be_fetched_is_left_out_for_good(toy_images, tmp_path, unfetchable, capsys):
    unfetchable.add("test_efficientnet")
    results, _ = sweep_here(toy_study(toy_images, AUTO), tmp_path, by_model)
    assert results.trials.model.tolist() == ["test_resnet", "test_vit", "test_vit"]
    assert "Going on without test_efficientnet" in capsys.readouterr().err
    unfetchable.clear()
    assert not sweep_here(toy_study(toy_images, AUTO, time_limit="1h"), tmp_path, by_model)[1]


def test_a_slower_backbone_stands_in_for_the_only_affordable_one(unfetchable):
    unfetchable.add("test_resnet")
    assert inputs.fetchable(["test_resnet"]) == ["test_efficientnet"]


def test_if_every_probe_fails_the_arm_has_no_result(toy_images, tmp_path, unfetchable):
    study = toy_study(toy_images, AUTO, search={"dropout": [0.1, 0.3]})
    results, jobs = sweep_here(study, tmp_path, scripted(lambda job, epoch: None))
    assert len(jobs) == 3 and results.failures == {"default": "diverged as scripted"}


def test_the_list_follows_the_hardware_and_the_time_limit():
    names = [backbone.name for backbone in backbones.BACKBONES]
    assert backbones.affordable(54_000, 2, 0, None) == names[:1] == backbones.affordable(1000, 2, 0, 20)
    assert backbones.affordable(54_000, 8, 1, None) == names == backbones.affordable(54_000, 8, 0, 86_400)


@pytest.mark.parametrize(
    "keys", [{"train": AUTO | {"init": "scratch"}}, {"search": {"model": ["auto", "vgg16"]}}]
)
def test_what_cannot_go_with_it_is_refused(toy_images, tmp_path, keys):
    with pytest.raises(UserError, match="auto"):
        sweep_here(toy_study(toy_images, **keys), tmp_path)

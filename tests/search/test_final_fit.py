"""The model that users take: the winning recipe, trained on training and validation images together."""

from dataclasses import replace

import pytest

import orchestrator
from orchestrator.ledger.models import read_card
from orchestrator.ledger.store import open_ledger
from orchestrator.runtime.machine import Machine
from tests.scripted import by_dropout, scripted
from tests.toys import sweep_here, toy_study


def test_only_the_winner_gets_one_and_the_test_does_not_choose_it(toy_images, tmp_path, capsys):
    # The final fit tests worse than any repeat, and the other arm tests best.
    worker = scripted(
        lambda job, _: job.recipe.dropout,
        test=lambda job: 1 - job.recipe.dropout if len(job.validation) else 0.25,
    )
    study = toy_study(toy_images, compare={"dropout": [0.1, 0.5]}, repeats=2, final_fit=True)
    results, (*_, (_, repeat), (trial, final)) = sweep_here(study, tmp_path, worker)
    assert results.trials.stage.tolist() == ["repeat"] * 4 + ["final"]
    assert (set(final.train), len(final.validation)) == ({*repeat.train, *repeat.validation}, 0)
    assert final.test.tolist() == repeat.test.tolist() and final.recipe.dropout == 0.5
    card = read_card(tmp_path / "model")
    assert (card.trial, card.stage, card.test["accuracy"]) == (trial.id, "final", 0.25)
    assert "Its own test accuracy is 25.00%" in capsys.readouterr().out
    assert results.summary[["n", "test_accuracy_mean"]].values.tolist()[0] == [2, 0.5]
    assert not sweep_here(study, tmp_path, worker)[1]
    sweep_here(study, tmp_path, worker, set=["final_fit=false"])
    assert read_card(tmp_path / "model").stage == "repeat"


def test_it_takes_its_calibration_and_its_last_epoch_from_the_repeats(toy_images, tmp_path):
    temperatures, peaked = iter([2, 8]), scripted(lambda job, epoch: 1 - abs(epoch - 3) / 10)

    def worker(job):
        *updates, last = peaked(job)
        temperature = next(temperatures) if len(job.validation) else job.temperature
        return [*updates, replace(last, outcome=replace(last.outcome, temperature=temperature))]

    study = toy_study(toy_images, {"epochs": 6, "schedule": "constant"}, repeats=2, final_fit=True)
    sweep_here(study, tmp_path, worker)
    card = read_card(tmp_path / "model")
    assert (card.temperature, card.recipe.epochs) == (pytest.approx(4), 3)


def test_a_model_of_all_images_stands_apart_and_is_marked_untested(toy_images, tmp_path, capsys):
    results, jobs = sweep_here(toy_study(toy_images, {"epochs": 4}, final_fit="all"), tmp_path)
    assert (len(jobs[-1][1].train), jobs[-1][1].test) == (60, None)
    assert read_card(tmp_path / "model-untested").test is None
    assert "It is untested" in capsys.readouterr().out
    files = [file for row, file in enumerate(ledger_files(tmp_path)) if row in jobs[1][1].test]
    said = orchestrator.load_model(tmp_path).predict(files)
    right = [label in path for label, path in zip(said.label, said.path, strict=True)]
    assert (
        sum(right) / len(right)
        == read_card(tmp_path / "model").test["accuracy"]
        == results.trials.test_accuracy[1]
    )


def ledger_files(out):
    with open_ledger(out) as ledger:
        return ledger.images(ledger.read().data.fingerprint).files


def test_if_it_fails_the_first_repeat_is_the_model(toy_images, tmp_path, capsys):
    worker = scripted(lambda job, epoch: 0.9 if len(job.validation) else None)
    sweep_here(toy_study(toy_images, final_fit=True), tmp_path, worker)
    assert read_card(tmp_path / "model").stage == "repeat"
    assert "The final fit failed" in capsys.readouterr().out


def test_a_study_that_only_searches_never_reads_the_test_images(toy_images, tmp_path):
    study = toy_study(toy_images, search={"dropout": [0.1, 0.2]}, repeats=0, final_fit=True)
    assert [job.test for _, job in sweep_here(study, tmp_path, by_dropout)[1]] == [None, None]


@pytest.mark.parametrize(("resources", "threads"), [({}, 4), ({"cpus": 1}, None)])
def test_it_takes_the_cores_that_the_repeats_have_left(toy_images, tmp_path, monkeypatch, resources, threads):
    monkeypatch.setattr("orchestrator.driver.plan.this_machine", lambda: Machine(4, 10**11))
    study = toy_study(toy_images, repeats=4, final_fit=True, resources=resources)
    _, jobs = sweep_here(study, tmp_path, by_dropout)
    assert [job.threads for _, job in jobs] == [None] * 4 + [threads]

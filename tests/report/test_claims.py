"""The report and the terminal claim what the study shows, and no more."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn import metrics
from sklearn.calibration import calibration_curve

from orchestrator.ledger.stages import SCREEN
from orchestrator.ledger.store import open_ledger, read_study
from orchestrator.report.outputs import write_outputs
from orchestrator.report.standings_text import show_ranking
from orchestrator.report.writer import write_report
from tests.report.made_up import MadeUp
from tests.report.pages import report, text_of
from tests.report.recomputed import check_every_number, predictions, read, scores_of
from tests.scripted import scripted
from tests.toys import sweep_here, toy_study

pytestmark = pytest.mark.usefixtures("undrawn")
TWO = {"init": ["scratch", "transfer"]}


@pytest.fixture
def run(tmp_path, capsys):
    """Gives a made-up study's folder, its report and its standings in the terminal."""

    def run(*arguments, **options):
        out = MadeUp(*arguments, **options).write(tmp_path / "study")
        page = report(out)
        show_ranking(read_study(out))
        return out, page, capsys.readouterr().err

    return run


def apart(arm, part):
    return {"scratch": 0.4, "transfer": 0.9}[arm["init"]] - 0.3 * (part == "field")


def test_the_methods_tell_the_chosen_recipe_from_what_was_tried(tmp_path):
    out = MadeUp(trials=6, search={"freeze": [False, True]}, train={"views": 4}).write(tmp_path / "study")
    with open_ledger(out) as ledger:
        for trial in ledger.trials():
            trial.point = {"freeze": trial.stage.explores and trial.number > 0}
            trial.recipe = trial.recipe.replace(**trial.point)
            ledger.save(trial)
    tried, chosen = text_of(report(out), "methods").split("The chosen recipe was")
    assert "freeze (false or true)" in tried
    assert "frozen" not in chosen


def test_the_methods_give_a_frozen_arms_views_and_no_groups_where_none_were_used(run):
    methods = text_of(run(train={"freeze": True, "views": 4, "grouping": "none"})[1], "methods")
    assert "backbone was frozen" in methods
    assert "a fixed set of 4 augmented views" in methods
    assert not re.search(r"\bgroups?\b|leaf", methods)


@pytest.mark.parametrize(
    ("guided", "said"),
    [(0, "5 trials: 5 drawn at random."), (1, "1 proposed by a tree-structured Parzen estimator")],
)
def test_the_methods_name_and_cite_only_the_samplers_that_chose_a_trial(run, guided, said):
    out, page, _ = run(trials=5, sampler=lambda number: "tpe" if number < guided else "random")
    methods, bibliography = text_of(page, "methods"), (out / "references.bib").read_text()
    assert said in methods
    assert ("Parzen" in methods) == ("bergstra2011" in bibliography) == bool(guided)
    assert set(re.findall(r"\(([A-Z][^()]+, \d{4})\)", methods)) == set(re.findall("% (.*)", bibliography))
    assert "2 CPU cores" in methods and "PyTorch 1.0" in methods


def test_a_winner_that_always_says_healthy_is_exposed(run):
    _, page, terminal = run(
        classes=("healthy", "rust"),
        labels=lambda leaf, place: (leaf % 8 == 1).astype(int),
        says=lambda trial, predicted: 0 * predicted,
    )
    for text in (terminal, text_of(page, "warnings") + text_of(page, "caveats")):
        assert "always answering “healthy” gives a test accuracy of 87.50%" in text
        assert "does not beat the majority baseline" in text
        assert text.count("never predicts “rust”") == 1


def test_a_smoke_run_names_no_winner_and_says_everywhere_that_it_means_nothing(run, undrawn):
    out, page, terminal = run(TWO, smoke=True, repeats=1, accuracy=apart)
    files = [out / "summary.csv", out / "trials.csv", *out.glob("tables/*")]
    figures = [str(figure.texts) for figure in undrawn.values()]
    for text in (terminal, text_of(page, "answer"), *(file.read_text() for file in files), *figures):
        assert "mean nothing" in text
        assert not re.search("Winner|wins|[Rr]eport the test|is better", text)
    assert read(out / "summary.csv")["rank"].isna().all()
    with open_ledger(out) as ledger:
        assert write_outputs(ledger, ledger.read()).winner is None


def test_the_saved_model_is_the_final_fit(run):
    def says(trial, predicted):
        return np.minimum(predicted, 1) if trial.stage.name == "final" else predicted

    out, page, terminal = run(final_fit=True, says=says)
    final = read(out / "trials.csv").iloc[-1]
    assert f"model/ is trial {final.trial}, a final fit" in text_of(page, "caveats")
    assert f"Its own test accuracy is {final.test_accuracy:.2%}" in text_of(page, "caveats")
    assert f"(trial {final.trial})" in text_of(page, "figure-mistakes")
    assert "trained on the train and validation images for 4 epochs" in text_of(page, "methods")
    assert text_of(page, "warnings") == "model/ never predicts “rust” on the test images."
    assert "does not beat" not in terminal
    assert check_every_number(out)


def test_a_class_without_test_images_is_named_and_in_no_average(run):
    out, page, _ = run(labels=lambda leaf, place: np.where(place < 0.2, leaf % 2, leaf % 3))
    assert "No test image is of “rust”" in text_of(page, "caveats")
    assert check_every_number(out)


def test_unequal_repeats_are_said_to_be_ranked_on_the_shared_ones(run):
    _, page, terminal = run(
        TWO, fate=lambda arm, _, n: None if n and arm["init"] == "scratch" else "complete"
    )
    assert all("ranked on the 1 repeat that they share" in text for text in (page, terminal))


def test_equal_arms_come_with_what_would_tell_them_apart(run):
    out, page, _ = run(TWO, accuracy=lambda arm, part: 0.8 + 0.06 * (arm["init"] == "transfer"))
    advice = read(out / "tables/against-leader.csv")["to tell them apart"][0]
    assert re.match(r"about [\d,]+ (repeats|test images)", advice)
    assert advice in text_of(page, "caveats")


@pytest.mark.parametrize("metric", ["loss", "mcc", "auc"])
def test_the_opening_and_the_differences_use_the_studys_metric(run, metric):
    out, page, _ = run(TWO, metric=metric, repeats=5, images=900, accuracy=apart)
    scratch, transfer = (
        np.mean([scores_of(predictions(out, trial))[metric] for trial in range(first, first + 5)])
        for first in (1, 6)
    )
    assert f" of {transfer:.4f} (95% interval" in text_of(page, "answer")
    versus = read(out / "tables/against-leader.csv").iloc[0]
    assert (versus.difference, versus.verdict) == (approx(scratch - transfer, abs=1e-5), "worse")


def test_the_curves_are_scikit_learns(run, undrawn):
    out = run()[0]
    said = pd.concat(predictions(out, trial) for trial in (1, 2, 3))
    figure = undrawn["roc-and-precision-recall"]
    legend = [text.get_text() for text in figure.legends[0].texts]
    for roc, recall in zip(figure.axes[0].lines[1:], figure.axes[1].lines, strict=True):
        pair = said.label == roc.get_label(), said[f"p {roc.get_label()}"]
        auc, precision = metrics.roc_auc_score(*pair), metrics.average_precision_score(*pair)
        assert f"{roc.get_label()}: AUC {auc:.3f}, AP {precision:.3f}" in legend
        assert metrics.auc(*roc.get_data()) == approx(auc)
        for line, points in (
            (roc, metrics.roc_curve(*pair, drop_intermediate=False)[:2]),
            (recall, metrics.precision_recall_curve(*pair)[1::-1]),
        ):
            assert {*map(tuple, line.get_xydata().round(9))} <= {*map(tuple, np.transpose(points).round(9))}
    accuracy, confidence = calibration_curve(
        said.label == said.predicted, said.confidence, n_bins=15, strategy="uniform"
    )
    drawn = undrawn["reliability"].axes[0].lines[1].get_data()
    assert np.ravel(drawn) == approx([*confidence, *accuracy], abs=1e-5)


def test_external_sets_show_each_arms_drop(run):
    out, page, _ = run(TWO, external=("field",), accuracy=apart)
    summary, table = read(out / "summary.csv"), read(out / "tables/external.csv")
    assert list(summary.external_field_accuracy_mean) == approx([0.61, 0.11])
    assert list(read(out / "trials.csv").external_field_accuracy[:3]) == approx([0.1, 0.11, 0.12])
    assert list(table["accuracy drop"]) == approx(list(summary.test_accuracy_mean - [0.61, 0.11]))
    assert "“field” the winner's accuracy is 61.00%" in text_of(page, "caveats")
    assert "external images (field)" in text_of(page, "methods")


def test_screening_has_a_table_and_a_sentence(tmp_path):
    out = MadeUp(train={"augment": "none", "model": "resnet18"}).write(tmp_path / "study")
    with open_ledger(out) as ledger:
        study = ledger.read()
        (arm,), models = study.arms, ["resnet18", "vgg16"]
        for number, model in enumerate(models):
            probe = {"stage": SCREEN, "number": number, "best_epoch": 1 + number, "scores": {}}
            recipe = study.trials[0].recipe.replace(model=model, freeze=True)
            study.trials.append(replace(study.trials[0], id=9 + number, recipe=recipe, **probe))
        study.arms[0] = replace(arm, recipe=arm.recipe.replace(model="auto"), search={"model": models})
        page = write_report(ledger, study).read_text()
    assert "2 models (resnet18 and vgg16), each with a frozen backbone" in text_of(page, "methods")
    assert list(read(out / "tables/screen.csv").model) == ["vgg16", "resnet18"]


def test_folds_are_pooled_in_every_table(toy_images, tmp_path):
    study = toy_study(
        toy_images, compare={"split": ["3-fold", "80/20"], "dropout": [0.1, 0.2]}, repeats=2, final_fit=True
    )
    worker = scripted(
        lambda job, _: job.recipe.dropout, test=lambda job: 0.5 if 0 in job.test else 0.6 + job.recipe.dropout
    )
    sweep_here(study, tmp_path, worker)
    page = report(tmp_path)
    assert check_every_number(tmp_path)
    assert "In 3-fold cross-validation" in text_of(page, "methods")
    assert "a final fit on the train and validation images of fold 1" in text_of(page, "caveats")
    assert read(tmp_path / "tables/data.csv").filter(like="fold ").iloc[-1].sum() == 60
    assert set(read(tmp_path / "trials.csv").fold.dropna()) == {1, 2, 3}


def test_format_1_gains_the_metrics_that_need_no_probabilities(tmp_path, undrawn):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/v1.tar.xz", tmp_path, filter="data")
    report(tmp_path / "out")
    best = read(tmp_path / "out/summary.csv").iloc[0]
    assert np.isnan(best.test_auc_mean) and np.isfinite([best.test_mcc_mean, best.test_ece_mean]).all()
    assert "reliability" in undrawn and "roc-and-precision-recall" not in undrawn
    assert check_every_number(tmp_path / "out")

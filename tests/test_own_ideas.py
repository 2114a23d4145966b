"""A user's network and loss, from the study file to the saved model."""

import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import orchestrator
from orchestrator.errors import UserError
from orchestrator.study.arms import expand
from orchestrator.study.reader import bundled, open_study, read_study
from orchestrator.training.model import build
from orchestrator.training.model_spec import checked_specs, spec_at
from tests.toys import TINY, finish, numbers, resolved, sweep_here, toy_job, toy_study, write_images

FUNCTIONS = """
import timm, torch
from torch import nn

def plain(classes, pretrained):
    overlay = {"file": __file__.replace("mine.py", "weights.safetensors")}
    return timm.create_model("test_resnet", pretrained=pretrained, pretrained_cfg_overlay=overlay, num_classes=classes)

def wrapped(classes, pretrained, width=4):
    body = plain(0, pretrained)
    body.conv1.requires_grad_(False)
    return nn.Sequential(body, nn.LazyLinear(width), nn.ReLU(), nn.Linear(width, classes))

class Flat(nn.Module):
    def __init__(self, classes, pretrained, fail=False):
        super().__init__()
        self.conv, self.fc, self.fail = nn.Conv2d(3, 4, 8, 8), nn.Linear(64, classes), fail
    def forward(self, x):
        assert not self.fail or len(x) < 3, "too many"
        return self.fc(self.conv(x).view(len(x), -1)).log_softmax(1)

def fixed(classes, pretrained):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(7))

def needy(classes, pretrained, width): ...
def deaf(classes): ...
def scaled(logits, labels, scale=1):
    return scale * nn.functional.cross_entropy(logits, labels, reduction="none")
def mean(logits, labels):
    return scaled(logits, labels).mean()
"""


@pytest.fixture
def mine(tmp_path):
    import timm

    (tmp_path / "mine.py").write_text(FUNCTIONS)
    state = timm.create_model("test_resnet").state_dict()
    trained = {name: each + 0.01 if each.is_floating_point() else each for name, each in state.items()}
    safetensors.torch.save_file(trained, tmp_path / "weights.safetensors")
    return lambda function: f"{tmp_path}/mine.py:{function}"


def spec_of(train, **keys):
    written = open_study({"data": "demo", "train": TINY | train} | keys)
    (arm,) = expand(read_study(written), written)
    return spec_at(arm, checked_specs(arm, written, 3), {})


def trained(folder, **train):
    spec = spec_of(train)
    recipe = resolved(**spec.recipe.model_dump() | {"micro_batch": 64})
    return finish(
        replace(
            toy_job(folder), recipe=recipe, code=spec.code, weights=(spec.weights,) if spec.weights else ()
        )
    )


@pytest.mark.parametrize(
    "settings", [{}, {"init": "transfer"}, {"init": "transfer", "freeze": True, "head": "multiscale"}]
)
def test_a_function_that_returns_a_timm_model_gives_the_numbers_of_its_name(mine, tmp_path, settings):
    weights = {"weights": str(tmp_path / "weights.safetensors")} if settings else {}
    by_name, own = (
        trained(tmp_path, **settings, **weights),
        trained(tmp_path, model=mine("plain"), **settings),
    )
    assert len(own[0]) == 2
    assert numbers(own[0]) == numbers(by_name[0])


def test_a_worker_gets_the_pretrained_layers_and_seeds_the_new_ones(mine, tmp_path):
    spec = spec_of({"model": mine("wrapped"), "init": "transfer", "model.width": 5})
    original = safetensors.torch.load((tmp_path / "weights.safetensors").read_bytes())["conv1.0.weight"]
    (tmp_path / "weights.safetensors").unlink()
    one, other = (build(spec.recipe, 3, (spec.weights,), seed, spec.code["model"]) for seed in (1, 2))
    for network in (one, other):
        assert torch.equal(network.backbone.net[0].conv1[0].weight, original)
        assert not network.backbone.net[0].conv1[0].weight.requires_grad
        assert (network.head[0].p, network.head[1].in_features) == (0.2, 5)
    assert not torch.equal(one.backbone.net[1].weight, other.backbone.net[1].weight)


def test_a_network_without_a_last_linear_layer_trains_and_records_no_dropout(mine, tmp_path):
    assert spec_of({"model": mine("Flat")}).recipe.dropout == 0
    epochs, outcome = trained(tmp_path, model=mine("Flat"), lr=3e-3, epochs=6)
    assert outcome.status == "complete", outcome.details
    assert epochs[-1].train_loss < 0.9 * epochs[0].train_loss


def test_an_error_in_a_trial_gives_the_users_line(mine, tmp_path):
    _, outcome = trained(tmp_path, model=mine("Flat"), **{"model.fail": True})
    assert outcome.error == "AssertionError: too many (mine.py, line 19)"


def test_losses_agree_where_they_should(mine, tmp_path):
    def losses(**train):
        return [epoch.train_loss for epoch in trained(tmp_path, **train)[0]]

    usual = losses(label_smoothing=0)
    assert losses(loss=mine("scaled")) == usual
    assert losses(loss="focal", label_smoothing=0, **{"loss.gamma": 0}) == pytest.approx(usual)
    assert losses(loss=mine("scaled"), **{"loss.scale": 2})[0] == pytest.approx(2 * usual[0], rel=0.01)
    assert losses(loss="focal", label_smoothing=0)[0] < 0.7 * usual[0]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"model": ":wrapped", "model.widht": 2}, "Did you mean 'model.width'"),
        ({"model": ":wrapped", "model.width": "x"}, r"TypeError.*\(mine.py, line 12\)"),
        ({"model": ":wrapped", "head": "dense"}, "head cannot apply"),
        ({"model": ":wrapped", "drop_path": 0.1}, "drop_path cannot apply"),
        ({"model": ":wrapped", "init": "transfer", "freeze": True}, "would keep their random weights"),
        ({"model": ":Flat", "init": "transfer"}, "loads no weights"),
        ({"model": ":Flat", "l2": 0.1}, "l2 cannot apply"),
        ({"model": ":Flat", "image_size": 64}, r"fails on images of 64 px.*\(mine.py, line 20\)"),
        ({"model": ":fixed"}, "one for each class"),
        ({"model": ":needy"}, "Set model.width"),
        ({"model": ":needy", "model.width": 1}, "returned NoneType"),
        ({"model": ":deaf"}, "must take classes and pretrained"),
        ({"model.width": 2}, "test_resnet takes no arguments"),
        ({"loss.gamma": 2}, "cross_entropy takes no arguments"),
        ({"loss": "focal", "loss.gamma": -1}, "0 or more"),
        ({"loss": ":mean"}, "one loss for each image"),
        ({"loss": ":scaled", "label_smoothing": 0.2}, "label_smoothing cannot apply"),
    ],
)
def test_what_cannot_work_is_refused_before_the_sweep(mine, train, message):
    with pytest.raises(UserError, match=message):
        spec_of({name: mine(value[1:]) if str(value)[0] == ":" else value for name, value in train.items()})


def ablation(folder, names=("Baseline", "By name", "CBAM", "Poly")):
    net, small = f"{folder}/code/mine.py:net", {"model.backbone": "test_resnet"}
    changes = [
        {},
        {"model": "test_resnet"},
        {"model.attention": "cbam", "search": {"model.reduction": {"low": 2, "high": 8}}},
        {"model.attention": "cbam", "loss": f"{folder}/code/mine.py:poly", "loss.scale": 2},
    ]
    train = {"model": net, "image_size": 64, "epochs": 1} | small
    return toy_study(folder / "photos", train, arms=dict(zip(names, changes, strict=True)), trials=2)


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "photos", per_class=10)
    shutil.copytree(bundled()["attention"].with_suffix(""), tmp_path / "code")
    return tmp_path


def test_renaming_trains_nothing_and_an_edit_restarts_only_the_arms_that_use_the_file(folder):
    def run(study):
        results, jobs = sweep_here(study, folder / "out")
        assert not results.failures
        return results, {job.recipe.model.rpartition(":")[2] for _, job in jobs}

    assert run(ablation(folder))[1] == {"net", "test_resnet"}
    results, ran = run(ablation(folder, "ABCD"))
    assert (sorted(results.summary["arm"]), ran) == (list("ABCD"), set())
    assert not run(folder / "out/study.yaml")[1]
    with (folder / "code/blocks.py").open("a") as file:
        file.write("# Edited.\n")
    assert run(ablation(folder))[1] == {"net"}


def test_the_saved_model_and_the_report_stand_without_the_source(folder):
    from mlflow.models import Model

    from orchestrator.inference.export import export_onnx
    from orchestrator.inference.gradcam import GradCam
    from orchestrator.inference.saved import read_model
    from orchestrator.ledger.store import open_ledger
    from orchestrator.report.ablation import ablation_table
    from orchestrator.report.evidence import gather
    from orchestrator.tracking.logged_model import _assemble

    out, photo = folder / "out", next(folder.glob("photos/*/*"))
    results, _ = sweep_here(ablation(folder, ("<Base>", "By name", "CBAM", "Poly")), out)
    shutil.rmtree(folder / "code")
    assert "&lt;Base&gt;" in results._repr_html_()
    assert results.summary.set_index("arm").loc["Poly", "loss.scale"] == 2
    assert results.trials["model.reduction"].dropna().between(2, 8).all()

    with pytest.raises(UserError, match=r"mine\.py and .*blocks\.py.*--trust-code"):
        orchestrator.load_model(out, "Poly")
    model = orchestrator.load_model(out, "Poly", trust_code=True)
    assert model.predict(photo)["label"][0] in model.classes
    assert GradCam(model.saved).heat(model.pixels(photo)).shape == (2, 2)
    with pytest.raises(UserError, match="--trust-code"):
        export_onnx(read_model(model.saved.folder), folder / "leaf.onnx")
    export_onnx(model.saved, folder / "leaf.onnx")
    assert (folder / "leaf.onnx").exists()
    _assemble(logged := folder / "logged", model.saved.folder, Model())
    assert (
        orchestrator.load_model(logged / "model", trust_code=True).predict(photo).equals(model.predict(photo))
    )

    with open_ledger(out) as ledger:
        study = ledger.read()
        evidence = gather(ledger, study, ledger.images(study.data.fingerprint))

    def rows(trust_code):
        table = ablation_table(evidence, trust_code)
        return [dict(zip((c.full_heading for c in table.columns), row, strict=True)) for row in table.rows]

    assert [row["GFLOPs"] is None for row in rows(False)] == [True, False, True, True]
    base, by_name, cbam, poly = rows(True)
    assert rows(False) == [base, by_name, cbam, poly]
    assert (base["arm"], base["difference"]) == ("<Base>", None)
    assert cbam["changes"] == "model.attention=cbam, model.reduction searched"
    assert "loss=mine.py:poly" in poly["changes"]
    assert poly["difference"] == pytest.approx(poly["test accuracy"] - base["test accuracy"])
    assert base["parameters"] == by_name["parameters"] < poly["parameters"]
    assert base["GFLOPs"] == by_name["GFLOPs"] < poly["GFLOPs"]
    assert poly["CPU ms"] > 0

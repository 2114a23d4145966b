import numpy as np
import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support
from torch import nn

from orchestrator.metrics import Predictions, class_scores, confusion, scores
from orchestrator.study.recipe import Recipe
from orchestrator.training.model import build, count_parameters
from orchestrator.training.separable import convert_block
from tests.toys import finish, toy_job


def test_the_separable_block_of_the_plantvillage_paper():
    shapes = [(3, 32, 1), *[(32, 64, 1)] * 3, (64, 96, 3), (64, 48, 5), (32, 32, 1)]
    block = nn.ModuleList(nn.Conv2d(*shape) for shape in shapes)
    assert count_parameters(block) == 139_760
    convert_block(block)
    assert count_parameters(block) == 19_056


def test_a_converted_convolution_keeps_its_geometry():
    block = nn.Sequential(nn.Conv2d(4, 6, (1, 7), stride=2, padding=(0, 3)))
    convert_block(block)
    assert block[0][0].groups == 4
    assert block(torch.randn(2, 4, 9, 9)).shape == (2, 6, 5, 5)


@pytest.mark.parametrize(
    ("name", "kept"),
    [("InceptionV3", ("Conv2d_",)), ("InceptionResNetV2", ("conv2d_", "repeat_2", "block8"))],
)
def test_only_the_stem_and_the_c_blocks_keep_full_convolutions(name, kept):
    with torch.device("meta"):
        net = build(Recipe(model=name, separable=True, image_size=96), 3).backbone.net
    full = [
        n
        for n, m in net.named_modules()
        if isinstance(m, nn.Conv2d) and m.groups == 1 and m.kernel_size != (1, 1)
    ]
    assert {prefix for prefix in kept for layer in full if layer.startswith(prefix)} == set(kept)
    assert all(layer.startswith(kept) for layer in full)


@pytest.mark.parametrize(
    ("head", "size"), [("dense", 6_456_583), ("original", 119_574_535), ("batchnorm", 4615)]
)
def test_the_heads_on_vgg16(head, size):
    with torch.device("meta"):
        model = build(Recipe(model="VGG16", head=head, image_size=224), 7)
    assert (count_parameters(model.head), count_parameters(model.backbone)) == (size, 14_714_688)


@pytest.mark.parametrize("model", ["test_efficientnet", "test_vit"])
@pytest.mark.parametrize("head", ["original", "batchnorm", "dense"])
def test_every_head_trains_on_convolutions_and_transformers(tmp_path, model, head):
    epochs, outcome = finish(
        toy_job(tmp_path, {"model": model, "head": head, "epochs": 6, "augment": "none"})
    )
    assert outcome.status == "complete"
    assert epochs[-1].train_loss < epochs[0].train_loss


def macro_scores(truth, predicted):
    said = Predictions.from_logits(np.arange(len(truth)), truth, np.eye(7)[predicted])
    return list(scores(truth, said, ["accuracy", "macro_precision", "macro_recall", "macro_f1"]).values())


def test_table_3_of_the_pepper_paper():
    matrix = np.diag([3, 32, 15, 31, 29, 22, 24])
    for (row, column), count in {(0, 1): 3, (0, 3): 1, (0, 4): 6, (1, 3): 1, (6, 1): 2, (6, 5): 1}.items():
        matrix[row, column] = count
    truth, predicted = np.divmod(np.repeat(np.arange(49), matrix.ravel()), 7)
    each = class_scores(confusion(truth, predicted, 7))
    assert [round(value, 2) for value in macro_scores(truth, predicted)] == [0.92, 0.94, 0.87, 0.87]
    assert [round(np.average(column, weights=each.support), 2) for column in each[:3]] == [0.93, 0.92, 0.90]
    assert [round(column[0], 2) for column in each[:3]] == [1.00, 0.23, 0.38]


@pytest.mark.parametrize("seed", range(10))
def test_scores_agree_with_scikit_learn(seed):
    truth, predicted = np.random.default_rng(seed).integers(0, 6, (2, 8))
    expected = precision_recall_fscore_support(
        truth, predicted, labels=np.unique(truth), average="macro", zero_division=0
    )[:3]
    assert macro_scores(truth, predicted)[1:] == pytest.approx(expected)

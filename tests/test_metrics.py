import numpy as np
import pytest
from sklearn import metrics

from orchestrator.metrics import METRICS, SELECTING, Predictions, scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drawn(seed, images=200, present=4, classes=5, skill=2.0):
    """Classes of unequal size, of which the model knows more than the images have. Some logits tie."""
    random = np.random.default_rng(seed)
    truth = np.minimum(random.geometric(0.4, images), present) - 1
    logits = (np.eye(classes)[truth] * skill + random.standard_normal((images, classes))).round(seed % 2 * 3)
    return truth, Predictions.from_logits(np.arange(images), truth, logits)


@pytest.mark.parametrize("seed", range(8))
def test_the_scores_of_an_epoch_are_scikit_learns(seed):
    truth, said = drawn(seed, present=2 + seed % 4, skill=seed)
    found = scores(truth, said)
    assert scores(truth, said, METRICS) == pytest.approx(found)
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, said.predicted))


def test_auc_is_the_macro_average_of_one_against_the_rest():
    truth, said = drawn(1, present=5)
    expected = metrics.roc_auc_score(truth, said.probabilities(), multi_class="ovr")
    assert scores(truth, said)["auc"] == pytest.approx(expected)


def test_calibration_error_weighs_each_bin_by_its_images():
    confidence = np.array([0.9] * 8 + [0.5] * 2)
    said = Predictions(np.arange(10), np.array([0] * 6 + [1] * 3 + [0]), confidence, np.zeros(10))
    assert scores(np.zeros(10, int), said)["ece"] == pytest.approx(0.8 * 0.15)


def test_a_constant_answer_scores_at_chance():
    truth = np.array([0] * 54 + [1] * 8)
    said = Predictions.from_logits(np.arange(62), truth, np.tile([2.0, 0], (62, 1)))
    chance = {"balanced_accuracy": 0.5, "mcc": 0, "kappa": 0, "auc": 0.5}
    assert scores(truth, said, chance) == chance
    assert scores(truth, said).items() >= chance.items()


def test_auc_is_left_out_without_probabilities_or_a_second_class():
    truth, said = drawn(0)
    old = Predictions(said.rows, said.predicted, said.confidence, said.loss)
    for found in (scores(truth, old), scores(*drawn(0, present=1, skill=20))):
        assert set(METRICS) - set(found) == {"auc"}
        assert np.isfinite([*found.values()]).all()


@pytest.mark.parametrize("name", SELECTING)
def test_values_by_image_give_the_score_and_the_jackknifes_spread(name):
    (truth, said), metric = drawn(1, images=300), METRICS[name]
    values = metric.by_image(truth, said)
    without = [metric.compute(truth[kept], said.take(kept)) for kept in ~np.eye(300, dtype=bool)]
    assert values.mean() == pytest.approx(metric.compute(truth, said))
    assert values.std() == pytest.approx(299 * np.std(without), rel=0.05)

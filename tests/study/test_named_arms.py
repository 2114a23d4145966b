import pytest

from orchestrator.errors import UserError
from orchestrator.study.arms import expand
from orchestrator.study.defaults import Defaults
from orchestrator.study.reader import open_study, read_study
from orchestrator.study.writer import as_mapping, spelt_out

ARMS = {"Baseline": {}, "Focal": {"loss": "focal", "search": {"loss.gamma": {"low": 0.5, "high": 3}}}}


def arms_of(sets=(), **keys):
    written = open_study({"data": "demo"} | keys, assignments=sets)
    return expand(read_study(written), written)


def test_named_arms_combine_with_compare_and_keep_their_order():
    arms = arms_of(arms=ARMS, compare={"init": ["transfer", "scratch"]})
    assert [arm.name for arm in arms] == [
        f"{name}, init={init}" for name in ARMS for init in ("transfer", "scratch")
    ]
    assert [arm.trials for arm in arms] == [0, 0, 10, 10]
    assert not arms[2].search["loss.gamma"].whole


def test_the_command_line_beats_an_arm_which_beats_an_override():
    keys = {
        "arms": {"A": None, "B": {"epochs": 3, "lr": 0.1, "optimizer": "sgd"}},
        "overrides": [{"when": {"optimizer": "sgd"}, "train": {"lr": 0.5, "momentum": 0.5}}],
    }
    a, b = (arm.recipe for arm in arms_of(["train.epochs=7"], **keys))
    assert (a.epochs, a.momentum, b.epochs, b.lr, b.momentum) == (7, 0.9, 7, 0.1, 0.5)


def test_an_argument_is_set_from_the_command_line_and_skips_arms_that_have_no_function():
    keys = {"arms": {"A": {}, "B": {"loss": "focal"}}}
    assert [arm.recipe.arguments("loss") for arm in arms_of(["train.loss.gamma=1"], **keys)] == [
        {},
        {"gamma": 1},
    ]
    assert arms_of(["arms.B.loss.gamma=3"], **keys)[1].recipe.arguments("loss") == {"gamma": 3}


def test_the_resolved_study_reads_back_to_the_same_arms():
    written = open_study(
        {"data": "demo", "arms": ARMS | {"Long": {"epochs": 9, "lr": 1}}}, None, ["train.epochs=2"]
    )
    study = read_study(written)
    again = arms_of(**as_mapping(spelt_out(study, Defaults())))
    assert [(a.name, a.recipe, a.search) for a in again] == [
        (a.name, a.recipe, a.search) for a in expand(study, written)
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"arms": {"A": {}, "B": {"epochs": 15}}}, "'A' and 'B' come to the same settings"),
        ({"arms": {"A": {"epoch": 2}}}, "Did you mean 'epochs'"),
        ({"arms": {"A": {"train": {"epochs": 2}}}}, "right under its name"),
        ({"arms": {"A": {"lr": 1}}, "compare": {"lr": [1, 2]}}, "lr is compared"),
        ({"arms": {" ": {}}}, "one line of up to 80"),
        ({"arms": ["A", "B"]}, "arms cannot be"),
        ({"train": {"model.width": {"a": 1}}}, "model.width cannot be"),
        ({"train": {"model": "mine.py"}}, "mine.py:net"),
        ({"train": {"loss": "focall"}}, "Did you mean 'focal'"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        arms_of(**keys)

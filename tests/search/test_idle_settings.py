"""A setting either acts, or is refused by name."""

import pytest

from orchestrator.driver.plan import make_plan
from orchestrator.errors import UserError
from orchestrator.study.arms import expand
from orchestrator.study.reader import open_study, read_study
from tests.scripted import by_dropout
from tests.toys import sweep_here, toy_study, write_images

LR = {"lr": {"low": 1e-4, "high": 1e-2}}


def arms_of(*sets, **keys):
    written = open_study({"data": "demo"} | keys, assignments=sets)
    return expand(read_study(written), written)


@pytest.mark.parametrize(
    ("when", "said"),
    [
        ({"model": "vgg16"}, "no arm has model vgg16"),
        ({"model": ["test_resnet", "test_resnt"]}, "Did you mean 'test_resnet'"),
        ({"lr": 1e-3}, "set lr under train or compare"),
        ({"dropout": 0.3}, "no arm has dropout 0.3"),
    ],
)
@pytest.mark.parametrize("sets", [[], ["compare.dropout=[0.1]"]])
def test_an_override_that_picks_no_arm_is_refused(toy_images, when, said, sets):
    study = toy_study(
        toy_images, compare={"dropout": [0.1, 0.2]}, overrides=[{"when": when, "train": {"l1": 1}}]
    )
    with pytest.raises(UserError, match=said):
        make_plan(study, sets=sets)


def test_the_default_image_size_is_not_guessed_at(toy_images):
    study = toy_study(
        toy_images, {"image_size": None}, overrides=[{"when": {"image_size": 160}, "skip": True}]
    )
    with pytest.raises(UserError, match="set image_size under train"):
        make_plan(study)


@pytest.mark.parametrize("narrowed", ["compare.dropout=[0.1]", "train.dropout=0.5"])
def test_a_narrowed_study_runs_and_so_does_the_file_that_it_saves(toy_images, tmp_path, narrowed):
    overrides = [{"when": {"dropout": 0.2}, "train": {"l1": 1}}]
    study = toy_study(toy_images, compare={"dropout": [0.1, 0.2]}, overrides=overrides)
    assert set(sweep_here(study, tmp_path / "out", by_dropout, set=[narrowed])[0].trials.l1) == {0}
    assert len(make_plan((tmp_path / "out/study.yaml").rename(tmp_path / "copy.yaml")).arms) == 1


def test_an_architecture_picks_its_arms_whatever_their_weights():
    overrides = [{"when": {"model": "vgg16"}, "train": {"l1": 1}}]
    arms = arms_of(compare={"model": ["vgg16.tv_in1k", "vgg16_bn"]}, overrides=overrides)
    assert [arm.recipe.l1 for arm in arms] == [1, 0]


@pytest.mark.parametrize("typed", ["search.lr.high=0.5", "search={lr: {low: 1e-4, high: 0.5}}"])
@pytest.mark.parametrize("override", [{"search": LR}, {"train": {"lr": 0.1}}])
def test_the_command_line_beats_overrides_at_any_depth(typed, override):
    (arm,) = arms_of(typed, search=LR, overrides=[{"when": {}} | override])
    assert arm.search["lr"].high == 0.5


@pytest.mark.parametrize("section", ["compare", "search"])
@pytest.mark.parametrize(
    ("values", "train"),
    [
        ({"views": [3, 9]}, {}),
        ({"views": [3, 9]}, {"freeze": True, "augment": "none"}),
        ({"patience": [20, 30]}, {"epochs": 10}),
        ({"micro_batch": [64, 128]}, {"batch_size": 32}),
        ({"weights": [__file__, None]}, {"init": "scratch"}),
    ],
)
def test_values_that_change_nothing_are_refused(section, values, train):
    with pytest.raises(UserError, match=f"{next(iter(values))}.* needs"):
        arms_of(train=train, **{section: values})


def test_validation_is_refused_where_the_split_names_its_own(tmp_path):
    with pytest.raises(UserError, match="validation needs a split that names no"):
        arms_of(train={"split": "70/10/20"}, compare={"validation": [0.1, 0.3]})
    write_images(tmp_path / "all")
    for number, file in enumerate(sorted((tmp_path / "all").glob("*/*"))):
        folder = tmp_path / "data" / ("train", "val", "test")[number % 20 // 8] / file.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        file.rename(folder / f"{number}.png")
    with pytest.raises(UserError, match="validation needs"):
        sweep_here(toy_study(tmp_path / "data", compare={"validation": [0.1, 0.3]}), tmp_path / "out")


def test_a_setting_is_searched_only_in_the_arms_where_it_acts():
    arms = arms_of(compare={"freeze": [True, False]}, search={"views": [3, 9]} | LR)
    assert [list(arm.search) for arm in arms] == [["views", "lr"], ["lr"]]
    assert len(arms_of(compare={"views": [3, 9]}, search={"freeze": [True, False]})) == 2


@pytest.mark.parametrize("train", [{"init": "scratch"}, {"freeze": True}])
def test_trained_stages_are_compared_only_where_some_would_be_frozen(train):
    with pytest.raises(UserError, match="trained_stages needs init: transfer"):
        arms_of(train=train, compare={"trained_stages": [1, "all"]})


def test_an_override_must_fit_one_named_arm_whole(toy_images):
    keys = {"arms": {"a": {"l1": 1}, "b": {"l2": 1}}}
    with pytest.raises(UserError, match="no arm has all of these"):
        make_plan(toy_study(toy_images, overrides=[{"when": {"l1": 1, "l2": 1}, "skip": True}], **keys))
    plan = make_plan(toy_study(toy_images, overrides=[{"when": {"l1": 1, "l2": 0}, "skip": True}], **keys))
    assert [arm.name for arm, _ in plan.arms] == ["b"]


@pytest.mark.parametrize(
    ("name", "decays"), [("jalapeno", {1e-5, 1e-4}), ("pepper-vgg", {0}), ("plantvillage", {0})]
)
def test_the_papers_studies_take_none_of_our_extras(name, decays):
    written = open_study(name)
    recipes = [arm.recipe for arm in expand(read_study(written), written)]
    assert {recipe.weight_decay for recipe in recipes} == decays
    assert {(r.label_smoothing, r.average, r.in_effect().get("trained_stages", "all")) for r in recipes} == {
        (0, False, "all")
    }


def test_batches_that_both_hold_every_image_are_not_compared(toy_images, tmp_path):
    with pytest.raises(UserError, match="come to the same settings"):
        sweep_here(toy_study(toy_images, compare={"batch_size": [128, 256]}), tmp_path, by_dropout)

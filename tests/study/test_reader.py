import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.preprocess import BUILT_IN
from orchestrator.errors import UserError
from orchestrator.study import space
from orchestrator.study.arms import expand
from orchestrator.study.defaults import Defaults
from orchestrator.study.reader import bundled, open_study, read_study
from orchestrator.study.recipe import PREPROCESSORS, Recipe
from orchestrator.study.schema import Study
from orchestrator.study.writer import as_mapping, as_yaml, spelt_out


def load(source, *sets, data=None):
    written = open_study(source, data, sets)
    study = read_study(written)
    return study, expand(study, written)


@pytest.fixture
def read(tmp_path):
    def read(text, *sets, encoding="utf-8"):
        (tmp_path / "my study.yaml").write_bytes(f"data: demo\n{text}\n".encode(encoding))
        return load(tmp_path / "my study.yaml", *sets)

    return read


@pytest.mark.parametrize(
    "split", ["80/20", '"80-20"', "80:20", "0.8", "80 / 20", "80%/20%", "0.8/0.2", "[80, 20]"]
)
def test_splits_are_read_as_meant(read, split):
    assert read(f"train:\n  split: {split}")[1][0].recipe.split == "80/20"


def test_numbers_and_names_are_read_as_meant(read):
    text = (
        "train: {weight_decay: 1e-4, model: MobileNetV2, optimizer: SGD, freeze: yes}\ntime_limit: 1h 30min\n"
    )
    study, (arm,) = read(text + "search:\n  lr: {low: 1e-2, high: 1e-4, log: true}")
    assert (arm.recipe.weight_decay, arm.recipe.model, arm.recipe.optimizer) == (
        1e-4,
        "mobilenetv2_100",
        "sgd",
    )
    assert arm.recipe.freeze is True
    assert (arm.search["lr"].low, arm.search["lr"].high) == (1e-4, 1e-2)
    assert study.time_limit == 5400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(read, encoding):
    assert read("name: jalapeño\r\nrepeats: 2\r", encoding=encoding)[0].name == "jalapeño"


def test_a_range_takes_the_type_of_its_setting(read):
    search = read("search:\n  l2: {low: 0, high: 1}\n  dropout: {low: 0.2, high: 0.55, step: 0.1}")[1][
        0
    ].search
    assert not search["l2"].whole
    assert space.values(search["dropout"]) == [0.2, 0.3, 0.4, 0.5]


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("repeets: 3", 2, "Did you mean 'repeats'"),
        ("epochs: 3", 2, "Put it under train"),
        ("train:\n  epochs: 2\n  dropuot: 0.1", 4, "Did you mean 'dropout'"),
        ("train:\n  learning_rate: 0.1", 3, "Did you mean 'lr'"),
        ("train:\n  trials: 3", 3, "top level"),
        ("train:\n  epochs: 2\n  epochs: 3", 4, 'duplicate key "epochs"'),
        ("train:\n  epochs: true", 3, "should be a number"),
        ("train:\n  epochs: [1, 2]", 3, "compare or search"),
        ("train:\n  dropout: 1.5", 3, "'1.5'"),
        ("train:\n  lr: .nan", 3, "finite"),
        ("train:\n  split: 80/30", 3, "add up to 100"),
        ("train:\n  split: 0.2", 3, "training share or the test share"),
        ("train:\n  augment: {rotat: 10}", 3, "Did you mean 'rotate'"),
        ("train:\n  preprocess: greyscale", 3, "Did you mean 'grayscale'"),
        ("train:\n  preprocess: gone.py:index", 3, "no file at"),
        ("train:\n\tepochs: 3", 3, "tab"),
        ("compare:\n  init:\n    - scratch\n    - transfr", 5, "Did you mean 'transfer'"),
        ("compare:\n  init: []", 3, "no values"),
        ("compare:\n  lr: {low: 1, high: 2}", 3, "under search"),
        ("train: {lr: 0.1}\nsearch:\n  lr: [0.1, 0.2]", 4, "both train and search"),
        ("search:\n  l2: {low: 0, high: 1, log: true}", 3, "cannot reach 0"),
        ("search:\n  lr: {low: 0.1, hihg: 1}", 3, "Did you mean 'high'"),
        ("search:\n  dropout: {low: 0.1, high: 2}", 3, "less than 1"),
        ("search:\n  batch_size: {low: 8, high: 16, step: 0.5}", 3, "whole number"),
        ("search:\n  image_size: {low: 32, high: 900}", 3, "List a few"),
        ("sampler: grid\nsearch:\n  lr: {low: 0.1, high: 1}", 4, "Give it a step"),
        ("time_limit: 8", 2, "with its unit"),
        ("name: ../elsewhere", 2, "no slashes"),
        ("resources: {gpu: 1}", 2, "Did you mean 'gpus'"),
        ("repeats: 0", 2, "nothing to run"),
        ("overrides:\n  - when: {modle: vgg16}", 3, "Did you mean 'model'"),
        ("overrides:\n  - when: {}\n    skip: true", 2, "skip every arm"),
    ],
)
def test_mistakes_name_the_file_the_line_and_the_remedy(read, text, line, said):
    with pytest.raises(UserError) as refusal:
        read(text)
    assert f"my study.yaml, line {line}:" in str(refusal.value)
    assert said in str(refusal.value)


TEN = "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]"
MILLION_ARMS = "compare:\n" + "".join(
    f"  {key}: {TEN}\n" for key in ("lr", "l1", "l2", "epochs", "views", "patience")
)
ALIAS_BOMB = f"a0: &a0 {TEN}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))


@pytest.mark.parametrize(
    "text", [MILLION_ARMS, ALIAS_BOMB, "a: &a [*a]", "a: " + "[" * 5000, "# " + "x" * 200_000], ids=range(5)
)
def test_what_is_past_a_limit_is_refused(read, text):
    with pytest.raises(UserError, match="limit"):
        read(text)


def test_overrides_apply_to_the_arms_that_match(read):
    _, arms = read(
        "compare: {model: [vgg16, Xception], init: [scratch, transfer]}\nsearch: {lr: [0.1, 0.2]}\noverrides:\n"
        "  - {when: {model: vgg16}, train: {lr: 0.5}}\n"
        "  - {when: {model: xception, init: scratch}, skip: true}"
    )
    assert [(arm.name, arm.recipe.lr, arm.trials) for arm in arms] == [
        ("model=vgg16, init=scratch", 0.5, 0),
        ("model=vgg16, init=transfer", 0.5, 0),
        ("model=legacy_xception, init=transfer", None, 10),
    ]


def test_set_beats_the_file_and_its_overrides():
    _, arms = load(
        "plantvillage", "train.epochs=5", "train.init=transfer", "compare.model=[vgg16]", "trials=2"
    )
    assert [(arm.recipe.epochs, arm.recipe.init, arm.trials) for arm in arms] == [(5, "transfer", 2)] * 3
    with pytest.raises(UserError, match=r"^--set train\.epoch=5: .*'epochs'"):
        load("demo", "train.epoch=5")


def test_paths_start_at_the_file_or_at_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b" / "s.yaml").write_text("data: {source: my photos, per_class: 3}")
    monkeypatch.chdir(tmp_path)
    assert load("a b/s.yaml")[0].data.source == str(tmp_path / "a b" / "my photos")
    assert load("a b/s.yaml", "data.per_class=4")[0].data.source == str(tmp_path / "a b" / "my photos")
    replaced = load("a b/s.yaml", data="other")[0].data
    assert (replaced.source, replaced.per_class) == (str(tmp_path / "other"), None)


@pytest.mark.parametrize("name", bundled())
def test_every_bundled_study_reads_back_from_its_resolved_form(name, tmp_path):
    study, arms = load(name, "time_limit=90m")
    (tmp_path / "study.yaml").write_text(as_yaml(as_mapping(spelt_out(study, Defaults()))))
    again, same_arms = load(tmp_path / "study.yaml")
    assert again.time_limit == 5400
    assert [(a.name, a.recipe, a.search, a.trials) for a in same_arms] == [
        (a.name, a.recipe, a.search, a.trials) for a in arms
    ]


def test_the_study_file_offers_the_preprocessing_that_exists():
    assert set(PREPROCESSORS) == set(BUILT_IN)


words = st.sampled_from(
    ["auto", "none", "given", "80/20", "grid", "sgd", "8h", "a.py:f", "~nobody/x", "\0", ""]
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.floats()
    | st.floats(0, 1)
    | words
    | st.text(max_size=4)
)
keys = (
    st.sampled_from(["low", "high", "step", "log", "when", "train", "source", "rotate", "gpus", "lr"])
    | st.integers()
)
ranges = st.fixed_dictionaries(
    {"low": scalars, "high": scalars}, optional={"step": scalars, "log": st.booleans()}
)
values = st.recursive(
    scalars | ranges, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=3), max_leaves=5
)
sections = st.dictionaries(st.sampled_from(list(Recipe.model_fields)), values, max_size=2)
studies = st.one_of(
    st.dictionaries(st.sampled_from(["train", "compare", "search"]), sections, max_size=2),
    st.dictionaries(st.sampled_from(list(Study.model_fields)) | keys, values, max_size=2),
    st.builds(lambda when, train: {"overrides": [{"when": when, "train": train}]}, sections, sections),
)


def valid_or_refused(source):
    try:
        _, arms = load(source)
    except UserError as refusal:
        assert str(refusal)
    else:
        assert all(arm.variants() for arm in arms)


@settings(max_examples=600)
@given(studies)
def test_any_mapping_is_a_study_or_a_user_error(content):
    valid_or_refused({"data": "demo"} | content)


@settings(max_examples=200)
@given(st.integers(0, 600), st.integers(0, 9), st.text(":-[]{}&*!|>'\"%#?,\n\t 0e.\\<=", max_size=5))
def test_any_damage_to_a_file_gives_a_study_or_a_user_error(tmp_path_factory, at, cut, inserted):
    text, file = bundled()["demo"].read_text(), tmp_path_factory.getbasetemp() / "damaged.yaml"
    file.write_text(text[:at] + inserted + text[at + cut :])
    valid_or_refused(file)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("```yaml\ndata: demo\n```\n", "remove the ``` lines"),
        ("name:\xa0v\ndata: demo\n", "no-break spaces"),
        ("data:\n", "'data' is missing"),
    ],
)
def test_a_pasted_or_unfinished_file_is_told_its_cause(tmp_path, text, said):
    (tmp_path / "study.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=said):
        read_study(open_study(tmp_path / "study.yaml"))


def test_a_bundled_name_says_that_it_passes_over_a_copy(tmp_path, monkeypatch, capsys):
    (tmp_path / "demo.yaml").write_text("data: mine")
    for folder, told in ((bundled()["demo"].parent, False), (tmp_path, True)):
        monkeypatch.chdir(folder)
        assert open_study("demo").file == bundled()["demo"]
        assert ("give its file: demo.yaml" in capsys.readouterr().err) == told

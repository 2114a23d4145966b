import json
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from orchestrator.errors import UserError
from orchestrator.study.arms import expand
from orchestrator.study.defaults import Defaults
from orchestrator.study.json_schema import json_schema
from orchestrator.study.reader import bundled, open_study, read_study
from orchestrator.study.writer import as_mapping, spelt_out

EDITOR = jsonschema.Draft202012Validator(json_schema())


def test_the_shipped_schema_is_current():
    """If not: make docs"""
    EDITOR.check_schema(json_schema())
    shipped = Path(__file__).parents[2] / "searchspaces/study.schema.json"
    assert json.loads(shipped.read_text()) == json_schema()


@pytest.mark.parametrize("name", bundled())
def test_bundled_studies_fit_as_written_and_as_resolved(name):
    assert not list(EDITOR.iter_errors(YAML(typ="safe").load(bundled()[name])))
    assert not list(EDITOR.iter_errors(as_mapping(spelt_out(read_study(open_study(name)), Defaults()))))


@pytest.mark.parametrize(
    "mistake",
    [
        {"repeat": 3},
        {"repeats": -1},
        {"train": {"epoch": 3}},
        {"train": {"dropout": 1}},
        {"train": {"lr": 0}},
        {"train": {"lr": [0.1, 0.01]}},
        {"train": {"preprocess": "sepia"}},
        {"train": {"augment": {"rotation": 10}}},
        {"compare": {"init": ["scratch", "pretrained"]}},
        {"compare": {"lr": {"low": 0.1, "high": 1}}},
        {"search": {"split": ["80/20", "70/30"]}},
        {"search": {"optimizer": {"low": 0, "high": 1}}},
        {"search": {"lr": {"low": 0.1}}},
        {"overrides": [{"when": {"modle": "vgg16"}, "skip": True}]},
        {"resources": {"gpu": 1}},
        {"time_limit": 8},
    ],
    ids=str,
)
def test_the_editor_and_the_command_refuse_the_same_mistakes(mistake):
    study = {"data": "demo"} | mistake
    assert not EDITOR.is_valid(study)
    with pytest.raises(UserError):
        expand(read_study(written := open_study(study)), written)

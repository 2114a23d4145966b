from functools import partial

import pytest

from tests.data.pictures import write
from tests.inference import models


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return models.finished_study(tmp_path_factory)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("saved") / "model", *models.untrained())


@pytest.fixture
def photos(tmp_path):
    write(tmp_path / "photos", ["a/leaf.png", "b/leaf.png", "b/other.png"])
    return tmp_path / "photos"


@pytest.fixture
def orchestrate(capsys):
    return partial(models.orchestrate, capsys)

import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"  # At toy size, more threads only wait for each other.

pytest.register_assert_rewrite("tests.sweeps.watching")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

REAL_IMAGES = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Tests share one cache of their own, and never log to the user's MLflow server."""
    os.environ["ORCHESTRATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def real_images():
    if not REAL_IMAGES.is_dir():
        pytest.skip("the real leaf images are not in ../shared/data")
    return REAL_IMAGES


@pytest.fixture(scope="session")
def toy_images(tmp_path_factory):
    from tests.toys import write_images

    return write_images(tmp_path_factory.mktemp("toy images"))


@pytest.fixture(scope="session")
def toy_weights(tmp_path_factory):
    """A weights file for timm's test_resnet, so that transfer learning needs no download."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("weights") / "test_resnet.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet", zero_init_last=False).state_dict(), file)
    return str(file)

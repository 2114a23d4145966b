"""Saved models and a finished study, at toy size."""

import gc
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch

from orchestrator.cli import main
from orchestrator.ledger.models import ModelCard, write_model
from orchestrator.training.model import build
from tests.toys import resolved, sweep_here, toy_study, write_images

CLASSES = ("=1+1", 'blight, "late" <b>', "Leaf_spot")
MARKING_CODE = """
from pathlib import Path
Path({marker!r}).touch()

def invert(image):
    return 255 - image
"""


def untrained(classes=CLASSES, **settings):
    """Its batch norms are unlike the identity, as those of a trained network are."""
    recipe = resolved(**{"model": "test_resnet", "init": "scratch", "image_size": 64} | settings)
    network = build(recipe, len(classes)).eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for values, middle in (
                (layer.weight, 1),
                (layer.bias, 0),
                (layer.running_mean, 0),
                (layer.running_var, 1),
            ):
                torch.nn.init.uniform_(values, middle - 0.2, middle + 0.2)
    return recipe, network


def save(folder, recipe, network, classes=CLASSES, temperature=0.5):
    card = ModelCard(
        classes=classes,
        recipe=recipe,
        temperature=temperature,
        arm="default",
        trial=1,
        stage="repeat",
        data="toy",
    )
    state = {name: value.contiguous() for name, value in network.state_dict().items()}
    write_model(folder, card, safetensors.torch.save(state))
    return folder


def with_code(folder):
    """A model whose own Python file leaves a marker when it runs."""
    marker, file = folder / "it ran", folder / "mine.py"
    file.write_text(MARKING_CODE.format(marker=str(marker)))
    return save(folder / "model", *untrained(preprocess=f"{file}:invert")), marker


def finished_study(tmp_path_factory):
    """Two arms, really trained. Made once: copy it before changing it."""
    root = tmp_path_factory.getbasetemp() / "finished study"
    if not root.exists():
        images = write_images(root / "images", CLASSES)
        compare = {"preprocess": ["grayscale", "color"], "head": ["original"]}
        sweep_here(toy_study(images, {"epochs": 4}, compare=compare), root / "out")
    return root / "out"


def orchestrate(capsys, *arguments):
    """The command line in this process, which is spared the tuning that the command gives its own."""
    threads = torch.get_num_threads()
    capsys.readouterr()
    with (
        mock.patch.object(sys, "argv", ["orchestrate", *map(str, arguments)]),
        mock.patch("orchestrator.training.allocator.keep_freed_pages"),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    torch.set_num_threads(threads)
    gc.unfreeze()
    return SimpleNamespace(status=ended.value.code, **capsys.readouterr()._asdict())

"""Saved models and a finished study, at toy size."""

import copy
import gc
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

from orchestrator.ledger.models import ModelCard, write_model
from orchestrator.training.augment import as_input
from orchestrator.training.descriptors import Describing
from orchestrator.training.familiarity import fit_familiarity
from orchestrator.training.model import build
from tests.toys import picture, resolved, sweep_here, toy_study, write_images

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


def save(folder, recipe, network, classes=CLASSES, temperature=0.5, familiar=(), **fields):
    """`familiar` holds the pixels of its training images."""
    card = ModelCard(
        classes=classes,
        recipe=recipe,
        temperature=temperature,
        arm="default",
        trial=1,
        stage="repeat",
        data="toy",
        **fields,
    )
    state = {name: value.contiguous() for name, value in network.state_dict().items()}
    familiarity = None
    if len(familiar):
        with torch.no_grad():
            describing = Describing(copy.deepcopy(network.backbone), recipe.image_size)
            descriptors = describing(as_input(torch.from_numpy(familiar)))[1].numpy()
        familiarity = fit_familiarity(descriptors, np.arange(len(familiar)))
    write_model(folder, card, safetensors.torch.save(state), familiarity)
    return folder


def crop(tint, count, seed=0):
    """Pixels of 64 × 64 that are alike within one tint."""
    random = np.random.default_rng(seed)
    return np.stack([picture(tint, random) for _ in range(count)]).repeat(2, 1).repeat(2, 2)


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
    from orchestrator.cli import main  # A GPU image may lack what it imports.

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

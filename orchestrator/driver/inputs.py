"""Fetching weights and decoding images, for the arms that have trials left."""

import logging
import shlex
from itertools import islice
from pathlib import Path

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.pixels import pixels
from orchestrator.errors import UserError
from orchestrator.study import space
from orchestrator.study.backbones import BACKBONES, IMAGE_SIZE, probe_of
from orchestrator.study.recipe import JOIN, Recipe
from orchestrator.study.schema import Study
from orchestrator.terminal import say
from orchestrator.training.model_spec import ModelSpec, model_spec

log = logging.getLogger(__name__)


def fetch_weights(study: Study, specs: list[ModelSpec]) -> dict[str, str]:
    """The file for each `weights_key`."""
    files, missing = _fetched(specs)
    if missing:
        raise UserError(_ways_out(study, missing))
    return files


def fetchable(backbones: list[str]) -> list[str]:
    """Those whose weights can be had, or else the first other that can. If none can, all, so that the sweep says so."""

    def lacking(name: str) -> str | None:
        return _fetched([model_spec(probe_of(Recipe(model=name, image_size=IMAGE_SIZE)))])[1].get(name)

    missing = {name: cause for name in backbones if (cause := lacking(name))}
    others = (name for name, _ in BACKBONES if name not in backbones and not lacking(name))
    if not (found := [name for name in backbones if name not in missing] or list(islice(others, 1))):
        return backbones
    for name, cause in missing.items():
        say(f"Going on without {name}, whose weights cannot be fetched ({cause}).")
    return found


def _fetched(specs: list[ModelSpec]) -> tuple[dict[str, str], dict[str, str]]:
    """The files by key, and for each model whose weights cannot be had, the cause."""
    from orchestrator.training.pretrained import fetch

    files, missing = {}, {}
    wanted = {part.weights_key: part for spec in specs for part in spec.backbones if part.weights_key}
    for key, spec in wanted.items():
        try:
            files[key] = spec.weights or fetch(spec.recipe.model, spec.info)
        except Exception as error:  # Each HTTP client on the way has errors of its own.
            log.info("No weights for %s", spec.recipe.model, exc_info=True)
            missing[spec.recipe.model] = (str(error) or type(error).__name__).splitlines()[0][:200]
    return files, missing


def decode_pixels(images: Catalogue, networks: list[ModelSpec]) -> dict[tuple[int | None, str], Path]:
    # Colour comes first, since the other kinds are made from it without decoding again.
    kinds = sorted(
        {(net.info.image_size, net.recipe.preprocess) for net in networks},
        key=lambda k: (k[1] != "color", k),
    )
    return {(size, preprocess): pixels(images, size, preprocess) for size, preprocess in kinds}


def _ways_out(study: Study, missing: dict[str, str]) -> str:
    ways = ["connect to the internet once (the weights are then kept)"]
    for section in ("compare", "search"):
        models = space.extremes(getattr(study, section).get("model", []))
        if others := [model for model in models if not missing.keys() & str(model).split(JOIN)]:
            ways.append("leave it out with --set " + shlex.quote(f"{section}.model=[{', '.join(others)}]"))
    ways += ["give a file with --set train.weights=FILE", "train without them with --set train.init=scratch"]
    causes = ", ".join(f"{model} ({cause})" for model, cause in missing.items())
    return f"Cannot fetch the pretrained weights of {causes}. You can:" + "".join(
        f"\n  - {way}" for way in ways
    )

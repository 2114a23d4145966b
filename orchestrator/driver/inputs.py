"""Fetching weights and decoding images, for the arms that have trials left."""

import logging
import shlex
from pathlib import Path

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.pixels import pixels
from orchestrator.driver.plan import Plan
from orchestrator.errors import UserError
from orchestrator.study import space
from orchestrator.training.model_spec import ModelSpec

log = logging.getLogger(__name__)


def fetch_weights(plan: Plan, networks: list[ModelSpec]) -> dict[str, str]:
    from orchestrator.training.pretrained import fetch

    files, missing = {}, {}
    for key, net in {net.weights_key: net for net in networks if net.weights_key}.items():
        try:
            files[key] = net.recipe.weights or fetch(net.recipe.model, net.info)
        except Exception as error:  # Each HTTP client on the way has errors of its own.
            log.warning("No weights for %s", net.recipe.model, exc_info=True)
            missing[net.recipe.model] = (str(error) or type(error).__name__).splitlines()[0][:200]
    if missing:
        raise UserError(_ways_out(plan, missing))
    return files


def decode_pixels(images: Catalogue, networks: list[ModelSpec]) -> dict[tuple[int | None, str], Path]:
    # Colour comes first, since the other kinds are made from it without decoding again.
    kinds = sorted(
        {(net.info.image_size, net.recipe.preprocess) for net in networks},
        key=lambda k: (k[1] != "color", k),
    )
    return {(size, preprocess): pixels(images, size, preprocess) for size, preprocess in kinds}


def _ways_out(plan: Plan, missing: dict[str, str]) -> str:
    ways = ["connect to the internet once (the weights are then kept)"]
    for section in ("compare", "search"):
        models = space.extremes(getattr(plan.study, section).get("model", []))
        if others := [model for model in models if model not in missing]:
            ways.append("leave it out with --set " + shlex.quote(f"{section}.model=[{', '.join(others)}]"))
    ways += ["give a file with --set train.weights=FILE", "train without them with --set train.init=scratch"]
    causes = ", ".join(f"{model} ({cause})" for model, cause in missing.items())
    return f"Cannot fetch the pretrained weights of {causes}. You can:" + "".join(
        f"\n  - {way}" for way in ways
    )

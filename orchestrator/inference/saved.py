"""A model folder, read as something that a stranger may have written."""

import math
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import timm
import torch
from pydantic import TypeAdapter, ValidationError

from orchestrator.data.preprocess import Preprocessor, preprocessor
from orchestrator.errors import UserError
from orchestrator.ledger.models import CARD, CODE, WEIGHTS, ModelCard, read_card
from orchestrator.study.recipe import Recipe
from orchestrator.training.model import Classifier, build


class UntrustedCode(UserError):
    pass


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    card: ModelCard
    recipe: Recipe
    size: int

    def network(self) -> Classifier:
        """A fresh copy, ready to predict."""
        try:
            with torch.random.fork_rng(devices=[]):
                network = build(self.recipe, len(self.card.classes))
            network.load_state_dict(safetensors.torch.load_file(self.folder / WEIGHTS))
        except (OSError, RuntimeError, AssertionError, safetensors.SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(": ")
            raise UserError(
                f"{self.folder / WEIGHTS} does not hold the weights that {CARD} describes ({cause}). "
                "Copy the model's folder again."
            ) from None
        return network.eval().requires_grad_(False)

    def preprocessor(self, trust_code: bool) -> Preprocessor:
        if not self.recipe.code:
            return preprocessor(self.recipe.preprocess)
        if not trust_code:
            raise UntrustedCode(
                f"This model runs its own Python file, {self.folder / CODE}. Read it, and if you trust it, "
                "pass --trust-code (in Python, trust_code=True)."
            )
        return preprocessor(str(self.folder / self.recipe.preprocess))


def read_model(folder: Path) -> SavedModel:
    try:
        card = TypeAdapter(ModelCard).validate_python(vars(read_card(folder)))
        recipe = Recipe.model_validate(card.recipe)
    except ValidationError as error:
        first = error.errors()[0]
        raise _refusal(folder, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if not recipe.image_size or len(card.classes) < 2 or not 0 < card.temperature < math.inf:
        raise _refusal(folder, "it needs an image_size, two classes or more, and a positive temperature")
    # timm would read a name such as `hf-hub:…` as an order to download.
    if not timm.is_model(recipe.model):
        raise _refusal(folder, f"timm {timm.__version__} has no model '{recipe.model}'")
    if recipe.code and (recipe.code != Path(CODE) or (folder / CODE).is_symlink()):
        raise _refusal(folder, f"a model's code can only be the file {CODE} in its own folder")
    return SavedModel(folder, card, recipe, recipe.image_size)


def _refusal(folder: Path, reason: str) -> UserError:
    return UserError(f"{folder / CARD} is not a usable model description ({reason}).")

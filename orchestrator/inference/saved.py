"""A model folder, read as something that a stranger may have written."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import timm
import torch

from orchestrator.data.preprocess import Preprocessor, preprocessor
from orchestrator.errors import UserError
from orchestrator.ledger.models import CARD, CODE, WEIGHTS, ModelCard, read_card, unusable_card
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.training.model import Classifier, build


class UntrustedCode(UserError):
    pass


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    card: ModelCard

    @property
    def recipe(self) -> ResolvedRecipe:
        return self.card.recipe

    @property
    def size(self) -> int:
        return self.recipe.image_size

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
    card = read_card(folder)
    # timm would read a name such as `hf-hub:…` as an order to download.
    if not timm.is_model(card.recipe.model):
        raise unusable_card(folder, f"timm {timm.__version__} has no model '{card.recipe.model}'")
    if any(ref.file != Path(CODE) or (folder / CODE).is_symlink() for ref in card.recipe.code.values()):
        raise unusable_card(folder, f"a model's code can only be the file {CODE} in its own folder")
    return SavedModel(folder, card)

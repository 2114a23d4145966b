"""A model folder, read as something that a stranger may have written."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import timm
import torch

from orchestrator.data.preprocess import Preprocessor, preprocessor
from orchestrator.errors import UserError
from orchestrator.ledger.card_text import SMOKE_WARNING
from orchestrator.ledger.models import CARD, CODE, FAMILIARITY, WEIGHTS, ModelCard, read_card, unusable_card
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.terminal import say
from orchestrator.training.familiarity import Familiarity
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
        with self._reading(WEIGHTS), torch.random.fork_rng(devices=[]):
            network = build(self.recipe, len(self.card.classes))
            network.load_state_dict(safetensors.torch.load_file(self.folder / WEIGHTS))
        return network.eval().requires_grad_(False)

    def familiarity(self, width: int) -> Familiarity[torch.Tensor]:
        """For descriptors of `width` values."""
        with self._reading(FAMILIARITY):
            found = Familiarity(**safetensors.torch.load_file(self.folder / FAMILIARITY))
            found.novelty(torch.zeros(1, width)).item()
        return found

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, TypeError, AssertionError, safetensors.SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(": ")
            raise UserError(
                f"{self.folder / name} does not hold the weights that {CARD} describes ({cause}). "
                "Copy the model's folder again."
            ) from None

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
    if card.smoke:
        say(SMOKE_WARNING, style="yellow")
    return SavedModel(folder, card)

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
from orchestrator.ledger.models import CARD, FAMILIARITY, WEIGHTS, ModelCard, read_card, unusable_card
from orchestrator.study.code import Code
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.terminal import listed, say
from orchestrator.training.familiarity import Familiarity
from orchestrator.training.model import Classifier, build


class UntrustedCode(UserError):
    pass


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    card: ModelCard
    trust_code: bool = False

    @property
    def recipe(self) -> ResolvedRecipe:
        return self.card.recipe

    @property
    def size(self) -> int:
        return self.recipe.image_size

    def network(self) -> Classifier:
        """A fresh copy, ready to predict."""
        code = self._trusted("model")
        with self._reading(WEIGHTS), torch.random.fork_rng(devices=[]):
            network = build(self.recipe, len(self.card.classes), code=code)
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

    def preprocessor(self) -> Preprocessor:
        code = self._trusted("preprocess")
        return preprocessor(str(code.ref) if code else self.recipe.preprocess)

    def _trusted(self, setting: str) -> Code | None:
        """The user's function for a setting, if there is one. The loss is never run, so it needs no trust."""
        code = {
            name: ref.at(self.folder / ref.file).read()
            for name, ref in self.recipe.code.items()
            if name != "loss"
        }
        if setting in code and not self.trust_code:
            files = [str(each.ref.file.parent / name) for each in code.values() for name in each.files]
            raise UntrustedCode(
                f"This model runs its own Python code, in {listed(files)}. Read it, and if you trust it, "
                "pass --trust-code (in Python, trust_code=True)."
            )
        return code.get(setting)


def read_model(folder: Path, trust_code: bool = False) -> SavedModel:
    card = read_card(folder)
    # timm would read a name such as `hf-hub:…` as an order to download.
    if "model" not in card.recipe.code and not all(map(timm.is_model, card.recipe.backbones)):
        raise unusable_card(folder, f"timm {timm.__version__} has no model '{card.recipe.model}'")
    linked = any((folder / name).resolve() != folder.resolve() / name for name in card.code_files)
    if linked or any(ref.file.as_posix() not in card.code_files for ref in card.recipe.code.values()):
        raise unusable_card(folder, "a model's code can only be files in its own folder")
    if card.smoke:
        say(SMOKE_WARNING, style="yellow")
    return SavedModel(folder, card, trust_code)

"""Build a recipe's network and try it on two blank images, so that mistakes show before any trial."""

import math

import timm
import torch
from torch import Tensor

from orchestrator.errors import UnusableSetting, did_you_mean
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import EVERYDAY_NAMES, Recipe, ResolvedRecipe
from orchestrator.training.model import Classifier, build, count_parameters, unloaded
from orchestrator.training.model_info import ModelInfo


def check_model(recipe: Recipe) -> ModelInfo:
    config = _config(recipe.model)
    size = recipe.image_size or config.input_size[-1]
    resolved = Defaults().resolve(recipe, batch_norm=True, image_size=size, micro_batch=2)
    with torch.random.fork_rng(devices=[]):
        model = _built(resolved, config.input_size[-1])
        if recipe.weights and recipe.init == "transfer":
            _try_weights(resolved)
        activations = _activation_bytes(model, size)
    return ModelInfo(
        image_size=size,
        parameters=count_parameters(model),
        trained_parameters=count_parameters(model.head if recipe.freeze else model),
        activation_bytes=activations,
        feature_values=math.prod(model.backbone.shape),
        batch_norm=any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.backbone.modules()),
        hub_id=config.hf_hub_id,
        url=config.url or None,
    )


def _config(model: str) -> timm.models.PretrainedCfg:
    if not timm.is_model(model):
        advice = (
            did_you_mean(model, [*timm.list_models(), *EVERYDAY_NAMES]) or "timm.list_models() names them."
        )
        raise UnusableSetting("model", f"timm has no model '{model}'. {advice}")
    try:
        return timm.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
    except RuntimeError:
        advice = did_you_mean(model, timm.list_pretrained(model.partition(".")[0] + ".*"))
        raise UnusableSetting("model", f"timm has no weights named '{model}'. {advice}") from None


def _built(recipe: ResolvedRecipe, own_size: int) -> Classifier:
    try:
        return build(recipe, 2)
    except (RuntimeError, AssertionError, ValueError) as error:
        problem = f"{recipe.model} cannot take images of {recipe.image_size} px ({_first_line(error)})."
        raise UnusableSetting("image_size", f"{problem} Its own size is {own_size}.") from None


def _try_weights(recipe: ResolvedRecipe) -> None:
    try:
        if missing := unloaded(recipe):
            raise ValueError(f"it lacks {len(missing)} of that network's tensors, such as {missing[0]}")
    except Exception as error:  # Each file format fails in its own way.
        problem = f"{recipe.weights} does not hold weights of timm's {recipe.model} ({_first_line(error)})."
        raise UnusableSetting("weights", f"{problem} Give its state dict as .safetensors or .pth.") from None


def _activation_bytes(model: Classifier, size: int) -> int:
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.train()(torch.zeros(2, 3, size, size))
    return sum(kept.values()) // 2


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:150]

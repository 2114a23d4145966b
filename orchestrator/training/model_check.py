"""Build a recipe's network and try it on two blank images, so that mistakes show before any trial."""

import math

import timm
import torch
from torch import Tensor

from orchestrator.errors import UnusableSetting, did_you_mean
from orchestrator.study.code import Code, explained
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import EVERYDAY_NAMES, Recipe, ResolvedRecipe
from orchestrator.training import own_network
from orchestrator.training.model import Classifier, build, count_parameters, unloaded
from orchestrator.training.model_info import ModelInfo
from orchestrator.training.network_stages import STAGES, stages_of


def check_model(recipe: Recipe, code: Code | None = None) -> ModelInfo:
    config = _own_config(recipe, code) if code else _config(recipe.model)
    size = recipe.image_size or config.input_size[-1]
    resolved = Defaults().resolve(recipe, batch_norm=True, image_size=size, micro_batch=2)
    resolved = resolved.replace(trained_stages="all")  # What is found must hold for every value.
    with torch.random.fork_rng(devices=[]):
        model = _built(resolved, config.input_size[-1], code)
        if recipe.weights and recipe.init == "transfer":
            _try_weights(resolved)
        with explained(f"{recipe.model} cannot be trained:"):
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
        has_head=isinstance(model.head[-1], torch.nn.Linear),
        has_stages=len(stages_of(model.backbone)) >= STAGES,
    )


def _own_config(recipe: Recipe, code: Code) -> timm.models.PretrainedCfg:
    """The size of the timm model inside the user's network, if there is one."""
    with torch.random.fork_rng(devices=[]):
        net = own_network.call(code, recipe, classes=2, pretrained=False)
    return timm.models.PretrainedCfg(input_size=own_network.config(net)["input_size"])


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


def _built(recipe: ResolvedRecipe, own_size: int, code: Code | None) -> Classifier:
    no_drop_path = UnusableSetting("drop_path", f"timm's {recipe.model} has no drop_path. Remove it.")
    try:
        model = build(recipe, 2, code=code)
    except TypeError:
        if recipe.drop_path:
            raise no_drop_path from None
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        problem = f"{recipe.model} cannot take images of {recipe.image_size} px ({_first_line(error)})."
        raise UnusableSetting("image_size", f"{problem} Its own size is {own_size}.") from None
    # Each of timm's families holds the rate in its own way, and some take it and do nothing.
    rates = (getattr(layer, name, 0) for layer in model.modules() for name in ("drop_prob", "drop_path_rate"))
    if recipe.drop_path and not any(rates):
        raise no_drop_path
    return model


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
        logits = model.train()(torch.zeros(2, 3, size, size))
    if not logits.requires_grad:
        raise ValueError("no gradient reaches its parameters")
    return sum(kept.values()) // 2


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:150]

"""The flat set of settings that one trial trains with."""

import math
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from orchestrator.errors import did_you_mean
from orchestrator.study.code import CodeRef
from orchestrator.study.cohort import Cohort, normal_split

PREPROCESSORS = (
    "color",
    "grayscale",
    "segmented",
    "green_yellow",
    "nrbvi",
    "ngbvi",
    "nrbvi_jet",
    "ngbvi_jet",
)
EVERYDAY_NAMES = {
    "vgg16": "vgg16",
    "xception": "legacy_xception",
    "inceptionv3": "inception_v3",
    "inceptionresnetv2": "inception_resnet_v2",
    "mobilenetv2": "mobilenetv2_100",
    "efficientnetb0": "efficientnet_b0",
}
AUTO = "auto"
"""The `model` that has a short list of backbones screened."""
JOIN = " + "
"""Stands between the backbones of a `model` that has several."""
COHORT_SETTINGS = ("split", "validation", "grouping")
# These decide which network, pixels and code a trial needs, so each of their values is prepared up front.
STRUCTURAL = ("model", "init", "weights", "freeze", "head", "separable", "preprocess", "image_size", "loss")
CODE_SETTINGS = ("preprocess", "model", "loss")
"""Those that may name a function of the user's own."""
PIXEL_REGULARISERS = ("random_crop", "color_jitter", "random_erasing", "mixup", "cutmix")
RIDGE_PENALTY = 0.1
"""For a frozen multiscale head, times the number of features. A third or three times as much does a little worse."""
TEXTURE_CHANNELS = 48
"""How many of a stage's channels a multiscale head takes the covariance of. More do no better."""
LOSSES = ("cross_entropy", "focal")
ARGUMENT = re.compile(r"(model|loss)\.[^\W\d]\w*")
"""A setting such as `model.width`, which is passed on to the function that `model` or `loss` names."""


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _timm_name(name: str) -> str:
    if CodeRef.parse(name):
        return name
    if name.endswith(".py"):
        raise ValueError(f"name a function in that file, as in {name}:net")
    parts = [
        EVERYDAY_NAMES.get("".join(filter(str.isalnum, part)), part.strip())
        for part in name.lower().split("+")
    ]
    if parts[1:] and ({"", AUTO} & set(parts) or len(set(parts)) < len(parts)):
        raise ValueError("+ joins different timm names, as in efficientnet_b0 + convnext_tiny")
    return JOIN.join(parts)


def _built_in_or_own(kind: str, names: tuple[str, ...]) -> AfterValidator:
    def check(name: str) -> str:
        if CodeRef.parse(name):
            return name
        if name.lower() not in names:
            raise ValueError(f"no such {kind}. {did_you_mean(name, names)} Your own is file.py:function")
        return name.lower()

    return AfterValidator(check)


def _argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_argument, value))
    if not isinstance(value, int | float | str | None) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        raise ValueError("an argument is a number, text, true, false, null, or a list of those")
    return value


Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1, le=1_000_000)]
Batch = Annotated[Whole, Field(ge=2, le=1_000_000)]  # Batch norm needs two images.
Share = Annotated[Number, Field(ge=0, lt=1)]
Amount = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Augmentation(Settings):
    """Each image draws its own amount, uniformly within plus or minus the range."""

    rotate: Annotated[Number, Field(ge=0, le=360)] = 0.0
    """Degrees, either way."""
    right_angles: bool = False
    """Also turn by a multiple of 90°."""
    zoom: Share = 0.0
    """Share, in or out."""
    shift: Share = 0.0
    """Share of the side, on both axes."""
    shear: Share = 0.0
    """Slope."""
    flip: Annotated[Literal["none", "horizontal", "vertical", "both"], Word] = "none"
    """Each mirror image has an even chance."""
    brightness: tuple[Amount, Amount] = (1.0, 1.0)
    """The lowest and the highest factor."""
    fill: Annotated[Literal["reflect", "nearest", "black"], Word] = "reflect"
    """What fills the gaps that turning leaves."""


AUGMENTATIONS = {
    "none": Augmentation(),
    "standard": Augmentation(right_angles=True, flip="both", brightness=(0.9, 1.1)),
    "rotate_flip": Augmentation(rotate=180, shift=0.1, flip="both"),
    "affine": Augmentation(
        rotate=40, zoom=0.2, shift=0.2, shear=0.2, flip="horizontal", brightness=(0.2, 1.0), fill="nearest"
    ),
}


def _augmentation(value: Any) -> Any:
    if isinstance(value, dict | Augmentation):
        return Augmentation.model_validate(value)
    name = "none" if value is None or value is False else str(value).lower()
    if name not in AUGMENTATIONS:
        raise ValueError(f"no such augmentation. {did_you_mean(name, AUGMENTATIONS)}")
    return name


class Recipe(Settings):
    """A setting that is added must default to what trials did before it, since stored recipes lack it."""

    model_config = ConfigDict(extra="allow")  # For arguments, and nothing else.

    model: Annotated[str, Field(min_length=1), AfterValidator(_timm_name)] = "efficientnet_b0"
    """`auto`, a timm name, an everyday one such as `VGG16`, several joined by `+`, or `file.py:function`."""
    init: Annotated[Literal["transfer", "scratch"], Word] = "transfer"
    """Start from pretrained weights, or from random ones."""
    weights: str | None = None
    """A `.safetensors` or `.pth` state dict, in place of timm's. It may lack only the classifier."""
    freeze: bool = False
    """Train only the head, on the backbone's stored features."""
    trained_stages: Annotated[Literal[1, 2, 3, "all"], Word, BeforeValidator(_not_boolean)] = "all"
    """How many of a pretrained backbone's last stages are fine-tuned."""
    head: Annotated[Literal["original", "batchnorm", "dense", "multiscale"], Word] = "original"
    """The layers after the backbone."""
    separable: bool = False
    """Make the convolutions in Inception blocks depthwise separable."""
    preprocess: Annotated[str, _built_in_or_own("preprocessing", PREPROCESSORS)] = "color"
    """A built-in preprocessing, or `file.py:function`."""
    augment: Annotated[str | Augmentation, BeforeValidator(_augmentation)] = "standard"
    """`none`, `standard`, `rotate_flip`, `affine`, or a mapping of ranges."""
    views: Annotated[Count, Field(le=100)] = 9
    """How many augmented copies of each image a frozen backbone is run on."""
    image_size: Annotated[Whole, Field(ge=16, le=2048)] | None = None
    """In pixels, up to 2,048. By default the network's own."""
    split: Annotated[str, BeforeValidator(normal_split)] = "80/20"
    """As in `80/20`, `70/10/20` or `5-fold`. The default is `given` if the data has parts."""
    validation: Annotated[Share, Field(gt=0)] = 0.2
    """The share of the training part that is held out, where the split names no validation part."""
    grouping: Annotated[Literal["auto", "none"], Word] = "auto"
    """`none` splits image by image, which can leak."""
    optimizer: Annotated[Literal["adamw", "adam", "sgd"], Word] = "adamw"
    """How the weights are updated."""
    schedule: Annotated[Literal["cosine", "plateau", "constant"], Word] = "cosine"
    """`cosine` warms up for a tenth of the steps. `plateau` divides the rate by 5 after 3 epochs without gain."""
    epochs: Count = 15
    """Passes over the training images."""
    batch_size: Batch = 32
    """The most images in a step, at least 2. An epoch is cut into batches of nearly equal size."""
    micro_batch: Batch | Literal["auto"] = "auto"
    """The most images in memory at once."""
    lr: Positive | None = None
    """The learning rate. By default it follows what is trained."""
    head_lr_scale: Positive | None = None
    """The new layers' rate, as a multiple of `lr`. By default 1, or 10 when fine-tuning on 2,000 images or more."""
    momentum: Share = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: Amount | None = None
    """By default it follows the optimiser."""
    dropout: Share = 0.2
    """In the head."""
    l1: Amount = 0.0
    """A penalty on the absolute values of the head's weights."""
    l2: Amount = 0.0
    """A penalty on the squares of the head's weights."""
    label_smoothing: Share = 0.1
    """The share of each label that is spread over all classes. From 2,000 images on, the default is 0.1."""
    average: bool = True
    """Validate and save a running average of the weights."""
    precision: Annotated[Literal["mixed", "full"], Word] = "mixed"
    """`mixed` trains in half precision where the GPU or the CPU has it."""
    patience: Count | None = None
    """Stop after this many epochs without a better `metric`."""
    class_weights: Annotated[Literal["none", "balanced"], Word] = "none"
    """`balanced` makes each class count the same in the loss."""
    loss: Annotated[str, _built_in_or_own("loss", LOSSES)] = "cross_entropy"
    """`cross_entropy`, `focal` (with `loss.gamma`, 2 by default), or `file.py:function`."""
    sampling: Annotated[Literal["natural", "balanced"], Word] = "natural"
    """`balanced` gives each class an equal share of every epoch."""
    mixup: Amount = 0.0
    """Blend each image with another. This is the alpha of the Beta distribution of the shares; try 0.2."""
    cutmix: Amount = 0.0
    """The same, by pasting in a box; try 1. With `mixup`, each image gets one of the two."""
    color_jitter: Share = 0.0
    """The most by which brightness, contrast and saturation change; try 0.3. Hue stays."""
    random_crop: Share = 0.0
    """The largest share of the area that a crop leaves out; try 0.5."""
    random_erasing: Annotated[Amount, Field(le=1)] = 0.0
    """The chance that a box of 2% to 33% of the image turns grey; try 0.25."""
    drop_path: Share = 0.0
    """timm's stochastic depth, for networks that have it; try 0.1."""

    @model_validator(mode="after")
    def _known_settings(self) -> Self:
        if unknown := [name for name in self.model_extra or () if not ARGUMENT.fullmatch(name)]:
            raise ValueError(f"unknown setting '{unknown[0]}'")
        return self

    def arguments(self, setting: str) -> dict[str, Any]:
        """What the function that `model` or `loss` names is called with."""
        given = sorted((self.model_extra or {}).items())
        return {name.partition(".")[2]: value for name, value in given if name.startswith(f"{setting}.")}

    @property
    def backbones(self) -> list[str]:
        return [self.model] if CodeRef.parse(self.model) else self.model.split(JOIN)

    @property
    def joined(self) -> bool:
        return len(self.backbones) > 1

    @property
    def cohort(self) -> Cohort:
        names_validation = self.split.count("/") == 2
        return Cohort(self.split, Cohort.validation if names_validation else self.validation, self.grouping)

    @property
    def augmentation(self) -> Augmentation:
        return AUGMENTATIONS[self.augment] if isinstance(self.augment, str) else self.augment

    @property
    def stored_views(self) -> int:
        """How many augmented copies of each image a frozen backbone is run on."""
        return self.views if self.augmentation != Augmentation() else 0

    @property
    def settles(self) -> bool:
        """Whether the last epoch is likely to be the best. Only a cosine that runs to its end makes it so."""
        return self.schedule == "cosine" and "patience" not in self.in_effect()

    @property
    def code(self) -> dict[str, CodeRef]:
        """The user's own functions, by the setting that names each."""
        return {name: ref for name in CODE_SETTINGS if (ref := CodeRef.parse(getattr(self, name)))}

    def in_effect(self) -> dict[str, Any]:
        """The settings that make a difference. Two recipes train alike if these are equal."""
        idle = {name for name, (acts, _) in CONDITIONS.items() if not acts(self)}
        ranges = self.augmentation.model_dump(mode="json")
        if not any(ranges[name] for name in ("rotate", "zoom", "shift", "shear")):
            del ranges["fill"]
        return self.model_dump(mode="json", exclude=idle) | {"augment": ranges}

    def replace(self, **settings: Any) -> Self:
        return self.model_validate(self.model_dump() | settings)

    def plain(self, name: str) -> Any:
        """One setting's value, as a study file writes it."""
        return self.model_dump(mode="json", include={name}).get(name)


class ResolvedRecipe(Recipe):
    """A recipe with nothing left open, as a trial is given it."""

    image_size: Annotated[Whole, Field(ge=16, le=2048)]
    micro_batch: Batch
    lr: Positive
    head_lr_scale: Positive
    weight_decay: Amount


CONDITIONS: dict[str, tuple[Callable[[Recipe], bool], str]] = {
    "weights": (lambda r: r.init == "transfer", "init: transfer"),
    "trained_stages": (
        lambda r: r.init == "transfer" and not (r.freeze or r.separable),
        "init: transfer, without freeze or separable",
    ),
    "views": (lambda r: r.freeze and r.augmentation != Augmentation(), "freeze: true and an augmentation"),
    "validation": (lambda r: r.split.count("/") < 2, "a split that names no validation part"),
    "patience": (lambda r: (r.patience or r.epochs) < r.epochs, "more epochs than that"),
    "micro_batch": (
        lambda r: r.micro_batch != "auto" and r.micro_batch < r.batch_size,
        "a larger batch_size",
    ),
}
"""The settings that act only in some recipes: the test, and what they need in words."""


@cache
def _adapter(setting: str) -> TypeAdapter[Any]:
    if ARGUMENT.fullmatch(setting):
        return TypeAdapter(Annotated[Any, AfterValidator(_argument)])
    return TypeAdapter(Recipe.model_fields[setting].rebuild_annotation())


def checked(setting: str, value: Any) -> Any:
    """`value` in the normal, JSON-ready form that `setting` takes. Raises pydantic's ValidationError."""
    adapter = _adapter(setting)
    return adapter.dump_python(adapter.validate_python(value), mode="json")


def shown(value: Any) -> str:
    """A setting's value as it appears in an arm's name or a table."""
    if isinstance(value, dict):
        ranges = Augmentation.model_validate(value).model_dump(mode="json", exclude_defaults=True)
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in ranges.items()) + "}"
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, str) and Path(value).is_absolute():
        return Path(value).name
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def shown_apart(value: Any, among: Iterable[Any]) -> str:
    """As `shown`, but with as many more digits or folders as tell it from the other values."""
    alike = [other for other in among if other != value and shown(other) == shown(value)]
    if alike and isinstance(value, str):
        return os.path.relpath(value, os.path.commonpath([value, *alike]))
    return str(value) if alike else shown(value)

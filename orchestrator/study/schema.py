"""The study file's keys."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from orchestrator.metrics import SELECTING
from orchestrator.study.recipe import Amount, Count, Positive, Settings, Whole, Word
from orchestrator.study.source import DataSpec

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"\s*([0-9]*\.?[0-9]+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"


def _seconds(value: Any) -> Any:
    if value is None:
        return None
    text = str(value).lower()
    if not re.fullmatch(f"(?:{_SPAN})+", text):
        raise ValueError("write a duration with its unit, such as 90s, 45m, 8h, 1h30m or 2d")
    return sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_SPAN, text))


def _folder_name(name: str) -> str:
    if not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name):
        raise ValueError("it names the output folder, so it needs letters and no slashes; --out takes a path")
    return name


def _column_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", name):
        raise ValueError("it names columns, so use up to 40 plain letters, digits, - and _")
    return name


def _arm_name(name: str) -> str:
    if not name.strip() or not name.isprintable() or len(name) > 80:
        raise ValueError("an arm's name is one line of up to 80 characters")
    return name


def _whole_or_part(gpus: float) -> float:
    if gpus > 1 and not gpus.is_integer():
        raise ValueError("ask for whole cards, or for a share of one")
    return gpus


Section = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class Override(Settings):
    when: Section
    train: Section = Field(default_factory=dict)
    search: Section = Field(default_factory=dict)
    skip: bool = False


class Resources(Settings):
    cpus: Count | None = None
    """Cores for each worker. By default they are fitted to the machine."""
    gpus: Annotated[Amount, AfterValidator(_whole_or_part)] | None = None
    """GPUs for each worker. 0.25 puts four trials on a GPU, 2 gives a trial two, and 0 keeps to the CPU."""
    workers: Count = 1
    """How many workers, on any machines, train one trial together."""


class Study(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Annotated[str, Field(max_length=200), AfterValidator(_folder_name)]
    """Names the output folder and the MLflow experiment. By default the file's name."""
    data: DataSpec
    """The images: a source, or a mapping of data keys."""
    external: dict[Annotated[str, AfterValidator(_column_name)], DataSpec] = Field(default_factory=dict)
    """Further test sets by name, each as `data`."""
    train: Section = Field(default_factory=dict)
    """Settings that all arms share."""
    compare: Section = Field(default_factory=dict)
    """Settings, each with a list of values. Every combination is an arm."""
    search: Section = Field(default_factory=dict)
    """Settings to tune, each with a list, or `low` and `high` with `log` or `step`."""
    arms: dict[Annotated[str, AfterValidator(_arm_name)], Section] = Field(default_factory=dict)
    """Arms by name, each as its changes to `train`. Its key `search` holds what it searches besides."""
    overrides: list[Override] = Field(default_factory=list)
    """Changes to some arms: a list of `when` with `train`, `search` or `skip`."""
    trials: Count | None = None
    """Search trials for each arm. By default 10, or the whole grid."""
    repeats: Annotated[Whole, Field(ge=0, le=1000)] = 3
    """How often each arm's best recipe is trained and tested. With 0 no test image is read."""
    final_fit: Annotated[Literal[True, False, "all"], Word] = True
    """`false` keeps the winner's first repeat as the model. `all` adds an untested model of all images."""
    metric: Annotated[Literal[SELECTING], Word] = "accuracy"  # type: ignore[valid-type]
    """What chooses epochs, recipes and the winner, on validation images. Ties go to the lower loss."""
    sampler: Annotated[Literal["tpe", "random", "grid"], Word] = "tpe"
    """How the search picks recipes. A grid needs lists or steps."""
    pruner: Annotated[Literal["halving", "median", "hyperband", "none"], Word] = "halving"
    """How the search stops poor trials early."""
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """Decides splits, sampling and training."""
    time_limit: Annotated[Positive | None, BeforeValidator(_seconds)] = None
    """For each run of the command, as in `45m` or `1h30m`."""
    resources: Resources = Resources()
    """A mapping of resource keys."""

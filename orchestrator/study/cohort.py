"""Split notation, and the settings that decide which images an arm is tested on."""

import re
from dataclasses import dataclass
from typing import Literal

MAX_FOLDS = 100


def normal_split(value: object) -> str:
    """`80/20`, `80-20`, `80:20`, `0.8` and `[80, 20]` all become `80/20`."""
    text = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip().lower()
    if text == "given":
        return text
    if found := re.fullmatch(r"([0-9]{1,9})[ -]?folds?", text):
        if not 2 <= int(found[1]) <= MAX_FOLDS:
            raise ValueError(f"cross-validation takes from 2 to {MAX_FOLDS} folds")
        return f"{int(found[1])}-fold"
    advice = "write train/test such as 80/20, train/validation/test such as 70/10/20, 5-fold, or given"
    parts = [part.strip(" %") for part in re.split(r"[/:-]", text)]
    if len(parts) > 3 or not all(re.fullmatch(r"[0-9]*\.?[0-9]+", part) for part in parts):
        raise ValueError(advice)
    shares = [float(part) for part in parts]
    if max(shares) < 1:
        shares = [share * 100 for share in shares]
    if len(shares) == 1:
        if shares[0] < 50:
            raise ValueError(f"this could be the training share or the test share; {advice}")
        shares.append(100 - shares[0])
    if abs(sum(shares) - 100) > 1e-6 or min(shares) <= 0:
        raise ValueError(f"the parts must be above 0 and add up to 100; {advice}")
    return "/".join(f"{share:g}" for share in shares)


@dataclass(frozen=True)
class Cohort:
    """Arms of one cohort share one test set, and only they are ranked against each other."""

    split: str = "80/20"
    validation: float = 0.2
    grouping: Literal["auto", "none"] = "auto"

    @property
    def shares(self) -> tuple[float, ...]:
        """Fractions of all images: (train, test) or (train, validation, test). Empty for other splits."""
        return tuple(float(part) / 100 for part in self.split.split("/")) if "/" in self.split else ()

    @property
    def folds(self) -> int:
        """Into how many test sets cross-validation deals the images. Any other split has one."""
        return int(self.split.removesuffix("-fold")) if self.split.endswith("-fold") else 1

    @property
    def label(self) -> str:
        """Unique among cohorts; the heading of its column in `images.csv`."""
        label = f"split {self.split}"
        if self.validation != Cohort.validation:
            label += f", validation {self.validation:g}"
        return label + (", ungrouped" if self.grouping == "none" else "")

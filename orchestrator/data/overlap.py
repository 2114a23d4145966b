"""What another labelled set has in common with a study's: its classes, and its very pictures."""

import numpy as np

from orchestrator.data.grouping.copies import originals
from orchestrator.data.sources.listing import folded
from orchestrator.data.survey import Survey


def match_classes(theirs: list[str], ours: list[str]) -> dict[str, str]:
    """Our class for each of theirs that has one."""
    return {label: name for label in theirs if (name := same_class(label, ours))}


def same_class(label: str, names: list[str]) -> str | None:
    """The name that `label` means. Case, spacing and punctuation are ignored wherever that leaves one."""
    for form in (str, folded, lambda name: "".join(filter(str.isalnum, folded(name))) or name):
        if len(found := [name for name in names if form(name) == form(label)]) == 1:
            return found[0]
    return None


def known_images(found: Survey, digests: set[str], signatures: np.ndarray) -> np.ndarray:
    """Which images are among these, are copies of one, or are known to show the same leaf as such an image."""
    known = np.array([digest.decode() in digests for digest in found.column("digest")])
    known |= originals(found.column("signature"), among=signatures) >= 0
    return np.isin(found.certain_groups, found.certain_groups[known])

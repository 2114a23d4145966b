"""How well the edge of a picture predicts its label. A model can score that much without seeing a lesion."""

from typing import Any

import numpy as np

from orchestrator.data.inspection import THUMBNAIL
from orchestrator.data.survey import Survey

MAX_IMAGES = 5000
MIN_GROUPS = 12
FOLDS = 4
STOPS = (0, THUMBNAIL // 2, THUMBNAIL - 1)
BORDER = [(y, x) for y in STOPS for x in STOPS if (y, x) != (STOPS[1], STOPS[1])]


def background_test(found: Survey) -> dict[str, Any] | None:
    """A forest's balanced accuracy on eight border pixels, cross-validated by group. None for tiny sets."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    usable = np.flatnonzero(found.usable)
    by_content = usable[np.argsort(found.column("digest")[usable], kind="stable")]
    # One image of a class from each group, or a much-photographed leaf would count as many.
    cells = found.groups[by_content] * len(found.classes) + found.labels[by_content]
    chosen = by_content[np.sort(np.unique(cells, return_index=True)[1])][:MAX_IMAGES]
    classes, labels, counts = np.unique(found.labels[chosen], return_inverse=True, return_counts=True)
    _, first, groups = np.unique(found.groups[chosen], return_index=True, return_inverse=True)
    if len(classes) < 2 or len(first) < MIN_GROUPS:
        return None
    folds = np.argsort(np.lexsort((first, labels[first])))[groups] % FOLDS
    border = np.hstack([found.records["thumbnail"][found.rows[chosen], y, x] for y, x in BORDER])
    forest = RandomForestClassifier(50, class_weight="balanced", random_state=0)
    right = cross_val_predict(forest, border, labels, cv=PredefinedSplit(folds)) == labels
    accuracy, chance = float(np.mean(np.bincount(labels, right) / counts)), 1 / len(classes)
    error = np.sqrt(chance * (1 - chance) * np.sum(1 / counts)) / len(classes)
    return {
        "balanced_accuracy": round(accuracy, 4),
        "chance": round(chance, 4),
        "images": len(chosen),
        "above_chance": bool(accuracy > chance + 3 * error),
    }

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from benchmarks.grouping import agreement, with_ids_hidden
from orchestrator.data.audit import audit
from orchestrator.data.sources import plantvillage
from orchestrator.data.sources.listing import PARTS
from orchestrator.data.splits import split
from orchestrator.errors import UserError
from orchestrator.study.cohort import Cohort
from tests.data.pictures import read, spec


def straddlers(names, parts):
    """The names that are met in more than one part."""
    seen = defaultdict(set)
    for part in PARTS:
        for row in getattr(parts, part):
            seen[names[row]].add(part)
    return [name for name, found in seen.items() if name and len(found) > 1]


def test_cherry_families_are_all_found_and_never_joined(real_images, monkeypatch):
    monkeypatch.setattr(plantvillage, "with_official_map", lambda listing: listing)
    findings = audit(spec(real_images / "cherry-augmented"))
    families = [{Path(path).name[:36] for path in paths} for paths in findings["copies"]]
    assert len(families) == 240 and all(len(family) == 1 for family in families)
    assert (sum(map(len, findings["copies"])), len(findings["straddling_groups"])) == (568, 60)
    found = read(real_images / "cherry-augmented")
    for cohort in (Cohort("given"), Cohort("80/20")):
        assert straddlers([Path(path).name[:36] for path in found.paths], split(found, cohort, 0, 0)) == []


def test_chillis_doubly_labelled_photo_is_left_out_and_named(real_images):
    found = read(real_images / "chilli")
    assert [item.path for item in found.excluded] == [
        "cercospora/IMG_5540.JPG",
        "powdery_mildew/IMG_5540.JPG",
    ]
    assert len(found) == 108 and "IMG_5540.JPG" in found.notes[0]
    crops = {path: group for path, group in zip(found.paths, found.groups, strict=True) if "IMG_4575" in path}
    assert len(crops) > 1 and len(set(crops.values())) == 1 and len(set(found.groups)) > 70


def test_no_known_plantvillage_leaf_straddles_and_none_is_chained_to_another(real_images):
    found = read(real_images / "plantvillage")
    known = json.loads((real_images / "plantvillage" / "leaf_grouping" / "leaf-map.json").read_text())
    leaves = []
    for path in map(Path, found.paths):
        label = path.parent.name.replace("Apple___Black_rot", "Apple_Frogeye Spot")
        entries = known.get(path.stem.split("___")[-1].split("copy")[0].lower().strip(), [])
        leaves.append(next((entry for entry in entries if entry.startswith(f"{label}:::")), None))
    assert sum(map(bool, leaves)) == round(found.known_leaf_share * len(found)) == 1106
    assert straddlers(leaves, split(found, Cohort(), 0, 0)) == []
    assert straddlers(leaves, split(found, Cohort(grouping="none"), 0, 0)) != []
    assert len({group for group, leaf in zip(found.groups, leaves, strict=True) if leaf}) == len(
        set(leaves) - {None}
    )
    assert np.bincount(found.certain_groups).max() == 8
    assert set(found.classes) < set(plantvillage.CLASSES)
    assert read(real_images / "plantvillage" / "raw" / "color").fingerprint == found.fingerprint


def test_plantvillages_leaves_are_found_without_their_ids(real_images, tmp_path):
    found, leaves = with_ids_hidden(real_images / "plantvillage", tmp_path)
    known = leaves != ""
    assert (len(found), known.sum()) == (3619, 1106) and np.bincount(found.groups).max() <= 40
    assert agreement(found.groups[known], leaves[known])["leak"] < 0.2
    leaked = []
    for seed in range(5):
        tested = np.isin(np.arange(len(found)), split(found, Cohort(), seed, 0).test)
        leaked += np.isin(leaves[known & tested], leaves[known & ~tested]).tolist()
    assert np.mean(leaked) <= 0.25


def test_beans_keeps_its_own_parts(real_images):
    parts = split(read(real_images / "beans"), Cohort("given"), 0, 0)
    assert [len(getattr(parts, part)) for part in PARTS] == [72, 24, 24]


def test_coffee_needs_only_its_label_column(real_images):
    with pytest.raises(UserError, match="predominant_stress"):
        read(real_images / "coffee" / "dataset.csv")
    found = read(real_images / "coffee" / "dataset.csv", label_column="predominant_stress")
    assert (len(found), found.classes) == (300, ("0", "1", "2", "3", "4"))

"""`orchestrate audit`: what is in a data set and what is wrong with it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from orchestrator.data.background import background_test
from orchestrator.data.catalogue import catalogue_of, guess_notes, how_grouped, refusals
from orchestrator.data.grouping.contact_sheet import contact_sheet
from orchestrator.data.sources.listing import NO_LABEL, PARTS
from orchestrator.data.splits import coverage_notes, split
from orchestrator.data.survey import Survey, survey
from orchestrator.errors import UserError
from orchestrator.study.cohort import Cohort
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, printable, some

IMBALANCED_FROM = 3
CLASSES_SHOWN = 40


def audit(spec: DataSpec) -> dict[str, Any]:
    """The findings, ready for JSON. Data that a sweep would refuse is described too, under `refusals`."""
    found = survey(spec)
    classes = _classes(found)
    counts = [row["images"] for row in classes.values() if row["images"]]
    group_sizes = np.bincount(found.groups, minlength=1)
    split_notes, reasons = _try_split(found)
    return {
        "name": found.listing.name,
        "synthetic": found.listing.synthetic,
        "credit": found.listing.credit,
        "images": len(found.entries),
        "usable": int(found.usable.sum()),
        "classes": classes,
        "parts": _parts(found, np.ones(len(found.entries), bool)),
        "imbalance": round(max(counts) / min(counts), 2) if counts else None,
        "sizes": _sizes(found),
        "groups": int(np.count_nonzero(group_sizes)),
        "largest_group": int(group_sizes.max()),
        "known_leaf_share": float(found.known_leaf[found.usable].mean()) if found.usable.any() else 0.0,
        "unreadable": [item._asdict() for item in found.unreadable],
        "unlabelled": [item.path for item in found.listing.excluded if item.reason == NO_LABEL],
        "copies": _sets(found, found.families, np.bincount(found.families)[found.families] > 1),
        "double_labels": _sets(found, found.families, found.doubly_labelled),
        "straddling_groups": _sets(
            found, found.certain_groups, np.isin(found.certain_groups, found.certain_groups[found.straddling])
        ),
        "straddling_left_out": found.paths(found.straddling),
        "grouping": how_grouped(found),
        "same_leaf": _sets(found, found.groups, found.guessed),
        "same_leaf_across_parts": _sets(found, found.groups, found.guessed_across_parts),
        "contact_sheet": _contact_sheet(found),
        "group_hints": [asdict(hint) for hint in found.hints()],
        "background": background_test(found),
        "notes": found.listing.notes + guess_notes(found) + found.variant_notes() + split_notes,
        "refusals": reasons,
    }


def describe(findings: dict[str, Any]) -> str:
    """The findings as a short text."""
    problems = [f"  - {line}" for line in _problems(findings)]
    size = f"{counted(findings['images'], 'image')} in {counted(len(findings['classes']), 'class')}"
    blocks = [
        [f"{findings['name']}: {size}"] + ([findings["credit"]] if findings["credit"] else []),
        list(_class_table(findings)),
        list(_facts(findings)),
        ["Findings", *problems] if problems else [],
        [f"A sweep would stop: {reason}" for reason in findings["refusals"]]
        or [
            f"A sweep would use {counted(findings['usable'], 'image')}."
            + ("" if problems else " Nothing is amiss.")
        ],
    ]
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def _classes(found: Survey) -> dict[str, dict[str, int]]:
    rows = {}
    for label, name in enumerate(found.classes):
        members = found.labels == label
        rows[name] = {"images": int(members.sum()), "groups": len(np.unique(found.groups[members]))}
        rows[name] |= _parts(found, members)
    return rows


def _parts(found: Survey, chosen: np.ndarray) -> dict[str, int]:
    counts = np.bincount(found.parts[chosen], minlength=len(PARTS))
    return (
        {PARTS[part]: int(counts[part]) for part in np.flatnonzero(np.bincount(found.parts))}
        if found.has_parts
        else {}
    )


def _sizes(found: Survey) -> dict[str, Any] | None:
    sizes = Counter(zip(found.column("width").tolist(), found.column("height").tolist(), strict=True))
    if not sizes:
        return None
    by_area = sorted(sizes, key=lambda size: (size[0] * size[1], size))
    return {
        "smallest": list(by_area[0]),
        "largest": list(by_area[-1]),
        "commonest": list(max(by_area, key=sizes.__getitem__)),
        "distinct": len(sizes),
    }


def _sets(found: Survey, ids: np.ndarray, chosen: np.ndarray) -> list[list[str]]:
    sets = defaultdict(list)
    for row in np.flatnonzero(chosen):
        sets[ids[row]].append(found.entries[row].path)
    return sorted(map(sorted, sets.values()))


def _contact_sheet(found: Survey) -> str | None:
    """The file that shows the guessed groups or, if there are none, the others."""
    chosen = found.guessed if found.guessed.any() else np.bincount(found.groups)[found.groups] > 1
    rows = np.flatnonzero(chosen)
    return (
        str(contact_sheet(found.photos[rows], found.groups[rows], found.paths(chosen))) if len(rows) else None
    )


def _try_split(found: Survey) -> tuple[list[str], list[str]]:
    """The notes on the default split, and why a sweep would stop."""
    if reasons := refusals(found):
        return [], reasons
    try:
        images = catalogue_of(found)
        parts = split(images, Cohort("given") if found.has_parts else Cohort(), seed=0, draw=0)
    except UserError as error:
        return [], [str(error)]
    return coverage_notes(images, [parts]), []


def _class_table(findings: dict[str, Any]) -> Iterator[str]:
    names = list(findings["classes"])
    columns = ["images", *findings["parts"], "groups"]
    width = max(len(name) for name in ["class", *names[:CLASSES_SHOWN]])
    yield "  " + "class".ljust(width) + "".join(f"{column:>12}" for column in columns)
    for name in names[:CLASSES_SHOWN]:
        yield (
            "  "
            + name.ljust(width)
            + "".join(f"{findings['classes'][name][column]:>12,}" for column in columns)
        )
    if len(names) > CLASSES_SHOWN:
        yield f"  and {len(names) - CLASSES_SHOWN:,} more; --json lists them all"


def _facts(findings: dict[str, Any]) -> Iterator[str]:
    if sizes := findings["sizes"]:
        ends = dict.fromkeys("{}×{}".format(*sizes[end]) for end in ("smallest", "largest"))
        yield f"Sizes       {' to '.join(ends)} px"
    yield (
        f"Groups      {findings['groups']:,}, the largest of {counted(findings['largest_group'], 'image')}; "
        f"the leaf is known for {findings['known_leaf_share']:.0%} of the images"
    )
    if findings["contact_sheet"]:
        yield f"            To check them by eye, open {findings['contact_sheet']}"
    if test := findings["background"]:
        yield (
            f"Background  border pixels alone score {test['balanced_accuracy']:.1%}, "
            f"against {test['chance']:.1%} by chance"
        )


def _problems(findings: dict[str, Any]) -> Iterator[str]:
    yield from findings["notes"]
    if unreadable := [item["path"] for item in findings["unreadable"]]:
        yield f"{counted(len(unreadable), 'unreadable file')}, left out: {some(unreadable)}."
    if unlabelled := findings["unlabelled"]:
        yield f"{counted(len(unlabelled), 'image')} without a label, left out: {some(unlabelled)}."
    if doubles := [" = ".join(paths[:3]) for paths in findings["double_labels"]]:
        yield f"{counted(len(doubles), 'picture')} under two labels, left out: {some(doubles)}."
    doubled = {paths[0] for paths in findings["double_labels"]}
    if copies := [paths for paths in findings["copies"] if paths[0] not in doubled]:
        yield f"{counted(len(copies), 'picture')} with copies, kept together, such as {some(copies[0], 2)}."
    if straddling := findings["straddling_groups"]:
        yield (
            f"{counted(len(straddling), 'group')} in more than one given part. Each stays in its most "
            f"held-out part, which leaves out {counted(len(findings['straddling_left_out']), 'image')}."
        )
    for hint in findings["group_hints"][:1]:
        yield (
            f"{hint['images']:,} images share {hint['shared']}, such as {' and '.join(hint['example'])}. "
            f"If they show the same leaves, set group_pattern: '{hint['group_pattern']}'"
        )
    if (findings["imbalance"] or 0) >= IMBALANCED_FROM:
        yield (
            f"The largest class is {findings['imbalance']:.1f} times the smallest. "
            "Consider metric: macro_f1 and class_weights: balanced."
        )
    if findings["background"] and findings["background"]["above_chance"]:
        yield "The border gives the label away in part, so scores may not hold for photos taken elsewhere."

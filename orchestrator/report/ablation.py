"""The ablation table: each named arm with what it changes, what that gains, and what it costs."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError
from orchestrator.files import write_durably
from orchestrator.hashing import key_of
from orchestrator.ledger.models import model_folder
from orchestrator.ledger.standings import Standing
from orchestrator.report.evidence import Evidence
from orchestrator.report.score_tables import difference_cells, difference_columns, how_paired
from orchestrator.report.table import COUNT, Column, Table
from orchestrator.study.arms import NAMED
from orchestrator.study.code import CodeRef
from orchestrator.study.recipe import shown

COSTS = ".costs.json"
TIMED_PASSES = 15


def ablation_table(evidence: Evidence, trust_code: bool) -> Table:
    """Under `compare`, each combination has its own first arm, against which the others in it are set."""
    arms, metric = [arm for arm in evidence.as_listed if NAMED in arm.arm.compared], evidence.metric
    firsts: dict[str, Standing] = {}
    pairs = [(arm, firsts.setdefault(key_of(arm.arm.compared | {NAMED: None}), arm)) for arm in arms]
    comparisons = evidence.compare(
        [(arm, first) for arm, first in pairs if arm is not first and arm.arm.cohort == first.arm.cohort]
        if not evidence.study.smoke
        else []
    )
    differences = {each.first.arm.id: difference_cells(each, "better", "worse")[:-1] for each in comparisons}
    paired, costs, rows = difference_columns(metric)[:-1], _costs(evidence, arms, trust_code), []
    for arm in arms:
        tested = evidence.tested.get(arm.arm.id)
        rows.append(
            [
                *(arm.arm.name, _changes(evidence.study.settings.arms[arm.arm.compared[NAMED]])),
                *(len(arm.complete), tested.sample.scores.mean() if tested else None),
                *differences.get(arm.arm.id, [None] * len(paired)),
                arm.model.parameters if arm.model else None,
                *costs.get(_cost_key(arm), (None, None)),
            ]
        )
    columns = [
        *(
            Column("arm"),
            Column("changes"),
            Column("n", COUNT),
            Column(f"test {metric.label}", metric.format),
        ),
        *paired,
        *(Column("parameters", COUNT), Column("GFLOPs", ".4g"), Column("CPU ms", ".1f")),
    ]
    among = " with the same compared settings and test images" * (len(firsts) > 1)
    note = (
        f"The difference is from the first arm{among}, {how_paired(evidence, comparisons, advises=False)} "
        "Costs are those of each arm's saved model on one image. FLOPs count convolutions, matrix products and "
        f"attention, with a multiply-add as two. The time is the least of {TIMED_PASSES} passes on one CPU thread."
    )
    if any(arm.model and _cost_key(arm) not in costs for arm in arms):
        note += " Missing costs need the arm's saved model and, for a network of your own, --trust-code."
    return Table("ablation", "Ablation", note, columns, rows)


def _changes(changes: dict[str, Any]) -> str:
    """A function is named by its file alone, since the output folder keeps that under a digest."""
    values = {name: Path(value).name if CodeRef.parse(value) else value for name, value in changes.items()}
    fixed = [f"{name}={shown(value)}" for name, value in values.items() if name != "search"]
    return ", ".join(fixed + [f"{name} searched" for name in changes.get("search", ())]) or "none"


def _cost_key(arm: Standing) -> str:
    return key_of(arm.arm.id, arm.model and arm.model.id)


def _costs(evidence: Evidence, arms: list[Standing], trust_code: bool) -> dict[str, list[float]]:
    """GFLOPs and milliseconds. They are stored, so that a later report need run none of the user's code."""
    file, keys = evidence.study.folder / COSTS, {_cost_key(arm) for arm in arms if arm.model}
    with suppress(OSError, ValueError):
        stored = json.loads(file.read_bytes())
        if keys <= stored.keys() or not trust_code:
            return dict(stored)
    # All are timed anew, since only times from one machine can be compared.
    costs = {}
    for arm in arms:
        with suppress(UserError):
            if arm.model:
                costs[_cost_key(arm)] = _measured(model_folder(evidence.study.folder, arm.model), trust_code)
    if costs:
        write_durably(file, json.dumps(costs).encode())
    return costs


def _measured(folder: Path, trust_code: bool) -> list[float]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from orchestrator.inference.model import single_threaded_layers
    from orchestrator.inference.saved import read_model
    from orchestrator.training.folding import fold_batch_norms

    saved, seconds = read_model(folder, trust_code), []
    image = torch.full((1, saved.size, saved.size, 3), 0.5).permute(0, 3, 1, 2)
    with single_threaded_layers():
        network = fold_batch_norms(saved.network(), saved.size)
        # The counter does not know the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            network(image.clone().requires_grad_())
        with torch.inference_mode():
            for _ in range(TIMED_PASSES):
                started = time.perf_counter()
                network(image)
                seconds.append(time.perf_counter() - started)
    return [counter.get_total_flops() / 1e9, min(seconds) * 1e3]

"""What the report holds, section by section, and the writing of its files."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.report import (
    audit,
    class_charts,
    class_tables,
    opening,
    score_charts,
    score_tables,
    trial_charts,
    trial_tables,
)
from orchestrator.report.ablation import ablation_table
from orchestrator.report.chart import Chart, house_style
from orchestrator.report.evidence import SMOKE, Evidence
from orchestrator.report.methods import BIBLIOGRAPHY, bibliography, methods
from orchestrator.report.pictures import PictureStore, mistake_chart, sample_chart
from orchestrator.report.standings_text import progress_lines
from orchestrator.report.table import Table, one_line

Block = str | Table | Chart | list[Table]
"""A list holds one table for each of the other arms, and is folded away as one."""


def write_page(evidence: Evidence, pictures: PictureStore, fonts: list[str], page: Path) -> None:
    """Write the page, and beside it the bibliography and the new folders `tables` and `figures`."""
    tables, figures = page.with_name("tables"), page.with_name("figures")
    paragraph = methods(evidence)
    page.with_name(BIBLIOGRAPHY).write_text(bibliography(paragraph), encoding="utf-8")
    contents = {
        "Ranking": _ranking(evidence),
        "Comparisons": _comparisons(evidence, pictures.trust_code),
        "Classes": _classes(evidence, pictures),
        "Training": _training(evidence),
        "Cost": _cost(evidence),
        "Data": _data(evidence, pictures),
        "Methods": iter([paragraph]),
    }
    with house_style(fonts):
        tables.mkdir()
        figures.mkdir()
        sections = {
            title: list(_saved(blocks, tables, figures, evidence)) for title, blocks in contents.items()
        }
    text = _template().render(
        evidence=evidence,
        answer=opening.opening_sentence(evidence),
        warnings=opening.warnings(evidence),
        caveats=list(opening.caveats(evidence)),
        bibliography=BIBLIOGRAPHY,
        progress=progress_lines(evidence.arms),
        sections={title: blocks for title, blocks in sections.items() if blocks},
    )
    page.write_text(text, encoding="utf-8")


def _saved(
    blocks: Iterator[Block], tables: Path, figures: Path, evidence: Evidence
) -> Iterator[dict[str, Any]]:
    for block in blocks:
        if isinstance(block, Chart):
            block.save(figures, evidence.provenance)
            png = base64.b64encode((figures / f"{block.name}.png").read_bytes()).decode()
            yield {"chart": vars(block) | {"figure": None}, "png": png}  # A drawn figure holds megabytes.
        elif isinstance(block, Table) and block.rows:
            block.save(tables, evidence.provenance, SMOKE * evidence.study.smoke)
            yield {"table": block}
        elif isinstance(block, list) and block:
            yield {"others": list(_saved(iter(block), tables, figures, evidence))}
        elif isinstance(block, str) and block:
            yield {"text": block}


def _template() -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: one_line(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template("report.html.jinja")


def _ranking(evidence: Evidence) -> Iterator[Block]:
    for cohort, arms in evidence.cohorts.items():
        yield score_tables.ranking_table(evidence, cohort)
        if arms[0].complete:
            yield score_charts.ranking_chart(evidence, cohort)
        if not evidence.study.smoke:
            yield score_tables.leader_table(evidence, cohort)
    yield score_tables.external_table(evidence)
    yield trial_tables.failure_table(evidence)


def _comparisons(evidence: Evidence, trust_code: bool) -> Iterator[Block]:
    yield ablation_table(evidence, trust_code)
    yield from score_tables.grid_tables(evidence)
    if not evidence.study.smoke:
        yield score_tables.transfer_table(evidence)
    yield score_tables.shared_table(evidence)


def _classes(evidence: Evidence, pictures: PictureStore) -> Iterator[Block]:
    if (best := evidence.best) and best.complete:
        yield class_tables.class_table(evidence, best, 1)
        yield class_charts.confusion_chart(evidence, best)
        yield from class_charts.probability_charts(evidence, best)
    if best and evidence.best_model:
        mistakes = class_tables.confident_mistakes(evidence, evidence.best_model)
        yield (
            mistake_chart(evidence, pictures, best, mistakes)
            if mistakes
            else "Its saved model made no mistake."
        )
        yield class_tables.mistake_table(evidence, mistakes)
    yield from (
        class_tables.confusion_table(evidence, arms[0])
        for arms in evidence.cohorts.values()
        if arms[0].complete
    )
    arms = [placed for ranked in evidence.cohorts.values() for placed in enumerate(ranked, start=1)]
    yield [
        class_tables.class_table(evidence, arm, place)
        for place, arm in arms
        if arm.complete and arm is not best
    ]


def _training(evidence: Evidence) -> Iterator[Block]:
    yield from (trial_tables.screening_table(evidence, stage) for stage in trial_tables.screening_stages())
    yield trial_tables.pruning_sentence(evidence)
    for cohort in evidence.cohorts:
        yield from trial_charts.curve_charts(evidence, cohort)
    if evidence.best:
        yield trial_charts.training_chart(evidence.best)
    for cohort in evidence.cohorts:
        yield from trial_charts.search_chart(evidence, cohort)
    yield trial_tables.search_table(evidence)


def _cost(evidence: Evidence) -> Iterator[Block]:
    for cohort, arms in evidence.cohorts.items():
        if sum(bool(arm.complete) for arm in arms) > 1:
            yield score_charts.cost_chart(evidence, cohort)
    yield trial_tables.cost_table(evidence)


def _data(evidence: Evidence, pictures: PictureStore) -> Iterator[Block]:
    yield from audit.audit_lines(evidence)
    yield audit.data_table(evidence)
    yield audit.excluded_table(evidence)
    yield sample_chart(evidence, pictures)

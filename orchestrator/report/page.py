"""What the report holds, section by section, and the writing of its files."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.report import audit, classes, effort, grids, rankings, score_charts, trial_charts
from orchestrator.report.answer import answer, caveats
from orchestrator.report.chart import Chart, house_style
from orchestrator.report.escaping import one_line
from orchestrator.report.evidence import Evidence
from orchestrator.report.methods import methods
from orchestrator.report.picture_charts import mistake_chart, sample_chart
from orchestrator.report.pictures import Album
from orchestrator.report.progress import progress_lines
from orchestrator.report.table import Table

Block = str | Table | Chart | list[Table]
"""A list holds one table for each of the other arms, and is folded away as one."""


def write_page(evidence: Evidence, album: Album, fonts: list[str], page: Path) -> None:
    """Write the page, and beside it the new folders `tables` and `figures`."""
    tables, figures = page.with_name("tables"), page.with_name("figures")
    contents = {
        "Ranking": _ranking(evidence),
        "Comparisons": _comparisons(evidence),
        "Classes": _classes(evidence, album),
        "Training": _training(evidence),
        "Cost": _cost(evidence),
        "Data": _data(evidence, album),
        "Methods": iter([methods(evidence)]),
    }
    with house_style(fonts):
        tables.mkdir()
        figures.mkdir()
        sections = {
            title: list(_saved(blocks, tables, figures, evidence.provenance))
            for title, blocks in contents.items()
        }
    text = _template().render(
        evidence=evidence,
        answer=answer(evidence),
        caveats=list(caveats(evidence)),
        progress=progress_lines(evidence.arms),
        sections={title: blocks for title, blocks in sections.items() if blocks},
    )
    page.write_text(text, encoding="utf-8")


def _saved(blocks: Iterator[Block], tables: Path, figures: Path, provenance: str) -> Iterator[dict[str, Any]]:
    for block in blocks:
        if isinstance(block, Chart):
            block.save(figures, provenance)
            png = base64.b64encode((figures / f"{block.name}.png").read_bytes()).decode()
            yield {"chart": vars(block) | {"figure": None}, "png": png}  # A drawn figure holds megabytes.
        elif isinstance(block, Table) and block.rows:
            block.save(tables, provenance)
            yield {"table": block}
        elif isinstance(block, list) and block:
            yield {"others": list(_saved(iter(block), tables, figures, provenance))}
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
        yield rankings.ranking_table(evidence, cohort)
        if arms[0].complete:
            yield score_charts.ranking_chart(evidence, cohort)
        yield rankings.leader_table(evidence, cohort)
    yield effort.failure_table(evidence)


def _comparisons(evidence: Evidence) -> Iterator[Block]:
    shared = grids.shared_rows(evidence)
    yield from grids.grid_tables(evidence, shared)
    yield rankings.transfer_table(evidence)
    yield grids.shared_table(evidence, shared)


def _classes(evidence: Evidence, album: Album) -> Iterator[Block]:
    if (best := evidence.best) and best.complete:
        yield classes.class_table(evidence, best, 1)
        yield score_charts.confusion_chart(evidence, best)
        mistakes = classes.confident_mistakes(evidence, best)
        yield (
            mistake_chart(evidence, album, best, mistakes) if mistakes else "Its saved model made no mistake."
        )
        yield classes.mistake_table(evidence, mistakes)
    yield from (
        classes.confusion_table(evidence, arms[0]) for arms in evidence.cohorts.values() if arms[0].complete
    )
    arms = [placed for ranked in evidence.cohorts.values() for placed in enumerate(ranked, start=1)]
    yield [
        classes.class_table(evidence, arm, place) for place, arm in arms if arm.complete and arm is not best
    ]


def _training(evidence: Evidence) -> Iterator[Block]:
    yield effort.pruning_sentence(evidence)
    for cohort in evidence.cohorts:
        yield from trial_charts.curve_charts(evidence, cohort)
    if evidence.best:
        yield trial_charts.training_chart(evidence.best)
    for cohort in evidence.cohorts:
        yield from trial_charts.search_chart(evidence, cohort)
    yield effort.search_table(evidence)


def _cost(evidence: Evidence) -> Iterator[Block]:
    for cohort, arms in evidence.cohorts.items():
        if sum(bool(arm.complete) for arm in arms) > 1:
            yield score_charts.cost_chart(evidence, cohort)
    yield effort.cost_table(evidence)


def _data(evidence: Evidence, album: Album) -> Iterator[Block]:
    yield from audit.audit_lines(evidence)
    yield audit.data_table(evidence)
    yield audit.excluded_table(evidence)
    yield sample_chart(evidence, album)

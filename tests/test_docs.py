import re
from pathlib import Path

import pytest

from orchestrator.study.arms import expand
from orchestrator.study.reader import open_study, read_study
from orchestrator.study.recipe import Augmentation, Recipe
from orchestrator.study.schema import Study

ROOT = Path(__file__).parents[1]


def documented(page, heading):
    """The names in the first column of the first table under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    return {name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}


@pytest.mark.parametrize(
    ("page", "heading", "model"),
    [
        ("study-file.md", "Keys", Study),
        ("study-file.md", "Settings", Recipe),
        ("training.md", "Augmentation", Augmentation),
    ],
)
def test_every_key_is_documented(page, heading, model):
    assert documented(page, heading) == set(model.model_fields)


@pytest.mark.parametrize("page", ["README.md", "docs/study-file.md"])
def test_the_example_study_has_its_four_arms(page, tmp_path):
    (tmp_path / "study.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    )
    written = open_study(tmp_path / "study.yaml")
    assert len(expand(read_study(written), written)) == 4


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"

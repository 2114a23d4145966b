import re
import runpy
from pathlib import Path

import pytest

from orchestrator.study.arms import expand
from orchestrator.study.reader import open_study, read_study

ROOT = Path(__file__).parents[1]


def test_the_reference_is_current_and_describes_everything():
    """If not: make docs"""
    text = runpy.run_path(str(ROOT / "docs/reference.py"))["reference"]()
    assert text == (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert not re.search(r"None \|$|\|  \|$", text, re.MULTILINE)


@pytest.mark.parametrize("page", ["README.md", "docs/study-file.md"])
def test_the_example_study_has_its_four_arms(page, tmp_path):
    (tmp_path / "study.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    )
    written = open_study(tmp_path / "study.yaml")
    assert len(expand(read_study(written), written)) == 4


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if heading:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert heading.replace("-", " ") in [each.replace("-", " ") for each in headings], page.name

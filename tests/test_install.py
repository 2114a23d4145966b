"""The files that decide what gets installed agree with each other."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_dependency_is_pinned_within_its_range_and_without_a_url():
    text = (ROOT / "constraints.txt").read_text()
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", text, re.MULTILINE))
    project = PYPROJECT["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    groups += PYPROJECT["dependency-groups"].values()
    for requirement in (Requirement(line) for group in groups for line in group):
        if requirement.name != project["name"]:
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
    assert "://" not in text


def test_one_version_of_python_is_named_everywhere():
    python = (ROOT / ".python-version").read_text().strip()
    allowed = SpecifierSet(PYPROJECT["project"]["requires-python"])
    assert list(allowed.filter(f"3.{minor}" for minor in range(30))) == [python]
    assert f"FROM python:{python}-" in (ROOT / "docker/Dockerfile").read_text()
    assert f"needs Python {python}," in (ROOT / "hatch_build.py").read_text()

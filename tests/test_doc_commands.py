"""The manual's commands and Python, as they are printed."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer

from orchestrator.cli import app
from tests.toys import run, write_images

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These need a cluster or a download, or serve until they are stopped, and have tests of their own.
ELSEWHERE = re.compile("orchestrate (launch|ui) |--address|--labels")
SMALL = (
    "--set train.model=test_resnet --set train.init=scratch --set train.image_size=64 --set train.epochs=1"
)

# For the pages whose studies freeze a pretrained network.
OWN = dict.fromkeys(
    ("README", "first-model", "compare-methods", "papers", "gpus-and-clusters"), " --set train.freeze=false"
)


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = [line.partition("  #")[0].strip() for block in blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if line.startswith("orchestrate ")]


@pytest.mark.parametrize("line", [line for page in PAGES for line in commands(page)])
def test_the_command_line_takes_it(line):
    _, name, *words = shlex.split(line.partition(" > ")[0])
    assert typer.main.get_command(app).commands[name].make_context(name, words).args == []


def test_make_has_every_target_that_is_named():
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    named = {
        name
        for page in PAGES
        for name in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.MULTILINE)
    }
    assert named and named <= targets


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with the files that the manual speaks of, and a small `runs/demo`."""
    folder = tmp_path_factory.mktemp("desk")
    for name in ("my-photos", "photos", "more_photos", "new-photos", "farm-photos"):
        write_images(folder / name, per_class=10)
    for name in ("leaf.jpg", "photo.jpg"):
        shutil.copy(folder / "photos/rust/leaf0_0.png", folder / name)
    (folder / "index.yaml").write_text(blocks(ROOT / "docs/guides/compare-methods.md", "yaml")[0])
    shutil.copy(ROOT / "searchspaces/attention.yaml", folder)
    shutil.copytree(ROOT / "searchspaces/attention", folder / "attention")
    shell("orchestrate sweep demo --set trials=1 --set repeats=2 --set train.epochs=1", folder)
    (demo,) = Path(os.environ["ORCHESTRATE_CACHE"]).glob("demo/version-*")
    (folder / "field_photos").symlink_to(demo)
    return folder


def shell(line, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = run(line, shell=True, cwd=folder, env=os.environ | {"PATH": path})
    assert done.returncode == 0 and "Traceback" not in done.stderr, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "README",
        "first-model",
        "compare-methods",
        "own-network",
        "papers",
        "gpus-and-clusters",
        "field",
        "data",
        "results",
        "model",
    ],
)
def test_the_page_can_be_followed(desk, name):
    """Studies are cut down to a tiny network, which needs no download."""
    (page,) = [page for page in PAGES if page.stem == name]
    (desk / "study.yaml").unlink(missing_ok=True)
    for line in commands(page):
        if line.startswith("orchestrate sweep") and "--dry-run" not in line:
            small = SMALL.replace("train.model=", "train.model.backbone=") if "attention" in line else SMALL
            line += f" {small} --set trials=1 --set repeats=1" + OWN.get(name, "")
        if not ELSEWHERE.search(line):
            shell(line, desk)
    for code in blocks(page, "python"):
        shell(shlex.join(["python", "-c", code]), desk)


def test_nothing_is_printed_while_python_ends_but_errors_are():
    late = "import sys, os; sys.note = type('Late', (), {'__del__': lambda _, w=os.write: w(2, b'leak')})()"
    done = run([sys.executable, "-c", f"{late}; import orchestrator.__main__", "status", "nowhere"])
    assert done.returncode == 2 and "Error:" in done.stderr and "leak" not in done.stderr

"""Users' names stay text in every file, and the files open in the programs that they are for."""

import html
import shutil
import subprocess

import matplotlib
import pytest
from markdown_it import MarkdownIt

from tests.report.made_up import MadeUp
from tests.report.pages import rendered, report, text_of
from tests.report.recomputed import check_every_number, read

CLASSES = (
    "<img src=x onerror=alert(1)>",
    "=1+1",
    r"$\frac{a$ 50% & #1 ~^",
    r"\input{nowhere} }",
    "[a](b) | *c* _d_ `e` &amp;",
    'rot, "late" -- www.a.b',
    "jalapeño ð 病 🍃",
    "two\nlines",
    "NA",
)
MODELS = [r"<b>$\x$</b>", "_a|b{%"]
ARMS = [f"model={model}, init={init}" for model in MODELS for init in ("scratch", "transfer")]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    compare = {"model": MODELS, "init": ["scratch", "transfer"]}
    study = MadeUp(compare, CLASSES, images=540, trials=1, repeats=2, name="<i>study")
    out = study.write(tmp_path_factory.mktemp("hostile") / "study")
    with matplotlib.rc_context({"text.usetex": True}):
        return out, report(out)


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def test_html(hostile):
    _, page = hostile
    assert not any(tag in page for tag in ("<img src=x", "<b>", "<i>"))
    assert all(name.replace("\n", " ") in text_of(page, "table-classes-rank1") for name in CLASSES)


def test_markdown(hostile):
    rendered = MarkdownIt("js-default").render((hostile[0] / "tables/classes-rank1.md").read_text())
    firsts = [row.partition("</td>")[0] for row in rendered.split("<tr>\n<td>")[1:]]
    assert firsts[:-2] == [html.escape(name.replace("\n", " ")) for name in CLASSES]


def test_csv(hostile):
    out, _ = hostile
    expected = {name.replace("=1+1", "'=1+1") for name in CLASSES}
    assert set(read(out / "tables/confusion.csv")["class"]) == expected
    said = read(next(out.glob("predictions/*.csv")))
    assert set(said.label) == expected
    assert len(said.merge(read(out / "images.csv"), on=["path", "label"])) == len(said)
    assert check_every_number(out)


@pytest.mark.slow
def test_figures(hostile):
    command = [program("pdftotext"), hostile[0] / "figures/confusion.pdf", "-"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(name in text for name in CLASSES[:6])


@pytest.mark.slow
def test_latex_compiles(hostile, tmp_path):
    many = MadeUp(classes=tuple(f"class {n}" for n in range(70)), images=2100, repeats=1).write(
        tmp_path / "study"
    )
    report(many)
    tables = "".join(
        f.read_text() + "\\clearpage\n" for out in (hostile[0], many) for f in out.glob("tables/*.tex")
    )
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\\begin{{document}}\n{tables}\\end{{document}}")
    command = [
        program("pdflatex"),
        "-interaction=nonstopmode",
        "-halt-on-error",
        "-no-shell-escape",
        "paper.tex",
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout[-2000:]
    assert "Float too large" not in run.stdout
    text = subprocess.check_output([program("pdftotext"), tmp_path / "paper.pdf", "-"], text=True)
    assert all(name in text for name in (CLASSES[0], CLASSES[3], "(U+75C5)", "class 69"))


@pytest.mark.slow
def test_a_browser_finds_the_arms(hostile, tmp_path):
    alone = shutil.copy(hostile[0] / "report.html", tmp_path)
    page = rendered(f"file://{alone}", tmp_path / "profile")
    assert all(arm in text_of(page, "table-ranking") for arm in ARMS)
    assert page.count("<img alt=") == len(list(hostile[0].glob("figures/*.png")))

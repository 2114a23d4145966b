"""Figures in scripts that the bundled fonts lack."""

import shutil
from pathlib import Path

import matplotlib

from orchestrator.report import chart
from tests.report.made_up import MadeUp
from tests.report.pages import report

# A letter that only this one of Matplotlib's fonts has.
LETTER, FILE = "ꞅ", Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSerif.ttf")


def test_latin_greek_and_cyrillic_need_no_search(monkeypatch):
    monkeypatch.delattr(chart, "findSystemFonts")
    assert chart.fonts_for("jalapeño μ ржавчина 🍃") == (list(chart.BUNDLED), set())


def test_a_missing_font_is_named_and_used_once_it_is_installed(tmp_path, monkeypatch, capsys):
    (installed := tmp_path / "fonts").mkdir()
    (installed / "broken.ttf").write_text("no font")
    monkeypatch.setattr(chart, "findSystemFonts", lambda: list(map(str, installed.iterdir())))
    out = MadeUp({}, (LETTER, "rust"), images=60, trials=0, repeats=1).write(tmp_path / "study")
    report(out)
    assert f"No installed font has '{LETTER}'" in capsys.readouterr().err
    shutil.copy(FILE, installed)
    report(out)
    assert "No installed font" not in capsys.readouterr().err
    assert b"DejaVuSerif" in (out / "figures/confusion.pdf").read_bytes()

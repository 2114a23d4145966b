"""Writing a report, and reading it as a browser would."""

import base64
import html
import os
import re
import shutil
import subprocess

import pytest

from orchestrator.ledger.store import open_ledger
from orchestrator.report.outputs import write_outputs
from orchestrator.report.writer import write_report


def report(folder, **options):
    with open_ledger(folder) as ledger:
        study = ledger.read()
        write_outputs(ledger, study)
        return write_report(ledger, study, **options).read_text(encoding="utf-8")


def text_of(page, element):
    """The text of the element with this id."""
    found = re.search(rf'<(\w+)[^>]* id="{element}"[^>]*>(.*?)</\1>', page, re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", found[2])).split()) if found else ""


def picture_of(page, figure):
    return base64.b64decode(re.search(rf'id="figure-{figure}".*?base64,([^"]*)"', page, re.DOTALL)[1])


def rendered(address, profile):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom virtual-time-budget=20000 window-size=2400,1400"
    options = [f"--{flag}" for flag in flags.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    options += [f"--user-data-dir={profile}", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    return subprocess.run([browser, *options, address], capture_output=True, text=True, timeout=200).stdout

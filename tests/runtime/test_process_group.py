"""Scratch folders go with their sweep, however it ends."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from orchestrator.runtime.process_group import LOCK, process_group

# Like Ray's processes, it makes its folders again if they are gone.
WRITER = 'while :; do mkdir -p "$1/logs/$((n += 1))"; done'
OWNER = f"""
import subprocess, time
from orchestrator.runtime.process_group import process_group
with process_group() as (folder, group):
    writers = [subprocess.Popen(["sh", "-c", {WRITER!r}, "sh", folder], process_group=group) for _ in range(3)]
    while not (folder / "logs/20").exists():
        time.sleep(0.01)
    print(flush=True)
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def scratch_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))


def test_a_killed_owner_leaves_nothing_although_its_group_was_writing(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        children = psutil.Process(owner.pid).children()
        owner.kill()
    deadline = time.monotonic() + 20
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_running, children))
    assert not list(tmp_path.iterdir())


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_as_the_shells_start_does_not_end_them(monkeypatch, number):
    popen, shells = subprocess.Popen, []

    def signalled(*arguments, **options):
        shells.append(shell := popen(*arguments, **options))
        os.kill(shell.pid, number)
        return shell

    monkeypatch.setattr(subprocess, "Popen", signalled)
    with process_group() as (folder, group):
        child = popen(["sleep", "60"], process_group=group)
        time.sleep(0.1)
        assert [shell.poll() for shell in shells] == [None, None]
    assert child.wait(5) == -signal.SIGKILL and not folder.exists()
    assert number not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_only_abandoned_folders_are_reclaimed(tmp_path):
    for name in ("ray-abandoned", "ray-of-the-user"):
        (tmp_path / name / "logs").mkdir(parents=True)
    (tmp_path / "ray-abandoned" / LOCK).touch()
    with process_group() as (first, _), process_group() as (second, _):
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / "ray-of-the-user"}
    assert list(tmp_path.iterdir()) == [tmp_path / "ray-of-the-user"]


def test_a_folder_that_could_not_be_emptied_keeps_its_lock_and_is_reclaimed_later(tmp_path, monkeypatch):
    (tools := tmp_path / "tools").mkdir()
    (tools / "rm").write_text('#!/bin/sh\ncase "$3" in */logs) exit 1;; esac\nexec /bin/rm "$@"\n')
    (tools / "rm").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tools))
        with process_group() as (folder, _):
            (folder / "logs").mkdir()
    assert (folder / LOCK).exists()
    with process_group():
        assert not folder.exists()

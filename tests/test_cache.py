import errno
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from orchestrator.cache import cache_dir, cached, is_cached, release_entries, write_array
from orchestrator.errors import UserError

HOLDER = """
import sys
from orchestrator.cache import cached

def pause():
    print("ready", flush=True)
    sys.stdin.readline()

def build(path):
    path.write_bytes(b"theirs".ljust(1000))
    if sys.argv[1] == "building":
        pause()

cached("things", "held.bin", build)
if sys.argv[1] == "using":
    pause()
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def other_process():
    started = []

    def start(stage):
        process = subprocess.Popen(
            [sys.executable, "-c", HOLDER, stage], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        started.append(process)
        assert process.stdout.readline() == b"ready\n"
        return process

    yield start
    for process in started:
        with process:
            process.kill()


def put(name, content=b"x" * 1000):
    return cached("things", name, lambda path: path.write_bytes(content), size=len(content))


def kept():
    return sorted(path.name for path in (cache_dir() / "things").glob("*.bin"))


def test_an_entry_is_built_once():
    assert not is_cached("things", "a.bin")
    assert put("a.bin", b"first") == cache_dir() / "things" / "a.bin"
    assert is_cached("things", "a.bin")
    assert put("a.bin", b"second").read_bytes() == b"first"


def overwrite_one_byte(path):
    with path.open("r+b") as file:
        file.seek(100_003)
        file.write(b"!")


def rot(path):
    stat = path.stat()
    path.write_bytes(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def break_seal(path):
    (path.parent / ".meta" / "a.bin.seal").write_text("[12")


@pytest.mark.parametrize(
    "damage", [overwrite_one_byte, rot, break_seal, os.unlink, lambda path: os.truncate(path, 10)]
)
def test_a_damaged_entry_is_made_again(damage):
    content = b"x" * 1_000_000
    damage(put("a.bin", content))
    assert not is_cached("things", "a.bin")
    assert put("a.bin", content).read_bytes() == content


def test_a_folder_that_lost_a_file_is_made_again():
    def build(folder):
        folder.mkdir()
        for name in "ab":
            (folder / name).write_text(name)

    (cached("things", "folder", build) / "a").unlink()
    assert (cached("things", "folder", build) / "a").read_text() == "a"


def test_two_processes_build_an_entry_once(other_process, monkeypatch):
    other = other_process("building")
    assert cached("things", "held.bin", pytest.fail, wait=False) is None
    said = []
    monkeypatch.setattr("orchestrator.cache.say", lambda text: (said.append(text), other.stdin.close()))
    assert put("held.bin").read_bytes().startswith(b"theirs")
    assert said == ["Waiting for another process, which is putting the same things in the cache ..."]


@pytest.mark.parametrize("name", ["held.bin", "another.bin"])
def test_a_killed_build_leaves_nothing_behind(other_process, name):
    other = other_process("building")
    other.kill()
    other.wait()
    assert not is_cached("things", "held.bin")
    assert put(name, b"mine").read_bytes() == b"mine"
    assert [path.name for path in cache_dir().rglob("*.bin")] == [name]


def test_the_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE_GB", "2.5e-6")
    put("a.bin"), put("b.bin")
    for seal in cache_dir().rglob("*.seal"):
        os.utime(seal, (1, 1))
    put("a.bin")
    release_entries()
    put("c.bin")
    assert kept() == ["a.bin", "c.bin"]


def test_entries_in_use_are_not_evicted_until_their_process_ends(other_process, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE_GB", "0")
    other = other_process("using")
    put("a.bin"), put("b.bin")
    assert kept() == ["a.bin", "b.bin", "held.bin"]
    other.kill()
    other.wait()
    put("c.bin")
    assert kept() == ["a.bin", "b.bin", "c.bin"]


def test_idle_entries_make_way_on_a_tight_disk(monkeypatch):
    put("a.bin", bytes(2**20))
    release_entries()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=16 * 2**20))
    put("b.bin")
    assert kept() == ["b.bin"]


def test_no_room_is_said_before_building_and_costs_no_entry():
    put("a.bin")
    release_entries()
    with pytest.raises(UserError, match=r"needs 1,000,000\.02 GB.*ORCHESTRATE_CACHE") as caught:
        cached("things", "huge.bin", pytest.fail, size=10**15)
    assert str(cache_dir()) in str(caught.value)
    assert kept() == ["a.bin"]


def test_a_disk_that_fills_midway_is_a_user_error():
    def build(path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match="disk is full"):
        cached("things", "a.bin", build)
    assert not list(cache_dir().rglob("a.bin"))


def test_a_cache_that_is_no_folder_is_a_user_error():
    cache_dir().write_text("")
    with pytest.raises(UserError, match="ORCHESTRATE_CACHE"):
        put("a.bin")


def test_write_array_streams_rows_and_notices_missing_ones(tmp_path):
    array = np.arange(24, dtype=np.float16).reshape(4, 6)
    write_array(tmp_path / "a.npy", array.shape, array.dtype, [array[:3], array[3]])
    assert np.array_equal(np.load(tmp_path / "a.npy", mmap_mode="r"), array)
    with pytest.raises(ValueError, match="do not fill"):
        write_array(tmp_path / "a.npy", array.shape, array.dtype, array[:3])


def test_the_seal_of_a_streamed_array_holds_and_notices_damage():
    rows = np.arange(300_000).reshape(3, -1)
    file = cached("things", "a.npy", lambda path: write_array(path, rows.shape, rows.dtype, rows))
    assert is_cached("things", "a.npy")
    overwrite_one_byte(file)
    assert not is_cached("things", "a.npy")

"""The download, against a loopback server that holds a small archive of the official layout."""

import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from orchestrator.data.catalogue import count_images
from orchestrator.data.sources import plantvillage
from orchestrator.errors import UserError
from tests.data.pictures import grouped_names, read, spec, write, zipped

PHOTOS = [
    "Apple___Black_rot/a___JR_FrgE.S 1.JPG",
    "Apple___Black_rot/b___JR_FrgE.S 2 copy 2.jpg",
    "Apple___healthy/c___RS_HL 1.JPG",
    "Apple___healthy/d___RS_HL 2_final_masked.jpg",
    "Blueberry___healthy/e___RS_HL 1.JPG",
    "Blueberry___healthy/f___RS_HL 2.JPG",
]
LEAF_MAP = {
    "jr_frge.s 1": ["Apple_Frogeye Spot:::1.0"],
    "jr_frge.s 2": ["Apple_Frogeye Spot:::1.0"],
    "rs_hl 1": ["Apple___healthy:::1.0", "Blueberry___healthy:::1.0"],
    "rs_hl 2": ["Apple___healthy:::1.0"],
}
LEAVES = [{path.partition("/")[2] for path in pair} for pair in (PHOTOS[:2], PHOTOS[2:4])]


@pytest.fixture
def official(tmp_path):
    return write(
        tmp_path / "official", [f"raw/{kind}/{path}" for kind in ("color", "grayscale") for path in PHOTOS]
    )


@pytest.fixture
def hub(official, tmp_path, monkeypatch):
    packed, leaves = zipped(official, tmp_path / "data.zip").read_bytes(), json.dumps(LEAF_MAP).encode()
    digests = [hashlib.sha256(content).hexdigest() for content in (packed, leaves)]
    monkeypatch.setattr(plantvillage, "RELEASE", plantvillage.Release("a/b", "pin", len(packed), *digests))
    state = SimpleNamespace(
        files={"data.zip": packed, "leaf_grouping/leaf-map.json": leaves}, asked=[], flaky=False
    )

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            name = self.path.removeprefix("/datasets/a/b/resolve/pin/")
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
            state.asked.append((name, start))
            if state.flaky and start:
                return self.send_error(503)
            content = state.files[name]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            self.wfile.write(content[start : 4000 if state.flaky else None])

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
        yield state
        server.shutdown()


def test_it_is_downloaded_once_with_its_credit_and_its_leaves(hub, capsys, tmp_path):
    found = read("plantvillage")
    assert (len(found), grouped_names(found), found.known_leaf_share) == (6, LEAVES, 5 / 6)
    assert "CC BY-SA 3.0" in found.credit and found.credit in capsys.readouterr().err
    assert read("plantvillage").fingerprint == found.fingerprint
    assert count_images(spec("plantvillage")) == (6, 3, False)
    assert len(hub.asked) == 2
    assert not list((tmp_path / "cache").rglob("*.zip"))


def test_the_next_run_goes_on_where_the_download_broke_off(hub):
    hub.flaky = True
    with pytest.raises(UserError, match="could not be downloaded"):
        read("plantvillage")
    hub.flaky, hub.asked = False, []
    assert len(read("plantvillage")) == 6
    assert hub.asked == [("data.zip", 4000)]


def test_a_wrong_checksum_is_refused_and_not_kept(hub):
    good = hub.files["data.zip"]
    hub.files["data.zip"] = good[::-1]
    with pytest.raises(UserError, match="checksum"):
        read("plantvillage")
    hub.files["data.zip"] = good
    assert len(read("plantvillage")) == 6


def test_offline_the_message_gives_the_ways_out(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"--set data.source=FOLDER.*--data demo"):
        read("plantvillage")
    assert hub.asked == []


@pytest.mark.parametrize("place", plantvillage.LEAF_MAPS)
def test_a_local_copy_finds_its_leaf_map(official, tmp_path, place):
    (official / place).parent.mkdir(exist_ok=True)
    (official / place).write_text(json.dumps(LEAF_MAP))
    for source in (
        official,
        official / "raw",
        official / "raw" / "color",
        zipped(official, tmp_path / "a.zip"),
    ):
        assert grouped_names(read(source)) == LEAVES


def test_a_copy_without_a_leaf_map_gets_the_official_one_when_online(hub, tmp_path, monkeypatch):
    uuid = "0a5e9323-dbad-432d-ac58-d291718345d"
    copy = write(tmp_path / "kaggle", [path.replace("/", f"/{uuid}") for path in PHOTOS])
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "one leaf can fall on both sides" in read(copy).notes[0]
    assert grouped_names(read(copy, group_pattern="none")) == []
    assert count_images(spec(copy)) == (6, 3, False) and not hub.asked
    for _ in range(2):
        assert grouped_names(read(copy)) == [{uuid + name for name in leaf} for leaf in LEAVES]
    assert hub.asked == [("leaf_grouping/leaf-map.json", 0)]


def test_only_a_failed_download_of_the_map_is_called_one(hub, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    copy = write(
        tmp_path / "kaggle", [path.replace("/", "/0a5e9323-dbad-432d-ac58-d291718345d") for path in PHOTOS]
    )
    hub.files["leaf_grouping/leaf-map.json"] = b"{}"
    with pytest.raises(UserError, match="checksum"):
        read(copy)
    monkeypatch.setattr(file_download, "http_get", full)
    with pytest.raises(UserError, match="disk is full"):
        read(copy)

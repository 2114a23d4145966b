import http.server
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.training.pretrained import fetch


def test_half_a_download_is_not_kept(monkeypatch):
    answers = [b"wei", b"weights"]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 7\r\n\r\n" + answers.pop(0))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        facts = SimpleNamespace(hub_id=None, url=f"http://127.0.0.1:{server.server_port}/net.pth")
        with pytest.raises(ConnectionError, match="cut short"):
            fetch("net", facts)
        assert Path(fetch("net", facts)).read_bytes() == b"weights"
        server.shutdown()

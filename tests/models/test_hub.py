"""Files come whole from a Hub on loopback that, like some mirrors, lists a newer commit than it serves."""

import hashlib
import http.server
import json
import subprocess
import sys
import threading
from urllib.parse import urlparse

from tests.tiny import TINY_LLAMA

SERVED, LISTED = "a" * 40, "b" * 40
FILES = {"config.json": json.dumps(TINY_LLAMA).encode(), "tokenizer.json": b"{}", "model.safetensors": b"weights"}
TREE = [{"type": "file", "path": name, "size": len(body), "oid": "0" * 40} for name, body in FILES.items()]
PAGES = {
    **{f"/owner/tiny/resolve/{at}/{name}": body for name, body in FILES.items() for at in ("main", SERVED)},
    "/api/models/owner/tiny/revision/main": json.dumps({"id": "owner/tiny", "sha": LISTED}).encode(),
    f"/api/models/owner/tiny/tree/{SERVED}": json.dumps(TREE).encode(),
}
FETCH = """
from shardwise.models.hub import fetch
from shardwise.models.read import read_model
print(*sorted(file.name for file in fetch(read_model("owner/tiny"), weights=True).iterdir()))
"""


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = PAGES.get(urlparse(self.path).path, b"")
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", SERVED)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


def test_all_files_come_from_the_commit_of_the_config_and_stay_for_offline_use(tmp_path, monkeypatch):
    def fetched():
        done = subprocess.run([sys.executable, "-c", FETCH], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        assert fetched() == sorted(FILES)
        server.shutdown()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetched() == sorted(FILES)

"""Hub names, against a hub on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

OPEN = """
import sys
from podserve.config.checkpoint import Checkpoint
from podserve.config.settings import parse_settings
try:
    checkpoint = Checkpoint(parse_settings({"model": sys.argv[1], "download_dir": sys.argv[2]}))
    checkpoint.weight_files()
    print(*sorted(path.name for path in checkpoint.folder.iterdir()))
except ValueError as error:
    print(error)
"""
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def hub(checkpoints):
    files = {path.name: path.read_bytes() for path in checkpoints["qwen2"].iterdir()}
    files |= {"consolidated.safetensors": b"a second copy", "pytorch_model.bin": b"a third"}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, path = 200, {}, self.path.partition("?")[0]
            if "/owner/gated/resolve/" in path:
                status, headers, body = 403, {"X-Error-Code": "GatedRepo"}, b""
            elif "/owner/misspelt" in path:
                status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b""
            elif "/resolve/" in path:
                body = files[path.rpartition("/")[2]]
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
                body = json.dumps(entries).encode()
            else:
                body = json.dumps(
                    {"id": "x", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                ).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def open_model(hub, name, folder, offline=False):
    environment = os.environ | {
        "HF_ENDPOINT": hub,
        "HF_HUB_OFFLINE": str(int(offline)),
        "HF_HOME": str(folder),
        "no_proxy": "*",
    }
    command = [sys.executable, "-c", OPEN, name, folder / "models"]
    (line,) = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
    return line


def test_only_the_files_that_are_needed_are_downloaded_and_they_then_open_offline(hub, tmp_path):
    names = open_model(hub, "owner/model", tmp_path)
    assert {"config.json", "chat_template.jinja", "model-00003-of-00003.safetensors"} <= set(names.split())
    assert "consolidated" not in names and ".bin" not in names
    assert open_model(hub, "owner/model", tmp_path, offline=True) == names


@pytest.mark.parametrize(
    ("name", "offline", "said"),
    [
        ("owner/gated", False, "is gated"),
        ("owner/misspelt", False, "Check the spelling"),
        ("./no/such/folder", False, "neither a folder nor a hub name"),
        ("owner/model", True, "could not be downloaded"),
    ],
)
def test_a_name_that_cannot_be_fetched_gets_one_line(hub, tmp_path, name, offline, said):
    assert said in open_model(hub, name, tmp_path, offline)

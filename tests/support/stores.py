"""Places to keep a checkpoint, on loopback: a hub, a web server, and Cloud Storage's JSON API."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import time
import urllib.parse
import zlib
from types import SimpleNamespace
from typing import ClassVar

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

COMMIT = "a" * 40
HUB_TOKEN = "hf_only_for_this_test"


class Store(http.server.ThreadingHTTPServer):
    """Serves the files of a folder in all three ways. On the hub, owner/gated needs HUB_TOKEN."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = COMMIT  # of every branch
        self.sent = []  # the name and the length of each file, or part of one
        self.sizes = {}  # to claim, in place of the real ones
        self.ranges = True
        self.mirror = False  # It lists nothing, and gives no reason for a 404.
        self.failing = set()  # files for which every request gets 503
        self.before_sending = lambda name: None  # It may return a status to fail with.
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer(*urllib.parse.unquote(self.path).partition("?")[::2])
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def answer(self, path, query):
        files, name = self.server.files, path.rpartition("/")[2]
        if "/owner/gated/resolve/" in path and self.headers["Authorization"] != f"Bearer {HUB_TOKEN}":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if "/owner/misspelt" in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if self.server.mirror and name not in files:
            return 404, {}, b""
        if "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in files.items()]
            return 200, {}, json.dumps(entries).encode()
        if path.startswith("/api/"):
            model = {"id": "x", "sha": self.server.commit, "siblings": [{"rfilename": n} for n in files]}
            return 200, {}, json.dumps(model).encode()
        if path.endswith("/o"):  # a listing
            return 200, {}, b'{"kind": "storage#objects"}'
        if name in self.server.failing:
            return 503, {}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.server.commit}, b""
        if path.startswith("/storage/v1/") and "alt=media" not in query:
            entry = {"kind": "storage#object", "bucket": "bucket", "name": f"model/{name}", "size": len(files[name])}
            return 200, {}, json.dumps(entry).encode()
        return self.send_file(name)

    def send_file(self, name):
        store = self.server
        status, body = 200, store.files[name]
        asked = re.search(r"/resolve/([0-9a-f]{40})/", self.path)
        headers = {"X-Repo-Commit": asked[1] if asked else store.commit, "ETag": digest(body + name.encode())}
        if self.command == "HEAD":
            return status, headers | {"Content-Length": store.sizes.get(name, len(body))}, b""
        if failure := store.before_sending(name):
            return failure, {}, b""
        if store.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(body)}"
            status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
        store.sent.append((name, len(body)))
        return status, headers, body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def as_the_hub(folder, monkeypatch):
    """For the hub's client in this process, which has already read its variables. It retries without a pause."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    with Store(folder) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
        monkeypatch.setenv("no_proxy", "*")
        yield hub


class Objects(MemoryFileSystem):
    """A bucket at objects://, with a checksum for each object, as Cloud Storage has."""

    protocol = "objects"
    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    reads: ClassVar = []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("objects://"))

    def info(self, path, **options):
        info = super().info(path, **options)
        if info["type"] == "file":
            info["crc32c"] = str(zlib.crc32(self.store[info["name"]].getvalue()))
        return info

    def cat_file(self, path, start=None, end=None, **options):
        self.reads.append(path)
        return super().cat_file(path, start, end, **options)


fsspec.register_implementation("objects", Objects, clobber=True)


def digest(data):
    return hashlib.sha1(data).hexdigest()

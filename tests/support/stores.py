"""Places to keep a checkpoint, on loopback: a hub, a web server, and Cloud Storage's JSON API."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

COMMIT = "a" * 40
HUB_TOKEN = "hf_only_for_this_test"


class Store(http.server.ThreadingHTTPServer):
    """Serves the files of a folder in all three ways. On the hub, owner/gated needs HUB_TOKEN."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.url = f"http://127.0.0.1:{self.server_port}"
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
            return (
                200,
                {},
                json.dumps({"id": "x", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode(),
            )
        if path.endswith("/o"):  # a listing
            return 200, {}, b'{"kind": "storage#objects"}'
        if name in self.server.failing:
            return 503, {}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if path.startswith("/storage/v1/") and "alt=media" not in query:
            entry = {"kind": "storage#object", "bucket": "bucket", "name": f"model/{name}", "size": len(files[name])}
            return 200, {}, json.dumps(entry).encode()
        return self.send_file(name)

    def send_file(self, name):
        store = self.server
        status, body = 200, store.files[name]
        headers = {"X-Repo-Commit": COMMIT, "ETag": digest(body[:1000] + name.encode())}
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


def digest(data):
    return hashlib.sha1(data).hexdigest()

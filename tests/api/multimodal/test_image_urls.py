"""Fetching images, from a site on loopback."""

import contextlib
import gzip
import http.server
import threading

import pytest

from podserve.api.multimodal import image_urls
from support import FEATURES
from support.api.images import FIELD, GEMMA, IMAGE, PNG, SeeingExecutor, anthropic_messages, ask, part, refusal, user
from support.servers import ThreadServer


@pytest.fixture
def site():
    """It is `localhost` too, which is not allowed."""
    seen, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            status, headers = {
                "/a": (200, {}),
                "/slow": (200, {}),
                "/packed": (200, {"Content-Encoding": "gzip"}),
                "/moved": (302, {"Location": "a", "Set-Cookie": "a=b"}),
                "/away": (307, {"Location": f"http://localhost:{web.server_port}/a"}),
                "/loop": (301, {"Location": "/loop"}),
            }.get(self.path, (404, {}))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(gzip.compress(PNG) if self.path == "/packed" else PNG)
            while self.path == "/slow" and not over.wait(0.05):
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(b"0")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        web.url, web.seen = f"http://127.0.0.1:{web.server_port}", seen
        yield web
        over.set()
        web.shutdown()


def test_an_allowed_host_is_asked_with_nothing_from_the_environment(server, site, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", site.url)  # As a proxy it would get whole URLs for paths, and give 404.
    monkeypatch.setenv("no_proxy", "")
    assert ask(server, user(part(f"{site.url}/moved"), IMAGE)) == ask(server, user(IMAGE, IMAGE))
    linked = user({"type": "image", "source": {"type": "url", "url": f"{site.url}/a"}})
    assert anthropic_messages(server).count_tokens(model="model", messages=linked).input_tokens == len(
        ask(server, user(IMAGE))[0]
    )
    assert not any("Authorization" in headers or "Cookie" in headers for headers in site.seen)


@pytest.mark.parametrize(
    ("url", "said", "visits"),
    [
        ("http://localhost:{}/a", "--allowed-media-domains", 0),
        ("http://127.0.0.1@localhost:{}/a", "--allowed-media-domains", 0),
        ("http://a:b@127.0.0.1:{}/a", "credentials", 0),
        ("ftp://127.0.0.1:{}/a", "not supported", 0),
        ("http://127.0.0.1:{}/away", "redirects to a URL that has a host", 1),
        ("http://127.0.0.1:{}/loop", "more than 5", 6),
        ("http://127.0.0.1:{}/missing", "404", 1),
        ("http://127.0.0.1:{}/packed", "Content-Encoding", 1),
        ("https://127.0.0.1:{}/a", "could not be fetched", 0),
    ],
)
def test_a_fetch_that_is_refused_or_fails_gets_400(server, site, url, said, visits):
    error = refusal(server, user(part(url.format(site.server_port))))
    assert (error.param, len(site.seen)) == (FIELD, visits)
    assert said in error.message


def test_fetching_is_bounded_in_bytes_and_time(server, site, monkeypatch):
    monkeypatch.setattr(image_urls, "MAX_FETCHED_BYTES", 2 * len(PNG) - 1)
    assert "bytes at most" in refusal(server, user(*[part(f"{site.url}/a")] * 2)).message
    monkeypatch.setattr(image_urls, "MAX_FETCH_SECONDS", 0.3)
    assert "within 0.3 s" in refusal(server, user(part(f"{site.url}/slow"))).message


def test_fetching_is_off_by_default(site):
    with ThreadServer(FEATURES / GEMMA, SeeingExecutor(GEMMA)) as server:
        assert "--allowed-media-domains" in refusal(server, user(part(f"{site.url}/a"))).message
    assert not site.seen

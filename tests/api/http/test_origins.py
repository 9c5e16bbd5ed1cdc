"""Web pages of other sites, and several keys. The headers are those that the Fetch standard has a browser send."""

import asyncio

import httpx
import pytest

from podserve.api.app import make_app
from podserve.config.settings import parse_settings

SITE = "https://chat.example.com"
HELLO = {"messages": [{"role": "user", "content": "a"}]}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture
def call(scripted, monkeypatch):
    """One request to the scripted server, as if it had been started with these settings."""
    monkeypatch.delenv("PODSERVE_API_KEY", raising=False)

    def call(headers, method="POST", route="/tokenize", address="127.0.0.1", **settings):
        async def request():
            app = make_app(scripted.frontend, parse_settings({"model": "m", **settings}))
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                return await client.request(method, f"http://{address}:8000{route}", json=HELLO, headers=headers)

        return asyncio.wait_for(request(), 60)

    return lambda *arguments, **settings: scripted.call(call(*arguments, **settings)).result()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": SITE},
        {"Origin": SITE, "Sec-Fetch-Site": "cross-site"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "http://127.0.0.1:3000", "Sec-Fetch-Site": "same-site"},
        {"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"},
        {"Origin": "http://rebound.example", "Host": "rebound.example", "X-Forwarded-Host": "localhost"},
        {"Accept-Language": "en", "Host": "rebound.example:8000"},
    ],
    ids=str,
)
def test_another_sites_page_gets_403_from_a_server_with_no_key(call, headers):
    for method, route in [("POST", "/v1/chat/completions"), ("POST", "/profile"), ("GET", "/status")]:
        response = call(headers, method, route)
        assert response.status_code == 403 and "--allowed-origins" in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


def test_anthropics_routes_refuse_in_their_own_shape(call):
    reply = call({"Origin": SITE}, route="/v1/messages").json()
    assert (reply["type"], reply["error"]["type"]) == ("error", "permission_error")


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Host": "llm.internal"},
        {"Host": "llm.internal", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"},  # Node's fetch
        {"Origin": "http://127.0.0.1:8000"},
        {"Origin": "http://localhost:8000", "Host": "localhost:8000"},
        {"Origin": "http://[::1]:8000", "Host": "[::1]:8000"},
        {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://llm.example", "Host": "llm.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "http://llm.example", "X-Forwarded-Host": "llm.example"},
        {"Origin": "http://llm.example", "X-Podserve-Page": "1"},
        {"Origin": "http://llm.example", "Host": "llm.example", "Via": "1.1 proxy"},
    ],
    ids=str,
)
def test_programs_and_the_servers_own_page_are_served_also_through_a_proxy(call, headers):
    assert call(headers).status_code == 200


def test_a_server_on_a_network_serves_its_own_page_under_any_name(call):
    assert call({"Origin": "http://llm:8000", "Host": "llm:8000"}, address="192.0.2.1").status_code == 200


@pytest.mark.parametrize("key", [{}, {"api_key": "k"}], ids=str)
@pytest.mark.parametrize("allowed", [SITE, "*"])
def test_an_allowed_origin_passes_the_preflight_and_may_read_replies_and_errors(call, allowed, key):
    settings = {"allowed_origins": [allowed], **key}
    preflight = call({"Origin": SITE, **PREFLIGHT}, "OPTIONS", **settings)
    assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
    served = call({"Origin": SITE, "Authorization": "Bearer k"}, **settings)
    failed = call({"Origin": SITE, "Authorization": "Bearer k"}, route="/detokenize", **settings)
    assert [response.status_code for response in (preflight, served, failed)] == [200, 200, 400]
    assert {response.headers["access-control-allow-origin"] for response in (preflight, served, failed)} == {allowed}


@pytest.mark.parametrize("settings", [{}, {"allowed_origins": [SITE]}], ids=str)
def test_any_other_origin_passes_neither_the_preflight_nor_the_guard(call, settings):
    origin = {"Origin": SITE + ".evil.example"}
    preflight = call(origin | PREFLIGHT, "OPTIONS", **settings)
    assert preflight.is_error and "access-control-allow-origin" not in preflight.headers
    assert call(origin, **settings).status_code == 403


def test_each_of_several_keys_opens_the_server_from_any_origin(call):
    statuses = [call({"x-api-key": key, "Origin": SITE}, api_key=["a", "b"]).status_code for key in ("a", "b", "ab")]
    assert statuses == [200, 200, 401]

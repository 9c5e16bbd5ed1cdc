import json

import pytest

from podserve.cli.main import run
from support import eventually, free_port
from support.servers import KEY, ThreadServer
from support.watched_fleet import WatchedWorld


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("PODSERVE_API_KEY", f"{KEY}\n")


@pytest.fixture(scope="module")
def server(checkpoints):
    layout = {"prefill_engines": 1, "pipeline_parallel_size": 2, "data_parallel_size": 2}
    with ThreadServer(checkpoints["llama"], world := WatchedWorld(hosts=3, blocks=50), **layout) as server:
        server.world = world
        yield server


def test_a_row_for_each_engine_and_a_line_for_each_error(server, capsys):
    server.members[1].executor.fault = ConnectionError("No\nroute \x1b[2J[bold]")
    eventually(lambda: "failed" in server.states())
    server.world.paused.add("decode")
    with server.send_and_hold(prompt=[5], n=10):
        eventually(lambda: server.engine()["waiting"] == 2)
        assert run(["status", "--url", f"127.0.0.1:{server.port}/v1/"]) == 0
    server.world.paused.clear()
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "model: 1 of 2 engines ready, 0 requests resumed",
        "Engine Role State Stages Hosts Ranks Running Waiting Cache Served Failures",
        "0 decode ready 2 6 2 8/8 2 8% 0 0",
        "1 prefill failed - - - - - - - 1",
        r"Engine 1: No route \x1b[2J[bold]",
    ]


def test_json_is_the_route(server, capsys):
    eventually(server.idle)
    assert run(["status", "--url", server.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == server.http.get("/status").json()


@pytest.mark.parametrize("command", ["status", "chat"])
@pytest.mark.parametrize(
    ("url", "key", "said"),
    [
        ("{url}", "", "wants its API key"),
        ("{url}", "sécret", "refuses this API key"),
        ("{url}", "sécret\nmore", "one line"),
        ("{url}/elsewhere", KEY, "returned 404"),
        ("{url}/health?", KEY, "does not reply as podserve does"),
        ("{url}/?", KEY, "does not reply as podserve does"),
        ("http://127.0.0.1:{closed}", KEY, "Is the server running"),
        ("http://127.0.0.1:port", KEY, "Invalid port"),
    ],
)
def test_a_failure_is_one_line(server, command, url, key, said, monkeypatch, capsys):
    monkeypatch.setenv("PODSERVE_API_KEY", key)
    assert run([command, "--url", url.format(url=server.url, closed=free_port())]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and said in err and "sécret" not in err

"""`podserve serve` as a user runs it: Ray Serve, gRPC and a worker actor. The tests share one server, in order."""

import ipaddress
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import jax
import openai
import psutil
import pytest

from podserve.cli.main import run
from podserve.cli.serve import exposure_warning
from podserve.cluster.serve.embedded import EmbeddedServer
from podserve.cluster.serve.ports import lock_port
from podserve.config.errors import SetupError
from podserve.protos.worker_pb2 import Offers
from podserve.protos.worker_pb2_grpc import WorkerStub
from support import (
    DATA,
    PODSERVE,
    SMOLLM2,
    TOLERANCE,
    copy_checkpoint,
    engine_settings,
    eventually,
    expected,
    free_port,
    load_tensors,
    read_lines,
)
from support.clusters import titled
from support.servers import KEY, ProcessServer

GREEDY = {"temperature": 0, "max_tokens": 12, "extra_body": {"ignore_eos": True, "return_token_ids": True}}


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    """Its compile cache is empty, since a warm one can be read before any progress is shown."""
    folder = tmp_path_factory.mktemp("server")
    settings = engine_settings(folder / "compiled")
    with ProcessServer(checkpoints["llama"], folder / "log", drain_seconds=300, **settings) as server:
        server.wait_for("curl")
        yield server


def test_start_up_shows_progress_then_the_url_and_nothing_from_ray(server):
    lines = [line.strip() for line in server.log.read_text().splitlines() if line]
    starts = (
        "Fetching",
        "Starting Ray Serve",
        "Loading",
        "Compiling",
        "Stage  Host  Address    Devices  Layers  Weights",
        "0      0     127.0.0.1  1 x cpu  0-1 ",
        "Running in float32; attention: XLA reference",
        "Context:",
        "Cache:",
        "Logs:",
        "Ready in",
        "curl",
    )
    assert [line for line in lines if not line.startswith(starts)] == []
    assert any(line.startswith("Compiling") for line in lines)
    assert lines[-2].endswith(server.url)
    assert KEY not in server.log.read_text()


def test_the_curl_line_works(server):
    (line,) = [line for line in server.log.read_text().splitlines() if "curl" in line]
    environment = os.environ | {"PODSERVE_API_KEY": KEY, "no_proxy": "*"}
    reply = subprocess.run(line, shell=True, env=environment, capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"


def test_concurrent_streams_match_transformers(server):
    def ask(case):
        choices = [
            chunk.choices[0] for chunk in server.complete(case["prompt"], stream=True, echo=True, logprobs=0, **GREEDY)
        ]
        assert [token for choice in choices for token in choice.token_ids] == case["output"]
        scores = [score for choice in choices for score in choice.logprobs.token_logprobs]
        assert scores[1:] == pytest.approx(case["logprobs"], abs=TOLERANCE)

    with ThreadPoolExecutor(15) as threads:
        list(threads.map(ask, expected("llama") * 3))
    eventually(server.idle)


def test_status_and_models(server, checkpoints):
    assert [model.id for model in server.openai.models.list()] == ["model"]
    status = server.http.get("/status").json()
    (engine,) = status["engines"]
    (worker,), (rank,) = engine["workers"], engine["ranks"]
    assert (status["requests_resumed"], engine["role"], engine["state"]) == (0, "both", "ready")
    assert (engine["compiles_after_ready"], engine["waiting"], engine["kv_bytes_received"]) == (0, 0, 0)
    assert engine["prompt_tokens_computed"] > 0 and rank["requests_served"] > 0
    assert (rank["blocks_total"], worker["stage"], worker["host"], worker["layers"]) == (34, 0, 0, [0, 2])
    vectors = [it for it in load_tensors(checkpoints["llama"] / "model.safetensors").values() if it.ndim == 1]
    assert worker["weight_bytes"] == worker["bytes_read"] + sum(it.nbytes for it in vectors)  # Only they are widened.
    assert 0.9 < worker["bytes_read"] / (checkpoints["llama"] / "model.safetensors").stat().st_size < 1


def test_a_grammar_compiles_inside_a_replica(server):
    reply = server.complete(extra_body={"structured_outputs": {"choice": ["north", "south"]}})
    assert reply.choices[0].text in ("north", "south")


def test_errors_keep_their_shape_through_the_proxy(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.complete(top_p=2)
    assert refusal.value.param == "top_p"
    assert server.http.get("/status", headers={"Authorization": "Bearer wrong"}).status_code == 401


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_reaches_the_engine_through_the_proxy(server, stream):
    before = server.engine()["ranks"][0]["requests_served"]
    with server.send_and_hold(prompt="a", n=200, max_tokens=130, ignore_eos=True, stream=stream):
        eventually(lambda: server.engine()["waiting"])
    eventually(server.idle)
    assert server.engine()["ranks"][0]["requests_served"] - before < 100


def test_the_proxy_refuses_a_long_header_and_passes_a_long_body(server):
    assert server.refuses_a_long_header()
    body = '{"prompt": "a", "max_tokens": 2, "ignore_eos": true' + " " * 2**23 + "}"
    assert server.http.post("/v1/completions", content=body).json()["usage"]["completion_tokens"] == 2


def test_no_other_user_can_enter_rays_folder(server):
    (raylet,) = titled(server.processes(), "raylet")
    sockets = [Path(connection.laddr) for connection in raylet.net_connections("unix") if connection.laddr]
    assert {path.name for path in sockets} == {"raylet", "plasma_store"}
    for path in (server.logs(), *sockets):
        assert any(folder.stat().st_mode & 0o077 == 0 for folder in path.parents)


def test_every_socket_is_on_loopback(server):
    ends = [
        end for process in server.processes() for c in process.net_connections() for end in (c.laddr, c.raddr) if end
    ]
    assert len(ends) > 20
    assert {end for end in ends if not ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback} == set()
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in server.processes())


def test_no_process_is_left_without_a_job(server):
    commands = [" ".join(process.cmdline()) for process in server.processes()]
    assert [command for command in commands if "ray::IDLE" in command or "monitor.py" in command] == []


def test_only_the_worker_has_loaded_jax(server):
    with_jax = {p.pid for p in server.processes() if "jaxlib" in Path(f"/proc/{p.pid}/maps").read_text()}
    assert with_jax == {server.engine()["workers"][0]["pid"]}


def test_the_worker_port_demands_its_token(server):
    codes = set()
    for connection in psutil.Process(server.engine()["workers"][0]["pid"]).net_connections():
        if connection.status == psutil.CONN_LISTEN:
            with grpc.insecure_channel(
                f"127.0.0.1:{connection.laddr.port}", [("grpc.enable_http_proxy", 0)]
            ) as channel:
                with pytest.raises(grpc.RpcError) as refusal:
                    next(WorkerStub(channel).Start(iter([Offers()])))
                codes.add(refusal.value.details())
    assert "The token is missing or wrong." in codes


def test_bench_serve_measures_a_url(server, checkpoints, tmp_path):
    rates = {"device": "a chip", "dtype": "float32", "copy_bytes_per_second": 1e9, "matmul_flops_per_second": 1e9}
    (tmp_path / "rates.json").write_text(json.dumps({"rates": rates}))
    flags = f"--url {server.url}/v1 --served-model-name model --api-key {KEY} --rates {tmp_path}/rates.json --json"
    flags += " --users 1 3 --input-len 20 --output-len 5 9 --rounds 2"
    before = server.engine()["ranks"][0]["requests_served"]
    output = subprocess.check_output([*PODSERVE, "bench", "serve", checkpoints["llama"], *flags.split()])
    one, three = json.loads(output)["workloads"]
    assert server.engine()["ranks"][0]["requests_served"] - before == (1 + 2) + (1 + 6)  # with a warm-up each
    assert three["output_tokens_per_second"] == pytest.approx(3 * 2 * 9 / three["seconds"])
    assert one["roofline_share"] == pytest.approx(one["roofline_seconds"] / one["seconds"])
    assert 0 < three["first_token_ms"]["median"] <= three["first_token_ms"]["p99"]


def test_profile_writes_an_annotated_trace_of_the_live_worker(server, tmp_path, monkeypatch, capsys):
    words = ["profile", "--url", server.url, "--output", str(tmp_path)]
    monkeypatch.setenv("no_proxy", "*")
    assert run(words) == 1 and "wants its API key" in capsys.readouterr().err
    monkeypatch.setenv("PODSERVE_API_KEY", KEY)
    assert run([*words, "--seconds", "1e9"]) == 1 and "at most 10" in capsys.readouterr().err
    assert server.http.post("/profile", json={"seconds": 1e9}).json()["error"]["param"] == "seconds"
    with ThreadPoolExecutor(1) as thread:
        tracing = thread.submit(run, [*words, "--seconds", "1"])
        while not tracing.done():
            server.check("llama")
    assert tracing.result() == 0
    (trace,) = tmp_path.glob("plugins/profile/*/stage0-host0.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    steps = [dict(e.stats) for plane in planes for line in plane.lines for e in line.events if e.name == "step"]
    assert steps and all(0 < step["sequences"] <= step["tokens"] <= 16 for step in steps)
    assert b"layer 1/attention" in trace.read_bytes() and trace.with_name("stage0-host0.trace.json.gz").exists()
    assert server.engine()["compiles_after_ready"] == 0


def test_an_answer_outlives_the_only_worker(server):
    with server.expecting_a_whole_answer(choices=20):
        os.kill(server.engine()["workers"][0]["pid"], signal.SIGKILL)
        eventually(lambda: not server.healthy())
    assert server.healthy() and server.resumed()
    eventually(server.idle)


def test_sigterm_lets_open_answers_end_and_leaves_only_logs_behind(server):
    (spills,) = server.logs().parent.glob("ray_spilled_objects*")
    (spills / "reply").write_text("A real one takes a quarter of a gigabyte of unread replies.")
    assert len(server.processes()) > 5
    with server.expecting_a_whole_answer(choices=100):
        server.process.terminate()
        eventually(lambda: not server.healthy())
        with pytest.raises(openai.InternalServerError, match="stopping"):
            server.complete()
    assert server.process.wait(60) == 0
    assert server.processes() == []
    assert not spills.exists() and (server.logs() / "raylet.out").exists()
    lock_port("127.0.0.1", server.port).close()  # A restart need not wait for the closed connections to time out.


def test_a_server_that_does_not_listen_yet_already_holds_its_port():
    with lock_port("127.0.0.1", port := free_port()), pytest.raises(SetupError, match="already in use"):
        lock_port("127.0.0.1", port)
    lock_port("127.0.0.1", port).close()


def test_ctrl_c_while_starting_leaves_no_process_behind(checkpoints, small, tmp_path):
    with ProcessServer(checkpoints["llama"], tmp_path / "log", **small) as server:
        eventually(lambda: len(server.processes()) > 7, seconds=200)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(60) == 0
        assert server.processes() == []
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("file", ["model.safetensors", pytest.param("tokenizer.json", marks=pytest.mark.full)])
def test_a_failed_start_gives_one_line_and_leaves_no_process_behind(small, tmp_path, file):
    (copy_checkpoint("llama", tmp_path) / file).write_bytes(b"cut short")
    with ProcessServer(tmp_path, tmp_path / "log", **small) as server:
        assert server.process.wait(300) == 1
        assert server.processes() == []
        last = server.log.read_text().splitlines()[-1]
        assert last.startswith("podserve: ") and file.partition(".")[0] in last
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("title", "moment", "said"),
    [
        ("DashboardAgent", "Starting Ray Serve", "dashboard agent died"),
        pytest.param("DashboardAgent", "curl", "dashboard agent died", marks=pytest.mark.full),
        pytest.param("raylet", "Starting Ray Serve", "raylet got signal 9", marks=pytest.mark.full),
        pytest.param("gcs_server", "curl", "GCS got signal 9", marks=pytest.mark.full),
    ],
)
def test_the_death_of_ray_ends_the_command_with_its_cause(checkpoints, small, tmp_path, title, moment, said):
    with ProcessServer(checkpoints["llama"], tmp_path / "log", **small) as server:
        server.wait_for(moment)
        eventually(lambda: titled(server.processes(), "ServeController"), seconds=200)
        (victim,) = eventually(lambda: titled(server.processes(), title))
        victim.kill()
        assert server.process.wait(300) == 1
        assert server.processes() == []
    cause, _, logs = server.log.read_text().splitlines()[-1].partition(" See the logs in ")
    assert cause.startswith(f"podserve: Ray's {said}")
    assert Path(logs.removesuffix("."), "raylet.out").exists()


def test_the_cause_of_a_failure_is_printed_before_ray_is_stopped(monkeypatch, capsys):
    """Ray may end the command itself, as soon as its raylet is gone."""
    printed, release = [], EmbeddedServer.release

    def note_and_release(server):
        printed.append(capsys.readouterr().err)
        release(server)

    monkeypatch.setattr(EmbeddedServer, "release", note_and_release)
    assert run(["serve", "./no/such/model", "--port", str(free_port())]) == 1
    assert "podserve: ./no/such/model" in printed[0] and not capsys.readouterr().err


@pytest.mark.full
def test_smollm2_answers_as_transformers_does_over_two_stages_of_two_shards(small, tmp_path):
    layout = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "num_blocks": 100}
    with ProcessServer(SMOLLM2, tmp_path / "log", **small | layout) as server:
        server.wait_for("curl")
        for case in read_lines(DATA / "smollm2.jsonl"):
            (choice,) = server.complete(case["prompt"], echo=True, logprobs=0, **GREEDY).choices
            assert choice.token_ids == case["output"]
            assert choice.logprobs.token_logprobs[1:] == pytest.approx(case["logprobs"], abs=TOLERANCE)
        assert len({worker["pid"] for worker in server.engine()["workers"]}) == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--tpu v6e-8", "needs --address"),
        ("--pipeline-parallel-size 3", "more than the model's 2 layers"),
        (f"--address 127.0.0.1:{free_port()}", "Cannot join the Ray cluster at 127.0.0.1"),
        ("--address head", "Give its head's HOST:PORT"),
        ("--route-prefix v1/", "--route-prefix"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_bad_placement_gets_one_line_before_ray_starts(flags, said, checkpoints, capsys):
    assert run(["serve", str(checkpoints["llama"]), "--port", str(free_port()), *flags.split()]) == 1
    assert said in capsys.readouterr().err.splitlines()[-1]


def test_only_an_open_host_without_a_key_gets_a_warning():
    hosts = ["127.0.0.2", "::1", "localhost", "0.0.0.0", "::", "head.example"]
    assert [bool(exposure_warning(host, None)) for host in hosts] == [False] * 3 + [True] * 3
    assert not exposure_warning("0.0.0.0", "key")


def test_a_busy_port_is_reported_before_the_model_is_touched():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = subprocess.run(
            [*PODSERVE, "serve", "./no/such/model", "--port", str(port)], capture_output=True, text=True
        )
    assert result.returncode == 1
    assert result.stderr.startswith(f"podserve: Cannot listen on 127.0.0.1:{port}: Address already in use.")

"""Routing, disaggregation and recovery through HTTP and gRPC, over workers that know what each block holds."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.fingerprint import fingerprint
from podserve.config.settings import Settings
from podserve.protos.engine_pb2 import Request
from podserve.scheduler.engine import core as engine_module
from podserve.scheduler.engine.executor import HostLostError
from support import copy_checkpoint, eventually, load_tensors
from support.servers import ThreadServer
from support.simulated_fleet import CRASHER, DRAFTS, LATE_CRASHER, World
from support.simulated_worker import MIXES, alone


@pytest.fixture
def fleet(checkpoints):
    with contextlib.ExitStack() as stack:

        def fleet(world=None, **settings):
            world = world or World()
            server = stack.enter_context(ThreadServer(checkpoints["llama"], world, True, **settings))
            server.world = world
            stack.callback(lambda: pytest.fail(repr(world.errors)) if world.errors else None)
            return server

        yield fleet


def prompt(seed, length):
    return random.Random(seed).choices(range(5, 70), k=length)


def truth(tokens, length):
    return alone(Request(prompt=tokens, max_tokens=length, sampling={"seed": 7}))


def stream(server, tokens, length):
    return server.stream(tokens, max_tokens=length, seed=7)


def check(server, tokens, length=6):
    completion = list(stream(server, tokens, length))
    assert completion == truth(tokens, length)
    return completion


def counts(server, field):
    return [getattr(member.engine.status(), field) for member in server.members]


def busy(server):
    return next(member for member in server.members if any(rank.running for rank in member.engine.status().ranks))


def begun(server, tokens, length):
    """A stream that has given its first token, and whose engine then waits."""
    completion = stream(server, tokens, length)
    first = next(completion)
    server.world.paused |= {"both", "decode"}
    return lambda: [first, *completion]


def test_load_spreads_over_engines_and_each_conversation_returns_to_its_own(fleet):
    server, turns = fleet(engines=3), [prompt(seed, 40) for seed in range(3)]
    server.world.paused.add("both")
    with ThreadPoolExecutor(3) as threads:
        completions = threads.map(lambda tokens: check(server, tokens), turns)
        eventually(lambda: len(server.dispatcher.request_states) == 3)
        server.world.paused.clear()
        turns = [tokens + completion + prompt(9, 6) for tokens, completion in zip(turns, completions, strict=True)]
    assert counts(server, "prompt_tokens_computed") == [40] * 3
    for tokens in reversed(turns):
        assert server.complete(tokens).usage.prompt_tokens_details.cached_tokens == 44


@pytest.mark.parametrize("pools", ["full", "window", "state", "full window state"])
def test_a_long_prompt_moves_and_only_what_is_lacking_is_sent(fleet, pools):
    server, first = fleet(World(pools), prefill_engines=1), prompt(0, 42)
    sizes = {"full": 10, "window": 3, "state": 1}
    check(server, first)
    assert counts(server, "prompt_tokens_computed") == [2, 42]
    moved = sum(sizes[pool] for pool in pools.split())
    assert counts(server, "kv_bytes_received")[0] == moved

    check(server, prompt(1, 8))  # It is short.
    check(server, first)  # It is cached.
    assert counts(server, "prompt_tokens_computed") == [2 + 8 + 2, 42]

    check(server, first + prompt(2, 20))
    assert counts(server, "prompt_tokens_computed") == [12 + 2, 42 + 22]
    sizes["full"] = 5  # The decode engine has the first ten.
    assert counts(server, "kv_bytes_received")[0] == moved + sum(sizes[pool] for pool in pools.split())
    eventually(server.idle)


def test_the_choices_of_a_request_share_one_transfer(fleet):
    server = fleet(prefill_engines=1)
    assert len(server.complete(prompt(0, 42), n=3, max_tokens=5, extra_body={"ignore_eos": True}).choices) == 3
    assert counts(server, "kv_bytes_received")[0] == 10


def test_without_prefix_caching_prompts_still_move_but_are_never_shared(fleet):
    server = fleet(prefill_engines=1, enable_prefix_caching=False)
    for _ in range(2):
        check(server, prompt(0, 42))
    assert counts(server, "prompt_tokens_computed") == [4, 84]


@pytest.mark.parametrize("mishap", ["the sender dies", "the lease expires"])
def test_after_a_failed_pull_the_decode_engine_computes_the_prompt(fleet, mishap, monkeypatch):
    monkeypatch.setattr(engine_module, "LEASE_SECONDS", 0.3 if "lease" in mishap else 60)
    server, tokens = fleet(prefill_engines=1), prompt(0, 42)
    server.world.paused.add("pulls")
    completion = stream(server, tokens, 9)
    first = next(completion)
    eventually(lambda: counts(server, "waiting")[0])
    if "dies" in mishap:
        server.members[1].executor.fault = ConnectionError("The worker failed.")
    eventually(lambda: not any(rank.blocks_in_use for rank in server.members[1].engine.status().ranks))
    server.complete(prompt(1, 190), max_tokens=1)  # It reuses the leased blocks.
    server.world.paused.clear()
    assert [first, *completion] == truth(tokens, 9)
    assert (counts(server, "failed_pulls")[0], counts(server, "kv_bytes_received")[0]) == (1, 0)
    eventually(server.idle)


def test_a_transfer_that_outlives_its_request_harms_no_other(fleet):
    server = fleet(World(blocks=40), prefill_engines=1)
    server.world.paused.add("pulls")
    with server.send_and_hold(prompt=prompt(0, 62), max_tokens=50, ignore_eos=True):
        eventually(lambda: counts(server, "waiting")[0])
    eventually(lambda: not server.dispatcher.request_states)
    server.complete(prompt(1, 150), max_tokens=1)
    rest = begun(server, prompt(2, 8), 80)
    server.world.paused.clear()
    assert rest() == truth(prompt(2, 8), 80)
    check(server, prompt(0, 62))
    eventually(server.idle)


def test_with_no_prefill_engine_alive_decode_engines_carry_on(fleet):
    server = fleet(prefill_engines=1)
    server.world.can_start, server.members[1].executor.fault = False, ConnectionError("The worker failed.")
    check(server, prompt(0, 42))
    assert counts(server, "prompt_tokens_computed")[0] == 42
    assert server.healthy()


def test_a_prefill_engine_with_another_cache_gets_no_requests(fleet):
    server = fleet(prefill_engines=1)
    prefill = server.members[1]
    prefill.engine.settings = prefill.engine.settings.model_copy(update={"kv_cache_dtype": "fp8"})
    prefill.executor.fault = ConnectionError("The worker failed.")
    eventually(lambda: server.engines()[1]["state"] == "incompatible")
    check(server, prompt(0, 42))
    assert counts(server, "prompt_tokens_computed") == [42, 0]


def test_requests_wait_for_the_only_engine_and_health_tells_the_truth(fleet):
    server = fleet()
    rest = begun(server, prompt(0, 9), 150)
    server.world.can_start, server.members[0].executor.fault = False, ConnectionError("The worker failed.")
    eventually(lambda: not server.healthy())
    with ThreadPoolExecutor(1) as thread:
        newcomer = thread.submit(check, server, prompt(1, 9))
        eventually(lambda: len(server.dispatcher.request_states) == 2)
        server.world.can_start, server.world.paused = True, set()
        assert rest() == truth(prompt(0, 9), 150)
        newcomer.result()
    assert server.healthy()
    assert server.http.get("/status").json()["requests_resumed"] == 1


def test_when_no_engine_comes_back_a_stream_ends_with_an_error(fleet):
    server = fleet(recovery_seconds=0.3)
    rest = begun(server, prompt(0, 9), 150)
    server.world.can_start, server.members[0].executor.fault = False, ConnectionError("The worker failed.")
    with pytest.raises(openai.APIError, match=r"within 0\.3 s"):
        rest()
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    assert not server.dispatcher.request_states


def test_a_stream_never_goes_on_with_other_weights(fleet):
    server = fleet()
    rest, (member,) = begun(server, prompt(0, 9), 150), server.members
    member.engine.settings = member.engine.settings.model_copy(update={"quantization": "int8"})
    member.executor.fault = ConnectionError("The worker failed.")
    with pytest.raises(openai.APIError, match="quantization or type have changed"):
        rest()


@pytest.mark.parametrize("settings", [{}, {"engines": 2, "data_parallel_size": 2}, {"prefill_engines": 1}])
def test_a_request_that_always_crashes_its_worker_ends_and_its_batch_mates_finish(fleet, settings):
    server = fleet(**settings)
    server.world.paused |= {"both", "decode", "prefill"}
    with ThreadPoolExecutor(7) as threads:
        mates = [threads.submit(check, server, prompt(seed, 5 + 9 * seed), 30) for seed in range(6)]
        culprit = threads.submit(check, server, [*prompt(9, 30), CRASHER])
        eventually(lambda: len(server.dispatcher.request_states) == 7)
        server.world.paused.clear()
        with pytest.raises(openai.APIError, match="while it ran alone"):
            culprit.result()
        assert all(mate.result() for mate in mates)
    assert sum(counts(server, "failures")) == 3
    eventually(server.idle)


def test_a_request_that_crashes_only_its_decodes_ends_too(fleet):
    server = fleet()
    with pytest.raises(openai.APIError, match="while it ran alone"):
        list(server.stream(prompt(0, 2), max_tokens=50, seed=LATE_CRASHER))
    assert counts(server, "failures") == [3]


def test_only_the_time_without_an_engine_counts_against_a_request(fleet):
    server = fleet(engines=2, prefill_engines=1, recovery_seconds=0.2)
    server.world.paused.add("decode")
    rest = begun(server, prompt(0, 42), 9)
    time.sleep(0.3)
    decoding = next(member for member in server.members if member.engine.status().waiting)
    decoding.executor.fault = HostLostError("A host was lost.")
    eventually(lambda: server.dispatcher.resumed)
    server.world.paused.clear()
    assert rest() == truth(prompt(0, 42), 9)


def test_a_resumed_prompt_that_fits_no_prefill_engine_goes_to_a_decode_engine(fleet):
    class SmallPrefill(World):
        def __call__(self, settings, role):
            self.blocks = 8 if role == "prefill" else 64
            return super().__call__(settings, role)

    server = fleet(SmallPrefill(), prefill_engines=2)
    server.world.paused.add("decode")
    with ThreadPoolExecutor(1) as thread:
        completion = thread.submit(check, server, prompt(0, 60))
        eventually(lambda: server.members[0].engine.status().ranks[0].running)
        server.members[0].executor.fault = HostLostError("A host was lost.")
        eventually(lambda: server.dispatcher.resumed)
        server.world.paused.clear()
        completion.result()


def test_a_submission_that_arrives_after_a_restart_gives_way_to_its_successor(fleet):
    server, held = fleet(), []
    (link,), (member,) = server.dispatcher.fleet.links, server.members
    send, link.send = link.send, held.append

    async def release():
        link.send = send
        for message in held:
            send(message)

    with ThreadPoolExecutor(1) as thread:
        completion = thread.submit(check, server, prompt(0, 5), 20)
        eventually(lambda: held)
        member.executor.fault = HostLostError("A host was lost.")
        eventually(lambda: sum(message.HasField("submit") for message in held) == 2)
        server.call(release())
        completion.result()
    assert counts(server, "failures") == [1]


def test_a_submission_that_arrives_after_its_request_has_moved_away_holds_nothing(fleet):
    server, held = fleet(prefill_engines=1), []
    link, member = server.dispatcher.fleet.ready(prefill=True)[0], server.members[1]
    send, link.send = link.send, held.append

    async def release():
        link.send = send
        for message in held:
            send(message)
        await link.fresh_status()

    with ThreadPoolExecutor(1) as thread:
        completion = thread.submit(check, server, prompt(0, 42))
        eventually(lambda: held)
        member.executor.fault = HostLostError("A host was lost.")
        eventually(lambda: server.dispatcher.resumed and server.all_ready())
        server.call(release()).result()
        completion.result()
    eventually(server.idle)


def test_a_step_that_never_ends_is_a_fault(fleet, monkeypatch):
    monkeypatch.setattr(engine_module, "STEP_SECONDS", 0.5)
    server = fleet()
    rest = begun(server, prompt(0, 9), 150)
    eventually(lambda: server.dispatcher.resumed)
    server.world.paused.clear()
    assert rest() == truth(prompt(0, 9), 150)


def test_weights_that_changed_under_their_name_are_told_apart(tmp_path):
    settings = Settings(model=str(copy_checkpoint("llama", tmp_path)))
    before, tensors = fingerprint(Checkpoint(settings)), load_tensors(tmp_path / "model.safetensors")
    assert fingerprint(Checkpoint(settings)) == before
    trained = {name: -tensor if "mlp" in name else tensor for name, tensor in tensors.items()}
    data = (tmp_path / "model.safetensors").read_bytes()
    for name, tensor in tensors.items():
        data = data.replace(tensor.tobytes(), trained[name].tobytes())
    (tmp_path / "model.safetensors").write_bytes(data)
    assert fingerprint(Checkpoint(settings)) != before


def test_lost_hosts_make_no_request_a_suspect(fleet):
    server = fleet()
    rest, (member,) = begun(server, prompt(0, 9), 150), server.members
    for failures in range(1, 6):
        member.executor.fault = HostLostError("A host was lost.")
        eventually(lambda: member.engine.starts > failures and member.engine.status().ranks[0].running)  # noqa: B023
    server.world.paused.clear()
    assert rest() == truth(prompt(0, 9), 150)


@pytest.mark.parametrize(("seconds", "moved"), [(60, 0), (0, 1)])
def test_a_draining_engine_finishes_its_requests_or_else_they_move(fleet, seconds, moved):
    server = fleet(engines=2)
    rest = begun(server, prompt(0, 9), 150)
    leaving = busy(server)
    drained = server.call(leaving.engine.drain(seconds))
    eventually(lambda: len(server.dispatcher.fleet.ready()) == 1)
    server.world.paused.clear()
    check(server, prompt(0, 9))
    assert rest() == truth(prompt(0, 9), 150)
    drained.result()
    assert (server.dispatcher.resumed, leaving.engine.status().state) == (moved, "stopped")


def test_a_draining_server_refuses_new_requests_and_ends_those_that_outlast_it(fleet):
    server = fleet(drain_seconds=0.5)
    rest = begun(server, prompt(0, 9), 150)
    server.call(server.dispatcher.drain())
    eventually(lambda: not server.healthy())
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    with pytest.raises(openai.APIError, match="stopped before"):
        rest()


@pytest.mark.parametrize(
    ("seed", "pools", "has_drafts"),
    [
        (0, "full", False),
        (1, "full window state", False),
        (0, "full window state", True),
        *(
            pytest.param(seed, pools, has_drafts, marks=pytest.mark.full)
            for seed, pools in enumerate(MIXES, 2)
            for has_drafts in (False, True)
        ),
    ],
)
def test_under_random_faults_and_scarce_blocks_every_completion_is_whole(fleet, seed, pools, has_drafts):
    rng = random.Random(seed)
    layout = {"data_parallel_size": 1 + seed % 2, "prefill_pipeline_parallel_size": 1 + seed % 3}
    if has_drafts:
        layout |= {"speculative_config": DRAFTS, "pipeline_parallel_size": 1 + seed // 2 % 2}
    server = fleet(World(pools, blocks=26, seed=seed), engines=2, prefill_engines=2, **layout)
    prompts = [prompt(rng.randrange(3), rng.randrange(50)) + prompt(number, rng.randint(1, 20)) for number in range(60)]
    lengths = [rng.randint(1, 30) for _ in prompts]

    def ask(tokens, length):
        if len(tokens) % 7:
            check(server, tokens, length)
        else:  # This client hangs up.
            with server.send_and_hold(prompt=tokens, max_tokens=30, ignore_eos=True):
                time.sleep(0.02)

    server.world.fault_rate = 0.03
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(ask, prompts, lengths))
    assert server.dispatcher.resumed
    assert any(executor.steps_with_drafts for executor in server.world.executors.values()) == has_drafts
    eventually(lambda: server.all_ready() and server.idle() and not server.dispatcher.request_states)

"""The cost model against counts made by hand, and the scheduler against its rivals, all in simulated time."""

import dataclasses
import json
import statistics

import pytest

from podserve.bench.reference_model import LLAMA_8B
from podserve.bench.simulator.costs import CostModel
from podserve.bench.simulator.head import measure_head
from podserve.bench.simulator.rivals import SCHEDULERS, LeastQueuedPrefill, RoundRobin
from podserve.bench.simulator.simulation import simulate
from podserve.bench.simulator.traffic import TRAFFIC, Turn, User, make_users
from podserve.bench.simulator.workers import SimulatedPipeline
from podserve.cli.main import run
from podserve.config.chips import GENERATIONS
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import DPRankStep, Step
from podserve.scheduler.scheduler import Scheduler
from support.models import from_config

MODEL = from_config(LLAMA_8B)
LAYERS, HEAD, TOKEN_BYTES = 32 * 218_103_808, 128256 * 4096, 128 * 1024
FLOPS, BANDWIDTH = 918e12, 1638e9


def costs(dp_size=1, pp_size=1, chip="v6e"):
    return CostModel("8B", MODEL, GENERATIONS[chip], dp_size, pp_size)


def span(start, count, sampled=()):
    return DPRankStep(slots=[0], starts=[start], counts=[count], tokens=[1] * count, sampled=sampled)


def test_a_decode_reads_the_weights_and_the_longest_dp_ranks_context():
    step = Step(dp_ranks=[span(99, 1, [0]), span(9999, 1, [0]), DPRankStep()])
    expected = (2 * (LAYERS + HEAD) + 10_000 * TOKEN_BYTES) / BANDWIDTH
    assert costs(dp_size=3).device_seconds(step) == [pytest.approx(expected)]
    assert sum(costs(dp_size=3, pp_size=4).device_seconds(step)) == pytest.approx(expected)


def test_a_chunk_computes_its_whole_bucket_and_causal_attention():
    flops = 2 * LAYERS * 1536 + 32 * 4 * 4096 * (1100 * 1101 // 2)
    assert costs().device_seconds(Step(dp_ranks=[span(0, 1100)])) == [pytest.approx(flops / FLOPS)]


def test_a_step_pays_for_every_wire_and_the_next_one_follows_a_stage_behind():
    model, step = costs(pp_size=4), Step(dp_ranks=[span(0, 2048)])
    pipeline, stages = SimulatedPipeline(model), model.device_seconds(step)
    pipeline.send(step, 0)
    pipeline.send(step, 0)
    (first, _), (second, _) = pipeline.results
    wires, dispatch = 3 * 2048 * 4096 * 2 / 2.7e9 + 5 * 0.175e-3, 32 * 0.08e-3
    assert first == pytest.approx(sum(stages) + wires + dispatch, rel=1e-3)
    assert second - first == pytest.approx(max(stages))


def test_one_user_leaves_a_pipeline_idle_and_hits_its_own_history():
    model = costs(pp_size=4)
    figures = simulate(
        Scheduler(model.capacity), model, [User(0, [Turn([(1, 128)], 50), Turn([(1, 128), (2, 64)], 50)])]
    )
    assert figures.cache_hits == 128 / 320
    assert figures.output_tokens_per_second * figures.seconds == pytest.approx(100)
    assert 0.75 < figures.idle < 0.85


def test_one_long_prompt_keeps_every_stage_busy():
    model = costs(pp_size=4)
    figures = simulate(Scheduler(model.capacity), model, [User(0, [Turn([(1, 64_000)], 1)])])
    assert min(figures.idle_by_stage) < 0.05
    assert figures.idle < 0.15  # Nine layers on the fullest stage, against eight on average, account for 11%.


def test_chat_has_the_stated_size_and_medians_and_follows_its_seed():
    users = make_users("chat", dp_size=8, seed=0)
    turns = [turn for user in users for turn in user.turns]
    assert (len(users), len(turns)) == (512, 512 * 6)
    assert statistics.median(turn.texts[-1][1] for turn in turns) == pytest.approx(400, rel=0.05)
    assert statistics.median(turn.output_length for turn in turns) == pytest.approx(150, rel=0.05)
    assert users == make_users("chat", dp_size=8, seed=0) != make_users("chat", dp_size=8, seed=1)


@pytest.mark.parametrize(("rival", "dp_ranks"), [(RoundRobin, [0, 1, 0, 1]), (LeastQueuedPrefill, [0, 1, 1, 1])])
def test_a_rival_binds_at_arrival_and_fills_its_whole_budget(rival, dp_ranks):
    scheduler = rival(costs(dp_size=2).capacity)
    assert [scheduler.add(Request(prompt=[n] * n, max_tokens=1)).route.dp_rank for n in (5000, 10, 20, 30)] == dp_ranks
    assert len(scheduler.schedule().dp_ranks[0].tokens) == 2048


def shortened(workload, dp_size):
    """The same prompts, from a quarter of the users, with a quarter of the outputs, in less time."""
    return [
        User(
            user.start / 10,
            [dataclasses.replace(turn, output_length=1 + turn.output_length // 4) for turn in user.turns],
        )
        for user in make_users(workload, dp_size, seed=0)[::4]
    ]


@pytest.mark.parametrize("workload", TRAFFIC)
def test_the_scheduler_is_ahead_of_both_rivals(workload):
    model, users = costs(dp_size=4), shortened(workload, 4)
    ours, *rivals = (simulate(kind(model.capacity), model, users) for kind in SCHEDULERS.values())
    lead = 1.3 if workload == "chat" else 1
    assert all(ours.output_tokens_per_second > lead * rival.output_tokens_per_second for rival in rivals)
    assert all(ours.padding < rival.padding and ours.cache_hits >= rival.cache_hits for rival in rivals)


def test_a_moved_prompt_pays_for_its_bytes_on_the_wire():
    model, users = costs(), [User(0, [Turn([(1, 4096)], 2)])]
    together, apart = (simulate(Scheduler(model.capacity), model, users, prefill) for prefill in (None, costs()))
    assert apart.first_token_p99_ms == together.first_token_p99_ms
    wire_ms = 1000 * 4096 * TOKEN_BYTES / 2.7e9
    assert wire_ms < apart.per_token_p99_ms - together.per_token_p99_ms < wire_ms + 10


def test_with_a_prefill_engine_long_prompts_do_not_stall_a_decode():
    users = [User(0, [Turn([(1, 10)], 300)]), User(0.1, [Turn([(token, 16_000)], 1) for token in (2, 3)])]
    model = costs()
    together, apart = (simulate(Scheduler(model.capacity), model, users, prefill) for prefill in (None, costs()))
    assert apart.per_token_p99_ms < 10 < 30 < together.per_token_p99_ms


def test_the_head_is_timed_against_workers_in_another_process():
    (times,) = measure_head([16])
    assert times.running == 16
    assert min(times.step_ms, times.scheduling_ms) > 0


def test_the_command_takes_another_model_with_a_window_and_a_short_context(tmp_path, capsys):
    shape = {"vocab_size": 32000, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    limits = {"num_hidden_layers": 24, "sliding_window": 64, "max_position_embeddings": 128}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", **shape, **limits}))
    words = ["bench", "scheduler", str(tmp_path), "--data-parallel-size", "1", "--workload", "mixed", "--json"]
    assert run(words) == 1
    assert "--pipeline-parallel-size" in capsys.readouterr().err
    assert run([*words, "--chip", "v5p"]) == 0
    rows = json.loads(capsys.readouterr().out)["workloads"]
    assert [row["scheduler"] for row in rows] == ["podserve", "round-robin", "least queued prefill"]
    assert len({row["output_tokens_per_second"] for row in rows}) == 1  # One rank leaves nothing to decide.


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--data-parallel-size", "65"], "64 DP ranks"),
        (["--pipeline-parallel-size", "33"], "32 layers"),
        (["--pipeline-parallel-size", "0"], "positive"),
        (["--workload", "poems"], "chat"),
        (["--prefill-ranks", "8"], "leaves none"),
    ],
)
def test_bad_input_gets_one_line(words, complaint, capsys):
    assert run(["bench", "scheduler", *words]) == 1
    assert complaint in " ".join(capsys.readouterr().err.split())

"""Tensor, data and pipeline parallelism, against transformers and against one device."""

import itertools
import os
import re
import signal
import time

import pytest
from safetensors.numpy import load_file, save_file

from podserve.api.errors import RequestError
from podserve.cluster import LLM, SamplingParams
from support import DATA, SMOLLM2, TOLERANCE, copy_checkpoint, expected, read_lines
from support.checks import check, check_preempted, status
from support.layouts import in_processes, layout
from support.stores import Store

CASES = expected("deep")
DRAWS = [
    SamplingParams(seed=1, n=2, max_tokens=10, logprobs=3, temperature=1.3, ignore_eos=True),
    SamplingParams(seed=2, max_tokens=10, logprobs=20, top_k=40, top_p=0.9, min_p=0.01, ignore_eos=True),
    SamplingParams(seed=3, max_tokens=10, logprobs=0, repetition_penalty=3, frequency_penalty=2, presence_penalty=1),
    SamplingParams(seed=4, max_tokens=10, logprobs=0, logit_bias={7: 9, 290: 9}, stop_token_ids=[290], min_tokens=6),
    # All but uniform, so that padding would be drawn more often than not if it could be.
    SamplingParams(seed=5, max_tokens=30, logprobs=0, temperature=1000, ignore_eos=True),
]


def draw(llm):
    results = llm.generate([case["prompt"] for case in CASES], DRAWS)
    return [output for result in results for output in result.outputs]


@pytest.fixture(scope="module")
def on_one_device(checkpoints, small):
    with LLM(checkpoints["deep"], **small) as llm:
        return draw(llm)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((in_processes, layout(tensor=4, hosts=2)), id="TP 4 over 2 hosts"),
        pytest.param((in_processes, layout(stages=3)), id="PP 3"),
        pytest.param(
            (in_processes, layout(tensor=2, data=2, stages=2, hosts=2) | {"shuffled": True}),
            id="DP 2, TP 2, PP 2 over 4 shuffled hosts",
        ),
        *(
            pytest.param(each, id=str(list(each[1].values())), marks=pytest.mark.full)
            for each in [
                (in_processes, layout(data=2, hosts=2)),
                (in_processes, layout(tensor=2, data=2, stages=2, hosts=2)),
                (LLM, layout(tensor=2, data=2)),
                (LLM, layout(tensor=8)),
                (LLM, layout(tensor=3, stages=2)),
                (LLM, layout(data=2, stages=4)),
            ]
        ),
    ],
)
def llm(request, checkpoints, small):
    start, settings = request.param
    with start(checkpoints["deep"], **small | settings) as llm:
        yield llm


def test_log_probabilities_match_transformers_alone_and_in_a_batch(llm):
    check(llm, CASES[3:4], prompt_logprobs=0, cache_salt="alone")
    check(llm, CASES + CASES[::-1], prompt_logprobs=2)
    assert all(rank.requests_served for rank in status(llm).ranks)


def test_prefix_hits_match_transformers(llm):
    hits = [check(llm, [case], cache_salt="hits")[0].num_cached_tokens for case in (CASES[3], CASES[3], CASES[4])]
    assert hits == [0, 88, 48]


def test_preempted_requests_match_transformers(llm):
    check_preempted(llm, CASES[2], copies=5 * len(status(llm).ranks))


def test_seeds_and_penalties_give_the_tokens_of_one_device(llm, on_one_device):
    for output, baseline in zip(draw(llm), on_one_device, strict=True):
        assert output.token_ids == baseline.token_ids
        for score, wanted in zip(output.logprobs, baseline.logprobs, strict=True):
            assert score.logprob == pytest.approx(wanted.logprob, abs=TOLERANCE)
            assert score.top == pytest.approx(wanted.top, abs=TOLERANCE)


def test_each_stage_reads_its_own_layers_once_for_each_copy(llm, checkpoints):
    stored, workers = load_file(checkpoints["deep"] / "model.safetensors"), status(llm).workers
    stages = sorted({tuple(worker.layers) for worker in workers})
    assert [start for start, _ in stages] == [0] + [end for _, end in stages[:-1]] and stages[-1][1] == 11
    for start, end in stages:
        own = [f"model.layers.{layer}." for layer in range(start, end)]
        own += ["model.embed_tokens"] * (start == 0 or end == 11) + ["model.norm"] * (end == 11)
        size = sum(tensor.nbytes for name, tensor in stored.items() if name.startswith(tuple(own)))
        hosts = [worker.bytes_read for worker in workers if worker.layers[0] == start]
        ranks = len(status(llm).ranks)
        # Norms are read by every host, and so are KV heads that are repeated.
        assert size <= sum(hosts) <= size * min(ranks, len(hosts)) * (1.05 if hosts[1:] or ranks > 1 else 1.25)
        assert len(stages) != 3 or hosts == [size]


@pytest.mark.full
def test_kv_heads_on_two_shards_each_and_an_untied_head_match_transformers(checkpoints, small):
    with LLM(checkpoints["llama"], **small | layout(tensor=4, stages=2)) as llm:
        check(llm, expected("llama"), prompt_logprobs=0)


@pytest.mark.full
@pytest.mark.parametrize("tensor", [2, 4])
def test_smollm2s_nine_and_three_heads_are_shared_out(tensor, small):
    with LLM(SMOLLM2, **small | layout(tensor) | {"num_blocks": 100}) as llm:
        check(llm, read_lines(DATA / "smollm2.jsonl"), prompt_logprobs=0)


def test_a_tied_head_that_is_stored_anyway_serves_the_last_stage(tmp_path, small):
    weights = load_file(copy_checkpoint("qwen3", tmp_path) / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, tmp_path / "model.safetensors")
    with LLM(tmp_path, **small | layout(stages=2) | {"max_num_seqs": 1, "max_num_batched_tokens": 1}) as llm:
        check(llm, expected("qwen3"))


def collectives(program):
    """Each one's kind and the shape of its result."""
    pattern = r"= \(?\w+\[([\d,]*)\][^=]*? (all-[a-z-]+?|reduce-scatter|collective-[a-z]+?)(?:-start)?\("
    return [(kind, shape) for shape, kind in re.findall(pattern, program.as_text())]


def test_a_step_holds_two_all_reduces_a_layer_and_gathers_only_activations(checkpoints, small):
    with LLM(checkpoints["deep"], **small | layout(tensor=2, data=2, stages=2)) as llm:
        first, last = (member.started.runner._programs for member in llm._local.pipeline.members)
    summed = ("all-reduce", "16,18")  # tokens by embed
    assert collectives(first["backbone", 16]) == [summed] * (1 + 2 * len(first.stage.layers))  # one is the embedding's
    assert collectives(last["backbone", 16]) == [("all-gather", "16,18")] + [summed] * 2 * len(last.stage.layers)
    assert collectives(last["head", 4]) == []


def test_a_second_start_compiles_nothing_on_either_host_and_a_killed_host_fails_the_engine(
    checkpoints, small, tmp_path
):
    settings = small | layout(tensor=2, hosts=2) | {"compile_cache_dir": str(tmp_path), "max_num_seqs": 1}
    with in_processes(checkpoints["llama"], **settings) as llm:
        assert status(llm).workers[0].compiles_before_ready > 0
    with in_processes(checkpoints["llama"], **settings) as llm:
        assert [worker.compiles_before_ready for worker in status(llm).workers] == [0, 0]
        check(llm, expected("llama"))
        os.kill(status(llm).workers[1].pid, signal.SIGKILL)
        with pytest.raises(RequestError, match=r"Stage 0, host .: The worker failed"):
            llm.generate("a")


@pytest.mark.full
def test_a_slow_host_is_waited_for_and_a_frozen_one_fails_the_engine(checkpoints, small, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Store(checkpoints["llama"]) as store:
        reads = itertools.count()
        # After both hosts' headers. Opening a link between hosts gives up after 30 s.
        store.before_sending = lambda name: time.sleep(40) if name == "model.safetensors" and next(reads) == 4 else None
        with in_processes(store.url, **small | layout(tensor=2, hosts=2)) as llm:
            check(llm, expected("llama"))
            os.kill(status(llm).workers[1].pid, signal.SIGSTOP)
            with pytest.raises(RequestError, match="The worker failed"):
                llm.generate("a")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (layout(stages=3), "more than the model's 2 layers"),
        (layout(tensor=3, hosts=2), "2 hosts cannot share"),
        ({"address": "auto"}, "Use `podserve serve`"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(settings, said, checkpoints, small):
    with pytest.raises(ValueError, match=said):
        LLM(checkpoints["llama"], **small | settings)


def test_a_fault_in_one_stages_weights_names_the_stage_and_stops_the_others(tmp_path, small):
    weights = load_file(copy_checkpoint("deep", tmp_path) / "model.safetensors")
    weights["model.layers.10.extra.weight"] = weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"^Stage 2, host 0: The checkpoint holds the tensor model\.layers\.10\.extra"):
        LLM(tmp_path, **small | layout(stages=3))

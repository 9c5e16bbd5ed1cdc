"""Every family against transformers, through `LLM` and the real scheduler."""

import asyncio

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from podserve.api.errors import RequestError
from podserve.cluster import LLM, SamplingParams
from support import CHECKPOINTS, DATA, SMOLLM2, copy_checkpoint, edit_json, expected, read_lines
from support.checks import GREEDY, check, check_hits, check_preempted, fill_cache_with_nan, status
from support.families import SPECS, growing, scarce

# Between them, these have every kind of layer but latent attention and Mamba, which `test_families.py` has.
ALWAYS = ("llama", "mistral", "qwen3", "gemma3", "gpt-oss", "llama4", "qwen3-next")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.full] * (name not in ALWAYS)) for name in CHECKPOINTS if name != "deep"
    ],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, checkpoints, small):
    with LLM(checkpoints[name], **small | scarce(name)) as llm:
        fill_cache_with_nan(llm)
        yield llm, expected(name)


def test_a_request_alone_matches_transformers_in_a_cache_full_of_nan(model):
    llm, cases = model
    for case in cases:
        check(llm, [case], prompt_logprobs=0)


def test_a_batch_matches_transformers(model):
    llm, cases = model
    check(llm, cases + cases[::-1], prompt_logprobs=0)


def test_prefix_hits_match_transformers(model, name):
    check_hits(*model, SPECS[name])


def test_preempted_requests_match_transformers(model, name):
    check_preempted(model[0], growing(name), copies=5)


def test_a_prefix_sent_again_after_the_pool_was_churned_matches_transformers(model, name):
    """With windows, this is a window of 10, blocks of 4 and 37 tokens. What is left may not be enough for a hit."""
    llm, cases = model
    results = [check(llm, [case], cache_salt="churn")[0] for case in (cases[2], cases[3], cases[2])]
    # A long prompt passes through a window pool without pushing out what was kept there.
    allowed = {("full",): range(1, 36), ("window",): [36]}.get(SPECS[name].caches, range(36))
    assert results[-1].num_cached_tokens in allowed


def test_a_prompt_with_a_suffix_hits_after_an_unrelated_one(model):
    llm, cases = model
    start = cases[2]["prompt"][:22]
    llm.generate([start], SamplingParams(max_tokens=1, cache_salt="suffix"))
    check(llm, [cases[0]], cache_salt="suffix")
    assert check(llm, [cases[2]], cache_salt="suffix")[0].num_cached_tokens == 20


@pytest.mark.full
@pytest.mark.parametrize(
    "each", ["llama-yarn", "deep", "mistral", "qwen2", "llama4", "kimi-k2", "nemotron-h", "qwen3-next"]
)
@pytest.mark.parametrize(("budget", "sequences", "block_size"), [(1, 1, 1), (5, 3, 7), (200, 20, 128)])
def test_any_chunking_and_block_size_matches_transformers(each, budget, sequences, block_size, checkpoints, small):
    sizes = {"max_num_batched_tokens": budget, "max_num_seqs": sequences, "block_size": block_size, "num_blocks": 128}
    with LLM(checkpoints[each], **small | sizes) as llm:
        check(llm, expected(each), prompt_logprobs=0)
        check(llm, expected(each))


@pytest.mark.full
def test_smollm2_from_the_hub_matches_transformers(small):
    cases = read_lines(DATA / "smollm2.jsonl")
    blocks = 2 * -(-len(cases[2]["prompt"]) // small["block_size"]) + 1  # Two such prompts fit, but not their answers.
    with LLM(SMOLLM2, **small | {"num_blocks": blocks}) as llm:
        check(llm, cases, prompt_logprobs=0)
        assert check(llm, cases[2:])[1].num_cached_tokens > 0
        check_preempted(llm, cases[2], copies=3)
        (result,) = llm.chat(
            [{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0)
        )
        assert "Paris" in result.outputs[0].text


def test_bfloat16_is_close_to_transformers(checkpoints, small):
    """On a Hopper GPU this runs the Mosaic kernel."""
    cases = expected("mistral")
    with LLM(checkpoints["mistral"], **small | {"dtype": "bfloat16", "block_size": 16}) as llm:
        fill_cache_with_nan(llm)
        (worker,) = status(llm).workers
        texts = [case["prompt"] + case["output"] for case in cases]
        results = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    errors = np.abs(
        np.concatenate([[score.logprob for score in result.prompt_logprobs[1:]] for result in results])
        - np.concatenate([case["logprobs"] for case in cases])
    )
    print(f"bfloat16 error: mean {errors.mean():.4f}, worst {errors.max():.4f}")
    assert 1e-4 < errors.mean() < 0.05
    assert errors.max() < 0.3
    assert worker.dtype == "bfloat16"
    assert ("Mosaic GPU" if jax.default_backend() == "gpu" else "XLA reference") in worker.kernels[0][:24]


def test_a_row_with_nan_logits_fails_alone_and_is_not_cached(tmp_path, small):
    folder, cases = copy_checkpoint("llama", tmp_path), expected("llama")
    poison = min(set(range(5, 300)) - {token for case in cases for token in case["prompt"] + case["output"]})
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][poison] = np.nan
    save_file(weights, folder / "model.safetensors")
    bad = [*range(poison + 1, poison + 13), poison, 5]
    with LLM(folder, **small) as llm:
        for params in (SamplingParams(), SamplingParams(top_k=3, logprobs=2, prompt_logprobs=2)):
            failing = llm._local.submit(llm._local.frontend.prepare([bad], params))
            check(llm, cases, prompt_logprobs=0)
            with pytest.raises(RequestError, match="not finite"):
                failing.result()
        with pytest.raises(RequestError, match="not finite"):
            llm.generate(bad)
        # One token, since a longer answer might draw the poison itself.
        assert llm.generate(bad[:12], SamplingParams(max_tokens=1))[0].num_cached_tokens == 0

        # The second prompt is admitted on the blocks of the first, before their NaN is known.
        case = cases[1]
        failing, sharing = (
            llm._local.frontend.prepare([prompt], SamplingParams(**GREEDY, cache_salt="shared"))
            for prompt in ([*case["prompt"], poison], case["prompt"])
        )

        async def together():
            return await asyncio.gather(failing.run(), sharing.run(), return_exceptions=True)

        assert [type(outcome) for outcome in llm._local.call(together()).result()] == [RequestError, type(None)]
        assert sharing.choices[0].tokens == case["output"]


def test_dummy_weights_need_no_files_and_follow_the_seed(tmp_path, small):
    folder = copy_checkpoint("llama", tmp_path)
    (folder / "model.safetensors").unlink()
    answers = []
    for seed in (1, 1, 2):
        with LLM(
            folder, load_format="dummy", seed=seed, **small | {"max_num_seqs": 1, "max_num_batched_tokens": 1}
        ) as llm:
            answers.append(llm.generate("the cat", SamplingParams(**GREEDY))[0].outputs[0].logprobs)
            assert status(llm).workers[0].bytes_read == 0
    assert answers[0] == answers[1] != answers[2]


def test_a_tied_head_that_is_stored_anyway_and_float16_weights_load(tmp_path, small):
    folder = copy_checkpoint("qwen3", tmp_path)
    weights = {name: weight.astype(np.float16) for name, weight in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    save_file(weights, folder / "model.safetensors")
    with LLM(folder, **small) as llm:
        check(llm, expected("qwen3"))


def test_a_compilation_after_ready_is_counted(checkpoints, small):
    with LLM(checkpoints["llama"], **small) as llm:
        llm._local.pipeline.members[0]._dispatcher.submit(jax.jit(lambda x: x * 3), 2).result()
        llm.generate("a")
        assert status(llm).compiles_after_ready == 1


def test_a_stored_head_that_differs_is_used_though_the_config_says_tied(tmp_path, small):
    edit_json(copy_checkpoint("llama", tmp_path) / "config.json", tie_word_embeddings=True)
    with LLM(tmp_path, **small) as llm:
        check(llm, expected("llama"))

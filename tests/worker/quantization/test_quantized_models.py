"""Quantized models as they are served, against transformers on weights that were dequantized independently."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from podserve.cluster import LLM, SamplingParams
from support import QUANTIZED, copy_checkpoint, expected, load_tensors
from support.checks import check, fill_cache_with_nan, status
from support.layouts import in_processes, layout

LAYOUTS = {
    "TP 2": layout(tensor=2),
    "DP 2 + EP": layout(data=2) | {"enable_expert_parallel": True},
    "PP 2": layout(stages=2),
}
QUICK = {("deepseek-fp8", "TP 2"), ("gpt-oss-mxfp4", "DP 2 + EP"), ("deep-int8", "PP 2"), ("llama4-fp8", "TP 2")}
ONE_BUCKET = {"max_num_seqs": 1, "max_num_batched_tokens": 4}


def weight_only(name):
    """These presets keep values of their own type as they are stored, and leave activations exact."""
    return {"quantization": "int8" if "int8" in name else "w8a16-fp8" if "fp8" in name else None}


def errors(llm, cases):
    """Of the log-probabilities of the cases' own tokens."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = llm.generate([case["prompt"] + case["output"] for case in cases], params)
    ours = [score.logprob for result in results for score in result.prompt_logprobs[1:]]
    return np.abs(np.array(ours) - [logprob for case in cases for logprob in case["logprobs"]])


def served(name, tmp_path, small, **settings):
    return LLM(copy_checkpoint(name, tmp_path), **small | ONE_BUCKET | settings)


@pytest.mark.parametrize(
    ("name", "where"),
    [
        pytest.param(name, where, marks=[] if (name, where) in QUICK else pytest.mark.full)
        for name in QUANTIZED
        for where in LAYOUTS
    ],
)
def test_published_weights_match_their_dequantization(name, where, tmp_path, small):
    options = weight_only(name)
    if name == "llama4-fp8":  # A preset would quantize the rest too.
        options = {"quantization": [{"module_path": r".*\.experts\..*", "weight_qtype": "fp8"}]}
    if name == "deep-int8":
        excluded = {"module_path": r"model\.layers\.1\..*", "weight_qtype": None}
        options = {"quantization": [excluded, {"weight_qtype": "int8"}]}
    with served(f"quantized/{name}", tmp_path, small, **LAYOUTS[where], **options) as llm:
        check(llm, expected(f"quantized/{name}")[:3], prompt_logprobs=0)
        assert any("weights" in line for line in status(llm).workers[-1].kernels)


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek-fp8", "gpt-oss-mxfp4", "llama-int8-packed"])
def test_hosts_exchange_codes_and_share_tiles(name, tmp_path, small):
    folder, settings = copy_checkpoint(f"quantized/{name}", tmp_path), layout(tensor=4, hosts=2) | weight_only(name)
    with in_processes(folder, shuffled=True, **small | ONE_BUCKET | settings) as llm:
        check(llm, expected(f"quantized/{name}")[:3], prompt_logprobs=0)


def test_static_fp8_with_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, small):
    """Its keys and values reach 48,000. Saturated at 448, they would give a mean error of 2.3."""
    with served("quantized/llama-fp8-static", tmp_path, small, kv_cache_dtype="fp8", tensor_parallel_size=3) as llm:
        fill_cache_with_nan(llm)
        assert 0.01 < errors(llm, expected("quantized/llama-fp8-static")).mean() < 0.4
        assert "fp8 weights and fp8 activations: XLA, in bands" in status(llm).workers[0].kernels


@pytest.mark.full
def test_an_fp8_cache_saturates_without_scales(tmp_path, small):
    folder = copy_checkpoint("quantized/llama-fp8-static", tmp_path)
    for path in folder.glob("*.safetensors"):
        save_file(
            {name: it for name, it in load_tensors(path).items() if name[-8:] not in (".k_scale", ".v_scale")}, path
        )
    with LLM(folder, **small | ONE_BUCKET, kv_cache_dtype="fp8") as llm:
        assert 1 < errors(llm, expected("quantized/llama-fp8-static")).mean() < 10


@pytest.mark.parametrize(
    ("name", "settings", "most"),
    [
        ("mixtral", {"quantization": [{"module_path": "lm_head|.*embed_tokens|.*gate", "weight_qtype": "int8"}]}, 0.1),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("llama", {"quantization": "w8a8-int8", "dtype": "bfloat16"}, 0.2),
                ("deep", {"quantization": [{"module_path": "lm_head", "weight_qtype": "int8"}]}, 0.1),
                ("nemotron-h", {"quantization": "int8", "kv_cache_dtype": "fp8", "pipeline_parallel_size": 2}, 0.3),
                ("gemma3", {"quantization": "w8a8-int8", "kv_cache_dtype": "fp8", "data_parallel_size": 2}, 0.3),
                ("quantized/qwen3-next-fp8", {}, 0.5),
                ("quantized/deepseek-fp8", {"kv_cache_dtype": "fp8"}, 0.5),
                ("quantized/llama4-fp8", {"enable_expert_parallel": True}, 0.3),
                ("quantized/deep-int8", {}, 0.2),
            ]
        ),
    ],
)
def test_quantization_moves_log_probabilities_only_a_little(name, settings, most, tmp_path, small):
    """Scales that are off by one place move them by 3 or more."""
    with served(name, tmp_path, small, tensor_parallel_size=2, **settings) as llm:
        assert 1e-4 < errors(llm, expected(name)[:4]).mean() < most

"""Quantized models as they are served, against transformers on weights that were dequantized independently."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA, QUANTIZED, TOLERANCE, copy_checkpoint, expected, load_tensors
from support.checks import check, errors, fill_cache_with_nan, status
from support.layouts import FAMILY_LAYOUTS, full, in_processes, layout, quick_llm

LAYOUTS = {name: FAMILY_LAYOUTS[name] for name in ("TP 2", "DP 2 + EP", "PP 2")}
# With the tests of activations below, these cover every format.
QUICK = {
    ("deepseek-fp8", "TP 2"),
    ("mistral4-fp8-static", "TP 2"),
    ("gpt-oss-mxfp4", "TP 2"),
    ("llama4-fp8", "DP 2 + EP"),
    ("deepseek-w4a16-asymmetric", "TP 2"),
    ("deepseek-w4a16-act-order", "DP 2 + EP"),
    ("llama-int8-asymmetric", "TP 2"),
    ("llama-nvfp4", "TP 2"),
    ("qwen3-moe-auto-round", "TP 2"),
    ("qwen3-moe-mxfp4", "TP 2"),
    ("qwen3-moe-awq", "TP 2"),
    ("qwen3-moe-gptq-act-order", "TP 2"),
    ("qwen3-moe-modelopt-mixed", "DP 2 + EP"),
    ("gpt-oss-modelopt-nvfp4", "TP 2"),
}


def weights_only(name):
    """A setting that keeps the values as they are stored, and leaves activations exact."""
    if name == "llama4-fp8":  # A preset would quantize the rest too.
        return [{"module_path": r".*\.experts\..*", "weight_qtype": "fp8"}]
    if name == "qwen3-moe-modelopt-mixed":
        return [{"module_path": r".*\.self_attn\..*", "weight_qtype": "fp8"}]
    if name == "deep-int8":
        return [{"module_path": r"model\.layers\.1\..*", "weight_qtype": None}, {"weight_qtype": "int8"}]
    if "int8" in name:
        return "int8"
    return "w8a16-fp8" if "fp8" in name else None


def served(name, tmp_path, small, **settings):
    return quick_llm(copy_checkpoint(name, tmp_path), **small | settings)


@pytest.mark.parametrize(
    ("name", "where"),
    [
        pytest.param(name, where, marks=[] if (name, where) in QUICK else pytest.mark.full)
        for name in QUANTIZED
        for where in LAYOUTS
    ],
)
def test_published_weights_match_their_dequantization(name, where, tmp_path, small):
    with served(f"quantized/{name}", tmp_path, small, **LAYOUTS[where], quantization=weights_only(name)) as llm:
        check(llm, expected(f"quantized/{name}")[:3], prompt_logprobs=0)
        assert any("weights" in line for line in status(llm).workers[-1].kernels)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "deepseek-fp8",
        "gpt-oss-mxfp4",
        "llama-int8-packed",
        "qwen3-moe-awq",
        "qwen3-moe-gptq-act-order",
        "gpt-oss-modelopt-nvfp4",
    ],
)
def test_hosts_exchange_codes_and_share_quantization_groups(name, tmp_path, small):
    folder, settings = (
        copy_checkpoint(f"quantized/{name}", tmp_path),
        layout(tp=4, hosts=2) | {"quantization": weights_only(name)},
    )
    with in_processes(folder, shuffled=True, **small | settings) as llm:
        check(llm, expected(f"quantized/{name}")[:3], prompt_logprobs=0)
        read = sum(worker.bytes_read for worker in status(llm).workers)
    if name == "qwen3-moe-awq":  # Both hosts read its dense matrices whole, but only one reads each expert.
        sizes = {key: array.nbytes for key, array in load_tensors(folder / "model.safetensors").items()}
        assert read <= sum(size if ".experts." in key else 2 * size for key, size in sizes.items())


@pytest.mark.parametrize(
    ("name", "rounding", "settings"),
    [
        # Its keys and values reach 48,000, so the cache needs the checkpoint's scales.
        ("llama-fp8-static", "activations and cache", {"kv_cache_dtype": "fp8"}),
        # Each KV head has a TP rank of its own, and the third has only padding, whose scale is 0.
        ("llama-fp8-static", "cache", {"kv_cache_dtype": "fp8", "quantization": "w8a16-fp8"} | layout(tp=3)),
        ("llama-modelopt-fp8", "activations and cache", {"kv_cache_dtype": "fp8"}),
        ("qwen3-moe-fp8-rows", "activations", {}),
        full("qwen3-next-fp8", "activations", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantized_activations_and_caches_match_a_reference_that_rounds_alike(
    name, rounding, settings, tmp_path, small
):
    """The tokens were drawn so that no number lies near a tie, which the two might round apart."""
    cases = json.loads((DATA / "quantized" / name / "rounded.json").read_text())[rounding]
    with served(f"quantized/{name}", tmp_path, small, **settings) as llm:
        fill_cache_with_nan(llm)
        error = errors(llm, cases)
    assert np.median(error) < 1e-4
    assert error.max() < TOLERANCE  # Without the rounding, the mean is 0.1 to 0.2.


def test_int8_activations_move_log_probabilities_no_more_than_was_measured(tmp_path, small):
    """No reference can round alike, since each token's largest activation becomes a tie, at 127.5. It measures 0.13."""
    with served("quantized/deep-int8", tmp_path, small) as llm:
        assert 0.1 < errors(llm, expected("quantized/deep-int8")).mean() < 0.16
        assert any("int8 weights and int8 activations" in line for line in status(llm).workers[0].kernels)


@pytest.mark.full
def test_an_fp8_cache_saturates_without_scales(tmp_path, small):
    folder = copy_checkpoint("quantized/llama-fp8-static", tmp_path)
    for path in folder.glob("*.safetensors"):
        tensors = load_tensors(path)
        save_file({name: tensors[name] for name in tensors if not name.endswith((".k_scale", ".v_scale"))}, path)
    with quick_llm(folder, **small, kv_cache_dtype="fp8") as llm:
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
                ("quantized/deepseek-fp8", {"kv_cache_dtype": "fp8"}, 0.5),
                ("quantized/llama4-fp8", {"enable_expert_parallel": True}, 0.3),
            ]
        ),
    ],
)
def test_quantization_moves_log_probabilities_only_a_little(name, settings, most, tmp_path, small):
    """Scales that are off by one place move them by 3 or more."""
    with served(name, tmp_path, small, tensor_parallel_size=2, **settings) as llm:
        error = errors(llm, expected(name)[:4]).mean()
    assert 1e-4 < error < most

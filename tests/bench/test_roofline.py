"""The roofline against a count made by hand from Llama-3.1-8B's published sizes."""

import pytest

from podserve.bench import reference_model
from podserve.bench.load import Workload
from podserve.bench.rates import Rates
from podserve.bench.roofline import decode_bytes, prompt_flops, roofline_seconds
from support.models import from_config

LLAMA_8B = from_config(reference_model.LLAMA_8B)
HEAD = 128256 * 4096
LAYERS = 8_030_261_248 - 2 * HEAD - 65 * 4096  # all parameters, less embedding, head and norms
TOKEN_BYTES = 128 * 1024


def test_a_prompt_costs_its_layers_causal_attention_and_the_head_once():
    attention = 32 * 4 * 4096 * (1024 * 1025 // 2)
    assert prompt_flops(LLAMA_8B, 1024) == 2 * LAYERS * 1024 + attention + 2 * HEAD


def test_users_share_each_read_of_the_weights_but_not_of_the_cache():
    assert (
        decode_bytes(LLAMA_8B, Workload(4, 10, 3), "bfloat16") == 3 * 2 * (LAYERS + HEAD) + 4 * (11 + 12) * TOKEN_BYTES
    )


def test_narrow_weights_leave_the_cache_wide():
    found = decode_bytes(LLAMA_8B, Workload(1, 10, 2), "float32", "bfloat16")
    assert found == 2 * 2 * (LAYERS + HEAD) + 11 * 2 * TOKEN_BYTES


def test_a_window_caps_what_is_read():
    windowed = from_config(reference_model.LLAMA_8B | {"model_type": "mistral", "sliding_window": 8})
    assert decode_bytes(windowed, Workload(1, 10, 3), "bfloat16") == 3 * 2 * (LAYERS + HEAD) + 16 * TOKEN_BYTES


def test_the_roofline_adds_prefill_at_the_matmul_rate_to_decode_at_copy_bandwidth():
    workload, rates = Workload(2, 100, 50, rounds=3), Rates("a chip", "bfloat16", 1e12, 1e14)
    one_round = 2 * prompt_flops(LLAMA_8B, 100) / 1e14 + decode_bytes(LLAMA_8B, Workload(2, 100, 50), "bfloat16") / 1e12
    assert roofline_seconds(LLAMA_8B, workload, rates) == pytest.approx(3 * one_round)

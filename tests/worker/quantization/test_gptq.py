"""Random GPTQ checkpoints, written from the format's definition, in forms that its library seldom makes."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from podserve.cluster import SamplingParams
from podserve.kernels.reordered import ReorderedMatrix
from support import DATA, FEATURES, TOLERANCE, copy_checkpoint, edit_json, load_tensors
from support.layouts import full, layout, quick_llm
from support.weights import assert_same, is_quantized, load, mesh


def pack(numbers, bits):
    """Along the last axis, the first in the lowest bits."""
    count = 32 // bits
    padded = np.pad(numbers, ((0, 0), (0, -numbers.shape[1] % count))).reshape(len(numbers), -1, count)
    return (padded << bits * np.arange(count)).sum(axis=2)


def as_words(numbers):
    return np.ascontiguousarray(numbers.astype(np.int32))


def write_pair(base, tmp_path, bits, group, version=1, act_order=True, symmetric=False):
    """A quantized checkpoint, in which each matrix has its own order, and one with the weights that it stands for."""
    rng = np.random.default_rng(bits + group)
    quantized, plain = copy_checkpoint(base, tmp_path / "quantized"), copy_checkpoint(base, tmp_path / "plain")
    numbers = {name: array.astype(np.float32) for name, array in load_tensors(plain / "model.safetensors").items()}
    stored = dict(numbers)
    for name in [name for name in numbers if name.endswith("_proj.weight")]:
        module, (outputs, inputs) = name.removesuffix(".weight"), stored.pop(name).shape
        g_idx = (rng.permutation(inputs) if act_order else np.arange(inputs)) // group
        codes = rng.integers(2**bits, size=(outputs, inputs))
        zeros = rng.integers(2**bits, size=(g_idx.max() + 1, outputs))
        if symmetric:
            zeros[:] = 2 ** (bits - 1)
        scales = (rng.uniform(0.5, 2, zeros.shape) * numbers[name].std() / 2**bits).astype(np.float16)
        numbers[name] = np.ascontiguousarray((codes - zeros[g_idx].T) * scales[g_idx].T.astype(np.float32), np.float32)
        stored[f"{module}.qweight"] = as_words(pack(codes, bits).T)
        stored[f"{module}.qzeros"] = as_words(pack(zeros - 1 if version == 1 else zeros, bits))
        stored |= {f"{module}.scales": scales, f"{module}.g_idx": as_words(g_idx)}
        stored.setdefault(f"{module}.bias", np.zeros(outputs, np.float16))  # as AutoGPTQ leaves it
    save_file(stored, quantized / "model.safetensors")
    save_file(numbers, plain / "model.safetensors")
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order, "sym": symmetric}
    edit_json(quantized / "config.json", quantization_config=config | {"format": ["gptq", "gptq_v2"][version - 1]})
    return quantized, plain


def logprobs(llm, adapter=None):
    (result,) = llm.generate([list(range(5, 45))], SamplingParams(max_tokens=1, prompt_logprobs=0), adapter=adapter)
    return [score.logprob for score in result.prompt_logprobs[1:]]


@pytest.mark.parametrize(
    ("base", "devices", "form"),
    [
        # Query heads are padded beside real KV heads, the last group is partial, and so is the last word.
        ("deep", (6,), {"bits": 4, "group": 16}),
        ("llama", (5,), {"bits": 8, "group": 10, "version": 2, "act_order": False}),
        ("llama", (2,), {"bits": 4, "group": 16, "act_order": False, "symmetric": True}),
        full("qwen3-moe", (3,), {"bits": 4, "group": 6}),
        full("qwen3-moe", (3, 1, True), {"bits": 8, "group": 8}),
    ],
    ids=str,
)
def test_every_layout_holds_the_weights_that_the_codes_stand_for(base, devices, form, tmp_path):
    quantized, plain = write_pair(base, tmp_path, **form)
    weights, parameters, _ = load(quantized, mesh(*devices))
    for weight, parameter in zip(weights, parameters, strict=True):
        assert is_quantized(weight) == parameter.path.endswith("_proj.weight")
    assert_same(weights, load(plain, mesh(*devices))[0])


def test_symmetric_weights_may_have_empty_zero_points(tmp_path):
    quantized, plain = write_pair("llama", tmp_path, bits=4, group=16, act_order=False, symmetric=True)
    tensors = load_tensors(quantized / "model.safetensors")
    emptied = {name: array[:, :0].copy() for name, array in tensors.items() if name.endswith(".qzeros")}
    save_file(tensors | emptied, quantized / "model.safetensors")
    assert_same(load(quantized, mesh(), quantization="none")[0], load(plain, mesh())[0])


def test_fused_parts_share_a_product_only_if_they_share_an_order(tmp_path):
    def counts(folder):
        weights, parameters, _ = load(folder, mesh())
        fused = (pair for pair in zip(weights, parameters, strict=True) if isinstance(pair[0], ReorderedMatrix))
        return {(len(parameter.source.names), len(weight.parts)) for weight, parameter in fused}

    assert counts(write_pair("llama", tmp_path, bits=4, group=16)[0]) == {(1, 1), (2, 2), (3, 3)}
    assert counts(DATA / "quantized" / "qwen3-moe-gptq-act-order") == {(1, 1), (2, 1), (3, 1)}


@pytest.mark.parametrize(
    ("name", "packing"), [("llama-gptq-v2", "auto_round:gptqmodel"), ("qwen3-moe-awq", "auto_round:auto_awq")]
)
def test_auto_rounds_other_packings_are_those_of_other_libraries(name, packing, tmp_path):
    folder = copy_checkpoint(f"quantized/{name}", tmp_path)
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": False}
    if "gptq" in name:
        config |= {"group_size": 16, "extra_config": {"down_proj": {"bits": 8, "group_size": -1}}}
    edit_json(folder / "config.json", quantization_config=config)
    weights, wanted = (load(own, mesh(), quantization="none")[0] for own in (folder, DATA / "quantized" / name))
    assert_same(weights, wanted)


def test_an_adapter_changes_matrices_in_act_order_as_it_does_plain_ones(tmp_path, small):
    quantized, plain = write_pair("llama", tmp_path, bits=4, group=16)
    settings = small | {"lora_modules": f"tuned={FEATURES / 'adapters' / 'quantized'}"}
    with quick_llm(quantized, **settings | layout(tp=2)) as llm, quick_llm(plain, **settings) as reference:
        wanted = logprobs(reference, "tuned")
        assert logprobs(llm, "tuned") == pytest.approx(wanted, abs=TOLERANCE)
        assert logprobs(llm) != pytest.approx(wanted, abs=0.05)


@pytest.mark.full
def test_unlike_orders_and_padded_shards_are_served(tmp_path, small):
    quantized, plain = write_pair("qwen3-moe", tmp_path, bits=4, group=8)
    with quick_llm(quantized, **small | layout(tp=3)) as llm, quick_llm(plain, **small) as reference:
        assert logprobs(llm) == pytest.approx(logprobs(reference), abs=TOLERANCE)

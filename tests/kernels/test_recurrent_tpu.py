"""The recurrent layers' TPU kernel: in the interpreter against their definitions, and lowered at published shapes."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podserve.config.chips import GENERATIONS, V4, V5E, V6E, V7X
from podserve.kernels.recurrent import tpu, tpu_rules, xla
from podserve.kernels.recurrent.base import RecurrentShape
from podserve.kernels.recurrent.tpu_layout import Bands
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.caches import StateCacheSpec
from support import recurrence
from support.models import from_folder
from support.recurrence import Layer, Span, check, random_batch
from support.tpu import kernels
from support.tpu.interpreter import interpreting
from support.tpu.kernels import BF16, F16, F32, one_device
from support.tpu.lowering import lower_and_check, padded_bytes
from support.tpu.models import MODELS, RECURRENCE

FULL = pytest.mark.full
TP_SIZES = 1, 2, 4, 8, 16


def small(rule, heads, key_heads, value_dim, conv_kernel=4, tokens=300, dtype=jnp.float32):
    """By default, the tokens fill two tiles and part of a third, and there are more spans than slots for states."""
    shape = RecurrentShape(rule, heads, key_heads, 128, value_dim, conv_kernel)
    return Layer(tpu, shape, tokens, min(tokens, 14), dtype, tolerance=2e-5 if dtype == jnp.float32 else 0.015)


MAMBA, DELTA = small("mamba2", 4, 2, 64), small("gated_delta", 4, 2, 128)
ODD_MAMBA = small("mamba2", 3, 1, 64, tokens=12, dtype=jnp.bfloat16)  # Granite 4 at TP 16, in a step of decodes
# With a single key head, a token's whole output can be a multiple of one q . k, whose relative error has no bound.
BFLOAT16_DELTA = small("gated_delta", 6, 2, 128, dtype=jnp.bfloat16)
# Each layer compiles once for each way to copy.
LAYERS = {"mamba": (MAMBA, "eager"), "delta": (DELTA, "on_wait"), "odd mamba": (ODD_MAMBA, "on_wait")}
MORE_LAYERS = {
    "larger mamba with late copies": (small("mamba2", 8, 2, 64), "on_wait"),
    "delta with early copies": (DELTA, "eager"),
    "bfloat16 delta": (BFLOAT16_DELTA, "eager"),
    "bfloat16 mamba": (small("mamba2", 5, 1, 64, dtype=jnp.bfloat16), "eager"),
    "narrow heads": (small("mamba2", 8, 2, 32, conv_kernel=2, tokens=40), "on_wait"),
    "wide heads": (small("mamba2", 2, 2, 128, conv_kernel=5, tokens=128), "on_wait"),
    "one token": (small("gated_delta", 2, 1, 128, tokens=1), "on_wait"),
    "more bands than a tile has rows": (small("gated_delta", 10, 5, 128, tokens=24), "eager"),
}
both_rules = pytest.mark.parametrize(("layer", "copies"), [LAYERS["mamba"], LAYERS["delta"]], ids=["mamba", "delta"])


@pytest.mark.parametrize(
    ("layer", "copies", "seeds"),
    [
        *(pytest.param(*case, [1], id=name) for name, case in LAYERS.items()),
        *(pytest.param(*case, range(2, 10), id=f"{name}, more", marks=FULL) for name, case in LAYERS.items()),
        *(pytest.param(*case, range(6), id=name, marks=FULL) for name, case in MORE_LAYERS.items()),
    ],
)
def test_ragged_batches_with_and_without_drafts_match_the_recurrence(layer, copies, seeds):
    assert tpu.unsupported_reason(one_device(V6E).kernels.device, layer.shape, jnp.dtype(layer.dtype)) is None
    lengths = [length for length in (1, 1, 1, 2, 4, 17, 40, 150) if 2 * length <= layer.tokens + 1]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        with interpreting(copies):
            check(layer, random_batch(rng, layer, lengths, drafts=seed % 2), rng)


@both_rules
def test_spans_at_the_edges_of_tiles_and_slots_that_are_used_again(layer, copies):
    batch = [
        Span(0, 1, None, 0),
        Span(16, 2, 30, 1, committed=0),
        Span(3, 117, 2, 2),
        Span(16, 16, 30, 3, committed=5),  # Its drafts go on into the next tile.
        *(Span(5, 1, block, block) for block in range(4, 10)),
        Span(0, 114, None, 10),  # It ends with its tile, and takes a slot that another state has left.
        Span(0, 3, None, 11, committed=1),
        Span(16, 17, 30, 12),
    ]
    with interpreting(copies):
        check(layer, batch, np.random.default_rng(0))


@both_rules
def test_a_rank_with_no_tokens_writes_nothing(layer, copies):
    with interpreting(copies):
        check(layer, [], np.random.default_rng(0))


@both_rules
@pytest.mark.parametrize("poisoned", [0, pytest.param(1, marks=FULL)])
def test_nan_in_a_sequence_reaches_no_other(layer, copies, poisoned):
    with interpreting(copies):
        recurrence.check_nan_stays_in_its_sequence(layer, [1, 1, 70, 20, 2, 100, 1], poisoned)


@pytest.mark.parametrize(
    ("layer", "copies"),
    [LAYERS["delta"], pytest.param(*MORE_LAYERS["bfloat16 delta"], marks=FULL)],
    ids=["float32", "bfloat16"],
)
@pytest.mark.parametrize("hard_case", [recurrence.check_repeated_key, recurrence.check_slow_decay_after_a_fast_one])
def test_the_delta_rule_stays_precise(hard_case, layer, copies):
    with interpreting(copies):
        hard_case(layer)


def test_a_chunk_of_nearly_equal_keys_is_solved_precisely_by_matmuls_in_bfloat16():
    """The inverse alone is off by 2% here."""
    rng = np.random.default_rng(0)
    keys = rng.normal(size=128) + 0.2 * rng.normal(size=(128, 128))
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    overlaps, values = 0.99 * keys @ keys.T, rng.normal(size=(128, 128))
    wanted = np.linalg.solve(np.eye(128) + np.tril(overlaps, -1), values)
    found = jax.jit(tpu_rules._solve_unit_lower, static_argnums=2)(overlaps, values, BF16)
    assert (np.linalg.norm(found - wanted, axis=1) < 1e-3 * np.linalg.norm(wanted, axis=1)).all()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The recurrent layer of each family that has one."""
    specs = {}
    for name, family in MODELS.items():
        if RECURRENCE in family.kernels:
            model = from_folder(family.write(tmp_path_factory.mktemp("config")), language_model_only=True)
            (specs[name],) = (cache.spec for cache in model.caches if isinstance(cache.spec, StateCacheSpec))
    return specs


def test_every_published_shape_gets_the_kernel_and_the_memory_check_knows_its_size(published):
    assert {spec.rule for spec in published.values()} == {"mamba2", "gated_delta"}
    for spec in published.values():
        for tp_size in TP_SIZES:
            shape = spec.shape(tp_size)
            for generation in V5E, V6E, V7X:
                assert one_device(generation).kernels.recurrent(shape, BF16).description == RECURRENCE
            pools = list(zip(tpu.cache_shapes(1, shape), (BF16, F32), strict=True))
            unpadded = sum(math.prod(pool) * dtype.itemsize for pool, dtype in pools)
            assert unpadded == sum(padded_bytes(*pool) for pool in pools) == spec.entry_bytes(tp_size, 2, "tpu")


def test_the_memory_check_covers_a_state_size_that_is_left_to_xla():
    spec = StateCacheSpec("mamba2", Even(256), Even(8), key_dim=256, value_dim=64, conv_kernel=4)  # Nemotron-H 56B
    history, matrices = xla.cache_shapes(1, spec.shape(1))
    assert spec.entry_bytes(1, 2, "tpu") >= 2 * math.prod(history) + 4 * math.prod(matrices)


def assert_fits(generation, shape, dtype, tokens):
    mesh = one_device(generation)
    (call,) = lower_and_check(mesh, kernels.recurrence(mesh, shape, dtype, tokens)).calls
    # The kernel's own sum decides which shapes it accepts.
    assert call.vmem_bytes + tpu.SPILL_BYTES <= tpu._vmem_bytes(Bands(shape), dtype, call.vmem_limit) <= call.vmem_limit


@pytest.mark.parametrize(
    ("name", "tp_size", "generation", "tokens"),
    [("nemotron_h with latent experts", 1, V7X, 2048), ("granitemoehybrid", 16, V6E, 1)],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_largest_and_the_least_aligned_shapes_lower_within_vector_memory(
    name, tp_size, generation, tokens, published
):
    assert_fits(generation, published[name].shape(tp_size), BF16, tokens)


@FULL
@pytest.mark.parametrize("generation", GENERATIONS.values(), ids=GENERATIONS)
def test_every_published_shape_lowers_within_vector_memory(generation, published):
    device = one_device(generation).kernels.device
    shapes = dict.fromkeys(spec.shape(tp_size) for spec in published.values() for tp_size in TP_SIZES)
    for shape in shapes:
        for dtype, tokens in (BF16, 2048), (BF16, 4), (F32, 200):
            if tpu.unsupported_reason(device, shape, dtype) is None:  # The test above says for which it must be.
                assert_fits(generation, shape, dtype, tokens)


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        (MAMBA.shape, F16, "not float16"),
        (dataclasses.replace(MAMBA.shape, key_dim=256), BF16, "state size of 128, not 256"),
        (dataclasses.replace(MAMBA.shape, value_dim=80), BF16, "32 or 64 or 128, not 80"),
        (dataclasses.replace(DELTA.shape, value_dim=64), BF16, "head_dim of 128, not 64"),
        (dataclasses.replace(MAMBA.shape, heads=6), BF16, "in each group of heads, not 192"),
        (dataclasses.replace(MAMBA.shape, heads=256), BF16, "128 heads a device, not 256"),
        (dataclasses.replace(MAMBA.shape, heads=128), BF16, "MiB of vector memory, and it has 14"),
    ],
)
def test_other_shapes_are_left_to_xla_with_the_reason(shape, dtype, reason):
    description = one_device(V4).kernels.recurrent(shape, dtype).description
    assert description.startswith("recurrence: XLA") and reason in description

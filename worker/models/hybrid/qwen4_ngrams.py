"""Qwen4's per-layer embedding (PLE): the last few tokens are hashed into a very large table, whose rows gate into the
residual streams.

Here an id is a few bytes, since they are exact in any dtype that stages exchange or a cache holds.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from transformers import PreTrainedConfig

from podserve.config.errors import SetupError
from podserve.config.quantization import FP8
from podserve.worker.distributed import collectives
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.caches import ConvCacheSpec, cache
from podserve.worker.layers.linear import ReplicatedLinear
from podserve.worker.layers.norm import GroupedRMSNorm
from podserve.worker.layers.recurrent import RecurrentLayer
from podserve.worker.layers.weights import weight

ID_BYTES = 3
DIGIT_BITS = 4  # The hash has 64 bits, and devices have 32. A digit times an id or a table's size must fit those.
# Checkpoints store the hash's constants, which follow from config.json.
HASH_TENSORS = ("*.ple_embedding.layer_multipliers", "*.ple_embedding.ngram_heads_*")


def table_dtype(config: Mapping[str, Any]) -> str | None:
    """The table may be in FP8, with one scale. Qwen, NVIDIA and others each say so in a way of their own."""
    quantization = config.get("quantization_config") or {}
    algorithms = dict.fromkeys(quantization.get("modules_to_convert") or (), "FP8")
    algorithms |= {name: own["quant_algo"] for name, own in (quantization.get("quantized_layers") or {}).items()}
    of_tables = {algorithm for name, algorithm in algorithms.items() if name.endswith("ngram_embedding")}
    if others := of_tables - {"FP8"}:
        raise SetupError(f"A table of n-grams in {min(others)} is not supported. Use a copy that has it in FP8.")
    return FP8 if of_tables else config.get("ple_embedding_dtype")


def to_bytes(ids: Int[Array, " tokens"]) -> Int[Array, "tokens bytes"]:
    return (ids[:, None] >> 8 * jnp.arange(ID_BYTES)) & 255


def from_bytes(id_bytes: Array) -> Int[Array, "..."]:
    return (id_bytes.astype(jnp.int32) << 8 * jnp.arange(ID_BYTES)).sum(axis=-1)


def hash_multipliers(config: PreTrainedConfig, number: int) -> list[int]:
    """An odd one for each place in an n-gram, drawn by SplitMix64. An id times any of them fits 63 bits."""
    seed, choices = config.seed + 10007 * number, max((2**63 - 1) // config.vocab_size // 2, 1)
    multipliers = []
    for place in range(config.ngram_size):
        drawn = (seed + (place + 2) * 0x9E3779B97F4A7C15) % 2**64  # The generator's first draw is not used.
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            drawn = (drawn ^ drawn >> shift) * factor % 2**64
        multipliers.append(drawn % choices * 2 + 1)
    return multipliers


def primes_from(least: int) -> Iterator[int]:
    for candidate in itertools.count(max(least, 2)):
        if all(candidate % divisor for divisor in range(2, math.isqrt(candidate) + 1)):
            yield candidate


def hash_ngrams(
    ids: Int[Array, "tokens n"], multipliers: Sequence[int], sizes: np.ndarray
) -> Int[Array, "tokens heads"]:
    """The XOR of each id times its multiplier, modulo each of `sizes`, by long multiplication and division."""
    ids, base = ids.astype(jnp.uint32), 2**DIGIT_BITS
    carries, digits = jnp.zeros_like(ids), []
    for shift in range(0, 64, DIGIT_BITS):
        products = ids * np.array([(factor >> shift) % base for factor in multipliers], np.uint32) + carries
        carries = products // base
        digits.append(jnp.bitwise_xor.reduce(products % base, axis=1, keepdims=True))
    remainders = jnp.zeros((len(ids), len(sizes)), jnp.uint32)
    for digit in reversed(digits):
        remainders = (remainders * base + digit) % sizes.astype(np.uint32)
    return remainders.astype(jnp.int32)


class Qwen4NGramEmbedding(RecurrentLayer):
    """Each length of n-gram has some heads, and each head a prime number of the table's rows."""

    def __init__(self, config: PreTrainedConfig, number: int) -> None:
        """`number` counts the layers before this one that have such a table."""
        self.ngram_size, self.eos_token_id = config.ngram_size, config.eos_token_id
        self.multipliers = tuple(hash_multipliers(config, number))
        num_heads = (config.ngram_size - 1) * config.heads_per_ngram
        primes = primes_from(config.ngram_vocab_size_base)
        self.head_sizes = tuple(itertools.islice(primes, number * num_heads, (number + 1) * num_heads))
        rows = sum(self.head_sizes) + -sum(self.head_sizes) % config.make_ngram_vocab_size_divisible_by
        if max(self.head_sizes) >= 2 ** (32 - DIGIT_BITS) or rows >= 2**31 or config.vocab_size > 256**ID_BYTES:
            raise SetupError("ngram_vocab_size_base or vocab_size in config.json is larger than is supported.")
        parts = config.split_ngram_parts
        if rows % parts:
            raise SetupError(
                f"config.json has {rows} rows of n-grams, which split_ngram_parts {parts} does not divide."
            )
        is_fp8 = config.ple_embedding_dtype == FP8
        width, dtype = config.ple_embed_dim // num_heads, FP8 if is_fp8 else jnp.bfloat16
        self.ngram_embedding = weight(("vocab", None, None), rows // parts, width, stack=parts, dtype=dtype)
        self.ngram_scale = weight((None,), 1, dtype=jnp.float32) if is_fp8 else None
        self.cache = cache(ConvCacheSpec(config.ngram_size, config.ngram_size * ID_BYTES))

    def __call__(self, token_bytes: Float[Array, "tokens bytes"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        ids = self._last_ids(token_bytes, batch)
        rows = []
        for length, sizes in enumerate(np.split(np.array(self.head_sizes), self.ngram_size - 1), start=2):
            rows.append(hash_ngrams(ids[:, :length], self.multipliers[:length], sizes))
        found = self.own_rows(jnp.concatenate(rows, axis=1) + np.cumsum([0, *self.head_sizes[:-1]]))
        return collectives.all_reduce(found.reshape(len(ids), -1).astype(token_bytes.dtype))

    def own_rows(self, rows: Int[Array, "tokens heads"]) -> Float[Array, "tokens heads width"]:
        """These rows of the table, with zeros for those that other TP ranks have."""
        table = self.ngram_embedding[...]
        part, row = jnp.divmod(rows, table.shape[1])
        found = table.at[collectives.local_indices(part, len(table)), row].get(mode="fill", fill_value=0)
        return found if self.ngram_scale is None else found.astype(jnp.float32) * self.ngram_scale[...]

    def recur(self, inputs: Sequence[Array], states: Any, kernel: Any, metadata: Any) -> tuple[Array, Any]:
        """A convolution whose channels each have one tap of 1 delays them."""
        taps = jnp.eye(self.ngram_size)[::-1].repeat(ID_BYTES, axis=0)
        return kernel.causal_conv1d(*inputs, taps, None, states, metadata)

    def _last_ids(self, token_bytes: Float[Array, "tokens bytes"], batch: ForwardBatch) -> Int[Array, "tokens n"]:
        """Each token's id, and then those before it. End tokens stand for those before an end or the start."""
        # The state starts as zeros, which the XOR turns into end tokens.
        relative = to_bytes(from_bytes(token_bytes) ^ self.eos_token_id).astype(token_bytes.dtype)
        delayed = self.advance([jnp.tile(relative, self.ngram_size)], batch).astype(relative.dtype)
        delayed = from_bytes(delayed.reshape(len(delayed), self.ngram_size, ID_BYTES))
        is_cut_off = jnp.cumsum((delayed == 0).at[:, 0].set(False), axis=1) > 0
        return jnp.where(is_cut_off, 0, delayed) ^ self.eos_token_id


class Qwen4DilatedConv1d(RecurrentLayer):
    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        self.dilation = dilation
        self.weight = weight((None, None), channels, kernel_size)
        self.cache = cache(ConvCacheSpec((kernel_size - 1) * dilation + 1, channels))

    def __call__(self, x: Float[Array, "tokens channels"], batch: ForwardBatch) -> Float[Array, "tokens channels"]:
        return jax.nn.silu(self.advance([x], batch).astype(x.dtype))

    def recur(self, inputs: Sequence[Array], states: Any, kernel: Any, metadata: Any) -> tuple[Array, Any]:
        spec = self.cache.spec
        taps = jnp.zeros((spec.channels, spec.conv_kernel)).at[:, :: self.dilation].set(self.weight[...])
        return kernel.causal_conv1d(*inputs, taps, None, states, metadata)


class Qwen4PLELayer(nnx.Module):
    def __init__(self, config: PreTrainedConfig, number: int) -> None:
        def norm() -> GroupedRMSNorm:
            return GroupedRMSNorm(config.hc_count, config.hidden_size, config.rms_norm_eps)

        width = config.hc_count * config.hidden_size
        self.ple_embedding = Qwen4NGramEmbedding(config, number)
        self.key_proj = ReplicatedLinear(config.ple_embed_dim, width)
        self.value_proj = ReplicatedLinear(config.ple_embed_dim, config.hidden_size)
        self.norm_key, self.norm_query, self.norm_conv = norm(), norm(), norm()
        self.conv1d = Qwen4DilatedConv1d(width, config.ple_conv_kernel_size, dilation=config.ngram_size)

    @jax.named_scope("n-grams")
    def __call__(
        self, streams: Float[Array, "tokens streams embed"], token_bytes: Array, batch: ForwardBatch
    ) -> Float[Array, "tokens streams embed"]:
        embeddings = self.ple_embedding(token_bytes, batch).astype(streams.dtype)
        keys = self.norm_key(self.key_proj(embeddings).reshape(streams.shape))
        agreement = (keys.astype(jnp.float32) * self.norm_query(streams)).sum(axis=-1, keepdims=True)
        agreement *= streams.shape[-1] ** -0.5
        gates = jax.nn.sigmoid(jnp.sign(agreement) * jnp.sqrt(jnp.maximum(abs(agreement), 1e-6)))
        values = (gates * self.value_proj(embeddings)[:, None]).astype(streams.dtype)
        return values + self.conv1d(self.norm_conv(values).reshape(len(values), -1), batch).reshape(values.shape)

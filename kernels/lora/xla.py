"""LoRA in plain XLA, for every platform.

A loop visits each pair of a tile of tokens and a slot that the tile uses, so its cost follows the step, however many
slots there are. A GPU would wait for the host in such a loop. There, all tokens meet as many slots as a step of their
number can use, in one masked product.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.lora.base import Factors, LoraMatrix, LoraShape, true_first, used_slots

TILE_TOKENS = 256


class Metadata(NamedTuple):
    slot_of_token: Int[Array, " tokens"]
    slots: Int[Array, " most_used"]  # those of the whole step, and then -1
    visits: Int[Array, " most_visits"]  # tile * number of slots + slot
    num_visits: Int[Array, ""]


def unsupported_reason(device: Device, shape: LoraShape, dtype: jnp.dtype) -> str | None:
    return None


def build_metadata(slot_of_token: Int[Array, " tokens"], num_slots: int) -> Metadata:
    tokens = len(slot_of_token)
    in_tile = used_slots(slot_of_token.reshape(-1, _tile_tokens(tokens)), num_slots)
    in_step, most_used = in_tile.any(axis=0), min(tokens, num_slots)
    slots = jnp.where(jnp.arange(most_used) < in_step.sum(), true_first(in_step, most_used), -1)
    visits = true_first(in_tile.ravel(), min(tokens, in_tile.size))
    return Metadata(slot_of_token, slots, visits, in_tile.sum())


def add_adapters(
    y: Float[Array, "tokens outputs"],
    x: Float[Array, "tokens inputs"],
    weight: LoraMatrix,
    act_fn: Callable[[Array], Array] | None = None,
) -> Array:
    y = _add_adapters(y, x, weight.factors, weight.index, weight.metadata, weight.shape)
    if not act_fn:
        return y
    gate, up = jnp.split(y, 2, axis=-1)
    return act_fn(gate) * up


@functools.partial(jax.jit, static_argnames="shape")  # It is traced once for a shape, and not for each layer.
def _add_adapters(y: Array, x: Array, factors: Factors, index: Array, metadata: Metadata, shape: LoraShape) -> Array:
    on_gpu, elsewhere = functools.partial(add_at_once, shape=shape), functools.partial(add_in_loop, shape=shape)
    return lax.platform_dependent(y, x, factors, index, metadata, cuda=on_gpu, default=elsewhere)


def add_at_once(y: Array, x: Array, factors: Factors, index: Array, metadata: Metadata, shape: LoraShape) -> Array:
    read = jnp.where(metadata.slots < 0, jnp.maximum(metadata.slots[0], 0), metadata.slots)  # Spare ones repeat one.
    lora_a, lora_b = (factor[read, index[0]] for factor in factors)
    is_own = (metadata.slot_of_token[:, None] == metadata.slots) & (metadata.slots >= 0)
    return _add_product(y, x, lora_a, lora_b, is_own, shape)


def add_in_loop(y: Array, x: Array, factors: Factors, index: Array, metadata: Metadata, shape: LoraShape) -> Array:
    tile_tokens = _tile_tokens(len(x))

    def visit(number: Array, y: Array) -> Array:
        tile, slot = jnp.divmod(metadata.visits[number], len(factors.lora_a))

        def of_tile(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, tile * tile_tokens, tile_tokens)

        lora_a, lora_b = (factor[slot, index[0]][None] for factor in factors)
        is_own = of_tile(metadata.slot_of_token)[:, None] == slot
        added = _add_product(of_tile(y), of_tile(x), lora_a, lora_b, is_own, shape)
        return lax.dynamic_update_slice_in_dim(y, added, tile * tile_tokens, axis=0)

    return lax.fori_loop(0, metadata.num_visits, visit, y)


def _add_product(
    y: Float[Array, "tokens outputs"],
    x: Float[Array, "tokens inputs"],
    lora_a: Float[Array, "slots parts rank inputs"],
    lora_b: Float[Array, "slots rank outputs"],
    is_own: Array,
    shape: LoraShape,
) -> Array:
    shrunk = jnp.einsum("ti,spri->tspr", x, lora_a.astype(x.dtype))
    shrunk = jnp.where(is_own[:, :, None, None], shrunk, 0)
    of_parts = jnp.split(lora_b.astype(x.dtype), list(itertools.accumulate(shape.outputs[:-1])), axis=-1)
    expanded = [
        jnp.einsum("tsr,sro->to", shrunk[:, :, part], of_part, preferred_element_type=y.dtype)
        for part, of_part in enumerate(of_parts)
    ]
    return y + jnp.concatenate(expanded, axis=1)


def _tile_tokens(tokens: int) -> int:
    return tokens if tokens <= TILE_TOKENS else math.gcd(tokens, TILE_TOKENS)

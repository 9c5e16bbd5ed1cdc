"""The work of a step's LoRA kernels on Hopper. A *visit* is a tile of tokens and one of the slots that it uses."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from podserve.kernels.hopper import WGMMA_ROWS
from podserve.kernels.lora.base import true_first, used_slots

TILE_TOKENS = WGMMA_ROWS


class Metadata(NamedTuple):
    slot_of_token: Int[Array, " whole_tiles"]
    slots: Int[Array, "tiles most_slots"]  # those that each tile uses
    num_slots: Int[Array, " tiles"]
    visits: Int[Array, " most_visits"]  # the same in one list, as tile * number of slots + slot
    num_visits: Int[Array, " 1"]


def build_metadata(slot_of_token: Int[Array, " tokens"], num_slots: int) -> Metadata:
    tokens = len(slot_of_token)
    padded = jnp.pad(slot_of_token, (0, -tokens % TILE_TOKENS), constant_values=-1)
    is_used = used_slots(padded.reshape(-1, TILE_TOKENS), num_slots)
    slots = true_first(is_used, min(tokens, TILE_TOKENS, num_slots))
    counts = is_used.sum(axis=1)
    return Metadata(padded, slots, counts, true_first(is_used.ravel(), slots.size), counts.sum()[None])

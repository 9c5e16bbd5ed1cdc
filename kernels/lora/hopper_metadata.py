"""The work of a step's LoRA kernels on Hopper. A *visit* is a tile of tokens and one of the slots that it uses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from podserve.kernels.hopper import WGMMA_ROWS, Ref
from podserve.kernels.lora.base import true_first, used_slots

TILE_TOKENS = WGMMA_ROWS


class Metadata(NamedTuple):
    """Each list begins with its length, so that one read from memory brings both."""

    slot_of_token: Int[Array, " whole_tiles"]
    slots: Any  # [tiles, 1 + most slots]: those that each tile uses
    visits: Int[Array, " 1+most_visits"]  # the same in one list, as tile * number of slots + slot

    @property
    def tiles(self) -> int:
        return self.slots.shape[0]

    @property
    def most_slots(self) -> int:
        return self.slots.shape[1] - 1


def build_metadata(slot_of_token: Int[Array, " tokens"], num_slots: int) -> Metadata:
    tokens = len(slot_of_token)
    padded = jnp.pad(slot_of_token, (0, -tokens % TILE_TOKENS), constant_values=-1)
    is_used = used_slots(padded.reshape(-1, TILE_TOKENS), num_slots)
    most_slots = min(tokens, TILE_TOKENS, num_slots)
    return Metadata(padded, _listed(is_used, most_slots), _listed(is_used.ravel(), len(is_used) * most_slots))


def slots_from(listed: Ref, first: Array, count: int) -> list[Array]:
    """In a kernel: so many entries of a tile's list, which is not empty. Past its end, they repeat the last."""
    return [listed[jnp.minimum(first + offset + 1, listed[0])] for offset in range(count)]


def _listed(mask: Array, size: int) -> Array:
    return jnp.concatenate([mask.sum(axis=-1, keepdims=True), true_first(mask, size)], axis=-1)

"""One tile of tokens times a bfloat16 matrix and its adapters' A, in one launch on NVIDIA Hopper.

Alone, the product with A is all latency. Here the A of the used slots are just more strips of the matrix, and cost only
their bytes. Thread blocks split the inputs until they fill the chip, and the next kernel sums the splits.
"""

import functools
import math
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from podserve.kernels.hopper import MULTIPROCESSORS, WGMMA, Ref, launch, swizzled_smem
from podserve.kernels.hopper_gather import Rows
from podserve.kernels.lora.base import LoraShape
from podserve.kernels.lora.hopper_metadata import TILE_TOKENS, Metadata, slots_from
from podserve.kernels.lora.hopper_ring import Ring, chunk_size
from podserve.kernels.ragged import round_up

STRIP = 256  # rows. Each strip reads all tokens again, and narrower ones would exhaust the L2 cache's bandwidth.
MOST_SLOTS_IN_STRIP = 8  # Each takes a copy for every chunk.
FUSED_SPLITS = 8
FUSED_RING_BYTES = 160 * 1024


class Strips(NamedTuple):
    of_base: int
    of_adapters: int
    slots_in_each: int


def can_fuse(tokens: int, shape: LoraShape, metadata: Metadata) -> bool:
    if tokens > TILE_TOKENS or sum(shape.outputs) % STRIP or shape.rank * len(shape.outputs) > STRIP:
        return False
    strips = _count_strips(shape, metadata)
    return strips.of_base + strips.of_adapters <= MULTIPROCESSORS  # A second wave would leave most of the chip idle.


@functools.partial(jax.jit, static_argnames=("shape", "is_gated", "interpret"))
def multiply_and_shrink(
    x: Float[Array, "tokens inputs"],
    base: Float[Array, "outputs inputs"],
    lora_a: Float[Array, "slots matrices parts rank inputs"],
    index: Int[Array, " 1"],
    metadata: Metadata,
    shape: LoraShape,
    is_gated: bool,
    interpret: bool,
) -> tuple[Float[Array, "splits padded_tokens outputs"], Float[Array, "splits tokens ranks"]]:
    """The splits of both are still to be summed. Tokens without an adapter get anything in the second."""
    lora_a = lora_a.reshape(*lora_a.shape[:2], -1, shape.inputs)
    strips, ranks, height = _count_strips(shape, metadata), lora_a.shape[2], round_up(len(x), 8)
    all_strips = strips.of_base + strips.of_adapters
    most_splits = FUSED_SPLITS // (2 if is_gated else 1)  # The next kernel holds all that it sums in registers.
    splits = min(MULTIPROCESSORS // all_strips, most_splits, shape.inputs // chunk_size(shape.inputs))
    ring = Ring(shape.inputs, splits, STRIP, FUSED_RING_BYTES, interpret)

    def run(x: Ref, base: Ref, lora_a: Ref, index: Ref, metadata: Metadata, *rest: Ref) -> None:
        y, shrunk, buffers, base_arrived, adapters_arrived, staged = rest
        strip, split = lax.axis_index("strip"), lax.axis_index("split")

        @pl.when(strip >= strips.of_adapters)  # The adapters' come first, since they start with a wait for the slots.
        def _() -> None:
            outputs = pl.ds(pl.multiple_of((strip - strips.of_adapters) * STRIP, STRIP), STRIP)
            product = ring.multiply(x, 0, [base.at[outputs]], split, buffers, base_arrived)
            staged[...] = product.astype(staged.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged.at[:height], y.at[split, :, outputs])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        @pl.when(strip < strips.of_adapters)
        def _() -> None:
            matrix, slots = index[0], metadata.slots.at[0]

            @pl.when(strip * strips.slots_in_each < slots[0])
            def _() -> None:
                own_slots = slots_from(slots, strip * strips.slots_in_each, strips.slots_in_each)
                rows = Rows(TILE_TOKENS, WGMMA, interpret)
                slot_of_row = rows.gather(metadata.slot_of_token, rows.numbers())
                matrices = [lora_a.at[slot, matrix] for slot in own_slots]
                product = ring.multiply(x, 0, matrices, split, buffers, adapters_arrived).astype(shrunk.dtype)
                for place, slot in enumerate(own_slots):
                    own = product[:, place * ranks : (place + 1) * ranks]
                    rows.scatter(shrunk, [split, rows.numbers()], own, slot_of_row == slot)

    out_types = [jax.ShapeDtypeStruct((splits, *size), x.dtype) for size in ((height, len(base)), (len(x), ranks))]
    staged = swizzled_smem((TILE_TOKENS, STRIP), x.dtype)
    scratch = [ring.buffers(), ring.barriers(1), ring.barriers(strips.slots_in_each), staged]
    kernel = launch(run, "lora_fused", {"strip": all_strips, "split": splits}, out_types, interpret, scratch)
    y, shrunk = kernel(x, base, lora_a, index, metadata)
    return y, shrunk


def _count_strips(shape: LoraShape, metadata: Metadata) -> Strips:
    slots_in_each = min(STRIP // (shape.rank * len(shape.outputs)), MOST_SLOTS_IN_STRIP, metadata.most_slots)
    return Strips(sum(shape.outputs) // STRIP, math.ceil(metadata.most_slots / slots_in_each), slots_in_each)

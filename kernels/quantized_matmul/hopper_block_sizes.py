"""How the quantized matmul for NVIDIA Hopper divides a product among thread blocks."""

import itertools
import math
from typing import NamedTuple

from jax.experimental import pallas as pl

from podserve.kernels.hopper import MULTIPROCESSORS
from podserve.kernels.quantized_matmul.base import QuantizedShape
from podserve.kernels.quantized_matmul.hopper_operands import ALIGNMENT, PIECE, largest_divisor
from podserve.kernels.ragged import round_up

SMEM_BYTES = 220 * 1024
STEP_BYTES = 128  # of a row of activations: the width of swizzled shared memory


class BlockSizes(NamedTuple):
    height: int  # rows of a tile
    consumers: int  # warpgroups, each of which multiplies a strip of 64 outputs
    steps: int  # of inputs in a buffer
    ring: int  # buffers
    splits: int  # thread blocks that divide the inputs


def multiplies_in_8_bits(qshape: QuantizedShape) -> bool:
    """If not, the tensor cores take both operands in bfloat16."""
    return qshape.weights == qshape.activations and qshape.group_size % 128 == 0 and not qshape.asymmetric


def inputs_per_step(qshape: QuantizedShape) -> int:
    return STEP_BYTES if multiplies_in_8_bits(qshape) else STEP_BYTES // 2


def _complete(qshape: QuantizedShape, rows: int, consumers: int, max_splits: int, max_ring: int) -> BlockSizes:
    """The other sizes, for tiles that hold so many rows."""
    height = round_up(rows, 8 if rows <= 24 else 16)  # These are the widths of a wgmma of integers.
    step = inputs_per_step(qshape)
    scale_bytes = (24 if qshape.asymmetric else 16) if qshape.groups > 1 else 0  # at most, for an output and a step
    step_bytes = height * STEP_BYTES + consumers * PIECE * (step * qshape.bits // 8 + scale_bytes)

    def suits(steps: int) -> bool:
        depth = steps * step
        keeps_groups_whole = depth % qshape.group_size == 0 or qshape.group_size % depth == 0
        return qshape.inputs % depth == 0 and 3 * steps * step_bytes <= SMEM_BYTES and keeps_groups_whole

    steps = next(filter(suits, (2, 3)), 1)
    splits = largest_divisor(qshape.inputs // step // steps, 1 if qshape.experts else min(max_splits, 8))
    return BlockSizes(height, consumers, steps, min(max_ring, SMEM_BYTES // (steps * step_bytes)), splits)


def _fits_in_registers(qshape: QuantizedShape, blocks: BlockSizes) -> bool:
    """With scales for groups, 8-bit products need a second sum."""
    columns = blocks.height * (2.5 if multiplies_in_8_bits(qshape) and qshape.groups > 1 else 1)
    return columns <= 320 and blocks.consumers * (columns + 64) <= 768


def _cycles(qshape: QuantizedShape, blocks: BlockSizes, rows: int, rows_per_expert: int) -> float:
    """A rough fit to an H200. An input costs its products or its bytes, and split sums are written and read."""
    height, consumers, _, _, splits = blocks
    step, experts = inputs_per_step(qshape), min(rows, qshape.experts) or 1
    thread_blocks = experts * pl.cdiv(rows_per_expert, height) * (qshape.outputs // PIECE) // consumers * splits
    products = (consumers * height + 64) * 2 / step
    loads = (consumers * PIECE * qshape.bits / 8 + height * STEP_BYTES / step) / 40
    sums = splits * rows * qshape.outputs / 500 if splits > 1 else 0
    return pl.cdiv(thread_blocks, MULTIPROCESSORS) * (qshape.inputs / splits * max(products, loads) + 4000) + sums


def block_sizes(rows: int, qshape: QuantizedShape) -> BlockSizes:
    """A tile is tall enough for all the rows of most experts, since a second would read the matrix again."""
    strips, rows_per_expert = qshape.outputs // PIECE, rows
    if qshape.experts:
        mean = rows / qshape.experts
        rows_per_expert = min(rows, math.ceil(mean + 2 * mean**0.5) + ALIGNMENT - 1)

    # Small thread blocks share a multiprocessor, and hide each other's waits.
    if rows_per_expert <= (32 if qshape.experts else 16):
        if qshape.bits == 8 and not qshape.experts and strips <= 2 * MULTIPROCESSORS:
            consumers = 1
        elif strips % 2 == 0:
            consumers = 2
        else:
            consumers = largest_divisor(strips, 3)
        max_splits = (3 if multiplies_in_8_bits(qshape) else 4) * MULTIPROCESSORS // strips
        return _complete(qshape, rows_per_expert, consumers, max_splits, max_ring=3)

    tile_counts = sorted({pl.cdiv(rows_per_expert, tallest) for tallest in (64, 128, 192, 256)})
    consumer_counts = [count for count in (1, 2, 3, 4) if strips % count == 0]
    candidates = []
    for tiles, consumers, max_splits in itertools.product(tile_counts, consumer_counts, (1, 2, 4, 8)):
        blocks = _complete(qshape, pl.cdiv(rows_per_expert, tiles), consumers, max_splits, max_ring=5)
        if _fits_in_registers(qshape, blocks):
            candidates.append(blocks)
    return min(candidates, key=lambda blocks: _cycles(qshape, blocks, rows, rows_per_expert))

"""The grouped matmul, which multiplies each run of rows by its expert's matrix: the choice of kernel, and their tiles.

A kernel is `matmul(x[rows, inputs], weights[experts, outputs, inputs], sizes[experts])`. Rows are sorted by expert.
Those after `sizes.sum()` are spare, and may hold anything in both `x` and the result.
"""

import importlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

Matmul = Callable[[Array, Array, Array], Array]

GROUPED = (  # a name, a module and a platform; the first that applies is taken
    ("Pallas TPU", "moe.tpu", "tpu"),
    ("Mosaic GPU", "moe.hopper", "gpu"),
    ("XLA reference", "moe.xla", None),
)


def choose_grouped(device: jax.Device, shapes: Collection[tuple[int, int]], dtype: jnp.dtype) -> tuple[Matmul, str]:
    """The fastest kernel for all these (outputs, inputs), and a line that names it and says why no faster one is."""
    passed_over = ""
    for name, module, platform in GROUPED:
        if platform not in (None, device.platform):
            continue
        kernel = importlib.import_module(f"podserve.kernels.{module}")
        reasons = (kernel.obstacle(device, outputs, inputs, jnp.dtype(dtype)) for outputs, inputs in shapes)
        if reason := next(filter(None, reasons), None):
            passed_over += f" (not {name}: {reason})"
        else:
            return kernel.matmul, f"experts: {name}{passed_over}"
    raise LookupError(f"No grouped matmul applies{passed_over}.")


class Tiles(NamedTuple):
    """Each tile is some rows and one expert. Those that do not exist come last, and hold zeros."""

    expert: Int[Array, " tiles"]
    first: Int[Array, " tiles"]
    # The rows of the tile that are its expert's.
    start: Int[Array, " tiles"]
    end: Int[Array, " tiles"]


def cut(sizes: Int[Array, " experts"], rows: int, height: int, alignment: int) -> Tiles:
    """Cover each expert's rows with tiles that begin at multiples of `alignment`."""
    expert = jnp.arange(len(sizes))

    def running(counts: Array) -> Array:
        # Masked sums fuse with their neighbours. A cumsum or a gather would each be more kernels to launch.
        return jnp.where(expert < expert[:, None], counts, 0).sum(axis=1)

    start = running(sizes)
    first, end = start - start % alignment, start + sizes
    count = jnp.where(sizes > 0, (end - first + height - 1) // height, 0)
    most = min(rows, (rows + min(rows, len(sizes)) * (alignment + height - 2)) // height)
    index = jnp.arange(most)[:, None] - running(count)
    first += index * height
    fields = expert, first, jnp.maximum(start, first), jnp.minimum(end, first + height)
    return Tiles(*(jnp.where((index >= 0) & (index < count), field, 0).sum(axis=1) for field in fields))

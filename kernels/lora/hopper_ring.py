"""In a kernel for NVIDIA Hopper: a tile of tokens times some rows of matrices, over one split of the inputs.

Both stream through a ring in shared memory, a chunk of inputs at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from podserve.kernels.hopper import Ref, swizzled_smem
from podserve.kernels.lora.hopper_metadata import TILE_TOKENS

MOST_CHUNK = 64
RING_TYPE = jnp.dtype(jnp.bfloat16)


@dataclass(frozen=True)
class Ring:
    inputs: int
    splits: int
    rows: int  # of the matrices, in each stage
    bytes: int
    interpret: bool

    @property
    def chunk(self) -> int:
        return chunk_size(self.inputs)

    @property
    def stages(self) -> int:
        stage_bytes = (TILE_TOKENS + self.rows) * MOST_CHUNK * RING_TYPE.itemsize
        return min(pl.cdiv(self.inputs // self.chunk, self.splits), self.bytes // stage_bytes)

    def buffers(self) -> tuple[Any, Any]:
        """Those of the tokens, and of the matrices."""
        shape = self.stages, TILE_TOKENS, self.chunk
        x_ring = swizzled_smem(shape, RING_TYPE, self.chunk)
        if not self.interpret:  # A copy needs this view without tiles of 8 rows to take any number of tokens.
            swizzle = plgpu.SwizzleTransform(self.chunk * RING_TYPE.itemsize)  # type: ignore[abstract]
            x_ring = plgpu.RefUnion(plgpu.SMEM(shape, RING_TYPE, transforms=(swizzle,)), x_ring)
        return x_ring, swizzled_smem((self.stages, self.rows, self.chunk), RING_TYPE, self.chunk)

    def barriers(self, matrices: int) -> Any:
        return plgpu.Barrier(num_arrivals=1 + matrices, num_barriers=self.stages)

    def multiply(
        self, x: Ref, tile: Array | int, matrices: Sequence[Ref], split: Array, buffers: tuple[Ref, Ref], arrived: Ref
    ) -> Float[Array, "tile rows"]:
        """The matrices are of one height, and their products lie side by side. Rows past the step hold anything."""
        x_views, matrix_ring = buffers
        x_rows, x_ring = (x_views, x_views) if self.interpret else x_views
        chunk, chunks, stages = self.chunk, self.inputs // self.chunk, self.stages
        tokens, height = min(x.shape[0], TILE_TOKENS), matrices[0].shape[0]
        rows = height * len(matrices)
        first = lax.div(split * chunks, self.splits)
        count = lax.div((split + 1) * chunks, self.splits) - first

        def fetch(number: Array) -> None:
            stage, columns = lax.rem(number, stages), pl.ds(pl.multiple_of((first + number) * chunk, chunk), chunk)
            for place, matrix in enumerate(matrices):
                target = matrix_ring.at[stage, pl.ds(place * height, height)]
                plgpu.copy_gmem_to_smem(matrix.at[:, columns], target, arrived.at[stage])
            source = x.at[pl.ds(tile * TILE_TOKENS, tokens), columns]
            plgpu.copy_gmem_to_smem(source, x_rows.at[stage, :tokens], arrived.at[stage])

        def accumulate(accumulator: Ref) -> Array:
            @pl.loop(0, count)
            def _(number: Array) -> None:
                stage = lax.rem(number, stages)
                plgpu.barrier_wait(arrived.at[stage])
                plgpu.wgmma(accumulator, x_ring.at[stage], matrix_ring.at[stage, :rows].transpose((1, 0)))
                # One product stays in flight while the stage before it is refilled. A ring of one stage has one chunk.
                plgpu.wgmma_wait(1)
                if stages > 1:
                    pl.when((number > 0) & (number - 1 + stages < count))(lambda: fetch(number - 1 + stages))

            return accumulator[...]

        pl.loop(0, jnp.minimum(count, stages))(fetch)
        return pl.run_scoped(accumulate, plgpu.ACC((TILE_TOKENS, rows), jnp.float32))


def chunk_size(inputs: int) -> int:
    return math.gcd(inputs, MOST_CHUNK)

"""The product of one token and a bfloat16 matrix on Hopper, with the norm before it and the gate or sums after it.

A thread block reads one or two rows straight into registers, so that many blocks fit in a multiprocessor and keep its
reads in flight. The norm's scale commutes with the product, so a block sums the token's squares beside its rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from podserve.kernels.hopper import Ref, interpreter, per_column

COLUMNS = 1024  # A warpgroup reads so many in one instruction.
VECTOR = 8  # and a thread so many
SHORT_ROW = 2048
# Each thread block repeats the norm. In a wider model, that takes longer than the launches that it saves.
MOST_HIDDEN_SIZE = 4096
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((1, COLUMNS), (256,), (VECTOR,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def supports(outputs: int, inputs: int, hidden_size: int) -> bool:
    """`hidden_size` is that of the norm or of the residual."""
    return hidden_size <= MOST_HIDDEN_SIZE and inputs >= COLUMNS and inputs % VECTOR == 0 and outputs % 2 == 0


@functools.partial(jax.jit, static_argnames=("eps", "gated", "dtype", "interpret"))
def fused_matvec(
    x: Float[Array, "1 inputs"],
    weight: Float[Array, "outputs inputs"],
    *,
    gain: Float[Array, " inputs"] | None = None,
    addends: Sequence[Float[Array, "1 outputs"]] = (),
    eps: float = 0.0,
    gated: bool = False,
    dtype: DTypeLike = jnp.bfloat16,
    interpret: bool = False,
) -> Array:
    """With a `gain`, `x` goes through an RMS norm first. If `gated`, the two halves become `silu(gate) * up`."""
    outputs = len(weight) // (2 if gated else 1)
    # Two rows share the work of a norm, as a gate and its partner do.
    height = 2 if not gated and (gain is not None or weight.shape[1] <= SHORT_ROW) else 1

    def run(x: Ref, weight: Ref, gain: Ref | None, addends: Sequence[Ref], out: Ref) -> None:
        first = lax.axis_index("rows") * height
        rows = [weight.at[pl.ds(first + start, height)] for start in range(0, weight.shape[0], outputs)]
        terms = [load(addend.at[0, pl.ds(first, height)], LAYOUT.reduce(1)) for addend in addends]
        out[0, pl.ds(first, height)] = sum(terms, project(x, rows, gain, eps)).astype(out.dtype)

    out_type = jax.ShapeDtypeStruct((1, outputs), dtype)
    return launch(run, "fused_matvec", {"rows": outputs // height}, out_type, interpret, x, weight, gain, addends)


def project(x: Ref, parts: Sequence[Ref], gain: Ref | None, eps: float) -> Float[Array, " rows"]:
    """In a kernel: the token times some rows, or `silu(gate) * up` if there are two parts.

    All reads come before the first reduction, which they could not pass. The last band ends with the row, and so may
    overlap the one before it.
    """
    inputs = x.shape[1]
    columns = [pl.ds(min(start, inputs - COLUMNS), COLUMNS) for start in range(0, inputs, COLUMNS)]
    bands = [[load(part.at[:, own], LAYOUT) for own in columns] for part in parts]
    token = [load(x.at[0, own], LAYOUT.reduce(0)) for own in columns]
    if overlap := -inputs % COLUMNS:
        column = plgpu.broadcasted_iota(jnp.int32, (COLUMNS,), 0, layout=LAYOUT.reduce(0))
        token[-1] = jnp.where(column >= overlap, token[-1], 0)
    squares = functools.reduce(jnp.add, [piece * piece for piece in token])
    if gain is not None:
        token = [piece * load(gain.at[own], LAYOUT.reduce(0)) for piece, own in zip(token, columns, strict=True)]
    products = [dot(part, token) for part in bands]
    sums = [product.sum(axis=1) for product in products]
    if gain is not None:
        scale = lax.rsqrt(squares.sum() / inputs + eps)
        sums = [sum_ * scale for sum_ in sums]
    return jax.nn.silu(sums[0]) * sums[1] if len(sums) == 2 else sums[0]


def dot(bands: Sequence[Array], pieces: Sequence[Array]) -> Array:
    """The sum of each band times its piece of a token, still to be reduced along its rows."""
    pairs = zip(bands, pieces, strict=True)
    return functools.reduce(jnp.add, [band * per_column(piece, band) for band, piece in pairs])


def load(source: Ref, layout: Any) -> Array:
    return plgpu.load(source, layout=layout, optimized=False).astype(jnp.float32)


def launch(
    body: Callable[..., None], name: str, grid: dict[str, int], out_type: Any, interpret: bool, *operands: Any
) -> Array:
    # Only the reductions share memory, and they have barriers of their own.
    options = plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=1024)
    kernel = plgpu.kernel(
        body,
        out_type=out_type,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=options,
        interpret=interpreter(interpret),
        kernel_name=name,
    )
    # Without a barrier, XLA would wrap the step's last kernel together with the update that takes its output.
    return lax.optimization_barrier(kernel(*operands))

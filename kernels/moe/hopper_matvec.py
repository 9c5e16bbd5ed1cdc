"""One token's narrow SwiGLU experts in bfloat16 on Hopper, in two launches that read them where they lie.

The first is the dense matvec on each chosen expert. In the second, a warp takes one output of all of them, and so also
weighs and sums them. `compilation/fusion.py` finds both by their names, and gives them the norm and the residual.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from podserve.kernels import matmul_hopper
from podserve.kernels.hopper import WARP_THREADS, Ref
from podserve.kernels.hopper_threads import WARPS
from podserve.kernels.matmul_hopper import VECTOR, dot, launch, load, project
from podserve.kernels.moe.base import ExpertsMlp, Routing, swiglu

COLUMNS = WARP_THREADS * VECTOR
MOST_COLUMNS = 6144  # of all chosen experts, in a warp's registers at once
ROW_PER_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((WARPS, COLUMNS), (VECTOR,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def takes_experts(routing: Routing, mlp: ExpertsMlp) -> bool:
    (tokens, top_k), (_, embed, intermediate) = routing.ids.shape, mlp.down.weight.shape
    is_plain = mlp.activate is swiglu and mlp.gate_up.bias is None and mlp.down.bias is None
    is_narrow = top_k * intermediate <= MOST_COLUMNS and intermediate % COLUMNS == 0
    return tokens == 1 and is_plain and is_narrow and matmul_hopper.supports(intermediate, embed, embed)


def chosen_experts(x: Float[Array, "1 embed"], routing: Routing, mlp: ExpertsMlp) -> Float[Array, "1 embed"]:
    return experts_down(experts_gate_up(x, mlp.gate_up.weight, routing.ids), mlp.down.weight, *routing)


@functools.partial(jax.jit, static_argnames=("eps", "interpret"))
def experts_gate_up(
    x: Float[Array, "1 embed"],
    weight: Float[Array, "experts outputs embed"],
    ids: Int[Array, "1 top_k"],
    *,
    gain: Float[Array, " embed"] | None = None,
    eps: float = 0.0,
    interpret: bool = False,
) -> Float[Array, "top_k intermediate"]:
    top_k, intermediate = ids.shape[1], weight.shape[1] // 2

    def run(x: Ref, weight: Ref, ids: Ref, gain: Ref | None, out: Ref) -> None:
        pair, row = lax.axis_index("pair"), lax.axis_index("row")
        expert = ids[0, pair]
        parts = [_rows(weight, expert, row + start, 1) for start in (0, intermediate)]
        out[pair, pl.ds(row, 1)] = project(x, parts, gain, eps).astype(out.dtype)

    grid, out_type = {"pair": top_k, "row": intermediate}, jax.ShapeDtypeStruct((top_k, intermediate), x.dtype)
    return launch(run, "experts_gate_up", grid, out_type, interpret, x, weight, ids, gain)


@functools.partial(jax.jit, static_argnames="interpret")
def experts_down(
    hidden: Float[Array, "top_k intermediate"],
    weight: Float[Array, "experts embed intermediate"],
    ids: Int[Array, "1 top_k"],
    routing_weights: Float[Array, "1 top_k"],
    *,
    addends: Sequence[Float[Array, "1 embed"]] = (),
    interpret: bool = False,
) -> Float[Array, "1 embed"]:
    (top_k, intermediate), embed = hidden.shape, weight.shape[1]
    columns = [pl.ds(start, COLUMNS) for start in range(0, intermediate, COLUMNS)]

    def run(hidden: Ref, weight: Ref, ids: Ref, routing_weights: Ref, addends: Sequence[Ref], out: Ref) -> None:
        first = lax.axis_index("rows") * WARPS
        terms = [load(addend.at[0, pl.ds(first, WARPS)], ROW_PER_WARP.reduce(1)) for addend in addends]
        experts = [ids[0, pair] for pair in range(top_k)]
        matrices = [_rows(weight, expert, first, WARPS) for expert in experts]
        bands = [[load(matrix.at[:, own], ROW_PER_WARP) for own in columns] for matrix in matrices]
        products = []
        for pair, expert in enumerate(experts):
            product = dot(bands[pair], [load(hidden.at[pair, own], ROW_PER_WARP.reduce(0)) for own in columns])
            products.append(jnp.where(jnp.full(product.shape, expert) >= 0, product * routing_weights[0, pair], 0))
        total = functools.reduce(jnp.add, products).sum(axis=1)
        out[0, pl.ds(first, WARPS)] = sum(terms, total).astype(out.dtype)

    operands, out_type = (hidden, weight, ids, routing_weights, addends), jax.ShapeDtypeStruct((1, embed), hidden.dtype)
    return launch(run, "experts_down", {"rows": embed // WARPS}, out_type, interpret, *operands)


def _rows(weight: Ref, expert: Array, first: Array, count: int) -> Ref:
    """A pair to skip reads the same rows again and again, which stay in the cache."""
    return weight.at[jnp.maximum(expert, 0), pl.ds(jnp.where(expert >= 0, first, 0), count)]

"""The product of activations and a weight matrix."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from podserve.kernels import matmul_cpu
from podserve.kernels.quantized_matmul.base import Quantized


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
    """A matrix with the low-rank changes of all adapters side by side. A token uses only the ranks of its own."""

    base: Any
    down: Float[Array, "ranks inputs"]
    up: Float[Array, "outputs ranks"]
    owners: tuple[int, ...] = field(metadata={"static": True})  # the adapter of each rank
    chosen: Any = None  # the adapter of each token, within a step


def project(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"] | Quantized | Adapted,
    dtype: DTypeLike | None = None,
) -> Float[Array, "tokens outputs"]:
    if isinstance(weight, Adapted):
        low = jnp.where(weight.chosen[:, None] == jnp.array(weight.owners), project(x, weight.down), 0)
        return project(x, weight.base, dtype) + project(low, weight.up, dtype)
    if isinstance(weight, Quantized):
        return weight.kernel.project(x, weight, jnp.dtype(dtype or x.dtype))

    def plain(x: Array, weight: Array) -> Array:
        return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=dtype)

    def on_gpu(x: Array, weight: Array) -> Array:
        if len(x) > 1:
            return plain(x, weight)
        # One row needs no tensor cores, and XLA's reduction reads the matrix faster than any of its products.
        return (x.astype(jnp.float32) * weight.astype(jnp.float32)).sum(axis=1)[None].astype(dtype or x.dtype)

    on_cpu = functools.partial(matmul_cpu.project, dtype=dtype or x.dtype)
    return lax.platform_dependent(x, weight, cpu=on_cpu, cuda=on_gpu, default=plain)

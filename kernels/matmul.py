"""The product of activations and a weight matrix, which may be quantized and may have LoRA adapters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from podserve.kernels import matmul_cpu
from podserve.kernels.lora.base import BaseTakingKernel, LoraMatrix
from podserve.kernels.quantized_matmul.base import GatingKernel, QuantizedMatrix
from podserve.kernels.reordered import ReorderedMatrix

# Fused with a norm, a product of one row is an eighth slower. From so many weights on, that outweighs a launch.
LARGE_MATRIX = 2**24


def linear(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"] | QuantizedMatrix | ReorderedMatrix | LoraMatrix,
    dtype: DTypeLike | None = None,
) -> Float[Array, "tokens outputs"]:
    """`x @ weight.T`, in `dtype` or else in the type of `x`."""
    if isinstance(weight, LoraMatrix):
        return _adapted_linear(x, weight, dtype)
    if isinstance(weight, ReorderedMatrix):
        return weight.linear(x, jnp.dtype(dtype or x.dtype))
    if isinstance(weight, QuantizedMatrix):
        return weight.kernel.linear(x, weight, jnp.dtype(dtype or x.dtype))
    return matvec(x, weight, dtype) if len(x) == 1 else _unquantized_linear(x, weight, dtype)


def gated_linear(
    x: Float[Array, "tokens inputs"], weight: Any, bias: Array | None, act_fn: Callable[[Array], Array]
) -> Float[Array, "tokens half"]:
    """`act_fn(gate) * up`, where those are the two halves of the outputs of `linear` plus the bias."""
    if isinstance(weight, LoraMatrix):
        return _adapted_linear(x, weight, bias=bias, act_fn=act_fn)
    kernel = weight.kernel if isinstance(weight, QuantizedMatrix) else None
    if isinstance(kernel, GatingKernel) and kernel.gates(len(x), weight):
        return kernel.gated_linear(x, weight, bias, act_fn)
    y = linear(x, weight)
    if bias is not None:
        y += bias
    if act_fn is jax.nn.silu:
        return silu_and_mul(y)
    gate, up = jnp.split(y, 2, axis=-1)
    return act_fn(gate) * up


def _adapted_linear(
    x: Array,
    weight: LoraMatrix,
    dtype: DTypeLike | None = None,
    bias: Array | None = None,
    act_fn: Callable[[Array], Array] | None = None,
) -> Array:
    kernel = weight.kernel
    if dtype is None and bias is None and isinstance(kernel, BaseTakingKernel) and kernel.takes_base(x, weight):
        return kernel.linear(x, weight, act_fn)
    y = linear(x, weight.base, dtype)
    return kernel.add_adapters(y if bias is None else y + bias, x, weight, act_fn)


@jax.jit  # compilation/fusion.py finds this and the next by their names.
def silu_and_mul(y: Float[Array, "tokens outputs"]) -> Float[Array, "tokens half"]:
    gate, up = jnp.split(y, 2, axis=-1)
    return jax.nn.silu(gate) * up


@functools.partial(jax.jit, static_argnums=2)
def matvec(x: Float[Array, "1 inputs"], weight: Array, dtype: DTypeLike | None) -> Float[Array, "1 outputs"]:
    return _unquantized_linear(x, weight, dtype)


@functools.partial(jax.jit, static_argnums=2, inline=True)  # It is traced once for a shape, and not for each layer.
def _unquantized_linear(x: Array, weight: Array, dtype: DTypeLike | None) -> Array:
    def plain(x: Array, weight: Array) -> Array:
        return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=dtype)

    def on_gpu(x: Array, weight: Array) -> Array:
        if len(x) > 1:
            return plain(x, weight)
        if weight.size >= LARGE_MATRIX:
            x = lax.optimization_barrier(x)
        # One row needs no tensor cores, and XLA's reduction reads the matrix faster than any of its products.
        return (x.astype(jnp.float32) * weight.astype(jnp.float32)).sum(axis=1)[None].astype(dtype or x.dtype)

    on_cpu = functools.partial(matmul_cpu.linear, dtype=dtype or x.dtype)
    return lax.platform_dependent(x, weight, cpu=on_cpu, cuda=on_gpu, default=plain)

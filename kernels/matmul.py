"""The product of activations and a weight matrix."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def project(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "tokens outputs"]:
    def plain(x: Array, weight: Array) -> Array:
        return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=dtype)

    def weight_first(x: Array, weight: Array) -> Array:
        # XLA's CPU backend repacks the right operand in every call, so that must be the small one. The
        # barriers keep it from folding the transposes back into the product.
        product = jnp.matmul(weight, lax.optimization_barrier(x.T), preferred_element_type=dtype)
        return lax.optimization_barrier(product).T

    return lax.platform_dependent(x, weight, cpu=weight_first, default=plain)

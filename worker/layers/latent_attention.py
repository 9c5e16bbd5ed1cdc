"""The parts of multi-head latent attention (MLA), whose keys and values are projections of one vector a token."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from podserve.kernels.attention.base import Scoring
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.kernels.quantized_matmul.xla import dequantize_groups
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.attention import rescale, value_of
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.caches import LatentCacheSpec, cache
from podserve.worker.layers.weights import Role, weight


class LatentAttention(nnx.Module):
    """All heads attend to one cached key a token: the latent, then its rotated part. The latent is the value too."""

    def __init__(self, num_heads: int, latent_dim: int, rope_dim: int, scale: float) -> None:
        self.scoring = Scoring(scale, latent=latent_dim)
        self.cache = cache(LatentCacheSpec(Even(num_heads), latent_dim, rope_dim))
        self.k_scale: nnx.Param | None = nnx.data(None)

    def use_fp8_cache(self) -> None:
        self.cache.set_metadata(spec=dataclasses.replace(self.cache.spec, fp8=True))
        self.k_scale = weight((None,), 1, dtype=jnp.float32, optional=True)

    def __call__(self, q: Array, k: Array, batch: ForwardBatch) -> Float[Array, "tokens heads latent"]:
        spec, scale = self.cache.spec, value_of(self.k_scale)
        q, k = rescale(q, scale), rescale(k, scale, power=-1)
        kernel, metadata = batch.kernels[spec], batch.metadata[spec]
        output, updated = kernel.attend(q, k, None, self.cache.get_value(), metadata, self.scoring)
        self.cache.set_value(updated)
        return rescale(output, scale)


class LatentUpProjection(nnx.Module):
    """Projects a latent to each head's key and value. It multiplies head by head, with unquantized activations."""

    def __init__(self, latent_dim: int, num_heads: int, key_dim: int, value_dim: int) -> None:
        self.key_dim = key_dim
        outputs = Even.of_heads(num_heads, key_dim + value_dim)
        self.weight = weight(("heads", None), outputs, latent_dim, role=Role.PER_HEAD)

    def absorb_keys(self, q: Float[Array, "tokens heads key_dim"]) -> Float[Array, "tokens heads latent"]:
        groups = self._rows_of_each_head(q, slice(self.key_dim))
        return jnp.concatenate([jnp.einsum("thd,hdl->thl", q, group) for group in groups], axis=-1)

    def expand_values(self, latent: Float[Array, "tokens heads latent"]) -> Float[Array, "tokens heads value_dim"]:
        groups = self._rows_of_each_head(latent, slice(self.key_dim, None))
        pairs = zip(jnp.split(latent, len(groups), axis=-1), groups, strict=True)
        return jnp.stack([jnp.einsum("thl,hdl->thd", part, group) for part, group in pairs]).sum(axis=0)

    def _rows_of_each_head(self, x: Array, rows: slice) -> list[Float[Array, "heads rows some_latent"]]:
        """An array for each quantization group of the latent."""
        matrix, num_heads = self.weight.get_value(), x.shape[1]
        if isinstance(matrix, QuantizedMatrix):
            return dequantize_groups(matrix, num_heads, rows, x.dtype)
        return [matrix.reshape(num_heads, -1, matrix.shape[1])[:, rows]]

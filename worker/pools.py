"""Each kind of cache on a device: its arrays, the kernel that owns their layout, and a step's indices into them."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..config.mixers import AttentionSpec, LatentSpec, MambaSpec, MixerSpec, RecurrentSpec
from ..config.sizing import Sizes
from ..kernels import recurrent
from ..kernels.ragged import Geometry, Spans, Tokens
from ..kernels.table import choose_attention
from .sharding import Grid

AXES = ("blocks", "heads")


def _geometry(spec: AttentionSpec | LatentSpec, shards: int, block_size: int) -> Geometry:
    heads = spec.per_head(1).width(shards)
    if isinstance(spec, LatentSpec):
        return Geometry(heads, 1, spec.latent + spec.rope_dim, block_size, latent=spec.latent)
    kv_heads = spec.keys.width(shards) // spec.head_dim
    return Geometry(heads, kv_heads, spec.head_dim, block_size, spec.sinks, spec.window, spec.chunked)


class PagedPool:
    def __init__(self, spec: AttentionSpec | LatentSpec, sizes: Sizes, grid: Grid, dtype: jnp.dtype) -> None:
        self._geometry, self._blocks = _geometry(spec, grid.shards, sizes.block_size), sizes.pools[spec.cache]
        device = next(iter(grid.places))
        cached = jnp.dtype(jnp.uint8 if device.platform == "cpu" else jnp.float8_e4m3fn) if spec.fp8_cache else dtype
        self.kernel, self.choice = choose_attention(device, self._geometry, dtype, cached)
        self.choice += ", with an fp8 cache" * spec.fp8_cache
        self.cache_type = grid.type(self.kernel.cache_shape(self._blocks, self._geometry), cached, AXES)

    def plan(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        return self.kernel.plan(spans, tokens, table, self._blocks, self._geometry)


class StatePool:
    choice = "recurrence: XLA, in chunks"

    def __init__(self, spec: RecurrentSpec, sizes: Sizes, grid: Grid, dtype: jnp.dtype) -> None:
        self._blocks, self._block_size = sizes.pools[spec.cache], sizes.block_size
        matrix = (spec.value_dim, spec.key_dim) if isinstance(spec, MambaSpec) else (spec.key_dim, spec.value_dim)
        self.cache_type: tuple[jax.ShapeDtypeStruct, ...] = (
            grid.type((self._blocks, (spec.taps - 1) * spec.channels(grid.shards)), dtype, AXES),
            grid.type((self._blocks, spec.per_head(1).width(grid.shards), *matrix), jnp.float32, AXES),
        )

    def plan(self, spans: Spans, tokens: Tokens, table: Array) -> Any:
        return recurrent.plan(spans, tokens, table, self._blocks, self._block_size)


def make_pools(mixers: list[MixerSpec], sizes: Sizes, grid: Grid, dtype: jnp.dtype) -> dict[str, PagedPool | StatePool]:
    """The layers of one pool have the same shapes."""
    return {
        kind.value: StatePool(spec, sizes, grid, dtype)
        if isinstance(spec, RecurrentSpec)
        else PagedPool(spec, sizes, grid, dtype)
        for kind, spec in {mixer.cache: mixer for mixer in mixers}.items()
    }

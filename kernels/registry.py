"""The one place where kernels are chosen. A row owns its cache layout, and the fastest rows come first."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.kernels.attention.base import Geometry, Scoring, Spans, Tokens


class AttentionKernel(Protocol):
    """What a kernel's module provides."""

    def obstacle(self, geometry: Geometry, dtype: jnp.dtype) -> str | None:
        """Why the kernel cannot serve this shape and type of cache, if it cannot."""

    def cache_shape(self, blocks: int, geometry: Geometry) -> tuple[int, ...]:
        """One layer's cache."""

    def to_canonical(self, blocks: Array, geometry: Geometry) -> Array:
        """Blocks of a cache as they travel: [blocks, kv_heads, keys and any values, block_size, head_dim]."""

    def from_canonical(self, blocks: Array, geometry: Geometry) -> Array:
        """The reverse."""

    def plan(self, spans: Spans, tokens: Tokens, table: Array, blocks: int, geometry: Geometry) -> Any:
        """The indices of one step, which all the layers of a pool share."""

    def write(self, cache: Array, k: Array, v: Array | None, block: Array, place: Array) -> Array:
        """Store each token's keys and values, in place. A block past the end drops its token."""

    def attend(
        self, q: Array, k: Array, v: Array | None, cache: Array, plan: Any, scoring: Scoring, sinks: Array | None = None
    ) -> tuple[Array, Array]:
        """Write `k` and `v` into the cache, then attend to it. Returns the output and the cache.

        Latent attention has no `v`, and its output is `scoring.latent` wide.
        """


class Row(NamedTuple):
    name: str
    module: str
    platform: str | None
    device_obstacle: Callable[[Any], str | None] = lambda device: None

    @property
    def kernel(self) -> AttentionKernel:
        return cast(AttentionKernel, importlib.import_module(f"podserve.kernels.{self.module}"))

    def obstacle(self, device: jax.Device, geometry: Geometry, dtype: jnp.dtype) -> str | None:
        return self.device_obstacle(device) or self.kernel.obstacle(geometry, dtype)


def not_hopper(device: Any) -> str | None:
    hopper = str(getattr(device, "compute_capability", "")).startswith("9.")
    return None if hopper else f"it needs a Hopper GPU, not {device.device_kind}"


ATTENTION = (
    Row("JAX's ragged paged attention", "attention.tpu_stock", "tpu"),
    Row("Pallas TPU", "attention.tpu", "tpu"),
    Row("Mosaic GPU", "attention.hopper", "gpu", not_hopper),
    Row("Mosaic GPU for latents", "attention.hopper_latent", "gpu", not_hopper),
    Row("XLA reference", "attention.xla", None),
)


def attention_rows(device: jax.Device) -> list[Row]:
    return [row for row in ATTENTION if row.platform in (None, device.platform)]


def choose_attention(device: jax.Device, geometry: Geometry, *dtypes: jnp.dtype) -> tuple[AttentionKernel, str]:
    """The fastest kernel that applies, and a line that names it and says why any faster one does not.

    It must take each of the types: that of the queries, and that of the cache.
    """
    passed_over = ""
    for row in attention_rows(device):
        if reason := next(filter(None, (row.obstacle(device, geometry, dtype) for dtype in dtypes)), None):
            passed_over += f" (not {row.name}: {reason})"
        else:
            return row.kernel, f"attention: {row.name}{passed_over}"
    raise LookupError(f"No attention kernel applies{passed_over}.")

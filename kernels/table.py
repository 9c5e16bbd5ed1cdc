"""The one place where kernels are chosen. A row owns its cache layout, and the fastest rows come first."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .ragged import Geometry, Scoring, Spans, Tokens


class AttentionKernel(Protocol):
    """What a kernel's module provides."""

    def obstacle(self, geometry: Geometry, dtype: jnp.dtype) -> str | None:
        """Why the kernel cannot serve this shape, if it cannot."""

    def cache_shape(self, blocks: int, geometry: Geometry) -> tuple[int, ...]:
        """One layer's cache."""

    def plan(self, spans: Spans, tokens: Tokens, table: Array, blocks: int, geometry: Geometry) -> Any:
        """The indices of one step, which all the layers of a pool share."""

    def attend(self, q: Array, k: Array, v: Array, cache: Array, plan: Any, scoring: Scoring) -> tuple[Array, Array]:
        """Write `k` and `v` into the cache, then attend to it. Returns the output and the cache."""


class Row(NamedTuple):
    name: str
    module: str
    platform: str | None
    device_obstacle: Callable[[Any], str | None] = lambda device: None


def _not_hopper(device: Any) -> str | None:
    hopper = str(getattr(device, "compute_capability", "")).startswith("9.")
    return None if hopper else f"it needs a Hopper GPU, not {device.device_kind}"


ATTENTION = (Row("Mosaic GPU", "attention_hopper", "gpu", _not_hopper), Row("XLA reference", "attention_xla", None))


def choose_attention(device: jax.Device, geometry: Geometry, dtype: jnp.dtype) -> tuple[AttentionKernel, str]:
    """The fastest kernel that applies, and a line that names it and says why any faster one does not."""
    passed_over = ""
    for row in ATTENTION:
        if row.platform not in (None, device.platform):
            continue
        kernel = cast(AttentionKernel, importlib.import_module(f".{row.module}", __package__))
        if reason := row.device_obstacle(device) or kernel.obstacle(geometry, dtype):
            passed_over += f" (not {row.name}: {reason})"
        else:
            return kernel, f"attention: {row.name}{passed_over}"
    raise LookupError(f"No attention kernel applies{passed_over}.")

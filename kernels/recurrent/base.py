"""What a kernel for recurrent layers provides: all that lies between a layer's input projection and its gated norm.

Each rule first convolves every channel over the last few tokens and applies SiLU. That gives a query, a key and a value
(C, B and x in Mamba-2), with which each head updates and reads its matrix `S` of [value_dim, key_dim].

One block of a pool is one state: the convolution's last inputs, and the matrices. A span reads the block of the token
before it, and writes the block of its last token. Where the two differ, the first is a snapshot, which other spans may
read too. No span reads a block that another writes.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens

Recurrence = Literal["mamba2", "gated_delta"]
Cache = tuple[Array, Array]  # the convolution's inputs in the activations' type, and the matrices in float32

MAX_DRAFT_SPAN = 16  # Only a span of at most so many tokens may be committed in part.
L2_NORM_EPS = 1e-6


@dataclass(frozen=True)
class RecurrentShape:
    """One device's part of a layer. Consecutive heads share the query and the key of a key head."""

    rule: Recurrence
    heads: int
    key_heads: int  # Mamba-2 calls them groups.
    key_dim: int  # Mamba-2 calls it the state size.
    value_dim: int  # Mamba-2 calls it head_dim.
    conv_kernel: int

    @property
    def key_channels(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_channels(self) -> int:
        return self.heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_channels + self.value_channels

    @property
    def first_channels(self) -> tuple[int, int, int]:
        """Where the queries, the keys and the values begin among the convolution's channels."""
        if self.rule == "mamba2":
            return self.value_channels + self.key_channels, self.value_channels, 0
        return 0, self.key_channels, 2 * self.key_channels


class RecurrentWeights(NamedTuple):
    conv_weight: Float[Array, "conv_channels conv_kernel"]  # the oldest input's first
    conv_bias: Float[Array, " conv_channels"] | None
    a_log: Float[Array, " heads"]
    dt_bias: Float[Array, " heads"]
    skip: Float[Array, " heads"] | None = None  # Mamba-2's D


class StateBlocks(NamedTuple):
    """What each span does with the pool."""

    source: Int[Array, " spans"]  # past the pool's end for a state of zeros
    target: Int[Array, " spans"]  # past the pool's end if no token is committed
    committed: Int[Array, " spans"]  # The state is written as it is after so many of the span's tokens.


def state_blocks(
    spans: Spans, table: Int[Array, "slots width"], blocks: int, block_size: int, committed: Array | None
) -> StateBlocks:
    def block_before(position: Array, exists: Array) -> Array:
        return jnp.where(exists, table[spans.slot, jnp.maximum(position - 1, 0) // block_size], blocks)

    if committed is None:
        committed = spans.length
    else:  # The Pallas kernels check no bounds, and always write the state of a span that they take in chunks.
        committed = jnp.where(spans.length > MAX_DRAFT_SPAN, spans.length, jnp.clip(committed, 0, spans.length))
    source = block_before(spans.start, (spans.length > 0) & (spans.start > 0))
    return StateBlocks(source, block_before(spans.start + committed, committed > 0), committed)


class RecurrentKernel(Protocol):
    """What a kernel's module provides.

    A rule returns its output, which is finite for padding and may be in the activations' type, and the cache.
    """

    def unsupported_reason(self, device: Device, shape: RecurrentShape, dtype: jnp.dtype) -> str | None:
        """Why the kernel cannot serve this shape with activations of this type, if it cannot."""

    def cache_shapes(self, blocks: int, shape: RecurrentShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Blocks are the first dimension of both arrays."""

    def to_canonical(
        self, cache: Cache, shape: RecurrentShape
    ) -> tuple[Float[Array, "blocks history conv_channels"], Float[Array, "blocks heads value_dim key_dim"]]:
        """The history is the last `conv_kernel - 1` inputs, the oldest first."""

    def from_canonical(self, canonical: tuple[Array, Array], shape: RecurrentShape) -> Cache:
        """The inverse."""

    def build_metadata(
        self,
        spans: Spans,
        tokens: Tokens,
        table: Int[Array, "slots width"],
        blocks: int,
        block_size: int,
        committed: Int[Array, " spans"] | None = None,
    ) -> Any:
        """The indices of one step, which all the layers of a pool share.

        With `committed`, all of a span's tokens get their outputs, but only so many enter its state, which goes to the
        block of the last of those. With 0, the pool stays as it is. That is for drafts, which may yet be rejected.
        A span of more than `MAX_DRAFT_SPAN` tokens is committed whole, whatever `committed` says.
        """

    def mamba2(
        self,
        zxbcdt: Float[Array, "tokens value_channels+conv_channels+heads"],
        weights: RecurrentWeights,
        cache: Cache,
        metadata: Any,
        shape: RecurrentShape,
        dt_limit: tuple[float, float],
    ) -> tuple[Float[Array, "tokens value_channels"], Cache]:
        """`S = exp(-exp(a_log) dt) S + dt v k^T`, and `y = S q + skip v`.

        There, `dt` is `softplus(dt + dt_bias)` within its limits. The input is the whole projection, so that no part
        need be copied out of it. Its first part, the norm's gate, is not used.
        """

    def gated_delta(
        self,
        qkv: Float[Array, "tokens conv_channels"],
        ba: Float[Array, "tokens 2*heads"],
        weights: RecurrentWeights,
        cache: Cache,
        metadata: Any,
        shape: RecurrentShape,
    ) -> tuple[Float[Array, "tokens value_channels"], Cache]:
        """`S = exp(-exp(a_log) dt) S`, then `S += sigmoid(b) (v - S k) k^T`, and `y = S q / sqrt(key_dim)`.

        There, `dt` is `softplus(a + dt_bias)`, and `q` and `k` are divided by `sqrt(sum of squares + L2_NORM_EPS)`.
        """

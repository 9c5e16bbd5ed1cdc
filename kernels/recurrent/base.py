"""What a kernel for recurrent layers provides.

One block of a pool is one state. A span reads the block of the token before it, and writes the block of its last
token. Where the two differ, the first is a snapshot, which other spans may read too.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from podserve.kernels.device import Device
from podserve.kernels.ragged import Spans, Tokens

Recurrence = Literal["mamba2", "gated_delta"]


@dataclass(frozen=True)
class RecurrentShape:
    """One device's part of a layer. Each head's state is a matrix of `key_dim` and `value_dim`."""

    rule: Recurrence
    heads: int
    key_dim: int  # Mamba-2 calls it the state size.
    value_dim: int  # Mamba-2 calls it head_dim.


class RecurrentKernel(Protocol):
    """What a kernel's module provides. Each function of a layer returns its output and its cache."""

    def unsupported_reason(self, device: Device, shape: RecurrentShape, dtype: jnp.dtype) -> str | None:
        """Why the kernel cannot serve this shape with activations of this type, if it cannot."""

    def state_shape(self, shape: RecurrentShape) -> tuple[int, int]:
        """The shape of one head's matrix in the cache."""

    def build_metadata(
        self, spans: Spans, tokens: Tokens, table: Int[Array, "slots width"], blocks: int, block_size: int
    ) -> Any:
        """The indices of one step, which all the layers of a pool share."""

    def causal_conv1d(
        self,
        x: Float[Array, "tokens channels"],
        weight: Float[Array, "channels kernel_size"],
        bias: Float[Array, " channels"] | None,
        cache: Float[Array, "blocks history*channels"],
        metadata: Any,
    ) -> tuple[Float[Array, "tokens channels"], Array]:
        """Convolve each channel by itself. A block holds the last `kernel_size - 1` inputs, the oldest first."""

    def mamba2(
        self,
        x: Float[Array, "tokens heads value_dim"],
        dt: Float[Array, "tokens heads"],
        a: Float[Array, " heads"],
        b: Float[Array, "tokens groups key_dim"],
        c: Float[Array, "tokens groups key_dim"],
        cache: Float[Array, "blocks heads value_dim key_dim"],
        metadata: Any,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """`S = exp(dt a) S + dt x b^T`, and `y = S c`, in float32 and without the skip connection.

        `dt` is positive and `a` negative. Consecutive heads share a group's `b` and `c`.
        """

    def gated_delta(
        self,
        q: Float[Array, "tokens key_heads key_dim"],
        k: Float[Array, "tokens key_heads key_dim"],
        v: Float[Array, "tokens heads value_dim"],
        log_decay: Float[Array, "tokens heads"],
        beta: Float[Array, "tokens heads"],
        cache: Float[Array, "blocks heads key_dim value_dim"],
        metadata: Any,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """`S = exp(log_decay) S`, then `S += k (beta (v - S^T k))^T`, and `y = S^T q`, in float32.

        `q` and `k` come normalised and scaled. Consecutive heads share those of a key head.
        """

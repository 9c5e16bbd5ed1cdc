"""Mamba-2 and gated DeltaNet for NVIDIA Hopper, in Pallas Mosaic GPU.

A layer takes two launches: the convolution, and the rule for short spans. A step that may hold long spans adds two:
what each chunk needs apart from the state, and the scan of the state over the chunks. Around those, XLA computes the
chunks' gates and puts the outputs back in the batch's order.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.kernels.device import Device
from podserve.kernels.hopper import WARPGROUP_THREADS, unsupported_device_reason
from podserve.kernels.recurrent import hopper_metadata, xla
from podserve.kernels.recurrent.base import Cache, RecurrentShape, RecurrentWeights
from podserve.kernels.recurrent.hopper_chunks import prepare_chunks
from podserve.kernels.recurrent.hopper_conv import causal_conv1d
from podserve.kernels.recurrent.hopper_decode import decode
from podserve.kernels.recurrent.hopper_gates import GateColumns
from podserve.kernels.recurrent.hopper_metadata import HopperMetadata
from podserve.kernels.recurrent.hopper_scan import BAND, scan_chunks

KEY_DIMS = 64, 128  # A band of a matrix must fit in a thread block's registers.

# The cache has the layout of the reference.
cache_shapes = xla.cache_shapes
to_canonical = xla.to_canonical
from_canonical = xla.from_canonical
build_metadata = hopper_metadata.build_metadata


def unsupported_reason(device: Device, shape: RecurrentShape, dtype: jnp.dtype) -> str | None:
    if reason := unsupported_device_reason(device):
        return reason
    if dtype != jnp.bfloat16:
        return f"it needs bfloat16, not {dtype}"
    if shape.key_dim not in KEY_DIMS or shape.value_dim % BAND:
        sizes = f"{shape.key_dim} and {shape.value_dim}"
        return f"it needs keys of {' or '.join(map(str, KEY_DIMS))} and values of a multiple of {BAND}, not {sizes}"
    if shape.value_channels % WARPGROUP_THREADS:  # The convolution gives each thread the same number of channels.
        return f"it needs a multiple of {WARPGROUP_THREADS} values on a device, not {shape.value_channels}"
    return None


def _run_rule(
    x: Array,
    first_column: int,
    projection: Array,
    columns: GateColumns,
    weights: RecurrentWeights,
    cache: Cache,
    metadata: HopperMetadata,
    interpret: bool,
) -> tuple[Array, Cache]:
    """The convolution's inputs are in `x`, and the gates in `projection`."""
    (history, matrices), shape = cache, columns.shape
    rows, history = causal_conv1d(x, first_column, weights, history, metadata, interpret)
    pool = jax.new_ref(matrices.reshape(len(matrices), shape.value_channels, shape.key_dim))
    y = decode(rows, projection, columns, weights, pool, metadata, interpret)
    if len(metadata.long_spans):
        prepared, out = prepare_chunks(rows, projection, columns, weights, metadata, interpret), jax.new_ref(y)
        scan_chunks(rows, prepared, weights.skip, shape, pool, out, metadata, interpret)
        y = jax.freeze(out).at[metadata.row_of_token].get(mode="clip")
    return jnp.where(metadata.is_real[:, None], y, 0), (history, jax.freeze(pool).reshape(matrices.shape))


@functools.partial(jax.jit, static_argnames=("shape", "dt_limit", "interpret"))
def mamba2(
    zxbcdt: Array,
    weights: RecurrentWeights,
    cache: Cache,
    metadata: HopperMetadata,
    shape: RecurrentShape,
    dt_limit: tuple[float, float],
    interpret: bool = False,
) -> tuple[Array, Cache]:
    columns = GateColumns(shape, dt_limit)
    return _run_rule(zxbcdt, shape.value_channels, zxbcdt, columns, weights, cache, metadata, interpret)


@functools.partial(jax.jit, static_argnames=("shape", "interpret"))
def gated_delta(
    qkv: Array,
    ba: Array,
    weights: RecurrentWeights,
    cache: Cache,
    metadata: HopperMetadata,
    shape: RecurrentShape,
    interpret: bool = False,
) -> tuple[Array, Cache]:
    return _run_rule(qkv, 0, ba, GateColumns(shape), weights, cache, metadata, interpret)

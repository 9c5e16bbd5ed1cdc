"""Quantized matrices: their format, the choice of a kernel for each, and the arithmetic that the kernels share."""

import importlib
from dataclasses import dataclass, field
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import qwix
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

QUANTIZED = (  # a name, a module and a platform; the first that applies is taken
    ("Pallas TPU", "quantized_matmul.tpu", "tpu"),
    ("Mosaic GPU", "quantized_matmul.hopper", "gpu"),
    ("XLA, in bands", "quantized_matmul.cpu", "cpu"),
    ("XLA reference", "quantized_matmul.xla", None),
)
REFERENCE = "quantized_matmul.xla"


@dataclass(frozen=True)
class Format:
    """Of one device's piece of a matrix. A weight is its value times the scale of its output and its group."""

    weights: str  # int8, float8_e4m3fn, int4 or float4_e2m1fn
    activations: str | None  # int8 or float8_e4m3fn, with a scale for each token and group
    outputs: int
    inputs: int
    group: int  # Each run of so many inputs has its own scales. It divides `inputs`.
    experts: int = 0  # With any, a first axis has a matrix for each.

    @property
    def groups(self) -> int:
        return self.inputs // self.group

    @property
    def bits(self) -> int:
        return jax.dtypes.itemsize_bits(jnp.dtype(self.weights))

    @property
    def code_type(self) -> jnp.dtype:
        """Of values before they are arranged: their own type, or for four bits the low half of a byte."""
        return jnp.dtype(self.weights if self.bits == 8 else jnp.uint8)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Only its kernel knows how the arrays are laid out."""

    values: Array
    scales: Array
    format: Format = field(metadata={"static": True})
    module: str = field(metadata={"static": True})

    @property
    def kernel(self) -> "Kernel":
        return _kernel(self.module)


class Kernel(Protocol):
    """What a kernel's module provides."""

    def obstacle(self, device: jax.Device, format: Format, dtype: jnp.dtype) -> str | None:
        """Why the kernel cannot serve this format with activations of this type, if it cannot."""

    def arrange(
        self, codes: Array, scales: Float[Array, "*experts outputs groups"], format: Format
    ) -> tuple[Array, Array]:
        """The values and the scales as the kernel keeps them, from `codes[*experts, outputs, inputs]`. It runs once."""

    def project(self, x: Float[Array, "tokens inputs"], matrix: Quantized, dtype: DTypeLike) -> Array:
        """As `matmul.project`."""

    def grouped(self, x: Float[Array, "rows inputs"], matrix: Quantized, sizes: Int[Array, " experts"]) -> Array:
        """As the kernels of `grouped`."""


def _kernel(module: str) -> Kernel:
    return cast(Kernel, importlib.import_module(f"podserve.kernels.{module}"))


def choose_quantized(device: jax.Device, format: Format, dtype: jnp.dtype) -> tuple[str, str]:
    """The module of the fastest kernel that applies, and words that name it and say why no faster one does."""
    passed_over = ""
    for name, module, platform in QUANTIZED:
        if platform not in (None, device.platform):
            continue
        if reason := _kernel(module).obstacle(device, format, jnp.dtype(dtype)):
            passed_over += f" (not {name}: {reason})"
        else:
            return module, name + passed_over
    raise LookupError(f"No quantized matmul applies{passed_over}.")


def unarranged(device: jax.Device) -> str:
    """The module for a matrix of which a layer takes parts, with the functions of the reference."""
    return "quantized_matmul.cpu" if device.platform == "cpu" else REFERENCE


def arrange(codes: Array, scales: Float[Array, "*experts outputs groups"], format: Format, module: str) -> Quantized:
    return Quantized(*_kernel(module).arrange(codes, scales, format), format, module)


def peaks(weights: Float[Array, "... inputs"], format: Format) -> Float[Array, "... groups"]:
    return jnp.abs(weights).reshape(*weights.shape[:-1], -1, format.group).max(axis=-1).astype(jnp.float32)


def encode(
    weights: Float[Array, "... inputs"], peaks: Float[Array, "... groups"], format: Format, scale_dtype: DTypeLike
) -> tuple[Array, Float[Array, "... groups"]]:
    """The codes and the scales. A peak is the largest magnitude in a group's tile, which other devices may share."""
    qtype = jnp.dtype(format.weights)
    scales = qwix.quantize(peaks, qtype, channelwise_axes=range(peaks.ndim), scale_dtype=scale_dtype).scale
    # Qwix would round the scales only after it had divided by them. A fixed range of the type's own is a scale of 1.
    bound = jnp.iinfo(qtype).max + 0.5 if jnp.issubdtype(qtype, jnp.integer) else float(jnp.finfo(qtype).max)
    scaled = weights.reshape(*peaks.shape, -1).astype(jnp.float32) / scales[..., None].astype(jnp.float32)
    values = qwix.quantize(scaled, qtype, calibration_method=f"fixed,{bound}").qvalue.reshape(weights.shape)
    return values if format.bits == 8 else lax.bitcast_convert_type(values, jnp.uint4).astype(jnp.uint8), scales


def quantize_activations(x: Float[Array, "tokens inputs"], format: Format) -> qwix.QArray:
    """Its scales are float32, as `[tokens, groups]`."""
    qtype = jnp.dtype(format.activations)
    return qwix.quantize(x.astype(jnp.float32), qtype, channelwise_axes=[0], tiled_axes={1: format.group})


def rounded_activations(x: Float[Array, "tokens inputs"], format: Format) -> Float[Array, "tokens inputs"]:
    """For a kernel that multiplies in the type of `x`: what is left of it after quantization, if there is any."""
    if not format.activations:
        return x
    # Without the barrier, XLA may drop a conversion to FP8 and back.
    return qwix.dequantize(lax.optimization_barrier(quantize_activations(x, format))).astype(x.dtype)

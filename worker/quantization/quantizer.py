"""Makes a quantized parameter on its devices, from its weights or from a checkpoint's codes and scales."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.config.schemes import Tiling
from podserve.kernels.matmul import LoraMatrix
from podserve.kernels.quantized_matmul import base as quantized
from podserve.kernels.quantized_matmul.base import QuantFormat, QuantizedMatrix
from podserve.worker.distributed import collectives
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.loader.parameters import Parameter

Weight = Array | QuantizedMatrix | LoraMatrix | None


class Quantizer:
    def __init__(self, mesh: StageMesh, dtype: jnp.dtype) -> None:
        self._mesh, self._dtype = mesh, dtype
        self._programs: dict[tuple[Any, ...], Callable[..., QuantizedMatrix]] = {}
        self._types: dict[Parameter, QuantizedMatrix] = {}
        self.choices: dict[str, None] = {}  # of kernels, with reasons

    def type(self, parameter: Parameter | None) -> Any:
        """Of what the model is given."""
        if not (parameter and parameter.scheme):
            return parameter and parameter.type(self._mesh, self._dtype)
        if (key := parameter.unnamed) not in self._types:
            format = self._format(parameter)
            kernel = self._mesh.kernels.quantized_lookup()
            if not parameter.indexed:
                kernel, choice = self._mesh.kernels.quantized_matmul(format, self._dtype)
                self.choices[f"{'experts with ' * bool(format.experts)}{parameter.scheme}: {choice}"] = None
            shape = parameter.piece(self._mesh.partitions(parameter.axes))
            codes = jax.ShapeDtypeStruct(shape, format.code_type)
            scales = jax.ShapeDtypeStruct((*shape[:-1], format.groups), parameter.scheme.scales)
            pieces = jax.eval_shape(
                lambda codes, scales: quantized.make_matrix(codes, scales, format, kernel), codes, scales
            )
            # Whatever a kernel's layout, the devices' pieces lie end to end on the first axis.
            cut = tuple(axis for axis in parameter.axes if self._mesh.partitions((axis,))[0].parts > 1)
            self._types[key] = jax.tree.map(lambda piece: self._mesh.type(piece.shape, piece.dtype, cut), pieces)
        return self._types[key]

    def from_weights(self, parameter: Parameter, weights: Array) -> QuantizedMatrix:
        tiling, format, scheme = self._tiling(parameter), self._format(parameter), parameter.scheme
        assert scheme

        def encode(weights: Array) -> tuple[Array, Array]:
            peaks = quantized.group_absmax(weights, format)
            if format.group_size != tiling.tile:  # A tile may have several groups, on several shards.
                tiles = self._own_tiles(tiling)
                whole = jnp.zeros((*peaks.shape[:-1], tiling.tiles), peaks.dtype).at[..., tiles].max(peaks)
                peaks = (collectives.all_reduce_max(whole) if tiling.shards > 1 else whole)[..., tiles]
            return quantized.quantize_weights(weights, peaks, format, scheme.scales)

        # All the experts at once would take temporaries of three times their size.
        return self._run(parameter, functools.partial(jax.lax.map, encode) if format.experts else encode, weights)

    def from_codes(self, parameter: Parameter, codes: Array, scales: Array) -> QuantizedMatrix:
        """`scales` has those of all the tiles of each output."""
        tiling = self._tiling(parameter)
        return self._run(parameter, lambda codes, scales: (codes, scales[..., self._own_tiles(tiling)]), codes, scales)

    def _run(self, parameter: Parameter, encode: Callable[..., tuple[Array, Array]], *arrays: Array) -> QuantizedMatrix:
        if (key := (parameter.unnamed, len(arrays))) not in self._programs:
            result = self.type(parameter)

            def quantize(*pieces: Array) -> QuantizedMatrix:
                return quantized.make_matrix(*encode(*pieces), result.format, result.kernel)

            self._programs[key] = self._mesh.program(quantize, tuple(map(type_of, arrays)), result)
        return jax.block_until_ready(self._programs[key](*arrays))

    def _tiling(self, parameter: Parameter) -> Tiling:
        assert parameter.scheme
        return Tiling(parameter.columns[0], self._mesh.partitions(parameter.axes)[-1].parts, parameter.scheme.tile)

    def _format(self, parameter: Parameter) -> QuantFormat:
        scheme = parameter.scheme
        assert scheme
        *experts, outputs, inputs = parameter.piece(self._mesh.partitions(parameter.axes))
        return QuantFormat(scheme.weights, scheme.activations, outputs, inputs, self._tiling(parameter).group, *experts)

    @staticmethod
    def _own_tiles(tiling: Tiling) -> Array:
        return jnp.array(tiling.tiles_of_groups())[collectives.tp_rank() if tiling.shards > 1 else 0]


def type_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

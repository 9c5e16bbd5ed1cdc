"""Makes a quantized parameter on its devices, from its weights or from a checkpoint's codes and scales."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.kernels.matmul import LoraMatrix
from podserve.kernels.quantized_matmul.base import (
    QuantizedMatrix,
    QuantizedShape,
    group_absmax,
    make_matrix,
    quantize_weights,
)
from podserve.worker.distributed import collectives
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.layers.weights import Role
from podserve.worker.loader.parameters import Parameter
from podserve.worker.quantization.groups import ScaleGroups

Weight = Array | QuantizedMatrix | LoraMatrix | None  # the value of a loaded parameter

INDEXED = (Role.TABLE, Role.PER_HEAD)  # Their layers take rows of them, so no kernel may rearrange them.


class Quantizer:
    def __init__(self, mesh: StageMesh, dtype: jnp.dtype) -> None:
        self._mesh, self._dtype = mesh, dtype
        self._programs: dict[tuple[Parameter, int], Callable[..., QuantizedMatrix]] = {}
        self._types: dict[Parameter, QuantizedMatrix] = {}
        self.choices: dict[str, None] = {}  # of kernels, with reasons

    def type(self, parameter: Parameter | None) -> Any:
        """That of the parameter's value once it is loaded."""
        if not parameter:
            return None
        if not parameter.scheme:
            return parameter.widened(self._dtype).array_type(self._mesh)
        key = parameter.anonymous()
        if key not in self._types:
            self._types[key] = self._quantized_type(parameter)
        return self._types[key]

    def qshape(self, parameter: Parameter) -> QuantizedShape:
        scheme, layout = parameter.scheme, self._mesh.layout
        assert scheme
        *experts, outputs, inputs = parameter.shape_on_device(layout)
        group_size = parameter.scale_groups(layout).local_size
        return QuantizedShape(scheme.weights, scheme.activations, outputs, inputs, group_size, *experts)

    def from_weights(self, parameter: Parameter, weights: Array) -> QuantizedMatrix:
        groups, qshape, scheme = parameter.scale_groups(self._mesh.layout), self.qshape(parameter), parameter.scheme
        assert scheme

        def encode(weights: Array) -> tuple[Array, Array]:
            absmax = group_absmax(weights, qshape)
            if groups.local_size != groups.group_size:  # A group may have several local ones, on several TP ranks.
                own = _own_groups(groups)
                of_groups = jnp.zeros((*absmax.shape[:-1], groups.count), absmax.dtype).at[..., own].max(absmax)
                if groups.tp_size > 1:
                    of_groups = collectives.all_reduce_max(of_groups)
                absmax = of_groups[..., own]
            return quantize_weights(weights, absmax, qshape, scheme.scales)

        # All the experts at once would take temporaries of three times their size.
        return self._run(parameter, functools.partial(jax.lax.map, encode) if qshape.experts else encode, weights)

    def from_codes(self, parameter: Parameter, codes: Array, scales: Array) -> QuantizedMatrix:
        """`scales` has those of all the groups of each output."""
        groups = parameter.scale_groups(self._mesh.layout)
        return self._run(parameter, lambda codes, scales: (codes, scales[..., _own_groups(groups)]), codes, scales)

    def _quantized_type(self, parameter: Parameter) -> QuantizedMatrix:
        assert parameter.scheme
        mesh, qshape = self._mesh, self.qshape(parameter)
        if parameter.spec.role in INDEXED:
            kernel = mesh.kernels.quantized_lookup()
        else:
            kernel, choice = mesh.kernels.quantized_matmul(qshape, self._dtype)
            label = f"experts with {parameter.scheme}" if qshape.experts else parameter.scheme
            self.choices[f"{label}: {choice}"] = None
        shape = parameter.shape_on_device(mesh.layout)
        codes = jax.ShapeDtypeStruct(shape, qshape.code_type)
        scales = jax.ShapeDtypeStruct((*shape[:-1], qshape.groups), parameter.scheme.scales)
        shards = jax.eval_shape(lambda codes, scales: make_matrix(codes, scales, qshape, kernel), codes, scales)
        # Whatever a kernel's layout, the devices' shards lie end to end on the first axis.
        sharded = tuple(axis for axis in parameter.spec.axes if mesh.partitions((axis,))[0].parts > 1)
        return jax.tree.map(lambda shard: mesh.type(shard.shape, shard.dtype, sharded), shards)

    def _run(self, parameter: Parameter, encode: Callable[..., tuple[Array, Array]], *arrays: Array) -> QuantizedMatrix:
        key = parameter.anonymous(), len(arrays)
        if key not in self._programs:
            result = self.type(parameter)

            def quantize(*shards: Array) -> QuantizedMatrix:
                return make_matrix(*encode(*shards), result.qshape, result.kernel)

            self._programs[key] = self._mesh.program(quantize, tuple(map(type_of, arrays)), result)
        return jax.block_until_ready(self._programs[key](*arrays))


def _own_groups(groups: ScaleGroups) -> Array:
    return jnp.array(groups.of_local_groups())[collectives.tp_rank() if groups.tp_size > 1 else 0]


def type_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

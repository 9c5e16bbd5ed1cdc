"""Makes a quantized parameter on its devices, from its weights or from a checkpoint's codes and scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from podserve.config.quantization import FP4, FP8
from podserve.kernels.quantized_matmul.base import (
    QuantizedMatmulKernel,
    QuantizedMatrix,
    QuantizedShape,
    group_absmax,
    make_matrix,
    quantize_weights,
)
from podserve.kernels.reordered import ReorderedMatrix
from podserve.worker.distributed import collectives
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.loader.parameters import GLOBAL_SCALE_TYPE, ORDER_TYPE, ZERO_POINT_TYPE, Parameter
from podserve.worker.quantization.groups import ScaleGroups

Quantized = QuantizedMatrix | ReorderedMatrix
Weight = Array | Quantized | None  # the value of a loaded parameter


class Encoded(NamedTuple):
    """The arrays of a quantized matrix, before a kernel rearranges them. Any of them may begin with experts."""

    codes: Any  # [outputs, inputs]
    scales: Any  # [outputs, groups]
    zero_points: Any = None  # [outputs, groups]
    global_scales: Any = None  # [outputs, 1]
    order: Any = None  # [1, inputs]: with act-order, the input that each column of the codes is for


class Quantizer:
    def __init__(self, mesh: StageMesh, dtype: jnp.dtype) -> None:
        self._mesh, self._dtype = mesh, dtype
        self._programs: dict[tuple[Parameter, bool], Any] = {}
        self._types: dict[Parameter, Quantized] = {}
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
        count = experts[0] if experts else 0
        return QuantizedShape(scheme.weights, scheme.activations, outputs, inputs, group_size, count, scheme.asymmetric)

    def from_weights(self, parameter: Parameter, weights: Array | jax.ShapeDtypeStruct) -> Quantized:
        """A checkpoint's scheme is filled in the plainest way, as dummy weights need: zero points are 0.

        Given a type, it only compiles, and returns a type.
        """
        groups, qshape, scheme = parameter.scale_groups(self._mesh.layout), self.qshape(parameter), parameter.scheme
        assert scheme

        def encode(weights: Array) -> Encoded:
            absmax = group_absmax(weights, qshape)
            if groups.local_size != groups.group_size:  # A group may have several local ones, on several TP ranks.
                own = _own_groups(groups)
                of_groups = jnp.zeros((*absmax.shape[:-1], groups.count), absmax.dtype).at[..., own].max(absmax)
                absmax = _max_of_ranks(of_groups, groups)[..., own]
            if scheme.has_global_scale:
                largest = _max_of_ranks(absmax.max(axis=-1, keepdims=True), groups)
                return _with_global_scales(weights, absmax, largest, qshape)
            codes, scales = quantize_weights(weights, absmax, qshape, scheme.scales)
            zero_points = jnp.zeros(scales.shape, ZERO_POINT_TYPE) if scheme.asymmetric else None
            order = _own_inputs(groups)[None] if scheme.act_order else None
            return Encoded(codes, scales, zero_points, order=order)

        def encode_each(weights: Array) -> Encoded:
            return jax.lax.map(encode, weights)  # All the experts at once would take temporaries of thrice their size.

        return self._run(parameter, encode_each if qshape.experts else encode, weights)

    def from_codes(self, parameter: Parameter, stored: Encoded) -> Quantized:
        """Each device is given the scales and zero points of all groups, and the whole order, and picks its own."""
        groups, qshape = parameter.scale_groups(self._mesh.layout), self.qshape(parameter)

        def pick_own(stored: Encoded) -> Encoded:
            own = stored._replace(scales=stored.scales[..., _own_groups(groups)])
            if stored.zero_points is not None:
                zero_points = stored.zero_points[..., _own_groups(groups)]
                own = own._replace(codes=_zero_padding(own.codes, zero_points, groups, qshape), zero_points=zero_points)
            if stored.order is not None:
                own = own._replace(order=stored.order[..., _own_inputs(groups)])
            return own

        return self._run(parameter, pick_own, stored)

    def _quantized_type(self, parameter: Parameter) -> Quantized:
        mesh, qshape, scheme = self._mesh, self.qshape(parameter), parameter.scheme
        assert scheme
        if parameter.is_indexed:  # No kernel may rearrange its rows.
            kernel = mesh.kernels.quantized_lookup()
        else:
            kernel, choice = mesh.kernels.quantized_matmul(qshape, self._dtype)
            label = f"experts with {scheme}" if qshape.experts else scheme
            self.choices[f"{label}: {choice}"] = None
        *experts, outputs, inputs = parameter.shape_on_device(mesh.layout)

        def array(rows: int, columns: int, dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*experts, rows, columns), dtype)

        encoded = Encoded(
            codes=array(outputs, inputs, qshape.code_type),
            scales=array(outputs, qshape.groups, scheme.scales),
            zero_points=array(outputs, qshape.groups, ZERO_POINT_TYPE) if scheme.asymmetric else None,
            global_scales=array(outputs, 1, GLOBAL_SCALE_TYPE) if scheme.has_global_scale else None,
            order=array(1, inputs, ORDER_TYPE) if scheme.act_order else None,
        )
        groups = parameter.scale_groups(mesh.layout)
        shards = jax.eval_shape(lambda encoded: _assemble(encoded, qshape, kernel, groups), encoded)
        # Whatever a kernel's layout, the devices' shards lie end to end on the first axis.
        sharded = tuple(axis for axis in parameter.spec.axes if mesh.partitions((axis,))[0].parts > 1)
        return jax.tree.map(lambda shard: mesh.type(shard.shape, shard.dtype, sharded), shards)

    def _run(self, parameter: Parameter, encode: Callable[[Any], Encoded], source: Any) -> Quantized:
        key = parameter.anonymous(), isinstance(source, Encoded)
        if key not in self._programs:
            result, groups = self.type(parameter), parameter.scale_groups(self._mesh.layout)
            matrix = result.parts[0] if isinstance(result, ReorderedMatrix) else result

            def quantize(shards: Any) -> Quantized:
                return _assemble(encode(shards), matrix.qshape, matrix.kernel, groups)

            self._programs[key] = self._mesh.program(quantize, (jax.tree.map(type_of, source),), result)
        if isinstance(source, jax.ShapeDtypeStruct):
            self._programs[key].lower(source).compile()
            return jax.tree.map(type_of, self.type(parameter))  # A copy, or layers would count as tied to each other.
        return jax.block_until_ready(self._programs[key](source))


def _assemble(own: Encoded, qshape: QuantizedShape, kernel: QuantizedMatmulKernel, groups: ScaleGroups) -> Quantized:
    matrix = make_matrix(own.codes, own.scales, qshape, kernel, own.zero_points, own.global_scales)
    if own.order is None:
        return matrix
    order = jnp.asarray(groups.gathered_positions(), ORDER_TYPE)[own.order[..., 0, :]]
    return ReorderedMatrix((matrix,), (order,), collectives.TP_AXIS if groups.tp_size > 1 else None)


def _with_global_scales(weights: Array, absmax: Array, largest: Array, qshape: QuantizedShape) -> Encoded:
    """The largest weight of an output gets the largest code and the largest scale."""
    global_scales = jnp.where(largest > 0, largest, 1) / (float(jnp.finfo(FP4).max) * float(jnp.finfo(FP8).max))
    codes, scales = quantize_weights(weights / global_scales, absmax / global_scales, qshape, FP8)
    return Encoded(codes, scales, global_scales=global_scales)


def _zero_padding(codes: Array, zero_points: Array, groups: ScaleGroups, qshape: QuantizedShape) -> Array:
    """The input of a padded head need not be 0, so its weights must be: their codes are their zero points."""
    lengths = [len(span) for span in groups.spans()]
    if min(lengths) == qshape.inputs:
        return codes
    zeros = zero_points.astype(codes.dtype) & 15 if qshape.bits == 4 else zero_points
    is_real = jnp.arange(qshape.inputs) < _of_own_rank(lengths, groups)
    return jnp.where(is_real, codes, zeros.repeat(qshape.group_size, axis=-1))


def _own_groups(groups: ScaleGroups) -> Array:
    return _of_own_rank(groups.of_local_groups(), groups)


def _own_inputs(groups: ScaleGroups) -> Array:
    """Padding repeats the last."""
    inputs = _of_own_rank(groups.starts(), groups) + jnp.arange(groups.inputs.width(groups.tp_size), dtype=ORDER_TYPE)
    return jnp.minimum(inputs, groups.inputs.size - 1)


def _of_own_rank(by_rank: list[Any], groups: ScaleGroups) -> Array:
    return jnp.array(by_rank)[collectives.tp_rank() if groups.tp_size > 1 else 0]


def _max_of_ranks(x: Array, groups: ScaleGroups) -> Array:
    return collectives.all_reduce_max(x) if groups.tp_size > 1 else x


def type_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

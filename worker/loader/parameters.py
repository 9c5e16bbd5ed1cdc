"""A model's parameters as a flat list: their shapes on a device, and the tensors that they are made of."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from podserve.config.parallel import Layout
from podserve.config.quantization import BITS, Scheme
from podserve.worker.distributed.mesh import Partition, StageMesh, is_sharded, partitions
from podserve.worker.layers.weights import Role, Source, WeightSpec
from podserve.worker.quantization.groups import ScaleGroups

IN_LAYER = re.compile(r"model\.layers\.(?P<index>\d+)\.(?P<part>\w+)")
ZERO_POINT_TYPE, GLOBAL_SCALE_TYPE, ORDER_TYPE = jnp.dtype("int8"), jnp.dtype("float32"), jnp.dtype("int32")


@dataclass(frozen=True)
class Parameter:
    """Two are equal if one array can serve both, as for a tied head."""

    path: str = field(compare=False)  # such as model.layers.3.self_attn.qkv_proj.weight
    source: Source
    spec: WeightSpec
    dtype: jnp.dtype  # before any quantization
    scheme: Scheme | None = None
    as_stored: bool = False  # Its scheme is only a forecast from config.json, and its tensors decide.
    is_split: bool = False  # Its fused parts have their inputs in unlike act-orders, so each is a matrix of its own.
    tied_to: Source | None = field(default=None, compare=False)  # what fills it if the checkpoint lacks its own tensor
    is_input: bool = field(default=False, compare=False)  # It is used before the first layer, as the embedding is.

    @property
    def module(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def layer(self) -> int | None:
        """The decoder layer that it belongs to."""
        in_layer = IN_LAYER.match(self.path)
        return int(in_layer["index"]) if in_layer else None

    @property
    def part_of_layer(self) -> str | None:
        """Its layer's attribute that holds it, such as `self_attn` or `mlp`."""
        in_layer = IN_LAYER.match(self.path)
        return in_layer["part"] if in_layer else None

    @property
    def is_matrix(self) -> bool:
        return self.spec.role != Role.OTHER

    @property
    def is_fp8(self) -> bool:
        """Whether its layer declares it in FP8, and applies the scale itself. It is then loaded as it is stored."""
        return self.dtype == jnp.float8_e4m3fn

    @property
    def is_integer(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.integer)

    @property
    def is_row_parallel(self) -> bool:
        return self.is_matrix and is_sharded(self.spec.axes[-1])

    @property
    def is_indexed(self) -> bool:
        """Whether a layer may take rows of it. A table that is quantized as stored is an LM head, and no embedding."""
        return self.spec.role == Role.PER_HEAD or (self.spec.role == Role.TABLE and not self.as_stored)

    @property
    def has_tensor_per_index(self) -> bool:
        """Whether each entry of its stack, such as an expert, has tensors of its own."""
        return "#" in self.source.names[0]

    def servable(self, stored: Scheme | None) -> Scheme | None:
        """The scheme in which it is stored, unless that must be undone: a layer that takes rows needs them in order."""
        return None if stored and stored.act_order and self.spec.role == Role.PER_HEAD else stored

    def parts(self) -> list["Parameter"]:
        """A parameter for each of the fused tensors."""
        parts = []
        for name, outputs in zip(self.source.names, self.spec.outputs, strict=True):
            spec = dataclasses.replace(self.spec, outputs=(outputs,))
            parts.append(dataclasses.replace(self, source=Source((name,)), spec=spec, is_split=False))
        return parts

    def anonymous(self) -> "Parameter":
        """Equal for those that cost the same, and can share a program."""
        return dataclasses.replace(self, source=Source(()))

    def widened(self, model_dtype: DTypeLike) -> "Parameter":
        if self.is_fp8 or self.is_integer:
            return self
        return dataclasses.replace(self, dtype=jnp.promote_types(self.dtype, model_dtype))

    def resolved(self, present: Collection[str]) -> "Parameter | None":
        """As a checkpoint with these tensors fills it, or None if it is optional and absent.

        A fine-tune may train the LM head and still say that it is tied, and transformers too then uses the stored one.
        """
        if self.source.names[0] in present:
            return self
        if self.source.stacked and self.source.stacked in present:
            return dataclasses.replace(self, source=Source((self.source.stacked,)))
        if self.tied_to:
            return dataclasses.replace(self, source=self.tied_to)
        return None if self.spec.optional else self

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and the shape of each."""
        spec, names = self.spec, self.source.names
        outputs = [part.size for part in spec.outputs]
        if len(names) == 1:
            outputs = [sum(outputs)]
        shapes: dict[str, tuple[int, ...]] = {}
        for name, size in zip(names, outputs, strict=True):
            shape = (size, spec.inputs.size) if spec.inputs else (size,)
            if self.source.transposed:
                shape = shape[::-1]
            if not spec.stack:
                shapes[name] = shape
            elif self.has_tensor_per_index:
                shapes |= {name.replace("#", str(index)): shape for index in range(spec.stack.size)}
            else:
                shapes[name] = (spec.stack.size, *shape)
        return shapes

    def shard_shape(self, of_axes: Sequence[Partition]) -> tuple[int, ...]:
        dimensions = zip(self.spec.dimensions, of_axes, strict=True)
        return tuple(sum(part.width(partition.parts) for part in parts) for parts, partition in dimensions)

    def shape_on_device(self, layout: Layout) -> tuple[int, ...]:
        return self.shard_shape(partitions(layout, self.spec.axes))

    def array_type(self, mesh: StageMesh) -> jax.ShapeDtypeStruct:
        return mesh.type(self.shape_on_device(mesh.layout), self.dtype, self.spec.axes)

    def scale_groups(self, layout: Layout) -> ScaleGroups:
        assert self.scheme and self.spec.inputs
        return ScaleGroups(self.spec.inputs, partitions(layout, self.spec.axes)[-1].parts, self.scheme.group_size)

    def bytes_on_device(self, layout: Layout) -> int:
        *rows, width = self.shape_on_device(layout)
        scheme = self.scheme
        if not scheme:
            return math.prod(rows) * width * self.dtype.itemsize
        groups = width // self.scale_groups(layout).local_size
        row_bytes = math.ceil(width * BITS[scheme.weights] / 8) + groups * BITS[scheme.scales] // 8
        if scheme.asymmetric:
            row_bytes += groups * ZERO_POINT_TYPE.itemsize
        if scheme.has_global_scale:
            row_bytes += GLOBAL_SCALE_TYPE.itemsize
        order_bytes = math.prod(rows[:-1]) * width * ORDER_TYPE.itemsize if scheme.act_order else 0
        return math.prod(rows) * row_bytes + order_bytes


def list_parameters(model: nnx.Module, tensor_names: Mapping[str, Source]) -> list[Parameter]:
    """The parameters, in the order of the model's flattened state."""
    parameters = []
    for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        path = ".".join(map(str, keys))
        parameters.append(Parameter(path, find_source(path, tensor_names), variable.spec, variable.get_value().dtype))
    return parameters


def find_source(path: str, tensor_names: Mapping[str, Source]) -> Source:
    """A parameter's tensor has the name of its path, unless a key is the end of that path, or else of its module's.

    The longest such key is replaced by the names that it maps to.
    """
    module, _, leaf = path.rpartition(".")
    for name, ending in ((path, ""), (module, f".{leaf}")):
        keys = [key for key in tensor_names if f".{name}".endswith(f".{key}")]
        if keys:
            key = max(keys, key=len)
            source, parent = tensor_names[key], name.removesuffix(key)
            stacked = parent + source.stacked if source.stacked and leaf == "weight" else ""
            return source._replace(names=tuple(parent + new + ending for new in source.names), stacked=stacked)
    return Source((path,))

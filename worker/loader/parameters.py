"""A stage's parameters: their shapes, and the checkpoint tensors that they are made of."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from podserve.config.cuts import Cut, Even
from podserve.config.errors import SetupError
from podserve.config.names import Stored, owner
from podserve.config.schemes import Scheme
from podserve.worker.distributed.mesh import Axes, Partition, StageMesh
from podserve.worker.models import Decoder
from podserve.worker.models.siglip import Siglip


class Parameter(NamedTuple):
    """Its axes are experts, if it has any; then outputs; then inputs, unless it is a vector."""

    stored: Stored
    experts: int
    parts: tuple[Cut, ...]  # of the outputs, stacked in this order on each shard
    columns: tuple[Cut, ...]
    axes: Axes
    precise: bool
    indexed: bool
    optional: bool
    scheme: Scheme | None = None
    as_stored: bool = False  # Its scheme is that of its tensors, whatever the config let expect.
    narrow: bool = False  # It stays in bfloat16, as it is stored, in a model of float32.

    @property
    def unnamed(self) -> "Parameter":
        """Equal for those that can share a program."""
        return self._replace(stored=Stored(()))

    @property
    def is_one_for_all_experts(self) -> bool:
        return bool(self.experts) and "#" not in self.stored.names[0]

    @property
    def is_plain_projection(self) -> bool:
        """A decoder gives to `project` every matrix that reads or writes its hidden state, except those of experts."""
        return bool(self.columns) and "embed" in self.axes and not (self.experts or self.scheme)

    def piece(self, shares: Sequence[Partition]) -> tuple[int, ...]:
        cuts = [(Even(self.experts),)] * bool(self.experts) + [self.parts] + [self.columns] * len(self.columns)
        return tuple(sum(cut.width(share.parts) for cut in axis) for axis, share in zip(cuts, shares, strict=True))

    def type(self, mesh: StageMesh, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
        """Before any quantization."""
        own = jnp.float32 if self.precise else jnp.bfloat16 if self.narrow else dtype
        return mesh.type(self.piece(mesh.partitions(self.axes)), own, self.axes)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and the shape of each."""
        names, sizes = self.stored.names, [part.size for part in self.parts]
        found = {}
        for name, outputs in zip(names, sizes if names[1:] else [sum(sizes)], strict=True):
            shape = (outputs, *(cut.size for cut in self.columns))[:: -1 if self.stored.transposed else 1]
            if self.is_one_for_all_experts:
                found[name] = (self.experts, *shape)
            else:
                found |= {name.replace("#", str(expert)): shape for expert in range(self.experts or 1)}
        return found


def list_parameters(model: Decoder | Siglip, present: Collection[str] = ()) -> list[Parameter | None]:
    """In the order of the model's flattened state, with None for an optional one that is not `present`.

    A tied head is made of the embedding, unless it is present. A fine-tune may train the head and still say that it is
    tied, and transformers too then uses the stored one.
    """
    if isinstance(model, Siglip):
        found = nnx.to_flat_state(nnx.state(model))
        return [_parameter(model.spec.naming.find(".".join(map(str, path))), variable) for path, variable in found]
    spec, schemes, parameters = model.spec, model.spec.schemes, list[Parameter | None]()
    for (*path, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        module = ".".join(str(model.stage.layers[part] if isinstance(part, int) else part) for part in path)
        entry = spec.naming.find(f"{module}.{leaf}")
        if module == "head" and spec.tied_embeddings and entry.names[0] not in present:
            entry = spec.naming.find(f"embedding.{leaf}")
        parameter = _parameter(entry, variable)
        if leaf == "weight":
            parameter = parameter._replace(scheme=schemes.get(module), as_stored=module in spec.as_stored)
        parameters.append(None if parameter.optional and entry.names[0] not in present else parameter)
    return parameters


def _parameter(entry: Stored, variable: nnx.Param) -> Parameter:
    declared = (field for field in Parameter._fields[1:] if field not in Parameter._field_defaults)
    return Parameter(entry, *(getattr(variable, field) for field in declared))


def check_all_are_used(model: Decoder, wanted: Collection[str], present: Collection[str]) -> None:
    for name in sorted(present):
        if not (owner(name) in wanted or _is_skipped(model, name) or _is_another_stages(model, name)):
            raise SetupError(f"The checkpoint holds the tensor {name}, which the model in config.json does not use.")


def _is_skipped(model: Decoder, tensor: str) -> bool:
    return any(fnmatch.fnmatchcase(tensor, pattern) for pattern in model.spec.naming.skipped)


def _is_another_stages(model: Decoder, tensor: str) -> bool:
    """Then that stage checks it. No stage has the layers that predict further tokens."""
    spec = model.spec
    if number := re.search(r"\.(\d+)\.", tensor):
        return int(number[1]) not in model.stage.layers and int(number[1]) < len(spec.layers) + spec.unused_layers
    ends = ("embedding", "norm", "head")
    return any(tensor.startswith(f"{spec.naming.names[module]}.") and not hasattr(model, module) for module in ends)

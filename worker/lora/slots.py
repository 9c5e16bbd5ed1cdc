"""The slots that hold adapters on a stage's devices. The scheduler decides which adapter is in which."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from podserve.common.checkpoint.lora import Adapter
from podserve.config.errors import SetupError
from podserve.config.lora import LoraSizes
from podserve.config.parallel import Layout
from podserve.config.sizes import DTYPE_BYTES, GIB
from podserve.kernels.lora.base import Factors, LoraKernel, LoraMatrix
from podserve.worker.distributed.device import host_memory
from podserve.worker.distributed.mesh import StageMesh, shard_shape
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.loader.parameters import Parameter
from podserve.worker.loader.shard_reader import READER_THREADS
from podserve.worker.lora.host_adapter import HostAdapter
from podserve.worker.lora.stacks import find_stacks


def slot_types(parameters: Sequence[Parameter], sizes: LoraSizes, mesh: StageMesh, dtype: DTypeLike) -> list[Factors]:
    return [stack.types(sizes.slots, sizes.rank, mesh, dtype) for stack in find_stacks(parameters)]


def slot_bytes(parameters: Sequence[Parameter], sizes: LoraSizes, layout: Layout, dtype: str) -> int:
    """What the slots take of one device, with one more adapter that is on its way into a slot."""
    numbers = sum(stack.shard_size(layout, sizes.rank) for stack in find_stacks(parameters))
    return (sizes.slots + 1) * numbers * DTYPE_BYTES[dtype]


def kernel_choices(parameters: Sequence[Parameter], sizes: LoraSizes, mesh: StageMesh, dtype: DTypeLike) -> list[str]:
    shapes = [stack.shape(mesh.layout, sizes.rank) for stack in find_stacks(parameters)]
    return list(dict.fromkeys(mesh.kernels.lora(shape, dtype).description for shape in shapes))


def attach(
    weights: Sequence[Any],
    factors: Sequence[Factors],
    adapter_slot_of_token: Int[Array, " tokens"],
    parameters: Sequence[Parameter],
    mesh: StageMesh,
) -> list[Any]:
    """The weights of a stage's parameters, with their adapters for one step. The base model's slot is -1."""
    attached = list(weights)
    metadata: dict[LoraKernel, Any] = {}
    for stack, of_stack in zip(find_stacks(parameters), factors, strict=True):
        num_slots, _, rank, _ = of_stack.lora_b.shape
        shape = stack.shape(mesh.layout, rank)
        kernel = mesh.kernels.lora(shape, of_stack.lora_b.dtype).kernel
        if kernel not in metadata:  # The barrier keeps XLA from fusing this index arithmetic into every layer.
            metadata[kernel] = lax.optimization_barrier(kernel.build_metadata(adapter_slot_of_token, num_slots))
        for number, position in enumerate(stack.members):
            if weights[position] is not None:
                index = np.array([number], np.int32)
                attached[position] = LoraMatrix(weights[position], of_stack, index, shape, kernel, metadata[kernel])
    return attached


class AdapterSlots:
    """Making one reads all adapters into host memory, or refuses one. `start` then allocates the slots."""

    def __init__(
        self,
        model: AbstractModel,
        parameters: Sequence[Parameter],
        adapters: Sequence[Adapter],
        sizes: LoraSizes,
        mesh: StageMesh,
        dtype: DTypeLike,
        workers_here: int = 1,
    ) -> None:
        """`workers_here` share this host's memory."""
        self._model, self._parameters, self._sizes, self._mesh = model, parameters, sizes, mesh
        self._dtype, self._workers_here = jnp.dtype(dtype), workers_here
        self._types = slot_types(parameters, sizes, mesh, dtype)
        self._one_slot = slot_types(parameters, LoraSizes(1, sizes.rank), mesh, dtype)
        self._slot_number = mesh.type((), np.int32)
        self._adapters: dict[str, HostAdapter] = {}
        self.factors: list[Factors] = []  # `load` replaces them, and the old ones are then invalid.
        self._read(adapters)

    @property
    def host_bytes(self) -> int:
        return sum(adapter.nbytes for adapter in self._adapters.values())

    def add(self, adapter: Adapter) -> None:
        """Reads one more into host memory. Nothing is compiled."""
        self._read([adapter])

    def start(self) -> None:
        """Allocates the slots, and compiles the copy into one."""
        mesh, arguments = self._mesh, (self._types, self._one_slot, self._slot_number)
        self._write = mesh.program(_write_slot, arguments, self._types, donate=(0,)).lower(*arguments).compile()

        def zeros() -> list[Factors]:
            return jax.tree.map(lambda type_: jnp.zeros(shard_shape(type_), type_.dtype), self._types)

        self.factors = mesh.program(zeros, (), self._types)()

    def load(self, adapter_slot: int, name: str) -> None:
        """Begins to copy an adapter into a slot, in place, after the steps that have been dispatched.

        All hosts of a stage must call this in the same order among their steps.
        """
        mesh, rank = self._mesh, self._sizes.rank
        # The device has room for only one adapter beside the slots, so the one before must have reached its own.
        jax.block_until_ready(self.factors)
        incoming = [
            Factors(
                mesh.put(types.lora_a, functools.partial(factors.lora_a, rank=rank)),
                mesh.put(types.lora_b, functools.partial(factors.lora_b, rank=rank)),
            )
            for factors, types in zip(self._adapters[name].factors, self._one_slot, strict=True)
        ]
        number = mesh.put(self._slot_number, lambda place: np.array(adapter_slot))
        self.factors = self._write(self.factors, incoming, number)

    def _read(self, adapters: Sequence[Adapter]) -> None:
        opened = {
            adapter.name: HostAdapter(adapter, self._model, self._parameters, self._sizes.rank, self._mesh, self._dtype)
            for adapter in adapters
        }
        wanted, free = self._workers_here * sum(adapter.nbytes for adapter in opened.values()), host_memory()
        if wanted > free:
            raise SetupError(
                f"The adapters need {wanted / GIB:.1f} GiB of a host's memory, and {free / GIB:.1f} GiB is free. Give "
                "--lora-modules fewer of them, or use hosts with more memory, or more hosts for an engine."
            )
        with ThreadPoolExecutor(READER_THREADS) as threads:
            list(threads.map(HostAdapter.read, opened.values()))
        self._adapters |= opened


def _write_slot(factors: list[Factors], incoming: list[Factors], slot: Array) -> list[Factors]:
    return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, slot, axis=0), factors, incoming)

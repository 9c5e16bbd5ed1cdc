"""The few programs that a worker runs, and the state that they pass on.

All are compiled ahead of time, for fixed shapes. A compiled program cannot recompile: given another shape it
fails, instead of stalling every stream.
"""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from ..config.model import ModelSpec
from ..config.sizing import Sizes
from ..kernels.ragged import Geometry, Spans, locate
from ..kernels.table import AttentionKernel, choose_attention
from ..protos.worker_pb2 import SlotReset
from . import sampling
from .inputs import Packer
from .layers.attention import Batch
from .models import Decoder
from .sharding import Axes, sharding


class State(NamedTuple):
    """What stays on the device between steps. Each program that changes a part is given that part to reuse."""

    caches: list[Any]  # by layer
    tables: dict[str, Any]  # by pool: [slots, blocks of a sequence]
    slots: sampling.Slots


class Pool(NamedTuple):
    geometry: Geometry
    kernel: AttentionKernel
    choice: str


class Programs:
    def __init__(self, spec: ModelSpec, model: Decoder, sizes: Sizes, mesh: Mesh, dtype: jnp.dtype) -> None:
        self._spec, self._sizes, self._mesh, self._dtype = spec, sizes, mesh, dtype
        self._graph, state = nnx.split(model)
        self._tree = jax.tree.structure(state)
        self.pools: dict[str, Pool] = {}
        for attention in {layer.attention.cache: layer.attention for layer in spec.layers}.values():
            geometry = Geometry(attention.heads, attention.kv_heads, attention.head_dim, sizes.block_size)
            self.pools[attention.cache] = Pool(geometry, *choose_attention(mesh.local_devices[0], geometry, dtype))
        self.packer = Packer(sizes, list(self.pools))
        self._compiled: dict[tuple[str, int], Callable[..., Any]] = {}

    def __getitem__(self, key: tuple[str, int]) -> Callable[..., Any]:
        """The named program for the smallest bucket that holds so many tokens or rows."""
        name, size = key
        buckets = self._sizes.token_buckets if name == "backbone" else self._sizes.batch_buckets
        return self._compiled[name, size and next(bucket for bucket in buckets if bucket >= size)]

    def state_types(self) -> State:
        sizes, slots = self._sizes, self._sizes.max_num_seqs
        pools = [self.pools[layer.attention.cache] for layer in self._spec.layers]
        row = sampling.slot_row(SlotReset(), self._spec.vocab_size)
        return State(
            caches=[
                self._type(pool.kernel.cache_shape(sizes.blocks, pool.geometry), self._dtype, ("blocks", "heads"))
                for pool in pools
            ],
            tables=dict.fromkeys(self.pools, self._type((slots, sizes.blocks_per_sequence), jnp.int32, ("slots",))),
            slots=jax.tree.map(lambda field: self._type((slots, *field.shape), field.dtype, ("slots",)), row),
        )

    def compile(self, weights: list[jax.ShapeDtypeStruct], report: Callable[[int, int], None]) -> None:
        jobs = list(self._jobs(weights))
        # A GPU or a TPU multiplies float32 at lower precision unless told not to.
        precision = "highest" if self._dtype == jnp.float32 else "default"
        # Tracing holds the GIL and compiling does not, so one program compiles while the next is traced.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads, jax.default_matmul_precision(precision):
            compiling: dict[tuple[str, int], Future[Any]] = {}
            for key, program, arguments in jobs:
                report(sum(future.done() for future in compiling.values()), len(jobs))
                compiling[key] = threads.submit(program.lower(*arguments).compile)
            for key, future in compiling.items():
                self._compiled[key] = future.result()
                report(sum(future.done() for future in compiling.values()), len(jobs))

    def _jobs(self, weights: list[jax.ShapeDtypeStruct]) -> Iterator[tuple[tuple[str, int], Any, tuple[Any, ...]]]:
        sizes, state = self._sizes, self.state_types()
        packed = self._type((self.packer.length,), jnp.int32, ("tokens",))
        hidden = self._type((sizes.token_buckets[-1], self._spec.embed), self._dtype, ("tokens",))

        def job(name: str, size: int, function: Any, arguments: tuple, results: Any, donate: tuple = ()) -> Any:
            sized = functools.partial(function, size)
            sized.__name__ = f"{name}_{size}"  # type: ignore[attr-defined]
            shardings = jax.tree.map(lambda result: result.sharding, results)
            return (name, size), jax.jit(sized, donate_argnums=donate, out_shardings=shardings), arguments

        for size in sizes.token_buckets:
            arguments = weights, state.caches, state.tables, state.slots.last_token, packed
            yield job("backbone", size, self._backbone, arguments, (hidden, state.caches, state.tables), (1, 2))
        for size in sizes.batch_buckets:
            logits = self._type((size, self._spec.vocab_size), jnp.float32, ("tokens",))
            tokens = self._type((size,), jnp.int32, ("tokens",))
            yield job("head", size, self._head, (weights, hidden, packed), logits)
            for name, truncate in (("sample", False), ("sample_truncated", True)):
                sample = functools.partial(self._sample, truncate)
                yield job(name, size, sample, (logits, state.slots, packed), (tokens, state.slots), (1,))
            yield job("logprobs", size, self._logprobs, (logits, tokens), tokens)
        whole = state.tables, state.slots
        row = jax.tree.map(lambda field: self._type(field.shape[1:], field.dtype, ()), whole)
        yield job("reset", 0, self._reset, (whole, row, self._type((), jnp.int32, ())), whole, (0,))

    def _type(self, shape: tuple[int, ...], dtype: Any, axes: Axes) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self._mesh, axes))

    def _model(self, weights: list[Array]) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))

    def _backbone(
        self, size: int, weights: list[Array], caches: list[Array], tables: dict[str, Array], last: Array, packed: Array
    ) -> tuple[Array, list[Array], dict[str, Array]]:
        inputs = self.packer.unpack(packed)
        spans = Spans(inputs.slots[:size], inputs.starts[:size], inputs.counts[:size])
        tokens = locate(spans, size)
        plans, tables = {}, dict(tables)
        for (name, pool), (slots, indices, blocks) in zip(self.pools.items(), inputs.grants, strict=True):
            tables[name] = tables[name].at[slots, indices].set(blocks, mode="drop")
            plans[name] = pool.kernel.plan(spans, tokens, tables[name], self._sizes.blocks, pool.geometry)
        ids = jnp.where(inputs.tokens[:size] < 0, last[spans.slot[tokens.span]], inputs.tokens[:size])
        # The barrier keeps XLA from fusing this index arithmetic into every layer.
        positions, plans = jax.lax.optimization_barrier((tokens.position, plans))
        batch = Batch(positions, {name: pool.kernel for name, pool in self.pools.items()}, plans)
        hidden, caches = self._model(weights)(ids, caches, batch)
        # One shape for all buckets, so that the head compiles once for each batch size and not for each pair.
        return jnp.pad(hidden, ((0, self._sizes.token_buckets[-1] - size), (0, 0))), caches, tables

    def _head(self, size: int, weights: list[Array], hidden: Array, packed: Array) -> Array:
        return self._model(weights).logits(hidden[self.packer.unpack(packed).rows[:size]])

    def _sample(
        self, truncate: bool, size: int, logits: Array, slots: sampling.Slots, packed: Array
    ) -> tuple[Array, sampling.Slots]:
        inputs = self.packer.unpack(packed)
        return sampling.sample(logits, slots, inputs.row_slots[:size], inputs.row_positions[:size], truncate)

    @staticmethod
    def _logprobs(_: int, logits: Array, tokens: Array) -> tuple[Array, Array, Array]:
        return sampling.log_probabilities(logits, tokens)

    @staticmethod
    def _reset(_: int, whole: Any, row: Any, slot: Array) -> Any:
        return jax.tree.map(lambda field, value: field.at[slot].set(value), whole, row)

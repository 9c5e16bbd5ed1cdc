"""The few programs that a stage runs, and the state that they pass on. Each is written for one device of the mesh.

All are compiled ahead of time, for fixed shapes. A compiled program cannot recompile: given another shape it
fails, instead of stalling every stream.
"""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from podserve.config.cuts import Even
from podserve.config.mlps import ExpertsSpec
from podserve.config.pools import most_tiles
from podserve.config.sizing import Sizes
from podserve.kernels import matmul_cpu
from podserve.kernels.attention.bidirectional import locate_images
from podserve.kernels.matmul import LoraMatrix
from podserve.kernels.ragged import Spans, locate_tokens
from podserve.protos.worker_pb2 import SlotReset
from podserve.worker.compilation.executables import Executables
from podserve.worker.distributed import collectives
from podserve.worker.distributed.collectives import DP_AXIS
from podserve.worker.distributed.mesh import StageMesh, shard_shape
from podserve.worker.layers.batch import Batch
from podserve.worker.models import Decoder
from podserve.worker.runner.inputs import Packer
from podserve.worker.runner.kv_cache import PagedPool, make_pools
from podserve.worker.sampling import sampler as sampling
from podserve.worker.sampling.logprobs import log_probabilities

Type = jax.ShapeDtypeStruct


class State(NamedTuple):
    """What stays on the device between steps. Each program that changes a part is given that part to reuse."""

    caches: list[Any]  # by layer
    tables: dict[str, Any]  # by pool: [slots, blocks of a sequence]
    slots: Any  # the sampler's, on the last stage
    experts_read: Any  # by each device in all steps, modulo 2^32, if the stage has any. A roofline needs it.
    images: Any  # [tiles, tokens, embed] of the current step, on a first stage that has an encoder


def precision_for(dtype: jnp.dtype) -> Any:
    """A GPU or a TPU multiplies float32 at lower precision unless told not to."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


def _name(kind: str, size: int) -> str:
    return f"{kind}_{size}"


class Programs:
    def __init__(self, model: Decoder, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype) -> None:
        self.stage, self.sizes, self.mesh = model.stage, sizes, mesh
        self.spec, self._dtype = model.spec, dtype
        self._graph, state = nnx.split(model)
        self._tree = jax.tree.structure(state)
        self._layers = [model.spec.layers[index] for index in model.stage.layers]
        self.pools = make_pools(model.spec.mixers(model.stage.layers), sizes, mesh, dtype)
        self.choices = list(dict.fromkeys(pool.choice for pool in self.pools.values()))  # of kernels, with reasons
        self._grouped_matmul: Any = None
        if mixture := next((layer.mlp for layer in self._layers if isinstance(layer.mlp, ExpertsSpec)), None):
            embed, width = model.spec.embed, mixture.held(mesh.split)[1]
            shapes = (mixture.expert.inputs * width, embed), (embed, width)
            kernel, choice = mesh.kernels.grouped_matmul(shapes, dtype)
            self._grouped_matmul = kernel.grouped_matmul
            if any(isinstance(it.mlp, ExpertsSpec) and "mlp.routed.up" not in dict(it.schemes) for it in self._layers):
                self.choices.append(choice)
        self.packer = Packer(sizes, list(self.pools))
        self.packed_type = mesh.type((self.packer.length,), jnp.int32, ("tokens",))
        self.vocab_width = model.spec.vocabulary.width(mesh.tp_size)
        self.state_types = self._state_types()
        rows = [math.prod(shard_shape(field)[1:]) for field in jax.tree.leaves(self.state_types[1:3])]
        self._reset_cuts = list(itertools.accumulate([1, *rows]))
        # A slot's number, and then its row of each table and of the sampler's state, as raw words.
        self.reset_type = mesh.type((1, self._reset_cuts[-1]), jnp.int32, ("slots", "vocab"))
        self._compiled: dict[tuple[str, int], Any] = {}

    def __getitem__(self, key: tuple[str, int]) -> Any:
        """The named program for the smallest bucket that holds so many tokens or rows."""
        return self._compiled[key[0], self.bucket(*key)]

    def bucket(self, name: str, size: int) -> int:
        buckets = self.sizes.token_buckets if name == "backbone" else self.sizes.batch_buckets
        return size and next(bucket for bucket in buckets if bucket >= size)

    def activations_type(self, size: int) -> Type:
        """Between stages. Every shard of a rank has them all, so each sends only some of the columns."""
        return self.mesh.type((size, Even(self.spec.embed).width(self.mesh.tp_size)), self._dtype, ("tokens", "share"))

    def tokens_type(self, size: int) -> Type:
        """Every device has those of all ranks, so that one host can reply."""
        return self.mesh.type((self.mesh.dp_size, size), jnp.int32)

    def masks_type(self, size: int) -> Type:
        """With several shards, each has whole groups of the vocabulary, and so whole bytes."""
        return self.mesh.type((size, -(-self.vocab_width // 8)), jnp.uint8, ("tokens", "vocab"))

    def jobs(self, weights: list[Any]) -> dict[tuple[str, int], tuple[Any, tuple[Any, ...]]]:
        """By name and bucket: each program, and the types of its arguments."""
        arrays, self._weights_tree = jax.tree.flatten(weights)  # Programs take only arrays, which is quicker to pass.
        return {key: (program, arguments) for key, program, arguments in self._jobs(arrays)}

    def compile(self, weights: list[Any], report: Callable[[int, int], None], keep: bool = False) -> None:
        """`weights` are the parameters' types. With `keep`, the programs come from the compile cache, or go there."""
        spec = dataclasses.replace(self.spec, as_stored=frozenset(), draft=None)  # A set prints in any order.
        kept = Executables(self.mesh, spec, self.stage, self.sizes, self._dtype, weights) if keep else None
        jobs = self.jobs(weights)

        def build(key: tuple[str, int], lowered: jax.stages.Lowered) -> None:
            options = self._compiler_options(key[0])
            self._compiled[key] = kept.compile(_name(*key), lowered, options) if kept else lowered.compile(options)

        # Tracing holds the GIL and compiling does not, so one program compiles while the next is traced.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads, precision_for(self._dtype):
            found = threads.map(lambda key: kept and kept.find(_name(*key)), jobs)
            building = []
            for (key, (program, arguments)), compiled in zip(jobs.items(), found, strict=True):
                report(len(self._compiled), len(jobs))
                if compiled:
                    self._compiled[key] = compiled
                else:
                    building.append(threads.submit(build, key, program.lower(*arguments)))
            for future in building:
                future.result()
                report(len(self._compiled), len(jobs))

    def _compiler_options(self, name: str) -> dict[str, Any] | None:
        return matmul_cpu.COMPILER_OPTIONS if self.mesh.platform == "cpu" and name in ("backbone", "head") else None

    def _state_types(self) -> State:
        sizes, slots, type_ = self.sizes, self.sizes.max_num_seqs, self.mesh.type
        row = sampling.slot_row(SlotReset(), self.vocab_width)
        sampler = jax.tree.map(lambda field: type_((slots, *field.shape), field.dtype, ("slots",)), row)
        sampler = sampler._replace(seen=type_((slots, self.vocab_width), jnp.int32, ("slots", "vocab")))
        images = most_tiles(sizes.token_buckets[-1], sizes.tile_tokens), sizes.tile_tokens, self.spec.embed
        return State(
            caches=[layer.mixer and self.pools[layer.mixer.cache].cache_type for layer in self._layers],
            tables=dict.fromkeys(self.pools, type_((slots, sizes.blocks_per_sequence), jnp.int32, ("slots",))),
            slots=sampler if self.stage.last else None,
            experts_read=type_((1, 1), jnp.uint32, ("slots", "share")) if self._grouped_matmul else None,
            images=type_(images, self._dtype, ("tokens",)) if sizes.tile_tokens and self.stage.first else None,
        )

    def _jobs(self, weights: list[Type]) -> Iterator[tuple[tuple[str, int], Any, tuple[Any, ...]]]:
        sizes, state, packed, type_ = self.sizes, self.state_types, self.packed_type, self.mesh.type
        hidden = type_((sizes.token_buckets[-1], self.spec.embed), self._dtype, ("tokens",))

        def job(name: str, size: int, function: Any, arguments: tuple, results: Any, donate: tuple = ()) -> Any:
            sized = functools.partial(function, size)
            sized.__name__ = _name(name, size)  # type: ignore[attr-defined]
            return (name, size), self.mesh.program(sized, arguments, results, donate), arguments

        for size in sizes.token_buckets:
            source = state.slots and state.slots.last_token if self.stage.first else self.activations_type(size)
            changed = state._replace(slots=None)
            results = hidden if self.stage.last else self.activations_type(size), changed
            yield job("backbone", size, self._backbone, (weights, changed, source, packed), results, (1,))
        for size in sizes.batch_buckets if self.stage.last else ():
            logits, tokens = type_((size, self.vocab_width), jnp.float32, ("tokens", "vocab")), self.tokens_type(size)
            yield job("head", size, self._head, (weights, hidden, packed), logits)
            yield job("mask", size, lambda _, *both: sampling.mask(*both), (logits, self.masks_type(size)), logits)
            for truncation in sampling.Truncation:
                sample = functools.partial(self._sample, truncation)
                yield job(truncation.program, size, sample, (logits, state.slots, packed), (tokens, state.slots), (1,))
            yield job("logprobs", size, self._logprobs, (logits, tokens), tokens)
        if self.spec.pools and self.stage.last:
            size = sizes.batch_buckets[-1]
            sums = type_((self.mesh.dp_size, size, self.spec.embed), jnp.float32)
            yield job("pool", size, self._pool, (weights, hidden, packed), sums)
        yield job("reset", 0, self._reset, (state[1:3], self.reset_type), state[1:3], (0,))

    def _model(self, arrays: list[Array], adapters: Array | None = None) -> Decoder:
        weights = jax.tree.unflatten(self._weights_tree, arrays)
        weights = [
            dataclasses.replace(it, adapter_of_token=adapters) if isinstance(it, LoraMatrix) else it for it in weights
        ]
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))

    def _backbone(
        self, size: int, weights: list[Array], state: State, source: Any, packed: Array
    ) -> tuple[Array, State]:
        """`source` is the previous stage's activations, or, if this stage also samples, each slot's last token."""
        inputs, embed, width = self.packer.unpack(packed), self.spec.embed, self.sizes.tile_tokens
        most = min(size, self.sizes.max_num_seqs)  # A TPU kernel's scalar memory has a row of the table for each.
        spans = Spans(inputs.slots[:most], inputs.starts[:most], inputs.counts[:most])
        tokens = locate_tokens(spans, size)
        model = self._model(weights, inputs.adapters[tokens.span] if self.sizes.adapters else None)
        images = locate_images(spans, inputs.patches[0], inputs.patches[1], width, size) if 0 < width <= size else None
        plans, tables = {}, dict(state.tables)
        for (name, pool), (slots, indices, blocks) in zip(self.pools.items(), inputs.grants, strict=True):
            tables[name] = tables[name].at[slots, indices].set(blocks, mode="drop")
            plans[name] = pool.plan(spans, tokens, tables[name])
        # The barrier keeps XLA from fusing this index arithmetic into every layer.
        positions, real, plans = lax.optimization_barrier((tokens.position, tokens.real, plans))
        if self.stage.first:
            ids = inputs.tokens[:size]
            ids = jnp.where(ids < 0, source[spans.slot[tokens.span]], ids) if self.stage.last else ids
            x = model.embed(ids, self._dtype)
            x = x.at[images.token].set(state.images, mode="drop") if images else x
        else:
            x = collectives.all_gather(source, axis=1)[:, :embed]
        paged = {name: pool for name, pool in self.pools.items() if isinstance(pool, PagedPool)}
        kernels = {name: pool.kernel for name, pool in self.pools.items()}
        batch = Batch(positions, real, kernels, plans, self.mesh.split, self._grouped_matmul)
        if images and self.spec.vision and self.spec.vision.both_ways:
            batch.both_ways = {
                it: functools.partial(paged[it].attend_bidirectional, tables[it], images) for it in paged
            }
        x, caches = model(x, state.caches, batch)
        state = state._replace(caches=caches, tables=tables)
        if batch.expert_rows:
            read = (jnp.stack(batch.expert_rows) > 0).sum(dtype=jnp.uint32)
            state = state._replace(experts_read=state.experts_read + read)
        if self.stage.last:
            # One shape for all buckets, so that the head compiles once for each batch size and not for each pair.
            return lax.dynamic_update_slice(lax.empty((self.sizes.token_buckets[-1], embed), x.dtype), x, (0, 0)), state
        columns = jnp.pad(x, ((0, 0), (0, -embed % collectives.tp_size()))).reshape(size, collectives.tp_size(), -1)
        return columns[:, collectives.tp_rank()], state

    def _head(self, size: int, weights: list[Array], hidden: Array, packed: Array) -> Array:
        return self._model(weights).logits(hidden[self.packer.unpack(packed).rows[:size]])

    def _pool(self, size: int, weights: list[Array], hidden: Array, packed: Array) -> Array:
        return lax.all_gather(self._model(weights).pool(hidden, self.packer.unpack(packed).tokens, size), DP_AXIS)

    def _sample(
        self, truncation: sampling.Truncation, size: int, logits: Array, slots: sampling.Slots, packed: Array
    ) -> tuple[Array, sampling.Slots]:
        inputs, most = self.packer.unpack(packed), self.sizes.drafts_each
        rows = inputs.row_slots[:size]
        drafts = sampling.Drafts.find(rows, inputs.tokens[inputs.rows[:size]], most) if most else None
        tokens, slots = sampling.sample(logits, slots, rows, inputs.row_positions[:size], truncation, drafts)
        return lax.all_gather(tokens, DP_AXIS), slots

    @staticmethod
    def _logprobs(_: int, logits: Array, tokens: Array) -> tuple[Array, Array, Array]:
        return lax.all_gather(log_probabilities(logits, tokens[lax.axis_index(DP_AXIS)]), DP_AXIS)

    def _reset(self, _: int, state: Any, words: Array) -> Any:
        fields, tree = jax.tree.flatten(state)
        slot, *rows = jnp.split(words[0], self._reset_cuts[:-1])
        rows = [
            field.at[slot[0]].set(row.view(field.dtype).reshape(field.shape[1:]), mode="drop")
            for field, row in zip(fields, rows, strict=True)
        ]
        return jax.tree.unflatten(tree, rows)

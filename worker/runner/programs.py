"""The few programs that a stage runs, with the types of their arguments.

All are compiled ahead of time, for fixed shapes. A compiled program cannot recompile: given another shape it
fails, instead of stalling every stream.
"""

import functools
import gc
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from podserve.config.pools import most_patches
from podserve.config.sizes import Sizes
from podserve.protos.worker_pb2 import SlotReset
from podserve.worker.compilation.executables import Executables
from podserve.worker.compilation.options import MULTI_STEP, compiler_options
from podserve.worker.distributed.collectives import DP_AXIS
from podserve.worker.distributed.mesh import StageMesh, shard_shape
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.distributed.stages import Stage, whole_model
from podserve.worker.layers.embedding import vocab_shards
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.runner.forward import ForwardPass, State
from podserve.worker.sampling import sampler
from podserve.worker.sampling.logprobs import log_probabilities

Type = jax.ShapeDtypeStruct
Key = tuple[str, int]  # a program's name, and its bucket
MOST_COMPILER_THREADS = 16
RESETS_AT_ONCE = 8  # slots of each DP rank


class Program(NamedTuple):
    jitted: Any
    arguments: tuple[Any, ...]  # their types


def precision_for(dtype: jnp.dtype) -> Any:
    """A GPU or a TPU multiplies float32 at lower precision unless told not to."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


def multi_step_program(truncation: sampler.Truncation | None) -> str:
    """The name of the one with this sampler. None is for plain greedy rows."""
    return MULTI_STEP + ("greedy" if truncation is None else truncation.program)


class Programs:
    def __init__(
        self, model: AbstractModel, stage: Stage, weights: list[Any], sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype
    ) -> None:
        """`weights` has the type of each of the stage's parameters."""
        self.model, self.stage, self.sizes, self.mesh = model, stage, sizes, mesh
        self._weights, self._dtype = weights, dtype
        self.forward = ForwardPass(model, stage, weights, sizes, mesh, dtype)
        self.packer, self.pools = self.forward.packer, self.forward.pools
        self.vocab_width = vocab_shards(model.network.vocab_size).width(mesh.tp_size)

        self.packed_type = mesh.type((self.packer.length,), jnp.int32, ("tokens",))
        self.state_types = self._state_types()
        # A reset is a slot's number, and then its row of each field, as raw words.
        per_slot = jax.tree.leaves(self.state_types.reset_fields())
        self._reset_ends = list(itertools.accumulate([1, *(math.prod(shard_shape(field)[1:]) for field in per_slot)]))
        self.reset_type = mesh.type((RESETS_AT_ONCE, self._reset_ends[-1]), jnp.int32, ("slots",))
        self.seen_type = mesh.type((1, 1 + self.vocab_width), jnp.int32, ("slots", "vocab"))  # a slot, and its row
        self.has_greedy = not sizes.num_speculative_tokens  # Only the sampler verifies drafts.
        self._compiled: dict[Key, Any] = {}

    def __getitem__(self, key: Key) -> Any:
        """The named program for the smallest bucket that holds so many tokens or rows."""
        name, size = key
        return self._compiled[name, self.bucket(name, size)]

    def bucket(self, name: str, size: int) -> int:
        if not size:
            return 0
        buckets = self.sizes.token_buckets if name == "backbone" else self.sizes.batch_buckets
        return next(bucket for bucket in buckets if bucket >= size)

    def activations_type(self, size: int) -> Type:
        """The type of what passes between stages."""
        columns = Even(self.forward.hidden_width).width(self.mesh.tp_size)
        return self.mesh.type((size, columns), self._dtype, ("tokens", "share"))

    def tokens_type(self, size: int) -> Type:
        """Every device has those of all DP ranks, so that one host can reply."""
        return self.mesh.type((self.mesh.dp_size, size), jnp.int32)

    def masks_type(self, size: int) -> Type:
        """With several TP ranks, each has whole groups of the vocabulary, and so whole bytes."""
        return self.mesh.type((size, math.ceil(self.vocab_width / 8)), jnp.uint8, ("tokens", "vocab"))

    def pool_types(self, name: str) -> list[Type]:
        """The large arrays of which the named program may touch only its batch's part."""
        if name == "backbone":
            return jax.tree.leaves(self.state_types.caches)
        if name.startswith(MULTI_STEP):
            return [*jax.tree.leaves(self.state_types.caches), self.state_types.slots.seen]
        updates_slots = name == "seen" or name in [truncation.program for truncation in sampler.Truncation]
        return [self.state_types.slots.seen] if updates_slots and self.stage.last else []

    def uncompiled(self) -> dict[Key, Program]:
        programs = dict(self._backbones())
        if self.sizes.num_scheduler_steps > 1:
            programs.update(self._multi_step_programs())
        if self.stage.last:
            programs.update(self._last_stage_programs())
        per_slot = self.state_types.reset_fields()
        key, reset = self._program("reset", 0, self._reset, (per_slot, self.reset_type), per_slot, donate=(0,))
        programs[key] = reset
        return programs

    def compile(self, report: Callable[[int, int], None], use_cache: bool = False) -> None:
        """With `use_cache`, the programs come from the compile cache, or go there."""
        given = self.model.identity, self.stage, self.sizes, self._dtype, self._weights
        cache = Executables(self.mesh, *given) if use_cache else None
        programs = self.uncompiled()

        def find(key: Key) -> jax.stages.Compiled | None:
            return cache.find(_name(*key)) if cache else None

        def build(key: Key, lowered: jax.stages.Lowered) -> None:
            options = compiler_options(key[0], self.mesh, self._weights)
            self._compiled[key] = cache.compile(_name(*key), lowered, options) if cache else lowered.compile(options)

        # Tracing holds the GIL and compiling does not, so one program compiles while the next is traced.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILER_THREADS)) as threads, precision_for(self._dtype):
            building = []
            for (key, program), found in zip(programs.items(), threads.map(find, programs), strict=True):
                report(len(self._compiled), len(programs))
                if found:
                    self._compiled[key] = found
                else:
                    building.append(threads.submit(build, key, _lower(program)))
            for future in building:
                future.result()
                report(len(self._compiled), len(programs))
        for type_ in jax.tree.leaves(self.state_types):
            _zeros_program(type_)

    def zeros(self, types: Any) -> Any:
        """For `state_types`, or a part of it."""
        return jax.tree.map(lambda type_: _zeros_program(type_)(), types)

    def _state_types(self) -> State:
        sizes, mesh, forward = self.sizes, self.mesh, self.forward
        table = mesh.type((sizes.max_num_seqs, sizes.blocks_per_sequence), jnp.int32, ("slots",))
        images = None
        if sizes.patch_tokens and self.stage.first:
            patches = most_patches(sizes.token_buckets[-1], sizes.patch_tokens)
            images = mesh.type((patches, sizes.patch_tokens, self.model.network.hidden_size), self._dtype, ("tokens",))
        return State(
            caches=[forward.groups[spec].cache_type for spec in forward.cache_specs],
            tables=dict.fromkeys(self.pools, table),
            slots=self._sampler_state_types() if self.stage.last else None,
            experts_read=mesh.type((1, 1), jnp.uint32, ("slots", "share")) if forward.has_experts else None,
            images=images,
            hidden=self._hidden_type() if self.stage.last else None,
        )

    def _sampler_state_types(self) -> Any:
        slots, row = self.sizes.max_num_seqs, sampler.slot_row(SlotReset(), self.vocab_width)
        types = jax.tree.map(lambda field: self.mesh.type((slots, *field.shape), field.dtype, ("slots",)), row)
        return types._replace(seen=self.mesh.type((slots, self.vocab_width), jnp.int32, ("slots", "vocab")))

    def _hidden_type(self) -> Type:
        """What the last layer leaves for the LM head."""
        return self.mesh.type((self.sizes.token_buckets[-1], self.model.network.hidden_size), self._dtype, ("tokens",))

    def _backbones(self) -> Iterator[tuple[Key, Program]]:
        weights, state = jax.tree.leaves(self._weights), self.state_types._replace(slots=None)
        for size in self.sizes.token_buckets:
            source = None
            if not self.stage.first:
                source = self.activations_type(size)
            elif self.stage.last:
                source = self.state_types.slots.last_token
            output = self._hidden_type() if self.stage.last else self.activations_type(size)
            arguments = weights, state, source, self.packed_type
            results = output, state._replace(hidden=None)
            yield self._program("backbone", size, self._backbone, arguments, results, donate=(1,))

    def _backbone(self, size: int, *arguments: Any) -> tuple[Array, State]:
        backbone = functools.partial(self.forward.backbone, size)
        if size == 1 and self.mesh.platform == "gpu":
            from podserve.worker.compilation import fusion  # Only a GPU needs Mosaic GPU.

            if fusion.supports(self.mesh.kernels.device):
                return fusion.fuse_matvecs(backbone)(*arguments)
        return backbone(*arguments)

    def _multi_step_programs(self) -> Iterator[tuple[Key, Program]]:
        rows, state = self.sizes.batch_buckets[0], self.state_types._replace(hidden=None)
        arguments = jax.tree.leaves(self._weights), state, self.packed_type
        results = self.tokens_type(rows * self.sizes.num_scheduler_steps), state
        for truncation in None, *sampler.Truncation:
            function = functools.partial(self._multi_step, truncation)
            yield self._program(multi_step_program(truncation), rows, function, arguments, results, donate=(1,))

    def _multi_step(
        self, truncation: sampler.Truncation | None, rows: int, weights: list[Array], state: State, packed: Array
    ) -> tuple[Array, State]:
        """Several decodes of the smallest bucket, each on the tokens of the last. A row's tokens are consecutive."""
        size = self.sizes.token_buckets[0]
        head_weights = self.forward.head_weights(jax.tree.unflatten(jax.tree.structure(self._weights), weights))

        def decode(carried: tuple[State, Array], _: None) -> tuple[tuple[State, Array], Array]:
            state, packed = carried
            slots = state.slots
            state = state._replace(slots=None, hidden=jnp.zeros((size, self.model.network.hidden_size), self._dtype))
            hidden, state = self._backbone(size, weights, state, slots.last_token, packed)
            with jax.named_scope("head"):
                if truncation is None:
                    tokens, last_token = self._greedy(rows, head_weights, hidden, packed, slots.last_token)
                    slots = slots._replace(last_token=last_token)
                else:
                    logits = self.forward.head(rows, head_weights, hidden, packed)
                    tokens, slots = self._sample(truncation, rows, logits, slots, packed)
            return (state._replace(slots=slots), self.packer.next_decodes(packed)), tokens

        (state, _), tokens = lax.scan(decode, (state, packed), length=self.sizes.num_scheduler_steps)
        return jnp.moveaxis(tokens, 0, -1).reshape(self.mesh.dp_size, -1), state

    def _last_stage_programs(self) -> Iterator[tuple[Key, Program]]:
        slots, packed = self.state_types.slots, self.packed_type
        from_hidden = self.forward.head_weights(self._weights), self._hidden_type(), packed
        yield self._program("seen", 0, self._set_seen, (slots.seen, self.seen_type), slots.seen, donate=(0,))
        for size in self.sizes.batch_buckets:
            logits = self.mesh.type((size, self.vocab_width), jnp.float32, ("tokens", "vocab"))
            tokens = self.tokens_type(size)
            yield self._program("head", size, self.forward.head, from_hidden, logits)
            if self.has_greedy:
                arguments, results = (*from_hidden, slots.last_token), (tokens, slots.last_token)
                yield self._program("greedy", size, self._greedy, arguments, results, donate=(3,))
            yield self._program("mask", size, self._mask, (logits, self.masks_type(size)), logits)
            for truncation in sampler.Truncation:
                sample = functools.partial(self._sample, truncation)
                yield self._program(truncation.program, size, sample, (logits, slots, packed), (tokens, slots), (1,))
            yield self._program("logprobs", size, self._logprobs, (logits, tokens), tokens)
        if self.model.pooling:
            size = self.sizes.batch_buckets[-1]
            sums = self.mesh.type((self.mesh.dp_size, size, self.model.network.hidden_size), jnp.float32)
            yield self._program("pool", size, self.forward.pool, from_hidden, sums)

    def _program(
        self, name: str, size: int, function: Callable[..., Any], arguments: tuple, results: Any, donate: tuple = ()
    ) -> tuple[Key, Program]:
        """`function` takes the bucket's size, and then the arguments."""
        sized = functools.partial(function, size)
        sized.__name__ = _name(name, size)  # type: ignore[attr-defined]
        return (name, size), Program(self.mesh.program(sized, arguments, results, donate), arguments)

    def _greedy(self, size: int, weights: list[Array], hidden: Array, packed: Array, last_token: Array) -> Any:
        tokens = jax.vmap(sampler.greedy)(self.forward.head(size, weights, hidden, packed))
        slots = self.packer.unpack(packed).row_slots[:size]
        # The step in flight behind a failed row must still get a token that exists.
        return lax.all_gather(tokens, DP_AXIS), last_token.at[slots].set(jnp.maximum(tokens, 0), mode="drop")

    @staticmethod
    def _mask(size: int, logits: Array, masks: Array) -> Array:
        return sampler.mask(logits, masks)

    def _sample(self, truncation: sampler.Truncation, size: int, logits: Array, slots: Any, packed: Array) -> Any:
        inputs, most_drafts = self.packer.unpack(packed), self.sizes.num_speculative_tokens
        rows = inputs.row_slots[:size]
        drafts = sampler.Drafts.find(rows, inputs.tokens[inputs.rows[:size]], most_drafts) if most_drafts else None
        tokens, slots = sampler.sample(logits, slots, rows, inputs.row_positions[:size], truncation, drafts)
        return lax.all_gather(tokens, DP_AXIS), slots

    @staticmethod
    def _logprobs(size: int, logits: Array, tokens: Array) -> tuple[Array, Array, Array]:
        return lax.all_gather(log_probabilities(logits, tokens[lax.axis_index(DP_AXIS)]), DP_AXIS)

    def _reset(self, size: int, per_slot: Any, words: Array) -> Any:
        fields, tree = jax.tree.flatten(per_slot)
        slots, *columns = jnp.split(words, self._reset_ends[:-1], axis=1)
        updated = [
            field.at[slots[:, 0]].set(rows.view(field.dtype).reshape(-1, *field.shape[1:]), mode="drop")
            for field, rows in zip(fields, columns, strict=True)
        ]
        return jax.tree.unflatten(tree, updated)

    @staticmethod
    def _set_seen(size: int, seen: Array, words: Array) -> Array:
        return seen.at[words[0, 0]].set(words[0, 1:], mode="drop")


def stage_programs(
    model: AbstractModel,
    stage: Stage,
    weights: Mapping[str, list[Any]],
    sizes: Sizes,
    mesh: StageMesh,
    dtype: jnp.dtype,
) -> dict[str, Programs]:
    """Those of the "model", and on the last stage those of its "draft". `weights` has their types by the same names."""
    programs = {"model": Programs(model, stage, weights["model"], sizes, mesh, dtype)}
    if model.draft and stage.last:
        draft, draft_sizes = model.draft, sizes.for_draft_model()
        programs["draft"] = Programs(draft, whole_model(draft), weights["draft"], draft_sizes, mesh, dtype)
    return programs


def kernel_choices(programs: Mapping[str, Programs], of_weights: Iterable[str]) -> list[str]:
    """A stage's kernels as its workers report them. The loader chooses those of quantized weights."""
    choices = [*programs["model"].forward.choices, *of_weights]
    if "draft" in programs:
        choices += [f"draft {choice}" for choice in programs["draft"].forward.choices]
    return choices


def _lower(program: Program) -> jax.stages.Lowered:
    """Tracing makes many objects that live on, and the garbage collector would spend a quarter of the time on them."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return program.jitted.lower(*program.arguments)
    finally:
        if was_collecting:
            gc.enable()


@functools.cache
def _zeros_program(type_: Type) -> jax.stages.Compiled:
    def zeros() -> Array:
        return jnp.zeros(type_.shape, type_.dtype)

    return jax.jit(zeros, out_shardings=type_.sharding).lower().compile()


def _name(name: str, size: int) -> str:
    return f"{name}_{size}"

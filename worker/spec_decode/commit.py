"""Takes the accepted tokens of spans with drafts into a stage's recurrent states. See `RecurrentLayer`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from podserve.kernels.ragged import Spans, drop_empty_spans, locate_tokens
from podserve.protos.worker_pb2 import Commit
from podserve.worker.compilation.program_set import Key, Program, ProgramSet, Type
from podserve.worker.layers.caches import Cache
from podserve.worker.layers.recurrent import RecurrentLayer
from podserve.worker.runner.forward import State, cache_values
from podserve.worker.runner.inputs import Inputs
from podserve.worker.runner.programs import Programs


class Commits(NamedTuple):
    """The columns of an array with a row for each span."""

    slot: Any
    start: Any
    count: Any
    snapshot: Any  # a position at which a pass ends, so that the state there is left in its block
    done: Any  # by an earlier pass

    @staticmethod
    def of(inputs: Inputs, accepted: Int[Array, " spans"]) -> Int[Array, "spans fields"]:
        """On the device. A span without drafts has been committed by the forward pass."""
        spans = len(accepted)
        counts = jnp.where(inputs.drafts[:spans] > 0, accepted, 0)
        columns = Commits(inputs.slots[:spans], inputs.starts[:spans], counts, inputs.snapshots[:spans], 0 * counts)
        return jnp.stack(columns, axis=1)


def commits_type(programs: Programs) -> Type:
    return programs.mesh.type((programs.sizes.max_num_seqs, len(Commits._fields)), jnp.int32, ("slots",))


class Committer(ProgramSet):
    state_types = ()

    def __init__(self, target: Programs, weights: list[Any]) -> None:
        """`weights` has the type of each of the stage's parameters."""
        self._target, self._commits_type = target, commits_type(target)
        modules = nnx.iter_modules(target.model.network)
        paths = tuple(".".join(map(str, keys)) + "." for keys, module in modules if isinstance(module, RecurrentLayer))
        parameters = target.stage.select(target.model.parameters)
        self._is_used = [parameter.path.startswith(paths) and not parameter.is_matrix for parameter in parameters]
        identity = target.model.identity, target.stage
        super().__init__(self._select(weights), target.sizes, target.mesh, target.dtype, identity)

    def start(self, weights: list[Any]) -> None:
        self._arrays = self._select(weights)

    def commit(self, state: State, commits: Array, tokens: int, has_snapshots: bool) -> State:
        """`tokens` is at least the number that any DP rank commits, and that of its spans."""
        states = {index: state.caches[index] for index in state.draft_inputs}
        for _ in range(1 + has_snapshots):
            states, commits = self["commit", tokens](self._arrays, states, state.draft_inputs, state.tables, commits)
        return state._replace(caches=[states.get(index, cache) for index, cache in enumerate(state.caches)])

    def commit_listed(self, state: State, commits: Sequence[Commit]) -> State:
        """Those that the scheduler sends to a pipeline. They may be from several steps."""
        by_dp_rank = [
            [commit for commit in commits if commit.dp_rank == dp_rank] for dp_rank in range(self.mesh.dp_size)
        ]
        at_once = self.sizes.batch_buckets[-1] // (1 + self.sizes.num_speculative_tokens)
        for first in range(0, max(map(len, by_dp_rank)), at_once):
            parts = [own[first : first + at_once] for own in by_dp_rank]
            tokens = max(sum(commit.count for commit in part) for part in parts)
            state = self.commit(state, self.put(parts), tokens, any(commit.snapshot for commit in commits))
        return state

    def put(self, by_dp_rank: Sequence[Sequence[Commit]]) -> Array:
        def pack(commits: Sequence[Commit]) -> np.ndarray:
            rows = np.zeros((self.sizes.max_num_seqs, len(Commits._fields)), np.int32)
            for row, commit in zip(rows, commits, strict=False):
                row[:] = Commits(commit.slot, commit.start, commit.count, commit.snapshot, done=0)
            return rows

        return self.mesh.put_by_dp_rank(self._commits_type, lambda dp_rank: pack(by_dp_rank[dp_rank]))

    def buckets(self, name: str) -> Sequence[int]:
        return [size for size in self.sizes.batch_buckets if size > 1]  # A span with drafts has two tokens or more.

    def pool_types(self, name: str) -> list[Type]:
        state = self._target.state_types
        return jax.tree.leaves([state.caches[index] for index in state.draft_inputs])

    def uncompiled(self) -> dict[Key, Program]:
        state = self._target.state_types
        states = {index: state.caches[index] for index in state.draft_inputs}
        arguments = self._weights, states, state.draft_inputs, state.tables, self._commits_type
        results = states, self._commits_type
        return dict(
            self._program("commit", size, self._commit, arguments, results, (1,)) for size in self.buckets("commit")
        )

    def _select(self, weights: list[Any]) -> list[Any]:
        return [weight if is_used else None for weight, is_used in zip(weights, self._is_used, strict=True)]

    def _commit(
        self, size: int, weights: list[Any], states: dict[int, Any], kept: dict[int, Array], tables: Any, packed: Array
    ) -> tuple[dict[int, Any], Array]:
        """One pass. Returns the states, and what is left to commit."""
        forward, commits = self._target.forward, Commits(*packed.T)
        to_snapshot = commits.snapshot - commits.start
        counts = jnp.where(to_snapshot > 0, jnp.minimum(commits.count, to_snapshot), commits.count)
        spans = drop_empty_spans(Spans(commits.slot[:size], commits.start[:size], counts[:size]))
        tokens = locate_tokens(spans, size)
        first_rows = jnp.zeros_like(counts).at[commits.slot].add(jnp.where(counts > 0, commits.done, 0))
        first_rows += jnp.arange(len(counts)) * (1 + self.sizes.num_speculative_tokens)
        rows = first_rows[spans.slot[tokens.span]] + tokens.position - spans.start[tokens.span]
        specs = dict.fromkeys(forward.cache_specs[index] for index in states)
        metadata = [forward.groups[spec].build_metadata(spans, tokens, tables[spec.kind]) for spec in specs]
        rows, metadata = lax.optimization_barrier((rows, metadata))
        metadata_of = dict(zip(specs, metadata, strict=True))

        network = forward.network(weights, [states.get(index) for index in range(len(forward.cache_specs))])
        caches = [node for _, node in nnx.iter_graph(network) if isinstance(node, Cache)]
        index_of = {id(cache): index for index, cache in enumerate(caches)}
        for _, layer in nnx.iter_modules(network):
            if isinstance(layer, RecurrentLayer):
                spec = layer.cache.spec
                layer.commit(kept[index_of[id(layer.cache)]][rows], forward.groups[spec].kernel, metadata_of[spec])
        left = commits._replace(start=commits.start + counts, count=commits.count - counts, done=commits.done + counts)
        updated = cache_values(network)
        return {index: updated[index] for index in states}, jnp.stack(left, axis=1)

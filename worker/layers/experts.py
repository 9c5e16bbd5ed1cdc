"""A mixture of experts. Each pair of a token and an expert is a row, and rows are sorted by expert."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from podserve.config.cuts import Cut, Even
from podserve.config.mlps import ExpertsSpec, Routing
from podserve.kernels.matmul import linear
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.worker.distributed import collectives
from podserve.worker.distributed.collectives import DP_AXIS
from podserve.worker.layers.basic import ACTIVATIONS, Linear, Mlp, weight
from podserve.worker.layers.batch import Batch

HEADROOM = 2  # A device takes this many times its fair share of rows in one pass, and makes more passes if need be.
ROW_TILE = 16


class Router(nnx.Module):
    def __init__(self, embed: int, count: int, routing: Routing) -> None:
        self.routing = routing
        self.weight = weight([count], [embed], ("choices", "embed"))
        self.bias = weight([count], [], ("choices",)) if routing.bias else None
        self.correction = weight([count], [], ("choices",), precise=True) if routing.corrected else None

    def __call__(self, x: Float[Array, "tokens embed"]) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        routing, logits = self.routing, linear(x, self.weight.get_value(), jnp.float32)
        logits = logits if self.bias is None else logits + self.bias[...]
        scores = jax.nn.softmax(logits) if routing.scores == "softmax" else jax.nn.sigmoid(logits)
        # Logits keep their order where scores round to 0 or 1.
        merits = logits if self.correction is None else scores + self.correction[...]
        _, chosen = lax.top_k(self._in_best_groups(merits), routing.chosen)
        weights = jnp.take_along_axis(scores, chosen, axis=1)
        weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-20) if routing.normalized else weights
        return chosen, weights * routing.scale

    def _in_best_groups(self, merits: Float[Array, "tokens experts"]) -> Array:
        """A group is as good as its two best experts together."""
        groups, kept = self.routing.groups, self.routing.chosen_groups
        if kept >= groups:
            return merits
        grouped = merits.reshape(len(merits), groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(axis=2), kept)
        eligible = (best[:, :, None] == jnp.arange(groups)).any(axis=1)
        return jnp.where(eligible[:, :, None], grouped, -jnp.inf).reshape(merits.shape)


class GroupedLinear(nnx.Module):
    def __init__(self, count: int, inputs: Cut, outputs: list[Cut], axes: tuple[str, str], bias: bool) -> None:
        self.weight = weight(outputs, [inputs], ("experts", *axes), experts=count)
        self.bias = weight(outputs, [], ("experts", axes[0]), experts=count) if bias else None

    def __call__(self, x: Array, experts: Int[Array, " rows"], sizes: Int[Array, " held"], batch: Batch) -> Array:
        matrices = self.weight.get_value()
        y = (matrices.kernel.grouped_matmul if isinstance(matrices, QuantizedMatrix) else batch.grouped_matmul)(
            x, matrices, sizes
        )
        if self.bias is None:
            return y
        bias = self.bias[...].at[experts].get(mode="clip")
        is_partial = self.weight.axes[-1] == "expert_mlp" and not batch.split.spread
        return y + (collectives.on_first_rank(bias) if is_partial else bias)


class Routed(nnx.Module):
    def __init__(self, embed: int, spec: ExpertsSpec) -> None:
        self.spec, model, hidden, bias = spec, Even(embed), spec.hidden, spec.expert.bias
        self.up = GroupedLinear(spec.count, model, [hidden] * spec.expert.inputs, ("expert_mlp", "embed"), bias)
        self.down = GroupedLinear(spec.count, hidden, [model], ("embed", "expert_mlp"), bias)

    def __call__(self, x: Array, chosen: Int[Array, "tokens k"], weights: Array, batch: Batch) -> Array:
        """What this device's experts, or its slices of them, add to each token."""
        held, per_token = self.spec.held(batch.split)[0], chosen.shape[1]
        local = chosen.ravel() - (lax.axis_index((DP_AXIS, collectives.TP_AXIS)) * held if batch.split.spread else 0)
        local = jnp.where((local >= 0) & (local < held), local, held)  # Padding and others' rows are sorted last.
        experts, order = lax.sort((local, jnp.arange(chosen.size)), num_keys=1)
        sizes = (local[:, None] == jnp.arange(held)).sum(axis=0)
        batch.expert_rows.append(sizes)
        after = jnp.ones_like(weights) if self.spec.routing.weighs_inputs else weights

        def compute(rows: Array, experts: Array, sizes: Array) -> Array:
            inputs = x[rows // per_token]
            if self.spec.routing.weighs_inputs:
                inputs = (inputs * weights.ravel()[rows, None]).astype(x.dtype)
            projected = jnp.split(self.up(inputs, experts, sizes, batch), self.spec.expert.inputs, axis=-1)
            return self.down(ACTIVATIONS[self.spec.expert.activation](*projected), experts, sizes, batch)

        most = -(-HEADROOM * chosen.size * held // (self.spec.count * ROW_TILE)) * ROW_TILE
        if most >= chosen.size:
            places = jnp.zeros_like(order).at[order].set(jnp.arange(chosen.size), unique_indices=True)
            outputs = jnp.where(local[:, None] < held, compute(order, experts, sizes)[places], 0)
            return (outputs.reshape(*chosen.shape, -1) * after[:, :, None]).sum(axis=1).astype(x.dtype)

        def add_pass(number: Array, y: Array) -> Array:
            at = number * most + jnp.arange(most)
            rows, theirs = (field.at[at].get(mode="fill", fill_value=held) for field in (order, experts))
            outputs = compute(rows, theirs, (theirs[:, None] == jnp.arange(held)).sum(axis=0))
            tokens = jnp.where(theirs < held, rows // per_token, len(x))
            return y.at[tokens].add((outputs * after.ravel()[rows, None]).astype(y.dtype), mode="drop")

        return lax.fori_loop(0, -(-sizes.sum() // most), add_pass, jnp.zeros_like(x))


class Experts(nnx.Module):
    def __init__(self, embed: int, spec: ExpertsSpec) -> None:
        self.router = Router(embed, spec.count, spec.routing)
        self.routed = Routed(embed, spec)
        self.shared = Mlp(embed, spec.shared) if spec.shared else None
        self.shared_gate = Linear(embed, [1], ("choices", "embed")) if spec.shared_gate else None

    @jax.named_scope("experts")
    def __call__(self, x: Float[Array, "tokens embed"], batch: Batch) -> Float[Array, "tokens embed"]:
        chosen, weights = self.router(x)
        chosen = jnp.where(batch.real[:, None], chosen, -1)
        if batch.split.senders > 1:
            everyones, chosen, weights = lax.all_gather((x, chosen, weights), DP_AXIS, tiled=True)
            y = lax.psum_scatter(self.routed(everyones, chosen, weights, batch), DP_AXIS, tiled=True)
        else:
            y = self.routed(x, chosen, weights, batch)
        if self.shared:
            y += self.shared.partial(x) * (jax.nn.sigmoid(*self.shared_gate(x)) if self.shared_gate else 1)
        return collectives.all_reduce(y)

"""A mixture of experts.

Under tensor parallelism, a device has a slice of every expert. Under expert parallelism it has whole experts, and the
tokens of all DP ranks come to it. Either way, each pair of a token and an expert is a row, sorted by expert.
"""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int
from transformers import PreTrainedConfig

from podserve.config.chips import LANES
from podserve.config.errors import SetupError
from podserve.kernels.matmul import linear
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.kernels.reordered import ReorderedMatrix
from podserve.worker.distributed import collectives
from podserve.worker.distributed.collectives import DP_AXIS, TP_AXIS
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.attention import check_divides
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.mlp import find_activation
from podserve.worker.layers.weights import Role, weight

CAPACITY_FACTOR = 2  # A device takes this many times its fair share of rows in a pass, and makes more if need be.
ROW_MULTIPLE = 16
FEW_ROWS = 4096  # Up to so many rows take a single pass where a loop would wait for the host.


class Routing(NamedTuple):
    ids: Int[Array, "tokens top_k"]
    weights: Float[Array, "tokens top_k"]


class Router(nnx.Module):
    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        bias: bool = False,
    ) -> None:
        _check_top_k(top_k, num_experts)
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.scoring, self.renormalize, self.scale = scoring, renormalize, scale
        self.weight = weight((None, "embed"), num_experts, hidden_size, role=Role.ROUTER)
        self.bias = weight((None,), num_experts) if bias else None

    @jax.named_scope("experts")
    def __call__(self, x: Float[Array, "tokens embed"]) -> Routing:
        logits = linear(x, self.weight.get_value(), jnp.float32)
        if self.bias is not None:
            logits += self.bias[...]
        scores = jax.nn.softmax(logits) if self.scoring == "softmax" else jax.nn.sigmoid(logits)
        _, ids = lax.top_k(self.ranking(logits, scores), self.top_k)
        weights = jnp.take_along_axis(scores, ids, axis=1)
        if self.renormalize:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return Routing(ids, weights * self.scale)

    def ranking(self, logits: Array, scores: Array) -> Float[Array, "tokens experts"]:
        """What the experts are chosen by. Logits keep their order where scores round to 0 or 1."""
        return logits


class GroupLimitedRouter(Router):
    """Only the experts of the best groups are eligible. A group is as good as its `counted` best experts together."""

    def __init__(self, config: PreTrainedConfig, scoring: Literal["softmax", "sigmoid"], counted: int = 2) -> None:
        num_experts = config.n_routed_experts
        super().__init__(
            config.hidden_size,
            num_experts,
            config.num_experts_per_tok,
            scoring=scoring,
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        self.n_group, self.counted = config.n_group or 1, counted
        self.topk_group = min(config.topk_group or 1, self.n_group)
        check_divides(self.n_group, "groups", num_experts, "experts")
        _check_top_k(self.top_k, num_experts // self.n_group * self.topk_group)

    def ranking(self, logits: Array, scores: Array) -> Float[Array, "tokens experts"]:
        if self.topk_group == self.n_group:
            return logits
        groups = scores.reshape(len(scores), self.n_group, -1)
        best_in_group, _ = lax.top_k(groups, min(self.counted, groups.shape[2]))
        _, best_groups = lax.top_k(best_in_group.sum(axis=2), self.topk_group)
        is_eligible = (best_groups[:, :, None] == jnp.arange(self.n_group)).any(axis=1)
        return jnp.where(is_eligible[:, :, None], logits.reshape(groups.shape), -jnp.inf).reshape(scores.shape)


class GroupedRouter(GroupLimitedRouter):
    """DeepSeek-V3's. A bias affects the choice of groups and experts, but not the weights."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config, "sigmoid")
        self.e_score_correction_bias = weight((None,), self.num_experts, dtype=jnp.float32)

    def ranking(self, logits: Array, scores: Array) -> Float[Array, "tokens experts"]:
        corrected = scores + self.e_score_correction_bias[...]
        return super().ranking(corrected, corrected)


def _check_top_k(top_k: int, eligible: int) -> None:
    if not 0 < top_k <= eligible:
        raise SetupError(f"config.json gives a token {top_k} experts, and {eligible} to choose from.")


class GroupedLinear(nnx.Module):
    """A linear layer for each expert."""

    def __init__(self, router: Router, axes: tuple[str, str], inputs: Even, outputs: list[Even], bias: bool) -> None:
        count, top_k = router.num_experts, router.top_k
        self.weight = weight(("experts", *axes), outputs, inputs, stack=count, role=Role.EXPERTS, top_k=top_k)
        self.bias = weight(("experts", axes[0]), outputs, stack=count) if bias else None
        self.is_row_parallel = axes[1] == "expert_mlp"

    def __call__(
        self, x: Array, experts: Int[Array, " rows"], sizes: Int[Array, " experts"], batch: ForwardBatch
    ) -> Array:
        matrices = self.weight.get_value()
        if isinstance(matrices, QuantizedMatrix):
            y = matrices.kernel.grouped_matmul(x, matrices, sizes)
        elif isinstance(matrices, ReorderedMatrix):
            y = matrices.grouped_matmul(x, experts, sizes)
        else:
            y = batch.grouped_matmul(x, matrices, sizes)
        if self.bias is None:
            return y
        bias = self.bias[...].at[experts].get(mode="clip")
        if self.is_row_parallel and not batch.layout.expert_parallel:  # The all-reduce must add it only once.
            bias = collectives.on_first_tp_rank(bias)
        return y + bias


class Experts(nnx.Module):
    def __init__(
        self,
        router: Router,
        intermediate_size: int,
        hidden_act: str = "silu",
        *,
        gated: bool = True,
        bias: bool = False,
        weigh_inputs: bool = False,
        latent_size: int | None = None,
    ) -> None:
        """The experts that `router` chooses among. With `weigh_inputs`, its weights scale their inputs, not outputs.

        Their inputs and outputs are as wide as the router's inputs, unless they have a `latent_size`.
        """
        self.num_experts, self.gated, self.weigh_inputs = router.num_experts, gated, weigh_inputs
        self.act_fn = find_activation(hidden_act)
        embed = Even(latent_size or router.hidden_size)
        # Kernels take slices in whole blocks. A tiny expert is not worth padding to one.
        intermediate = Even(intermediate_size, LANES if intermediate_size >= 4 * LANES else 1)
        outputs = [intermediate, intermediate] if gated else [intermediate]
        self.gate_up_proj = GroupedLinear(router, ("expert_mlp", "embed"), embed, outputs, bias)
        self.down_proj = GroupedLinear(router, ("embed", "expert_mlp"), intermediate, [embed], bias)

    @jax.named_scope("experts")
    def __call__(self, x: Array, routing: Routing, batch: ForwardBatch, shared: Array | None = None) -> Array:
        """`shared` is the unreduced output of a shared expert, which joins the same all-reduce."""
        output = self.unreduced(x, routing, batch)
        if shared is not None:
            output += shared
        return collectives.all_reduce(output)

    def unreduced(self, x: Array, routing: Routing, batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        """This TP rank's term of the sum."""
        routing = routing._replace(ids=jnp.where(batch.is_real[:, None], routing.ids, -1))
        if batch.layout.expert_parallel and batch.layout.dp_size > 1:
            x, routing = lax.all_gather((x, routing), DP_AXIS, tiled=True)
            return lax.psum_scatter(self._local_experts(x, routing, batch), DP_AXIS, tiled=True)
        return self._local_experts(x, routing, batch)

    def activate(self, projected: Array) -> Array:
        if not self.gated:
            return self.act_fn(projected)
        gate, up = jnp.split(projected, 2, axis=-1)
        return self.act_fn(gate) * up

    def _local_experts(self, x: Array, routing: Routing, batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        """What this device's experts, or its slices of them, add to each token."""
        num_local = Even(self.num_experts).width(batch.layout.ep_size)
        num_rows, top_k = routing.ids.size, routing.ids.shape[1]
        local_ids = routing.ids.ravel()
        if batch.layout.expert_parallel:
            local_ids -= lax.axis_index((DP_AXIS, TP_AXIS)) * num_local
        # Padding, and the rows of other devices' experts, are sorted last.
        local_ids = jnp.where((local_ids >= 0) & (local_ids < num_local), local_ids, num_local)
        sorted_ids, order = lax.sort((local_ids, jnp.arange(num_rows)), num_keys=1)
        sizes = _count(local_ids, num_local)
        batch.tokens_per_expert.append(sizes)
        output_weights = jnp.ones_like(routing.weights) if self.weigh_inputs else routing.weights

        def compute(rows: Array, ids: Array, sizes: Array) -> Array:
            inputs = x[rows // top_k]
            if self.weigh_inputs:
                inputs = (inputs * routing.weights.ravel()[rows, None]).astype(x.dtype)
            return self.down_proj(self.activate(self.gate_up_proj(inputs, ids, sizes, batch)), ids, sizes, batch)

        fair_share = num_rows * num_local / self.num_experts
        capacity = math.ceil(CAPACITY_FACTOR * fair_share / ROW_MULTIPLE) * ROW_MULTIPLE
        if capacity >= num_rows or (batch.loops_wait and num_rows <= FEW_ROWS):
            inverse = jnp.zeros_like(order).at[order].set(jnp.arange(num_rows), unique_indices=True)
            outputs = jnp.where(local_ids[:, None] < num_local, compute(order, sorted_ids, sizes)[inverse], 0)
            return (outputs.reshape(len(x), top_k, -1) * output_weights[:, :, None]).sum(axis=1).astype(x.dtype)

        def add_pass(number: Array, total: Array) -> Array:
            taken = number * capacity + jnp.arange(capacity)
            rows = order.at[taken].get(mode="fill", fill_value=0)  # Any row will do past the end: it is dropped.
            ids = sorted_ids.at[taken].get(mode="fill", fill_value=num_local)
            outputs = compute(rows, ids, _count(ids, num_local)) * output_weights.ravel()[rows, None]
            tokens = jnp.where(ids < num_local, rows // top_k, len(x))
            return total.at[tokens].add(outputs.astype(total.dtype), mode="drop")

        passes = (sizes.sum() + capacity - 1) // capacity
        with jax.named_scope("expert passes"):
            return lax.fori_loop(0, passes, add_pass, jnp.zeros_like(x))


class SparseMoeBlock(nnx.Module):
    """A router and its experts, in the place of an MLP."""

    def __init__(self, gate: Router, intermediate_size: int, hidden_act: str) -> None:
        self.gate = gate
        self.experts = Experts(gate, intermediate_size, hidden_act)

    def __call__(self, hidden: Float[Array, "tokens embed"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        return self.experts(hidden, self.gate(hidden), batch)


def _count(ids: Int[Array, " rows"], num_experts: int) -> Int[Array, " experts"]:
    return (ids[:, None] == jnp.arange(num_experts)).sum(axis=0)

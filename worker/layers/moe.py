"""A mixture of experts.

Under tensor parallelism, a device has a slice of every expert. Under expert parallelism it has whole experts, and the
tokens of all DP ranks come to it. Either way, each pair of a token and one of its experts is a row for the kernels.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from podserve.config.chips import LANES
from podserve.kernels.moe.base import Activation, ExpertsMlp, Projection, Routing, swiglu
from podserve.kernels.moe.sorted_rows import run_experts
from podserve.worker.distributed import collectives
from podserve.worker.distributed.collectives import DP_AXIS, TP_AXIS
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.batch import ForwardBatch
from podserve.worker.layers.mlp import find_activation
from podserve.worker.layers.router import Router
from podserve.worker.layers.weights import Role, weight

CAPACITY_FACTOR = 2  # A device takes this many times its fair share of rows in a pass, and makes more if need be.
ROW_MULTIPLE = 16
FEW_ROWS = 4096  # Up to so many rows take a single pass where a loop would wait for the host.


class GroupedLinear(nnx.Module):
    """A linear layer for each expert."""

    def __init__(self, router: Router, axes: tuple[str, str], inputs: Even, outputs: list[Even], bias: bool) -> None:
        count, top_k = router.num_experts, router.top_k
        self.weight = weight(("experts", *axes), outputs, inputs, stack=count, role=Role.EXPERTS, top_k=top_k)
        self.bias = weight(("experts", axes[0]), outputs, stack=count) if bias else None
        self.is_row_parallel = axes[1] == "expert_mlp"

    def projection(self, batch: ForwardBatch) -> Projection:
        if self.bias is None:
            return Projection(self.weight.get_value())
        bias = self.bias[...]
        if self.is_row_parallel and not batch.layout.expert_parallel:  # The all-reduce must add it only once.
            bias = collectives.on_first_tp_rank(bias)
        return Projection(self.weight.get_value(), bias)


class Experts(nnx.Module):
    def __init__(
        self,
        router: Router,
        intermediate_size: int,
        hidden_act: str | Activation = "silu",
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
        self.activate = _named_activation(hidden_act, gated) if isinstance(hidden_act, str) else hidden_act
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
        if batch.layout.expert_parallel and batch.layout.dp_size > 1:
            x, routing = lax.all_gather((x, routing), DP_AXIS, tiled=True)
            return lax.psum_scatter(self._local_experts(x, routing, batch), DP_AXIS, tiled=True)
        return self._local_experts(x, routing, batch)

    def _local_experts(self, x: Array, routing: Routing, batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        """What this device's experts, or its slices of them, add to each token."""
        num_local, num_rows = Even(self.num_experts).width(batch.layout.ep_size), routing.ids.size
        if batch.layout.expert_parallel:
            ids = routing.ids - lax.axis_index((DP_AXIS, TP_AXIS)) * num_local
            routing = routing._replace(ids=jnp.where((ids >= 0) & (ids < num_local), ids, -1))
        batch.expert_ids.append(routing.ids)
        gate_up, down = self.gate_up_proj.projection(batch), self.down_proj.projection(batch)
        mlp = ExpertsMlp(gate_up, down, self.activate, self.gated)
        compute = functools.partial(run_experts, batch.moe_kernel, mlp)
        if self.weigh_inputs:
            compute = functools.partial(_with_weighed_inputs, compute)

        fair_share = num_rows * num_local / self.num_experts
        capacity = math.ceil(CAPACITY_FACTOR * fair_share / ROW_MULTIPLE) * ROW_MULTIPLE
        if capacity >= num_rows or (batch.loops_wait and num_rows <= FEW_ROWS):
            return compute(x, routing)
        return _in_passes(compute, x, routing, capacity)


class SparseMoeBlock(nnx.Module):
    """A router and its experts, in the place of an MLP."""

    def __init__(self, gate: Router, intermediate_size: int, hidden_act: str) -> None:
        self.gate = gate
        self.experts = Experts(gate, intermediate_size, hidden_act)

    def __call__(self, hidden: Float[Array, "tokens embed"], batch: ForwardBatch) -> Float[Array, "tokens embed"]:
        return self.experts(hidden, self.gate(hidden, batch), batch)


@functools.cache  # Layers then share one function, and so one trace of their kernels.
def _named_activation(name: str, gated: bool) -> Activation:
    act_fn = find_activation(name)
    if gated and act_fn is jax.nn.silu:
        return swiglu
    return (lambda gate, up: act_fn(gate) * up) if gated else act_fn


def _with_weighed_inputs(compute: Callable[[Array, Routing], Array], x: Array, routing: Routing) -> Array:
    """Each of a token's experts has an input of its own, so each pair becomes a token."""
    inputs = (x[:, None] * routing.weights[:, :, None]).astype(x.dtype).reshape(-1, x.shape[1])
    outputs = compute(inputs, Routing(routing.ids.reshape(-1, 1), jnp.ones((len(inputs), 1))))
    return outputs.reshape(*routing.ids.shape, -1).sum(axis=1)


def _in_passes(compute: Callable[[Array, Routing], Array], x: Array, routing: Routing, capacity: int) -> Array:
    """Most rows are other devices' experts'. This takes only the rest, `capacity` at a time, to bound the memory."""
    ids, top_k = routing.ids.ravel(), routing.ids.shape[1]
    order, count = jnp.argsort(ids, descending=True), (ids >= 0).sum()

    def add_pass(number: Array, total: Array) -> Array:
        taken = number * capacity + jnp.arange(capacity)
        rows, exists = order.at[taken].get(mode="clip"), taken < count
        own = Routing(jnp.where(exists, ids[rows], -1)[:, None], routing.weights.ravel()[rows, None])
        return total.at[jnp.where(exists, rows // top_k, len(x))].add(compute(x[rows // top_k], own), mode="drop")

    with jax.named_scope("expert passes"):
        return lax.fori_loop(0, (count + capacity - 1) // capacity, add_pass, jnp.zeros_like(x))

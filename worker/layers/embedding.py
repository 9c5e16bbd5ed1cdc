"""The embedding and the LM head, of which each TP rank has a part of the vocabulary."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from podserve.config.limits import VOCABULARY_GROUP
from podserve.kernels.matmul import linear
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.kernels.quantized_matmul.xla import take_rows
from podserve.worker.distributed import collectives
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.weights import Role, weight


def vocab_shards(vocab_size: int) -> Even:
    """No group of the sampler straddles TP ranks, so a seed draws the same tokens in every layout."""
    return Even(vocab_size, VOCABULARY_GROUP)


class VocabParallelEmbedding(nnx.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        self.vocab_size = vocab_size
        self.weight = weight(("vocab", "embed"), vocab_shards(vocab_size), hidden_size, role=Role.TABLE)

    def __call__(self, input_ids: Int[Array, " tokens"]) -> Float[Array, "tokens embed"]:
        table = self.weight.get_value()
        if isinstance(table, QuantizedMatrix):
            return collectives.all_reduce(take_rows(table, collectives.local_indices(input_ids, table.qshape.outputs)))
        return collectives.take_rows(table, input_ids)

    def logits(self, x: Float[Array, "rows embed"], scale: float, soft_cap: float | None) -> Float[Array, "rows vocab"]:
        """The logits of this TP rank's part of the vocabulary. Padding gets no chance, and stays finite."""
        logits = linear(x, self.weight.get_value(), jnp.float32) * scale
        if soft_cap:
            logits = soft_cap * jnp.tanh(logits / soft_cap)
        width = logits.shape[1]
        if width * collectives.tp_size() == self.vocab_size:
            return logits
        is_real = collectives.tp_rank() * width + jnp.arange(width) < self.vocab_size
        return jnp.where(is_real, logits, jnp.finfo(jnp.float32).min)

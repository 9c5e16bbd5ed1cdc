"""What all draft heads share.

A head's entry at position p is made of the target's features at p and the token at p + 1, and it predicts the token at
p + 2. In the later rounds of a step, the target has not seen the position, and `next_features` stands in for its own.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from podserve.config.errors import SetupError
from podserve.worker.layers.embedding import VocabParallelEmbedding, vocab_shards
from podserve.worker.layers.linear import GatheredLinear
from podserve.worker.layers.weights import Role, weight
from podserve.worker.models.base import CausalLM, DecoderStack, Hidden

NO_CHANCE = -1e30  # the logit of a token that a head cannot draft. It stays finite under a temperature.


class DraftHead(CausalLM):
    """Its methods, but for `__call__`, use only parameters outside its layers."""

    cure_for_missing_tensors: ClassVar[str] = "Check that it is a head of this kind."

    # The target's layers whose inputs, side by side, make its features. With none, the last layer's output does.
    target_layers: tuple[int, ...] = ()
    # If it only reads the target's caches: their numbers there, in the order of its own `Cache` variables.
    shared_caches: tuple[int, ...] = ()
    # Its modules or parameters that are the target's, each with its path there.
    shared_modules: tuple[tuple[str, str], ...] = ()
    # Only the tensors tell these. A head that was trained with another embedding than the target's needs that one, and
    # one without an LM head takes the target's.
    may_bring_embedding: bool = False
    may_lack_lm_head: bool = False

    def __init__(self, target: CausalLM, hidden_size: int, layers: list[Any], norm: nnx.Module) -> None:
        """The embedding and the LM head have the shapes of the target's, until a subclass replaces them."""
        self.model = DecoderStack(VocabParallelEmbedding(target.vocab_size, target.hidden_size), layers, norm)
        self.lm_head = VocabParallelEmbedding(target.vocab_size, target.hidden_size)
        self.vocab_size, self.max_positions = target.vocab_size, target.max_positions
        self.hidden_size = hidden_size
        self.feature_size = hidden_size
        self.tie_word_embeddings = False

    def shared_paths(self, paths: Iterable[str]) -> dict[str, str]:
        """Those of these parameters that are the target's, each with its path there."""
        shared = {}
        for path in paths:
            for own, theirs in self.shared_modules:
                if f"{path}.".startswith(f"{own}."):
                    shared[path] = theirs + path.removeprefix(own)
        return shared

    def project(self, target_hidden: Float[Array, "tokens columns"]) -> Float[Array, "tokens features"]:
        raise NotImplementedError

    def combine(
        self, input_ids: Int[Array, " tokens"], features: Float[Array, "tokens features"], dtype: DTypeLike
    ) -> Hidden:
        """The first layer's input."""
        raise NotImplementedError

    def next_features(self, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows features"]:
        raise NotImplementedError


def projection(inputs: int, outputs: int) -> GatheredLinear:
    """Into a head or out of it. FP8 checkpoints leave these in bfloat16, even if their configs do not say so."""
    return GatheredLinear(inputs, outputs, role=Role.GATE)


class TokenTable(nnx.Module):
    """A number for each token of this TP rank's part of the vocabulary. They count from 1, since padding has 0."""

    def __init__(self, vocab_size: int) -> None:
        self.weight = weight(("vocab",), vocab_shards(vocab_size), dtype=jnp.int32)

    def look_up(self, values: Float[Array, "rows entries"]) -> Float[Array, "rows vocab"]:
        """Each token's one of these values."""
        numbers = self.weight[...]
        return jnp.where(numbers > 0, values.take(numbers - 1, axis=1, mode="clip"), NO_CHANCE)


def check_target_size(what: str, of_head: int, of_target: int) -> None:
    if of_head != of_target:
        raise SetupError(
            f"The draft head is for a model with a {what} of {of_head}, and this one has {of_target}. Choose a head "
            "that was trained for this model."
        )

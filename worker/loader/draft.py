"""Loads a draft model or a draft head. What a head shares with its target is held once on a device."""

from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.worker.loader.abstract_model import EMBEDDING, HEAD, AbstractModel
from podserve.worker.loader.loader import Loaded, files_needed
from podserve.worker.loader.parameters import Parameter
from podserve.worker.models.heads.eagle3 import Eagle3Head
from podserve.worker.quantization.quantizer import Weight

# Fills some of a model's parameters: from the checkpoint, with random numbers, or with types alone.
Load = Callable[[Checkpoint, AbstractModel, list[Parameter]], Loaded]

FLOAT16_STEP = 2**-24  # A copy in float16 has rounded the smallest weights to multiples of this.


def draft_files_needed(checkpoint: Checkpoint, model: AbstractModel) -> list[str]:
    """The files of the model's own checkpoint that the last stage needs for `model.draft`."""
    draft = model.draft
    if not (draft and draft.shared_with_target):
        return []
    theirs = set(draft.shared_with_target.values())
    files = files_needed(checkpoint, model, [parameter for parameter in model.parameters if parameter.path in theirs])
    if not checkpoint.draft:
        files += files_needed(checkpoint, draft, own_parameters(draft))
    return sorted(set(files))


def own_parameters(draft: AbstractModel) -> list[Parameter]:
    return [parameter for parameter in draft.parameters if parameter.path not in draft.shared_with_target]


def load_draft(
    checkpoint: Checkpoint, model: AbstractModel, target_weights: Mapping[str, Weight], load: Load
) -> Loaded:
    """A weight for each of `model.draft.parameters`. `target_weights` are those of this stage, by path."""
    draft, is_dummy = model.draft, checkpoint.pinned.load_format == "dummy"
    assert draft
    own = own_parameters(draft)
    if checkpoint.draft and not is_dummy:
        checkpoint.draft.source.download(files_needed(checkpoint.draft, draft, own))
    loads = [load(checkpoint.draft or checkpoint, draft, own)]
    weights = dict(zip((parameter.path for parameter in own), loads[0].weights, strict=True))

    at_hand, wanted = dict(target_weights), set(draft.shared_with_target.values())
    if EMBEDDING in wanted - at_hand.keys() and _is_tied(model, () if is_dummy else checkpoint.known_tensors()):
        at_hand[EMBEDDING] = at_hand[HEAD]
    if absent := [parameter for parameter in model.parameters if parameter.path in wanted - at_hand.keys()]:
        loads.append(load(checkpoint, model, absent))
        at_hand |= zip((parameter.path for parameter in absent), loads[-1].weights, strict=True)
    weights |= {path: at_hand[theirs] for path, theirs in draft.shared_with_target.items()}

    if checkpoint.draft and not is_dummy and _brings_embedding(checkpoint.draft, draft):
        loads.append(load(checkpoint.draft, draft, [draft.outside_layers[EMBEDDING]]))
        if not _is_copy(loads[-1].weights[0], weights[EMBEDDING]):
            weights[EMBEDDING] = loads[-1].weights[0]

    choices = dict.fromkeys(choice for loaded in loads for choice in loaded.kernel_choices)
    in_order = [weights[parameter.path] for parameter in draft.parameters]
    return Loaded(in_order, sum(loaded.bytes_read for loaded in loads), list(choices))


def _is_tied(model: AbstractModel, present: Collection[str]) -> bool:
    return model.outside_layers[HEAD].resolved(present) == model.outside_layers[EMBEDDING]


def _brings_embedding(checkpoint: Checkpoint, draft: AbstractModel) -> bool:
    """Most EAGLE-3 heads have none, or a copy of the target's. But one that was trained with another needs that."""
    is_shared = isinstance(draft.network, Eagle3Head) and EMBEDDING in draft.shared_with_target
    return is_shared and EMBEDDING in checkpoint.known_tensors()


def _is_copy(weight: Weight, original: Weight) -> bool:
    def is_close(one: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.abs(one.astype(jnp.float32) - other.astype(jnp.float32)).max() <= FLOAT16_STEP

    return jax.tree.all(jax.tree.map(jax.jit(is_close), weight, original))

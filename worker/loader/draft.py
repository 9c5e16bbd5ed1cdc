"""Loads a draft model or a draft head. What a head shares with its target is held once on a device."""

from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.worker.loader.abstract_model import EMBEDDING, HEAD, AbstractModel
from podserve.worker.loader.loader import Loaded, files_needed
from podserve.worker.loader.parameters import Parameter
from podserve.worker.models.heads.base import DraftHead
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
    loads: list[Loaded] = []

    def load_by_path(source: Checkpoint, owner: AbstractModel, paths: Collection[str]) -> dict[str, Weight]:
        parameters = [parameter for parameter in owner.parameters if parameter.path in paths]
        loads.append(load(source, owner, parameters))
        return dict(zip((parameter.path for parameter in parameters), loads[-1].weights, strict=True))

    shared = dict(draft.shared_with_target)
    brings_embedding = False
    if checkpoint.draft and not is_dummy:
        brings_embedding, lacks_lm_head = _download(checkpoint.draft, draft)
        if lacks_lm_head:
            shared[HEAD] = HEAD
    own = {parameter.path for parameter in draft.parameters} - shared.keys()
    weights = load_by_path(checkpoint.draft or checkpoint, draft, own)

    # Under PP, the embedding is on another stage, unless it is also the LM head.
    at_hand, wanted = dict(target_weights), set(shared.values())
    if EMBEDDING in wanted - at_hand.keys() and _is_tied(model, () if is_dummy else checkpoint.known_tensors()):
        at_hand[EMBEDDING] = at_hand[HEAD]
    if absent := wanted - at_hand.keys():
        at_hand |= load_by_path(checkpoint, model, absent)
    weights |= {path: at_hand[theirs] for path, theirs in shared.items()}

    if checkpoint.draft and brings_embedding:
        embedding = load_by_path(checkpoint.draft, draft, [EMBEDDING])[EMBEDDING]
        if not _is_copy(embedding, weights[EMBEDDING]):
            weights[EMBEDDING] = embedding

    choices = dict.fromkeys(choice for loaded in loads for choice in loaded.kernel_choices)
    in_order = [weights[parameter.path] for parameter in draft.parameters]
    return Loaded(in_order, sum(loaded.bytes_read for loaded in loads), list(choices))


def _download(checkpoint: Checkpoint, draft: AbstractModel) -> tuple[bool, bool]:
    """Returns whether a head turns out to bring an embedding, and whether to lack an LM head."""
    head = draft.network
    if not (isinstance(head, DraftHead) and head.may_bring_embedding):
        checkpoint.source.download(files_needed(checkpoint, draft, own_parameters(draft)))
        return False, False
    checkpoint.source.download(checkpoint.weight_files())
    tensors = checkpoint.known_tensors()
    return EMBEDDING in tensors, head.may_lack_lm_head and HEAD not in tensors


def _is_tied(model: AbstractModel, present: Collection[str]) -> bool:
    return model.outside_layers[HEAD].resolved(present) == model.outside_layers[EMBEDDING]


def _is_copy(weight: Weight, original: Weight) -> bool:
    def is_close(one: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.abs(one.astype(jnp.float32) - other.astype(jnp.float32)).max() <= FLOAT16_STEP

    return jax.tree.all(jax.tree.map(jax.jit(is_close), weight, original))

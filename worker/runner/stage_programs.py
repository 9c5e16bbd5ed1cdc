"""All the programs of a stage: its model's, and those of speculative decoding."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from podserve.config.options import Speculation
from podserve.config.sizes import Sizes
from podserve.worker.compilation.program_set import ProgramSet
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.distributed.stages import Stage
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.lora import slots as lora
from podserve.worker.models.heads.base import DraftHead
from podserve.worker.runner.programs import Programs
from podserve.worker.spec_decode.commit import Committer
from podserve.worker.spec_decode.draft_model import DraftModelProposer
from podserve.worker.spec_decode.heads import HeadProposer, SharedCacheProposer
from podserve.worker.spec_decode.ngram import NgramProposer
from podserve.worker.spec_decode.proposer import Proposer


class StagePrograms(NamedTuple):
    model: Programs
    proposer: Proposer | None  # on the last stage
    committer: Committer | None  # on a stage with recurrent layers

    @property
    def sets(self) -> list[ProgramSet]:
        return [programs for programs in self if programs]

    def kernel_choices(self, of_weights: Iterable[str]) -> list[str]:
        """A stage's kernels as its workers report them. The loader chooses those of quantized weights."""
        model = self.model
        choices = [*model.forward.choices, *of_weights]
        if model.sizes.lora:
            parameters = model.stage.select(model.model.parameters)
            choices += lora.kernel_choices(parameters, model.sizes.lora, model.mesh, model.dtype)
        return choices + (self.proposer.choices if self.proposer else [])


def stage_programs(
    model: AbstractModel,
    stage: Stage,
    weights: Mapping[str, list[Any]],
    sizes: Sizes,
    mesh: StageMesh,
    dtype: jnp.dtype,
    speculation: Speculation | None,
) -> StagePrograms:
    """`weights` has the types of those of the "model", and on the last stage of any "draft"."""
    programs = Programs(model, stage, weights["model"], sizes, mesh, dtype)
    proposer = _proposer(programs, weights, speculation) if speculation and stage.last else None
    committer = Committer(programs, weights["model"]) if programs.state_types.draft_inputs else None
    return StagePrograms(programs, proposer, committer)


def _proposer(target: Programs, weights: Mapping[str, list[Any]], speculation: Speculation) -> Proposer:
    draft = target.model.draft
    if not draft:
        return NgramProposer(target, speculation.lengths)
    if not isinstance(draft.network, DraftHead):
        return DraftModelProposer(target, draft, weights["draft"])
    proposer_class = SharedCacheProposer if draft.network.shared_caches else HeadProposer
    return proposer_class(target, draft, weights["draft"])

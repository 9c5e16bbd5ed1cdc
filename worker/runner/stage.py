"""The models that one stage holds: its part of the decoder, and at the ends an image encoder and a draft model."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.sizing import Sizes
from podserve.config.stages import Stage, whole_model
from podserve.worker.distributed.mesh import StageMesh, shard_bytes
from podserve.worker.kv_transfer.blocks import Caches
from podserve.worker.loader.loader import Loaded, Loader, files_needed
from podserve.worker.loader.lora import adapt, read_changes
from podserve.worker.models import Decoder, build_model
from podserve.worker.models.siglip import Siglip
from podserve.worker.quantization.quantizer import type_of
from podserve.worker.runner.image_encoder import Encoder
from podserve.worker.runner.model_runner import ModelRunner
from podserve.worker.runner.programs import Programs
from podserve.worker.runner.warm_up import warm_up
from podserve.worker.spec_decode.draft_model import Drafting

Report = Callable[[int, int], None]


class Running(NamedTuple):
    runner: ModelRunner
    drafting: Drafting | None
    caches: list[Caches]


class Assembly:
    """Call `load`, `compile` and `start`, in that order."""

    def __init__(self, checkpoint: Checkpoint, stage: Stage) -> None:
        self._checkpoint, spec = checkpoint, checkpoint.spec
        self.model = build_model(spec, stage)
        self._vision = Siglip(spec.vision) if spec.vision and stage.first else None
        self._draft = build_model(spec.draft, whole_model(spec.draft)) if spec.draft and stage.last else None
        models = (self.model, checkpoint), (self._vision, checkpoint), (self._draft, checkpoint.draft)
        self._sources = {model: source for model, source in models if model and source}
        self._loaded: dict[Decoder | Siglip, Loaded] = {}
        self._programs: dict[Decoder, Programs] = {}
        self._encoder: Encoder | None = None

    @property
    def weight_bytes(self) -> int:
        """On one device."""
        arrays = jax.tree.leaves([loaded.weights for loaded in self._loaded.values()])
        return sum(map(shard_bytes, {id(array): array for array in arrays}.values()))

    @property
    def cache_bytes(self) -> int:
        """On one device."""
        return sum(map(shard_bytes, jax.tree.leaves([it.state_types.caches for it in self._programs.values()])))

    @property
    def bytes_read(self) -> int:
        return sum(loaded.bytes_read for loaded in self._loaded.values())

    @property
    def choices(self) -> list[str]:
        """Of kernels, with reasons."""
        drafts = self._programs[self._draft].choices if self._draft else []
        return [
            *self._programs[self.model].choices,
            *self._loaded[self.model].choices,
            *(f"draft {it}" for it in drafts),
        ]

    def files_needed(self) -> list[str]:
        """Of the model's own checkpoint."""
        own = (model for model, source in self._sources.items() if source is self._checkpoint)
        return sorted({name for model in own for name in files_needed(self._checkpoint, model)})

    def load(self, mesh: StageMesh, dtype: jnp.dtype, seed: int | None, report: Report) -> None:
        """With a seed, the weights are random."""
        adapters = self._checkpoint.adapters
        changes = read_changes(self.model, adapters) if adapters else {}  # A refusal comes before the long load.
        for model, checkpoint in self._sources.items():
            loader = Loader(model, mesh, dtype, report)
            if model is self._draft and seed is None:
                checkpoint.source.download(checkpoint.weight_files())
            narrow = mesh.platform == "cpu" and model is not self._vision  # Only a CPU widens within a product.
            self._loaded[model] = loader.read(checkpoint, narrow) if seed is None else loader.random(seed)
        if changes:
            weights = self._loaded[self.model].weights
            weights[:] = adapt(self.model, weights, changes, mesh, dtype)

    def compile(self, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype, report: Report) -> None:
        plain = dataclasses.replace(sizes, most_drafts=0, drafts_each=0, adapters=(), tile_tokens=0)
        for model, own in ((self.model, sizes), (self._draft, plain)):
            if model:
                self._programs[model] = Programs(model, own, mesh, dtype)
                weights = jax.tree.map(type_of, self._loaded[model].weights)
                self._programs[model].compile(weights, report, keep=jax.config.values["jax_enable_compilation_cache"])
        if self._vision:
            self._encoder = Encoder(self._vision, self._loaded[self._vision].weights, self._programs[self.model])

    def start(self, replies: bool) -> Running:
        """Allocate the caches, and warm up."""
        runner, caches = self._start(self.model, replies, self._encoder)
        if not self._draft:
            return Running(runner, None, [caches])
        draft, draft_caches = self._start(self._draft, replies, None)
        return Running(runner, Drafting(runner, draft, self.model.spec.vocab_size), [caches, draft_caches])

    def _start(self, model: Decoder, replies: bool, encoder: Encoder | None) -> tuple[ModelRunner, Caches]:
        programs = self._programs[model]
        runner = ModelRunner(programs, self._loaded[model].weights, replies, encoder)
        warm_up(runner, programs)
        return runner, Caches(model.spec, model.stage.layers, programs.pools, lambda: runner.state.caches)

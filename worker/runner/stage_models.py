"""What one stage holds: its part of the model and of any adapters, and at the ends an image encoder and a draft."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.sizes import Sizes
from podserve.worker.distributed.mesh import StageMesh, shard_bytes
from podserve.worker.distributed.stages import Stage
from podserve.worker.kv_transfer.blocks import Caches
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.loader.draft import draft_files_needed, load_draft
from podserve.worker.loader.loader import Loaded, Loader, files_needed
from podserve.worker.loader.parameters import Parameter
from podserve.worker.lora.slots import AdapterSlots
from podserve.worker.quantization.quantizer import type_of
from podserve.worker.runner.image_encoder import EncoderRunner
from podserve.worker.runner.model_runner import ModelRunner
from podserve.worker.runner.stage_programs import StagePrograms, stage_programs
from podserve.worker.runner.warm_up import warm_up

Report = Callable[[int, int], None]


class Running(NamedTuple):
    runner: ModelRunner
    caches: list[Caches]


class StageModels:
    """Call `read_adapters`, `load`, `compile` and `start`, in that order."""

    _programs: StagePrograms

    def __init__(self, checkpoint: Checkpoint, model: AbstractModel, stage: Stage) -> None:
        self._checkpoint, self.model, self.stage = checkpoint, model, stage
        self._parameters = stage.select(model.parameters)
        self._encoder_parameters = model.encoder_parameters if stage.first else []
        self._draft = model.draft if stage.last else None
        self._loaded: dict[str, Loaded] = {}  # by "model", "draft" and "encoder"
        self._adapters: AdapterSlots | None = None
        self._encoder: EncoderRunner | None = None

    @property
    def weight_bytes(self) -> int:
        """The weights' bytes on one device. An array that is tied counts once."""
        arrays = jax.tree.leaves([loaded.weights for loaded in self._loaded.values()])
        return sum(map(shard_bytes, {id(array): array for array in arrays}.values()))

    @property
    def cache_bytes(self) -> int:
        """The caches' bytes on one device."""
        model, proposer, _ = self._programs
        caches = model.state_types.caches, proposer.cache_types if proposer else []
        return sum(map(shard_bytes, jax.tree.leaves(caches)))

    @property
    def bytes_read(self) -> int:
        return sum(loaded.bytes_read for loaded in self._loaded.values())

    @property
    def kernel_choices(self) -> list[str]:
        return self._programs.kernel_choices(self._loaded["model"].kernel_choices)

    def files_needed(self) -> list[str]:
        """The files of the model's own checkpoint."""
        files = files_needed(self._checkpoint, self.model, [*self._parameters, *self._encoder_parameters])
        return sorted({*files, *draft_files_needed(self._checkpoint, self.model)}) if self._draft else files

    def read_adapters(self, mesh: StageMesh, dtype: jnp.dtype, workers_here: int) -> None:
        if lora := self.model.lora:
            adapters = self._checkpoint.adapters
            self._adapters = AdapterSlots(self.model, self._parameters, adapters, lora, mesh, dtype, workers_here)

    def load(
        self, mesh: StageMesh, dtype: jnp.dtype, dummy_seed: int | None, report: Report, only_types: bool = False
    ) -> None:
        """With a seed, the weights are random. With `only_types`, they are not made, and `start` cannot follow."""

        def load(checkpoint: Checkpoint, model: AbstractModel, parameters: list[Parameter], on_cpu: bool) -> Loaded:
            loader = Loader(parameters, mesh, dtype, report)
            if only_types:
                return loader.compile_random()
            if dummy_seed is not None:
                return loader.random(model, dummy_seed)
            return loader.read(checkpoint, model, keep_bfloat16=on_cpu)

        checkpoint, on_cpu = self._checkpoint, mesh.platform == "cpu"
        self._loaded["model"] = load(checkpoint, self.model, self._parameters, on_cpu)
        if self._encoder_parameters:  # It multiplies many rows at once, for which wide weights are faster.
            self._loaded["encoder"] = load(checkpoint, self.model, self._encoder_parameters, on_cpu=False)
        if self._draft:
            paths = (parameter.path for parameter in self._parameters)
            by_path = dict(zip(paths, self._loaded["model"].weights, strict=True))
            self._loaded["draft"] = load_draft(checkpoint, self.model, by_path, functools.partial(load, on_cpu=on_cpu))

    def compile(self, sizes: Sizes, mesh: StageMesh, dtype: jnp.dtype, report: Report) -> None:
        weights = {name: jax.tree.map(type_of, loaded.weights) for name, loaded in self._loaded.items()}
        speculation = self._checkpoint.pinned.speculative_config
        self._programs = stage_programs(self.model, self.stage, weights, sizes, mesh, dtype, speculation)
        for programs in self._programs.sets:
            programs.compile(report, use_cache=jax.config.values["jax_enable_compilation_cache"])
        if self._encoder_parameters:
            self._encoder = EncoderRunner(self._loaded["encoder"].weights, self._programs.model)

    def start(self, replies: bool) -> Running:
        """Allocates the caches, and warms up."""
        (programs, proposer, committer), weights = self._programs, self._loaded["model"].weights
        if self._adapters:
            self._adapters.start()
        if proposer:
            proposer.start(self._loaded["draft"].weights if self._draft else [])
        if committer:
            committer.start(weights)
        runner = ModelRunner(programs, weights, replies, self._encoder, self._adapters, proposer, committer)
        warm_up(runner, programs)

        first_cache = sum(cache.layers[0] < self.stage.layers.start for cache in self.model.caches)
        groups = [programs.forward.groups[spec] for spec in programs.forward.cache_specs]
        caches = [Caches(first_cache, groups, lambda: runner.state.caches)]
        if proposer and proposer.groups:
            caches.append(Caches(len(self.model.caches), proposer.groups, lambda: proposer.caches))
        return Running(runner, caches)

"""A PP stage's programs for a TPU slice that is not here, built from the model's shapes without reading any weights.

JAX lowers them, Pallas kernels included, for an abstract device. With libtpu's description of a slice, they compile.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from jax.stages import Lowered, Traced

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.chips import V4, Generation
from podserve.config.options import KernelConfig
from podserve.config.parallel import Layout, choose_layout
from podserve.config.settings import Settings
from podserve.config.sizing import Sizes, choose_dtype, choose_sizes, weight_bytes
from podserve.config.stages import split_layers, whole_model
from podserve.worker.distributed.collectives import DP_AXIS, TP_AXIS
from podserve.worker.distributed.mesh import FIRST_PLACE, Place, StageMesh
from podserve.worker.kv_transfer.blocks import Mover
from podserve.worker.loader.lora import adapt, read_changes
from podserve.worker.loader.parameters import list_parameters
from podserve.worker.models import build_model
from podserve.worker.models.siglip import Siglip
from podserve.worker.quantization.quantizer import Quantizer
from podserve.worker.runner.image_encoder import encoder_program
from podserve.worker.runner.programs import Programs, precision_for


def abstract_device(generation: Generation) -> AbstractDevice:
    cores = generation.cores_per_chip // generation.devices_per_chip
    return AbstractDevice(generation.device_kinds[0], cores, "tpu")


def compiler_devices(layout: Layout) -> list[jax.Device]:
    """A stage's devices as libtpu describes them. A stage on one host sees that host as a whole slice."""
    tpu = layout.tpu
    assert tpu
    chips = tpu.chips if layout.hosts > 1 else tpu.chips // tpu.hosts
    options: dict[str, Any] = {}
    if chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    if tpu.generation == V4:  # Its two cores are one device on a real host, but not here by default.
        options["chip_config_name"] = "megacore"
    topology = f"{tpu.generation.compiler_name}:{dataclasses.replace(tpu, chips=chips).topology}"
    return get_topology_desc(topology, "tpu", **options).devices[: layout.tp_size * layout.dp_size]


class AbstractStageMesh(StageMesh):
    """A mesh on which nothing can run. Its programs can be lowered, and with `use_libtpu` also compiled."""

    def __init__(self, layout: Layout, kernel_config: KernelConfig | None = None, use_libtpu: bool = False) -> None:
        assert layout.tpu
        self.use_libtpu = use_libtpu
        devices: Sequence[Any] = [abstract_device(layout.tpu.generation)] * (layout.tp_size * layout.dp_size)
        if use_libtpu:
            devices = compiler_devices(layout)
        super().__init__(devices, layout.dp_size, layout.expert_parallel, kernel_config)

    def _arrange(self, devices: Sequence[Any]) -> None:
        if self.use_libtpu:
            super()._arrange(devices)
            return
        sizes, axis_types = (self.dp_size, self.tp_size), (AxisType.Auto, AxisType.Auto)
        self.jax_mesh = AbstractMesh(sizes, (DP_AXIS, TP_AXIS), axis_types, abstract_device=devices[0])
        self.places = {devices[0]: FIRST_PLACE}

    def put(self, type_: jax.ShapeDtypeStruct, shard_at: Callable[[Place], np.ndarray]) -> Any:
        return type_

    def lower(self, traced: Traced) -> Lowered:
        return traced.lower() if self.use_libtpu else traced.lower(lowering_platforms=("tpu",))


class AbstractStage(NamedTuple):
    mesh: AbstractStageMesh
    layers: range
    kernels: list[str]  # as a worker reports them
    # By name, and then by bucket: a function that traces the program. Tracing is slow, so callers pick a few.
    programs: dict[str, dict[int, Callable[[], Traced]]]
    weights: Any  # the types of the model's weights
    caches: Any  # and those of its caches

    def trace_largest(self, name: str) -> Traced:
        buckets = self.programs[name]
        return buckets[max(buckets)]()


def build_abstract_stage(
    settings: Settings, index: int = 0, sizes: Sizes | None = None, use_libtpu: bool = False
) -> AbstractStage:
    """All that a worker of this PP stage would compile for `settings.model` on `settings.tpu`.

    The draft model's programs have names that begin with "draft ". Block transfers are "read POOL" and "install POOL".
    Without `sizes`, the KV cache takes what this stage's weights leave of the chip.
    """
    checkpoint, layout = Checkpoint(settings), choose_layout(settings)
    assert layout.tpu
    spec, dtype = checkpoint.spec, jnp.dtype(choose_dtype(settings, "tpu"))
    mesh = AbstractStageMesh(layout, settings.kernel_config, use_libtpu)
    stage = split_layers(spec, layout.pp_size)[index]
    if sizes is None:
        taken = weight_bytes(spec, stage, layout.split, dtype.name)
        sizes = choose_sizes(settings, spec, "tpu", layout.tpu.generation.device_memory, taken, stage.layers)

    quantizer = Quantizer(mesh, dtype)

    def weight_types(model: Any) -> list[Any]:
        return [quantizer.type(parameter) for parameter in list_parameters(model)]

    model = build_model(spec, stage)
    weights = weight_types(model)
    if checkpoint.adapters:
        weights = adapt(model, weights, read_changes(model, checkpoint.adapters), mesh, dtype)
    programs = Programs(model, sizes, mesh, dtype)
    kernels = [*programs.choices, *quantizer.choices]
    tracers = list(_model_tracers(programs, weights, dtype))

    if spec.vision and stage.first:
        encoder = Siglip(spec.vision)
        tracers.append(("encode", 0, _tracer(*encoder_program(encoder, weight_types(encoder), programs), dtype)))
    if spec.draft and stage.last:
        draft = build_model(spec.draft, whole_model(spec.draft))
        draft_sizes = dataclasses.replace(sizes, most_drafts=0, drafts_each=0, adapters=(), tile_tokens=0)
        draft_programs = Programs(draft, draft_sizes, mesh, dtype)
        kernels += [f"draft {choice}" for choice in draft_programs.choices]
        for name, bucket, trace in _model_tracers(draft_programs, weight_types(draft), dtype):
            tracers.append((f"draft {name}", bucket, trace))

    by_name: dict[str, dict[int, Callable[[], Traced]]] = {}
    for name, bucket, trace in tracers:
        by_name.setdefault(name, {})[bucket] = trace
    return AbstractStage(mesh, stage.layers, kernels, by_name, weights, programs.state_types.caches)


def _model_tracers(programs: Programs, weights: list[Any], dtype: jnp.dtype) -> Iterator[tuple[str, int, Any]]:
    for (name, bucket), (program, arguments) in programs.jobs(weights).items():
        yield name, bucket, _tracer(program, arguments, dtype)
    device = next(iter(programs.mesh.places))
    for name, pool in programs.pools.items():
        mover = Mover(pool, [], programs.mesh)
        yield f"read {name}", 0, functools.partial(mover.trace, device, installs=False)
        yield f"install {name}", 0, functools.partial(mover.trace, device, installs=True)


def _tracer(program: Any, arguments: tuple[Any, ...], dtype: jnp.dtype) -> Callable[[], Traced]:
    def trace() -> Traced:
        with precision_for(dtype):
            return program.trace(*arguments)

    return trace

"""Which layouts of a model fit a type of TPU slice, by the arithmetic with which the workers size themselves."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from podserve.cluster.planner.bound import Bound, decode_bound
from podserve.config.chips import SliceType
from podserve.config.errors import SetupError
from podserve.config.model import ModelSpec
from podserve.config.parallel import Layout, choose_layout
from podserve.config.quantization import quantize
from podserve.config.settings import Settings, flag
from podserve.config.sizing import GIB, NoRoomError, Sizes, cache_bytes, choose_dtype, choose_sizes, weight_bytes
from podserve.config.stages import Stage, split_layers

PARALLEL = (
    "tensor_parallel_size",
    "data_parallel_size",
    "pipeline_parallel_size",
    "hosts_per_stage",
    "enable_expert_parallel",
)


@dataclass(frozen=True)
class Plan:
    settings: Settings  # that serve it
    tpu: SliceType
    layout: Layout
    stages: list[Stage]
    sizes: Sizes
    fullest: Stage
    weight_bytes: int  # on a device of the fullest stage
    cache_bytes: int  # likewise
    bound: Bound

    def sequences(self, context: int) -> int:
        """How many of this length the caches of all ranks hold."""
        return self.layout.dp_size * self.sizes.sequences(context)


class Planner:
    def __init__(self, settings: Settings, spec: ModelSpec) -> None:
        self._settings, self._spec, self._dtype = settings, spec, choose_dtype(settings, "tpu")
        self._context = min(settings.typical_context, settings.max_model_len or spec.max_positions)
        # Without --max-model-len, a server shortens its context to its cache. Below the typical one, that is no use.
        self._least_cache = settings.max_model_len or self._context
        self._given = {name: getattr(settings, name) for name in PARALLEL if name in settings.model_fields_set}
        self._splits: dict[int, list[Stage]] = {}

    def plans(self, tpu: SliceType) -> list[Plan]:
        """On the fewest slices first, then by their bounds, and then by a sequence's speed. There is at least one."""
        if not (plans := list(self._fitting(tpu, self._given))):
            raise SetupError(f"{self._shortage(tpu)} {self._cure(tpu)}")
        return sorted(plans, key=lambda plan: (plan.layout.slices, -plan.bound.tokens_per_second, plan.bound.sequences))

    def _candidates(self, tpu: SliceType, given: dict[str, int]) -> dict[Layout, Settings]:
        """Stages of a whole slice, and of one host. Chips are left idle only if the given flags leave no choice."""
        found, refusal = dict[Layout, Settings](), None
        for devices, stages in (tpu.devices, 1), (tpu.devices // tpu.hosts, min(tpu.hosts, len(self._spec.layers))):
            divisors = (count for count in range(1, devices + 1) if devices % count == 0)
            for divisor, spread in itertools.product(divisors, {False, self._spec.has_experts}):
                shards = given.get("tensor_parallel_size") or max(
                    devices // given.get("data_parallel_size", divisor), 1
                )
                chosen = dict(zip(PARALLEL, (shards, max(devices // shards, 1), stages, None), strict=False))
                chosen |= {"enable_expert_parallel": True} if spread else {}
                settings = self._settings.model_copy(update={"tpu": tpu.name, **chosen, **given})
                try:
                    layout = choose_layout(settings)
                    if layout.slices == 1 or "pipeline_parallel_size" in given:
                        found.setdefault(layout, settings)
                except SetupError as error:
                    refusal = refusal or error
        if refusal and not found:
            raise refusal
        return {
            layout: settings
            for layout, settings in found.items()
            if layout.devices_per_host * layout.workers == layout.slices * tpu.devices
        } or found

    def _fitting(self, tpu: SliceType, given: dict[str, int]) -> Iterator[Plan]:
        for layout, settings in self._candidates(tpu, given).items():
            with contextlib.suppress(NoRoomError):
                plan = self._size(tpu, layout, settings)
                if plan.sizes.cache_tokens >= self._least_cache:
                    yield plan

    def _weights(self, layout: Layout) -> dict[Stage, int]:
        if layout.pp_size not in self._splits:  # A split of many layers takes seconds.
            self._splits[layout.pp_size] = split_layers(self._spec, layout.pp_size)
        return {
            stage: weight_bytes(self._spec, stage, layout.split, self._dtype) for stage in self._splits[layout.pp_size]
        }

    def _size(self, tpu: SliceType, layout: Layout, settings: Settings) -> Plan:
        """Every stage takes the number of blocks of the stage with room for fewest."""
        spec, weights, memory = self._spec, self._weights(layout), tpu.generation.device_memory
        offers = [choose_sizes(settings, spec, "tpu", memory, taken, stage.layers) for stage, taken in weights.items()]
        sizes, stages = min(offers, key=lambda sizes: sizes.blocks), list(weights)
        caches = {
            stage: cache_bytes(spec, stage.layers, layout.tp_size, self._dtype, "tpu", sizes.division)(sizes.blocks)
            for stage in stages
        }
        fullest = max(stages, key=lambda stage: weights[stage] + caches[stage])
        bound = decode_bound(spec, tpu.generation, layout, stages, sizes, self._dtype, self._context)
        return Plan(settings, tpu, layout, stages, sizes, fullest, weights[fullest], caches[fullest], bound)

    def _shortage(self, tpu: SliceType) -> str:
        least = min(max(self._weights(layout).values()) for layout in self._candidates(tpu, self._given))
        per_chip, blocks = tpu.generation.devices_per_chip, self._settings.num_blocks
        memory = per_chip * tpu.generation.device_gib
        cache = f"{blocks} blocks with " * bool(blocks) + f"{self._least_cache:,} tokens"
        return (
            f"{self._settings.model_name} does not fit {tpu.name}: of a chip's {memory:g} "
            f"GiB, it needs {per_chip * least / GIB:.1f} for weights, and more for temporaries and a cache of {cache}."
        )

    def _quantization_that_fits(self, tpu: SliceType) -> str | None:
        for preset in ("int8", "int4"):
            settings = self._settings.model_copy(update={"quantization": preset})
            if any(Planner(settings, quantize(self._spec, settings, None))._fitting(tpu, self._given)):
                return preset
        return None

    def _cure(self, tpu: SliceType) -> str:
        def on_slices(count: int) -> bool:
            return any(self._fitting(tpu, {"pipeline_parallel_size": count}))

        cures = []
        if larger := next((other for other in tpu.and_larger() if any(self._fitting(other, {}))), None):
            without = f" without {' and '.join(map(flag, self._given))}" if self._given else ""
            cures.append(f"--tpu {larger.name}{without}")
        counts = range(2, len(self._spec.layers) + 1)
        if larger != tpu and (enough := counts[bisect.bisect_left(counts, True, key=on_slices) :]):
            alone = " as the only parallel flag" if self._given.keys() - {"pipeline_parallel_size"} else ""
            cures.append(f"{enough[0]} slices of {tpu.name}, with --pipeline-parallel-size {enough[0]}{alone}")
        if smaller := self._quantization_that_fits(tpu):
            cures.append(f"--quantization {smaller}")
        if not cures:
            share = ", or raise --gpu-memory-utilization" * bool(self._settings.gpu_memory_utilization)
            return (
                f"No slice of this generation would do. Lower --max-model-len, --max-num-seqs or --num-blocks{share}."
            )
        return f"Use {', or '.join(cures)}."

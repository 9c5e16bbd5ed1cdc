"""How an engine is spread over devices and hosts."""

from dataclasses import dataclass

from podserve.config.chips import SliceType, read_slice_type
from podserve.config.cuts import Split
from podserve.config.errors import SetupError
from podserve.config.settings import Settings


@dataclass(frozen=True)
class Layout:
    """Each stage is a mesh of `ranks` by `shards` devices, on `hosts` hosts."""

    shards: int = 1
    ranks: int = 1
    stages: int = 1
    hosts: int = 1
    tpu: SliceType | None = None
    spread_experts: bool = False

    @property
    def split(self) -> Split:
        return Split(self.shards, self.spread_experts * self.shards * self.ranks)

    @property
    def devices_per_host(self) -> int:
        return self.shards * self.ranks // self.hosts

    @property
    def workers(self) -> int:
        return self.stages * self.hosts

    @property
    def slices(self) -> int:
        """A stage has a whole slice, or one host of a slice that it shares with other stages."""
        return -(-self.stages // self.tpu.hosts) if self.tpu and self.hosts == 1 else self.stages


def engine_roles(settings: Settings) -> dict[str, Settings]:
    """The settings of each kind of engine that there is to be."""
    shards, stages = settings.prefill_tensor_parallel_size, settings.prefill_pipeline_parallel_size
    if settings.most_engines < settings.engines:
        raise SetupError(f"--max-engines {settings.max_engines} is less than --engines {settings.engines}.")
    layout = choose_layout(settings)
    if not settings.prefill_engines:
        if shards or stages:
            raise SetupError("The sizes of a prefill engine have no effect without --prefill-engines.")
        return {"both": settings}
    shards, ranks = shards or layout.shards, layout.ranks
    if layout.tpu:  # Ranks take up the chips that fewer shards would leave idle.
        ranks = max(layout.shards * layout.ranks // shards, 1)
    changes = {
        "tensor_parallel_size": shards,
        "data_parallel_size": ranks,
        "pipeline_parallel_size": stages or layout.stages,
        "hosts_per_stage": settings.hosts_per_stage and -(-shards * ranks // layout.devices_per_host),
    }
    try:
        choose_layout(prefill := settings.model_copy(update=changes))
    except SetupError as error:
        raise SetupError(f"For a prefill engine: {error}") from None
    return {"decode": settings, "prefill": prefill}


def choose_layout(settings: Settings) -> Layout:
    devices, hosts = settings.tensor_parallel_size * settings.data_parallel_size, settings.hosts_per_stage
    product = f"--tensor-parallel-size times --data-parallel-size is {devices}"
    tpu = read_slice_type(settings.tpu) if settings.tpu else None
    if tpu:
        on_a_host = tpu.devices // tpu.hosts
        hosts = hosts or (1 if devices <= on_a_host else tpu.hosts)
        if hosts > 1 and hosts != tpu.chips // 4:
            raise SetupError(f"A stage on {tpu.name} cannot span {hosts} hosts. Leave --hosts-per-stage out.")
        if devices > on_a_host if hosts == 1 else devices != tpu.devices:
            raise SetupError(
                f"On {tpu.name}, a stage is the whole slice of {tpu.devices} devices, or up to {on_a_host} on one "
                f"host, but {product}."
            )
    if devices % (hosts := hosts or 1):
        raise SetupError(f"{product}, and {hosts} hosts cannot share so many devices evenly.")
    sizes = settings.tensor_parallel_size, settings.data_parallel_size, settings.pipeline_parallel_size
    return Layout(*sizes, hosts, tpu, settings.enable_expert_parallel and devices > 1)

"""Chooses hosts for an engine's workers, from a description of the cluster. There is no I/O here."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from podserve.config.chips import SliceType
from podserve.config.errors import SetupError
from podserve.config.parallel import Layout

ACCELERATOR = "ray.io/accelerator-type"
NODE_ID = "ray.io/node-id"
SLICE_NAME = "ray.io/tpu-slice-name"
SLICE_TYPE = "ray.io/tpu-pod-type"
WORKER_ID = "ray.io/tpu-worker-id"
CHIP_BOUNDS = {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}


@dataclass(frozen=True)
class Host:
    id: str
    alive: bool
    labels: Mapping[str, str]
    resources: Mapping[str, float]  # none, once it is dead
    free: Mapping[str, float]

    @property
    def tpu_is_free(self) -> bool:
        return self.alive and 0 < self.free.get("TPU", 0) == self.resources.get("TPU")

    @property
    def has_gpus(self) -> bool:
        """Or had, so that an engine waits for a preempted one to be replaced."""
        return "GPU" in self.resources or not self.labels.get(ACCELERATOR, "TPU").startswith("TPU")


@dataclass(frozen=True)
class Berth:
    """What one worker reserves, where, and the variables that it gets there."""

    resources: dict[str, float]
    selector: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Claim:
    berths: list[Berth]  # by stage, then by host
    missing: str = ""  # If anything is, the berths only show Ray's autoscaler what is wanted.


def claim_on_this_machine(layout: Layout, resources: Mapping[str, float]) -> Claim:
    """All workers share the one node of an embedded Ray."""
    each = layout.devices_per_host
    if gpus := int(resources.get("GPU", 0)):
        if gpus < each * layout.workers:
            raise SetupError(
                f"This layout needs {each * layout.workers} GPUs, and this machine has {gpus}. Use --address for a "
                "cluster, or JAX_PLATFORMS=cpu to try the layout on the CPU."
            )
        return Claim([Berth({"GPU": each})] * layout.workers)
    if "TPU" in resources and layout.workers > 1:
        raise SetupError("A TPU host runs one worker. Use --tensor-parallel-size here, or --address for a cluster.")
    return Claim([Berth({"CPU": 0.001})] * layout.workers)


def claim_on_cluster(layout: Layout, hosts: Sequence[Host]) -> Claim:
    if layout.tpu:
        of_type = [host for host in hosts if host.labels.get(SLICE_TYPE) == layout.tpu.label]
        return (_whole_slices if layout.hosts > 1 else _single_hosts)(layout, layout.tpu, of_type)
    environment = {}
    if any(host.has_gpus for host in hosts):
        kind, amount = "GPU", layout.devices_per_host
    elif len(hosts) == 1 and "TPU" in hosts[0].resources:
        kind, amount = "TPU", int(hosts[0].resources["TPU"])
    else:  # Without the variable, a worker on a TPU host would take chips that it has not reserved.
        kind, amount, environment = "CPU", 1, {"JAX_PLATFORMS": "cpu"}
    berths = [Berth({kind: amount}, environment=environment)] * layout.workers
    found = sum(host.alive and host.free.get(kind, 0) >= amount for host in hosts)
    return Claim(berths, _missing(layout.workers, found, "host", f"with {_count(amount, f'free {kind}')}"))


def _whole_slices(layout: Layout, tpu: SliceType, hosts: list[Host]) -> Claim:
    slices = _by_slice(hosts)
    usable, flaws, shunned, arriving = [], "", [], {}
    for name, members in slices.items():
        # A host that was replaced leaves a dead node with its number behind.
        live = {host.labels.get(WORKER_ID, host.id): host for host in members if host.alive}
        if len(live) != layout.hosts:
            flaws += f" Slice {name} has {len(live)} of {layout.hosts} hosts." if live else ""
            if len(live) < len(members):
                shunned.append(name)
            else:
                arriving[name] = len(live)
        elif all(host.tpu_is_free for host in live.values()):
            usable.append([live[number] for number in sorted(live, key=lambda number: (len(number), number))])
        else:
            flaws += f" Slice {name} is in use."
            shunned.append(name)
    if missing := _missing(layout.pp_size, len(usable), f"{tpu.name} slice", "whole and free"):
        # Ray would fill the demand with odd hosts of several slices, and the autoscaler would then see none.
        if sum(arriving.values()) + len(usable) * layout.hosts >= layout.workers:
            shunned += arriving
        selector = {SLICE_TYPE: tpu.label} | ({SLICE_NAME: f"!in({','.join(shunned)})"} if shunned else {})
        return Claim([Berth({"TPU": tpu.chips // layout.hosts}, selector)] * layout.workers, missing + flaws)
    return Claim([_on(host, {}) for members in usable[: layout.pp_size] for host in members])


def _single_hosts(layout: Layout, tpu: SliceType, hosts: list[Host]) -> Claim:
    chips = -(-layout.devices_per_host // tpu.generation.devices_per_chip)
    free = [
        [host for host in members if host.tpu_is_free and host.resources["TPU"] >= chips]
        for members in _by_slice(hosts).values()
    ]
    # Slices that are already broken or in use go first, so that whole ones stay whole.
    chosen = [host for members in sorted(free, key=len) for host in members][: layout.pp_size]
    if missing := _missing(layout.pp_size, len(chosen), f"{tpu.name} host", f"with {_count(chips, 'free chip')}"):
        return Claim([Berth({"TPU": tpu.chips // tpu.hosts}, {SLICE_TYPE: tpu.label})] * layout.pp_size, missing)
    return Claim([_on(host, _alone(min(int(host.resources["TPU"]), tpu.chips // tpu.hosts))) for host in chosen])


def _alone(chips: int) -> dict[str, str]:
    """Has libtpu take a host for a whole slice. Otherwise it would wait for the slice's other hosts."""
    bounds = CHIP_BOUNDS.get(chips, f"1,{chips},1")
    return {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_VISIBLE_CHIPS": ",".join(map(str, range(chips))),
        "CLOUD_TPU_TASK_ID": "0",
        # Kubernetes describes the whole slice under these names.
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
    }


def _by_slice(hosts: list[Host]) -> dict[str, list[Host]]:
    slices = defaultdict(list)
    for host in sorted(hosts, key=lambda host: (host.labels.get(SLICE_NAME, ""), host.id)):
        slices[host.labels.get(SLICE_NAME, host.id)].append(host)
    return slices


def _on(host: Host, environment: dict[str, str]) -> Berth:
    return Berth({"TPU": host.resources["TPU"]}, {NODE_ID: host.id}, environment)


def _missing(needed: int, found: int, thing: str, condition: str) -> str:
    return f"It needs {_count(needed, thing)} ({condition}), and the cluster has {found}." if found < needed else ""


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"

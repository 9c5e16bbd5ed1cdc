"""What logs and terminals say of an engine."""

from rich.filesize import decimal

from podserve.common.tables import format_table
from podserve.config.pools import CacheKind
from podserve.protos.engine_pb2 import EngineStatus
from podserve.protos.worker_pb2 import Capacity, WorkerInfo

HEADINGS = "Stage", "Host", "Address", "Devices", "Layers", "Weights", "Cache"


def describe_engine(status: EngineStatus) -> str:
    """A table of the workers, and then the kernels and the limits in force."""
    table = format_table(HEADINGS, map(_worker_row, status.workers))
    kernels = {f"Running in {worker.dtype}; {'; '.join(worker.kernels)}" for worker in status.workers}
    return "\n".join([table, *sorted(kernels), _describe_capacity(status.capacity)])


def describe_state(status: EngineStatus) -> str:
    engine = f"A {status.role} engine" if status.role in ("prefill", "decode") else "The engine"
    return f"{engine} is {status.state.replace('_', ' ')}. {status.error}".strip()


def _worker_row(worker: WorkerInfo) -> list[str]:
    return [
        str(worker.stage),
        str(worker.host),
        worker.address,
        f"{worker.devices} x {worker.device}",
        f"{worker.layers[0]}-{worker.layers[1] - 1}",
        decimal(worker.weight_bytes),
        decimal(worker.cache_bytes),
    ]


def _describe_capacity(capacity: Capacity) -> str:
    pools = {
        CacheKind.FULL: f"{capacity.blocks.get(CacheKind.FULL, 0) * capacity.block_size:,} tokens",
        CacheKind.WINDOW: f"{capacity.blocks.get(CacheKind.WINDOW, 0) * capacity.block_size:,} tokens in windows",
        CacheKind.STATE: f"{capacity.blocks.get(CacheKind.STATE, 0):,} states",
    }
    kv_cache = ", ".join(text for name, text in pools.items() if name in capacity.blocks)
    sequences = f"{capacity.max_num_seqs} sequences"
    if capacity.dp_size > 1:
        sequences += f" on each of {capacity.dp_size} DP ranks"
    return f"Cache: {kv_cache} and {sequences}. Context: {capacity.max_model_len:,} tokens."

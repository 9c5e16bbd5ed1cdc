"""Plain text for logs and terminals: tables, and what is said of an engine."""

from collections.abc import Callable, Sequence

from rich.filesize import decimal

from podserve.protos.engine_pb2 import EngineStatus


def table(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(justify, row, widths)).rstrip() for row in rows]


def describe_engine(status: EngineStatus) -> str:
    """A table of the workers, and then the limits in force."""
    rows = [("Stage", "Host", "Address", "Devices", "Layers", "Weights", "Cache")]
    for worker in status.workers:
        place = str(worker.stage), str(worker.host), worker.address, f"{worker.devices} x {worker.device}"
        layers = f"{worker.layers[0]}-{worker.layers[1] - 1}"
        rows.append((*place, layers, decimal(worker.weight_bytes), decimal(worker.cache_bytes)))
    capacity = status.capacity
    pools = {
        "full": f"{capacity.blocks.get('full', 0) * capacity.block_size:,} tokens",
        "window": f"{capacity.blocks.get('window', 0) * capacity.block_size:,} tokens in windows",
        "state": f"{capacity.blocks.get('state', 0):,} states",
    }
    cache = ", ".join(text for name, text in pools.items() if name in capacity.blocks)
    each = f" on each of {capacity.dp_size} ranks" if capacity.dp_size > 1 else ""
    return "\n".join(
        [
            *table(rows),
            *sorted({f"Running in {worker.dtype}; {'; '.join(worker.kernels)}" for worker in status.workers}),
            f"Cache: {cache} and {capacity.max_num_seqs} sequences{each}. Context: {capacity.max_model_len:,} tokens.",
        ]
    )


def describe_state(status: EngineStatus) -> str:
    engine = f"A {status.role} engine" if status.role in ("prefill", "decode") else "The engine"
    return f"{engine} is {status.state.replace('_', ' ')}. {status.error}".strip()

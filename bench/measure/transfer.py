"""The rate from one worker's KV cache to another's, beside bare TCP on the same loopback. Linux only.

The workers are processes with the KV cache of Llama-3.1-8B in bfloat16, and next to no weights. For a network's rate:

    sudo unshare --net sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 10gbit burst 4mb latency 20ms &&
        python -m podserve.bench.measure.transfer'
"""

import argparse
import asyncio
import contextlib
import functools
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from podserve.cluster.offline.workers import WorkerProcess
from podserve.common.tables import format_table
from podserve.config.pools import CacheKind
from podserve.config.settings import Settings
from podserve.protos.channels import bind, new_token
from podserve.protos.worker_pb2 import Blocks, Pull, SenderInfo, Step
from podserve.scheduler.engine.executor import WorkerGroup
from podserve.worker.distributed.rank import WorkerRank

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}
TOKEN_BYTES = 32 * 8 * 2 * 128 * 2
BLOCK_SIZE = 64
CHUNK_BYTES = 2**20


def send_bare(server: socket.socket, size: int) -> None:
    """Each caller names an offset, a stride and a count, and gets so many chunks."""
    memory = np.ones(size, np.uint8).data

    def serve(connection: socket.socket) -> None:
        while request := connection.recv(24, socket.MSG_WAITALL):
            first, stride, count = np.frombuffer(request, np.int64).tolist()
            for index in range(count):
                connection.sendall(memory[first + index * stride :][:CHUNK_BYTES])

    with ThreadPoolExecutor(64) as threads:
        while True:
            threads.submit(serve, server.accept()[0])


def receive_bare(connections: Sequence[socket.socket], memory: np.ndarray, stride: int) -> int:
    """With a stride of 0 each stream repeats one chunk, as iperf does, and so stays in the processor's cache."""
    count = len(memory) // CHUNK_BYTES // len(connections)

    def receive(stream: int) -> int:
        first = stream * count * CHUNK_BYTES
        connections[stream].sendall(np.array([first, stride, count], np.int64).tobytes())
        places = (memory.data[first + index * stride :] for index in range(count))
        return sum(connections[stream].recv_into(place, CHUNK_BYTES, socket.MSG_WAITALL) for place in places)

    with ThreadPoolExecutor(len(connections)) as threads:
        return sum(threads.map(receive, range(len(connections))))


def cpu_seconds() -> float:
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (this, *this.children()))


async def compare(methods: dict[str, Callable[[], Awaitable[int]]], rounds: int) -> None:
    """Run them in turns, so that other work on the machine slows all alike. The first round warms up."""
    rates: dict[str, list[float]] = {name: [] for name in methods}
    costs: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(rounds + 1):
        for name, method in methods.items():
            cpu, start = cpu_seconds(), time.perf_counter()
            gigabytes = await method() / 1e9
            rates[name].append(gigabytes / (time.perf_counter() - start))
            costs[name].append((cpu_seconds() - cpu) / gigabytes)
    ours = statistics.median(rates["cache to cache"][1:])
    rows = []
    for name in methods:
        timed = rates[name][1:]
        median = statistics.median(timed)
        figures = median, min(timed), max(timed), statistics.median(costs[name][1:]), ours / median
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    print(format_table(["", "GB/s", "Least", "Most", "CPU s/GB", "Ours over it"], rows))


async def measure(arguments: argparse.Namespace, folder: str, bare: tuple[str, int]) -> None:
    blocks = arguments.tokens // BLOCK_SIZE
    rng = np.random.default_rng(0)
    common = {"dtype": "bfloat16", "load_format": "dummy", "block_size": BLOCK_SIZE, "num_blocks": blocks}
    common |= {"max_num_seqs": 1, "max_num_batched_tokens": 1}
    async with contextlib.AsyncExitStack() as stack:
        groups = {}
        senders: list[SenderInfo] = []
        for role, tp_size in zip(("prefill", "decode"), arguments.tp_sizes, strict=True):
            settings = Settings(model=folder, tensor_parallel_size=tp_size, **common)
            worker = WorkerProcess(settings, WorkerRank(0, 0, "127.0.0.1", new_token(), role=role), {})
            groups[role] = WorkerGroup([worker])
            stack.push_async_callback(groups[role].close)
            senders += (await groups[role].start(lambda progress: None)).senders

        async def pull() -> int:
            sources, targets = ({CacheKind.FULL.value: Blocks(ids=rng.permutation(blocks).tolist())} for _ in range(2))
            groups["decode"].send(Step(pulls=[Pull(sources=sources, targets=targets, senders=senders)]))
            (pulled,) = (await groups["decode"].receive()).pulled
            if pulled.error:
                raise ConnectionError(pulled.error)
            return pulled.bytes

        methods: dict[str, Callable[[], Awaitable[int]]] = {"cache to cache": pull}
        memory = np.ones(arguments.tokens * TOKEN_BYTES, np.uint8)
        for streams in (1, 2, 8):
            connections = [stack.enter_context(socket.create_connection(bare)) for _ in range(streams)]
            for name, stride in ("memory to memory", CHUNK_BYTES), ("one buffer", 0):
                receive = functools.partial(receive_bare, connections, memory, stride)
                methods[f"bare TCP x {streams}, {name}"] = functools.partial(asyncio.to_thread, receive)
        await compare(methods, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tp-sizes", type=int, nargs=2, default=(1, 1), metavar=("PREFILL", "DECODE"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, bind("127.0.0.1") as server:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        multiprocessing.Process(target=send_bare, args=(server, arguments.tokens * TOKEN_BYTES), daemon=True).start()
        asyncio.run(measure(arguments, folder, server.getsockname()))


if __name__ == "__main__":
    main()

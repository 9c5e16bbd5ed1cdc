"""The rate from one worker's cache to another's, beside bare TCP on the same loopback. Linux only.

The workers are processes with the cache of Llama-3.1-8B in bfloat16, and next to no weights. For a network's rate:

    sudo unshare --net sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 10gbit burst 4mb latency 20ms &&
        python -m podserve.bench.measure.transfer'
"""

import argparse
import asyncio
import contextlib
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
from podserve.config.settings import Settings
from podserve.protos.channels import bind, new_token
from podserve.protos.worker_pb2 import Blocks, Pull, Step
from podserve.scheduler.engine.pipeline import WorkerGroup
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
PIECE = 2**20


def send_bare(server: socket.socket, size: int) -> None:
    """Each caller names an offset, a stride and a count, and gets so many pieces."""
    memory = np.ones(size, np.uint8).data

    def serve(connection: socket.socket) -> None:
        while order := connection.recv(24, socket.MSG_WAITALL):
            first, stride, count = np.frombuffer(order, np.int64).tolist()
            for index in range(count):
                connection.sendall(memory[first + index * stride :][:PIECE])

    with ThreadPoolExecutor(64) as threads:
        while True:
            threads.submit(serve, server.accept()[0])


def receive_bare(connections: Sequence[socket.socket], memory: np.ndarray, stride: int) -> int:
    """With a stride of 0 each stream repeats one piece, as iperf does, and so stays in the processor's cache."""
    count = len(memory) // PIECE // len(connections)

    def receive(stream: int) -> int:
        first = stream * count * PIECE
        connections[stream].sendall(np.array([first, stride, count], np.int64).tobytes())
        places = (memory.data[first + index * stride :] for index in range(count))
        return sum(connections[stream].recv_into(place, PIECE, socket.MSG_WAITALL) for place in places)

    with ThreadPoolExecutor(len(connections)) as threads:
        return sum(threads.map(receive, range(len(connections))))


def cpu_seconds() -> float:
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (this, *this.children()))


async def compare(ways: dict[str, Callable[[], Awaitable[int]]], rounds: int) -> None:
    """In turns, so that other work on the machine slows all alike. The first round warms up."""
    rates, costs = ({name: list[float]() for name in ways} for _ in range(2))
    for _ in range(rounds + 1):
        for name, way in ways.items():
            cpu, start = cpu_seconds(), time.perf_counter()
            gigabytes = await way() / 1e9
            rates[name].append(gigabytes / (time.perf_counter() - start))
            costs[name].append((cpu_seconds() - cpu) / gigabytes)
    ours = statistics.median(rates["cache to cache"][1:])
    print(f"{'':40} GB/s (least, most)   CPU s/GB   ours over it")
    for name in ways:
        rate, cost = rates[name][1:], statistics.median(costs[name][1:])
        middle = statistics.median(rate)
        print(f"{name:40} {middle:.2f} ({min(rate):.2f}, {max(rate):.2f}) {cost:11.2f} {ours / middle:14.2f}")


async def measure(arguments: argparse.Namespace, folder: str, bare: tuple[str, int]) -> None:
    blocks, rng = arguments.tokens // BLOCK_SIZE, np.random.default_rng(0)
    common = {"dtype": "bfloat16", "load_format": "dummy", "block_size": BLOCK_SIZE, "num_blocks": blocks}
    common |= {"max_num_seqs": 1, "max_num_batched_tokens": 1}
    async with contextlib.AsyncExitStack() as stack:
        groups, senders = {}, []
        for role, shards in zip(("prefill", "decode"), arguments.shards, strict=True):
            settings = Settings(model=folder, tensor_parallel_size=shards, **common)
            worker = WorkerProcess(settings, WorkerRank(0, 0, "127.0.0.1", new_token(), role=role), {})
            groups[role] = WorkerGroup([worker])
            stack.push_async_callback(groups[role].close)
            senders += (await groups[role].start(lambda news: None)).senders

        async def pull() -> int:
            sources, targets = ({"full": Blocks(ids=rng.permutation(blocks).tolist())} for _ in range(2))
            groups["decode"].send(Step(pulls=[Pull(sources=sources, targets=targets, senders=senders)]))
            (pulled,) = (await groups["decode"].receive()).pulled
            if pulled.error:
                raise ConnectionError(pulled.error)
            return pulled.bytes

        ways: dict[str, Callable[[], Awaitable[int]]] = {"cache to cache": pull}
        memory = np.ones(arguments.tokens * TOKEN_BYTES, np.uint8)
        for streams in (1, 2, 8):
            connections = [stack.enter_context(socket.create_connection(bare)) for _ in range(streams)]
            for name, stride in ("memory to memory", PIECE), ("one buffer", 0):
                way = receive_bare, connections, memory, stride
                ways[f"bare TCP x {streams}, {name}"] = lambda way=way: asyncio.to_thread(*way)
        await compare(ways, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shards", type=int, nargs=2, default=(1, 1), metavar=("PREFILL", "DECODE"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, bind("127.0.0.1") as server:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        multiprocessing.Process(target=send_bare, args=(server, arguments.tokens * TOKEN_BYTES), daemon=True).start()
        asyncio.run(measure(arguments, folder, server.getsockname()))


if __name__ == "__main__":
    main()

"""Start `podserve serve`, open waves of streams at once, and print each process's resident memory after each wave.

With --hang-ups, so many of each wave's clients leave early: half after the first chunk, and half before any reply.
Other flags go to the server. It fails if any other stream neither completes nor gets 429.
"""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import sys
import time
from collections import Counter

import aiohttp
import psutil

from podserve.bench.served import server_process
from podserve.common.tables import format_table

SETTLE_SECONDS = 10  # Ray frees what a finished request held a little later.


def request(seed: int, tokens: int) -> dict[str, object]:
    prompt = random.Random(seed).choices(range(5, 200), k=16)
    return {"prompt": prompt, "max_tokens": tokens, "stream": True, "ignore_eos": True, "return_token_ids": True}


async def hang_up(session: aiohttp.ClientSession, seed: int, tokens: int) -> str:
    seconds = None if seed % 2 else random.Random(seed).uniform(0, 1)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds), session.post("/v1/completions", json=request(seed, tokens)) as response:
            await response.content.readany()
            response.close()
    return "hung up"


async def stream(session: aiohttp.ClientSession, seed: int, tokens: int) -> str:
    try:
        async with session.post("/v1/completions", json=request(seed, tokens)) as response:
            text = await response.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__
    if response.status != 200:
        return str(response.status)
    events = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: {")]
    received = sum(len(choice["token_ids"]) for event in events for choice in event.get("choices", ()))
    return "complete" if received == tokens and text.endswith("data: [DONE]\n\n") else "cut short"


def resident_mib(server: psutil.Popen) -> dict[str, float]:
    sizes = {}
    for process in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # It has just ended.
            title = "podserve serve" if process is server else process.cmdline()[0].rpartition("/")[2]
            sizes[f"{title} ({process.pid})"] = process.memory_info().rss / 2**20
    return sizes


def print_memory(levels: list[dict[str, float]]) -> None:
    names = dict.fromkeys(name for level in levels for name in level)
    rows = [[name, *(f"{level.get(name, 0):.1f}" for level in levels)] for name in names]
    rows.append(["All", *(f"{sum(level.values()):.1f}" for level in levels)])
    waves = [f"Wave {number}" for number in range(1, len(levels))]
    print(format_table(["Resident MiB", "Idle", *waves], rows))


async def measure(server: psutil.Popen, arguments: argparse.Namespace) -> bool:
    url = f"http://127.0.0.1:{arguments.port}"
    outcomes = Counter[str]()
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        await asyncio.sleep(SETTLE_SECONDS)
        levels = [resident_mib(server)]
        for wave in range(1, arguments.waves + 1):
            began = time.monotonic()
            seeds = range(wave * arguments.streams, (wave + 1) * arguments.streams)
            leaving = set(random.Random(wave).sample(seeds, arguments.hang_ups))
            clients = [(hang_up if seed in leaving else stream)(session, seed, arguments.tokens) for seed in seeds]
            ends = Counter(await asyncio.gather(*clients))
            print(f"Wave {wave}: {dict(ends)} in {time.monotonic() - began:.0f} s", flush=True)
            await asyncio.sleep(SETTLE_SECONDS)
            outcomes += ends
            levels.append(resident_mib(server))
    print_memory(levels)
    return set(outcomes) <= {"complete", "429", "hung up"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    defaults = {"--streams": 1000, "--hang-ups": 0, "--waves": 6, "--tokens": 32, "--port": 8000}
    for name, default in defaults.items():
        parser.add_argument(name, type=int, default=default)
    arguments, flags = parser.parse_known_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each stream is a socket.
    with server_process(arguments.model, arguments.port, flags) as server:
        passed = asyncio.run(measure(server, arguments))
    sys.exit(0 if passed else "Some streams neither completed nor got 429.")


if __name__ == "__main__":
    main()

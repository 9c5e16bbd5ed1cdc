"""Times grammars, drafts and adapters against plain requests, with dummy weights. A set's servers share one GPU."""

import argparse
import asyncio
import contextlib
import json
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from podserve.bench.clients import HttpClient, http_client
from podserve.bench.features.folders import write_adapters, write_chat_folder
from podserve.bench.features.requests import (
    ALWAYS_RIGHT,
    CHAT,
    Fields,
    Requests,
    Timing,
    few_tokens,
    forced_tool,
    json_schema,
    schema,
    time_requests,
    with_chance,
)
from podserve.bench.load import Workload
from podserve.bench.model_folder import write_model_folder
from podserve.bench.reference_model import LLAMA_8B
from podserve.bench.served import free_port, server_process
from podserve.bench.suite.shapes import LLAMA_1B, QWEN3_5_27B
from podserve.config.sizes import DEFAULT_MEMORY_SHARE

Clients = Mapping[str, HttpClient]
Servers = dict[str, dict[str, Any]]  # the settings of each, by name

ONE_USER = Workload(users=1, input_len=1024, output_len=256)
EIGHT_USERS = Workload(users=8, input_len=128, output_len=192)
MANY_USERS = Workload(users=64, input_len=128, output_len=384)
COMMON = {"load_format": "dummy", "max_model_len": 2048, "served_model_name": "model"}
ADAPTERS, MIXED_ADAPTERS = 16, 8
# Of a draft whose predecessors were accepted. Of three drafts, 51% are then accepted, or 70%.
CHANCES = 0.7, 0.83
ROUNDS = 3


class Comparison(NamedTuple):
    title: str
    workload: Workload
    plain: Requests
    other: Requests


async def grammars(clients: Clients) -> AsyncIterator[Comparison]:
    plain = clients["plain"]
    kinds = {
        "JSON schema": json_schema(schema()),
        "forced tool": forced_tool(schema()),
        "JSON schema with short strings": json_schema(schema(maxLength=20)),
    }
    for title, fields in kinds.items():
        for workload in ONE_USER, MANY_USERS:
            yield Comparison(title, workload, Requests(plain, CHAT), Requests(plain, fields))


async def drafts(clients: Clients, name: str, crowd: Workload) -> AsyncIterator[Comparison]:
    def compare(rate: str, workload: Workload, fields: Fields) -> Comparison:
        return Comparison(
            f"{name}, {rate}", workload, Requests(clients["plain"], fields), Requests(clients[name], fields)
        )

    if name == "draft_model":
        yield compare("always right (synthetic)", ONE_USER, ALWAYS_RIGHT)
    else:
        for chance in CHANCES if name == "eagle3" else CHANCES[:1]:
            yield compare(f"{chance:.0%} (synthetic)", ONE_USER, await with_chance(clients[name], ONE_USER, chance))
        yield compare("mostly right (synthetic)", crowd, few_tokens(4))
    for workload in ONE_USER, crowd:
        yield compare("always wrong", workload, {})


async def adapters(clients: Clients) -> AsyncIterator[Comparison]:
    plain, adapted = Requests(clients["plain"]), clients["adapters"]
    for workload in ONE_USER, MANY_USERS:
        yield Comparison(f"base model beside {ADAPTERS} adapters", workload, plain, Requests(adapted))
    mixed = [{"model": f"adapter-{number}"} for number in range(MIXED_ADAPTERS)]
    yield Comparison("one adapter", ONE_USER, plain, Requests(adapted, mixed[0]))
    for workload in EIGHT_USERS, MANY_USERS:
        yield Comparison(f"{MIXED_ADAPTERS} adapters in a batch", workload, plain, Requests(adapted, *mixed))


def llama_servers(root: Path, tokenizer: Path | None, vocab_size: int) -> Servers:
    config = LLAMA_8B | {"vocab_size": vocab_size}
    write_chat_folder(root / "model", config, tokenizer)
    write_model_folder(root / "draft", LLAMA_1B | {"vocab_size": vocab_size})
    write_model_folder(root / "head", config | {"num_hidden_layers": 1, "draft_vocab_size": 32000})
    plain = {"model": str(root / "model"), "max_num_seqs": 64, "max_num_batched_tokens": 512, "num_blocks": 768}
    return {
        "plain": plain,
        "draft_model": plain | {"speculative_config": {"method": "draft_model", "model": str(root / "draft")}},
        "eagle3": plain | {"speculative_config": {"method": "eagle3", "model": str(root / "head")}},
        "adapters": plain | {"lora_modules": write_adapters(root / "adapters", config, ADAPTERS)},
    }


def qwen_servers(root: Path) -> Servers:
    write_model_folder(root / "model", QWEN3_5_27B)
    plain = {"model": str(root / "model"), "max_num_seqs": 8, "max_num_batched_tokens": 256, "num_blocks": 256}
    return {"plain": plain, "mtp": plain | {"speculative_config": {"method": "mtp"}}}


def comparisons(clients: Clients) -> Iterator[AsyncIterator[Comparison]]:
    if "mtp" in clients:
        yield drafts(clients, "mtp", EIGHT_USERS)
        return
    yield grammars(clients)
    yield from (drafts(clients, name, MANY_USERS) for name in ("draft_model", "eagle3") if name in clients)
    if "adapters" in clients:
        yield adapters(clients)


async def report(comparison: Comparison, rounds: int = ROUNDS) -> None:
    """The two take turns."""
    pairs = []
    for _ in range(rounds):
        pairs.append([await time_requests(side, comparison.workload) for side in (comparison.plain, comparison.other)])
    plain, other = map(Timing.median, zip(*pairs, strict=True))
    line = (
        f"{comparison.title}; {comparison.workload}: {plain.ms_per_token / other.ms_per_token:.3f} of the plain speed"
    )
    line += f" ({other.ms_per_token:.2f} ms a token against {plain.ms_per_token:.2f})"
    if other.drafted:
        line += (
            f". A step has {other.drafted / other.steps:.2f} drafts and {1 + other.accepted / other.steps:.2f} tokens"
        )
        line += f", and a draft a chance of {other.chance:.0%}"
    print(line, flush=True)


async def report_all(clients: Clients) -> None:
    for series in comparisons(clients):
        async for comparison in series:
            await report(comparison)


def serve(servers: Servers, root: Path, measure: Callable[[Clients], Awaitable[None]]) -> None:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(DEFAULT_MEMORY_SHARE / len(servers))
    ports = {name: free_port() for name in servers}

    def start(name: str) -> None:
        file = root / f"{name}.yaml"
        file.write_text(json.dumps(COMMON | servers[name]))
        running.enter_context(server_process(servers[name]["model"], ports[name], ["--config", str(file)]))

    async def connect() -> None:
        async with contextlib.AsyncExitStack() as sessions:
            clients = {}
            for name, port in ports.items():
                client = http_client(f"http://127.0.0.1:{port}", "model", None, {"temperature": 0})
                clients[name] = await sessions.enter_async_context(client)
            await measure(clients)

    with contextlib.ExitStack() as running:
        with ThreadPoolExecutor(len(servers)) as threads:
            list(threads.map(start, servers))
        asyncio.run(connect())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m podserve.bench.features", description=__doc__)
    parser.add_argument("shape", choices=["llama-3.1-8b", "qwen3.5-27b"])
    parser.add_argument("--tokenizer", type=Path, metavar="FILE", help="A real tokenizer.json, for Llama's grammars.")
    parser.add_argument("--vocab-size", type=int, default=LLAMA_8B["vocab_size"], help="If that tokenizer needs more.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="podserve-") as folder:
        root = Path(folder)
        if arguments.shape == "qwen3.5-27b":
            serve(qwen_servers(root), root, report_all)
        else:
            serve(llama_servers(root, arguments.tokenizer, arguments.vocab_size), root, report_all)


if __name__ == "__main__":
    main()

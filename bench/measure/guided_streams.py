"""How fast streams under a JSON schema decode, against plain ones: first in turn, and then at the same time.

With --model, it starts `podserve serve` with the other flags; with --url, it uses your server. The key, if any, is read
from $PODSERVE_API_KEY.
"""

import argparse
import contextlib
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from podserve.bench.measure.costly_requests import COMPLETIONS, Server, as_json
from podserve.bench.served import server_process
from podserve.common.tables import format_table

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "doctor"]},
        "about": {"type": "string", "maxLength": 200},
    },
    "required": ["name", "age", "role", "about"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 500}  # so that no model ends it early
HEADINGS = "Users of each kind", "Run", "Plain, tokens/s a user", "Guided", "Ratio", "Range"

Arrivals = list[tuple[float, int]]  # when each chunk of a stream came, and its tokens


def stream(server: Server, seed: int, tokens: int, is_guided: bool) -> Arrivals:
    options = {"structured_outputs": {"json": SCHEMA}} if is_guided else {"ignore_eos": True}
    prompt = f"Team {seed}, as JSON:"
    body = as_json(prompt=prompt, max_tokens=tokens, seed=seed, stream=True, return_token_ids=True, **options)
    arrivals = []
    with contextlib.closing(server.send(COMPLETIONS, body)) as connection:
        for line in connection.getresponse():
            if b'"error"' in line and b'"choices"' not in line:
                raise SystemExit(f"A stream failed: {line.decode()}")
            if line.startswith(b"data: {"):
                arrivals.append((monotonic(), len(json.loads(line[6:])["choices"][0]["token_ids"])))
    return arrivals


def speeds(server: Server, kinds: list[bool], tokens: int) -> list[float]:
    """Of a stream for each of `kinds`, which says whether it is guided. Only the time when all are running counts."""
    with ThreadPoolExecutor(len(kinds)) as threads:
        futures = [threads.submit(stream, server, seed, tokens, kind) for seed, kind in enumerate(kinds)]
    streams = [future.result() for future in futures]
    start, end = max(arrivals[0][0] for arrivals in streams), min(arrivals[-1][0] for arrivals in streams)
    if start >= end:
        raise SystemExit("One stream ended before another began. Give more --tokens, or fewer --users.")
    return [sum(count for time, count in arrivals if start < time <= end) / (end - start) for arrivals in streams]


def in_turn(server: Server, users: int, tokens: int) -> tuple[list[float], list[float]]:
    return speeds(server, [False] * users, tokens), speeds(server, [True] * users, tokens)


def together(server: Server, users: int, tokens: int) -> tuple[list[float], list[float]]:
    both = speeds(server, [False, True] * users, tokens)
    return both[::2], both[1::2]


def measure(server: Server, arguments: argparse.Namespace) -> None:
    stream(server, seed=0, tokens=8, is_guided=True)  # The first grammar waits for the tokenizer to load.
    rows = []
    for users in arguments.users:
        for name, run in ("in turn", in_turn), ("together", together):
            rounds = [run(server, users, arguments.tokens) for _ in range(arguments.rounds)]
            plain = [statistics.mean(plain_speeds) for plain_speeds, _ in rounds]
            guided = [statistics.mean(guided_speeds) for _, guided_speeds in rounds]
            ratios = [speed / plain_speed for speed, plain_speed in zip(guided, plain, strict=True)]
            medians = [f"{statistics.median(values):.2f}" for values in (plain, guided, ratios)]
            rows.append([str(users), name, *medians, f"{min(ratios):.2f} to {max(ratios):.2f}"])
    print(format_table(HEADINGS, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--model")
    target.add_argument("--url", help="Such as http://127.0.0.1:8000.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--users", type=int, nargs="+", default=[1, 4], help="Of each kind.")
    parser.add_argument("--tokens", type=int, default=128, help="For each stream.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    if arguments.url and flags:
        parser.error(f"With --url, there is no server to give {' '.join(flags)} to.")
    if arguments.url:
        measure(Server(arguments.url.rstrip("/")), arguments)
    else:
        with server_process(arguments.model, arguments.port, flags):
            measure(Server(f"http://127.0.0.1:{arguments.port}"), arguments)


if __name__ == "__main__":
    main()

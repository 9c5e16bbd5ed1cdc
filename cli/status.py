"""`podserve status`."""

import argparse
import json
from typing import Any

from podserve.cli.client import add_url, ask, one_line
from podserve.cluster.serve.report import table

HEADINGS = "Engine", "Role", "State", "Stages", "Hosts", "Ranks", "Running", "Waiting", "Cache", "Served", "Failures"


def register(commands: Any) -> None:
    summary = "Show the engines of a running server, and their load."
    parser = commands.add_parser("status", help=summary, description=summary)
    add_url(parser)
    parser.add_argument("--json", action="store_true", help="Print all of /status.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    with ask(arguments.url, "/status") as reply:
        status = json.loads(reply.read())
        lines = _describe(status)
    print(json.dumps(status, indent=2) if arguments.json else "\n".join(lines))
    return 0


def _describe(status: dict[str, Any]) -> list[str]:
    engines = list(enumerate(status["engines"]))
    rows = [HEADINGS, *([one_line(str(cell)) for cell in (index, *_cells(engine))] for index, engine in engines)]
    ready = sum(engine["state"] == "ready" for _, engine in engines)
    summary = (
        f"{status['model']}: {ready} of {len(engines)} engines ready, {status['requests_resumed']} requests resumed"
    )
    return [
        one_line(summary),
        *table(rows),
        *(one_line(f"Engine {index}: {note}") for index, engine in engines if (note := _note(engine))),
    ]


def _cells(engine: dict[str, Any]) -> list[object]:
    def total(field: str) -> int:
        return sum(rank[field] for rank in ranks)

    ranks, capacity = engine["ranks"], engine["capacity"]
    load: list[object] = ["-"] * 7
    if ranks:
        running = f"{total('running')}/{len(ranks) * capacity['max_num_seqs']}"
        cache = f"{total('blocks_in_use') / total('blocks_total'):.0%}"
        shape = capacity["stages"] or 1, len(engine["workers"]), len(ranks)
        load = [*shape, running, engine["waiting"], cache, total("requests_served")]
    return [engine["role"] or "-", engine["state"], *load, engine["failures"]]


def _note(engine: dict[str, Any]) -> str:
    progress = engine["progress"]
    share = f" {progress['done'] / progress['total']:.0%}" if progress["total"] else ""
    return (engine["error"] or progress["phase"] + share) + " It will try again." * engine["will_retry"]

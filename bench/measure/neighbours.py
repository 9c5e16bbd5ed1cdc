"""Run one healthy stream beside each of several costly requests, and print its worst gap and the API server's memory.

With --model, it starts `podserve serve` with the other flags; with --url, it uses your server. The model needs an
image encoder and a context of 8,192 for every case to apply. The key, if any, is read from $PODSERVE_API_KEY.
It fails if a gap is over 5 times the usual one, or the memory over --api-memory-gb.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

from podserve.bench.measure.costly_requests import CASES, COMPLETIONS, Server, as_json
from podserve.bench.served import server_process
from podserve.common.tables import format_table

MAX_GAP_RATIO = 5
QUIET_SECONDS = 5
HEADINGS = "Beside", "Usual gap, ms", "Worst alone", "Worst beside", "Ratio", "MiB above idle", "Outcome"


def disturb_when_told(server: Server, name: str, pipe: Connection) -> None:
    disturb = CASES[name](server)
    pipe.send("ready")
    pipe.recv()
    pipe.send(disturb())


def resident_bytes(api: psutil.Process) -> int:
    """With its children, which decode large images and check grammars."""
    total = api.memory_info().rss
    for child in api.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline() != api.cmdline():  # Until it has started its program, it shares its parent's memory.
                total += child.memory_info().rss
    return total


def watch_memory(pid: int | None, pipe: Connection) -> None:
    """Sends the peak when it is asked."""
    peak = 0
    pipe.send("ready")
    while not pipe.poll(0.05):
        peak = max(peak, resident_bytes(psutil.Process(pid)) if pid else 0)
    pipe.send(peak)


@contextlib.contextmanager
def in_process(work: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """So that it cannot hold the GIL of the process that times the stream."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=work, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.kill()
        process.join()


class HealthyStream(threading.Thread):
    """When one completion fills the context, another begins, and the wait for its first token counts as a gap."""

    def __init__(self, server: Server) -> None:
        super().__init__(daemon=True)
        self.times: list[float] = []
        self.should_end = False
        self._server = server

    def run(self) -> None:
        options = {"ignore_eos": True, "return_token_ids": True, "stream": True}
        body = as_json(prompt="a", max_tokens=self._server.context - 8, **options)
        while True:
            with contextlib.closing(self._server.send(COMPLETIONS, body)) as connection:
                for line in connection.getresponse():
                    if b'"error"' in line and b'"choices"' not in line:
                        raise RuntimeError(f"The healthy stream failed: {line.decode()}")
                    if line.startswith(b"data: {"):
                        self.times.append(time.monotonic())
                    if self.should_end:
                        return

    def gaps_during(self, wait: Callable[[], object]) -> list[float]:
        """The gap that is open at the end is seen to its close."""
        self._wait_for_token()
        first = len(self.times) - 1
        wait()
        self._wait_for_token()
        return [after - before for before, after in itertools.pairwise(self.times[first:])]

    def _wait_for_token(self) -> None:
        count = len(self.times)
        while len(self.times) == count:
            if not self.is_alive():
                sys.exit("The healthy stream ended.")
            time.sleep(0.01)


def measure(server: Server, name: str, pid: int | None, idle_bytes: int, budget_gib: float) -> tuple[list[str], bool]:
    """The case's row, and whether it passed."""
    print(f"Running {name}", file=sys.stderr)
    stream = HealthyStream(server)
    outcome = []
    with in_process(disturb_when_told, server, name) as disturber, in_process(watch_memory, pid) as watcher:

        def disturb() -> None:
            disturber.send("go")
            outcome.append(disturber.recv())
            time.sleep(1)  # Cleaning up after it may stall the stream too.

        stream.start()
        quiet = stream.gaps_during(lambda: time.sleep(QUIET_SECONDS))
        worst = max(stream.gaps_during(disturb))
        watcher.send("stop")
        extra_bytes = watcher.recv() - idle_bytes
    stream.should_end = True
    stream.join()
    usual = statistics.median(quiet)
    gaps = [f"{1000 * seconds:.1f}" for seconds in (usual, max(quiet), worst)]
    memory = f"{extra_bytes / 2**20:.0f}" if pid else "?"
    passed = worst <= MAX_GAP_RATIO * usual and extra_bytes <= budget_gib * 2**30
    return [name, *gaps, f"{worst / usual:.1f}", memory, outcome[0]], passed


def measure_all(server: Server, pid: int | None, arguments: argparse.Namespace) -> bool:
    server.context = server.ask("/v1/models")["data"][0]["max_model_len"]
    server.ask(COMPLETIONS, as_json(prompt="a"))
    idle_bytes = resident_bytes(psutil.Process(pid)) if pid else 0
    results = [measure(server, name, pid, idle_bytes, arguments.api_memory_gb) for name in arguments.cases]
    print(format_table(HEADINGS, [row for row, _ in results]))
    return all(passed for _, passed in results)


def find_api_server(command: psutil.Popen) -> int:
    for process in command.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            if "ServeReplica" in title and ":Api" in title:
                return process.pid
    sys.exit("The API server's process was not found.")


def start_and_measure(arguments: argparse.Namespace, flags: list[str]) -> bool:
    server = Server(f"http://127.0.0.1:{arguments.port}")
    flags = ["--api-memory-gb", str(arguments.api_memory_gb), *flags]
    with server_process(arguments.model, arguments.port, flags) as process:
        return measure_all(server, find_api_server(process), arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--model")
    target.add_argument("--url", help="Such as http://127.0.0.1:8000.")
    parser.add_argument("--pid", type=int, help="With --url: the API server's process, for its memory.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-memory-gb", type=float, default=2)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, flags = parser.parse_known_args()
    if arguments.url and flags:
        parser.error(f"With --url, there is no server to give {' '.join(flags)} to.")
    if arguments.url:
        passed = measure_all(Server(arguments.url.rstrip("/")), arguments.pid, arguments)
    else:
        passed = start_and_measure(arguments, flags)
    sys.exit(0 if passed else f"A gap was over {MAX_GAP_RATIO} times the usual one, or the memory over its budget.")


if __name__ == "__main__":
    main()

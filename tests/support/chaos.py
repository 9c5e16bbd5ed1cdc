"""Kills and freezes the workers and engines of `podserve serve` under load, and checks every completion.

The engines verify n-gram drafts, and half of the requests follow a grammar.

In `tests/`: python -m support.chaos --faults 100
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import secrets
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from support import VOCAB_SIZE, copy_checkpoint, engine_settings, eventually
from support.servers import ProcessServer
from support.simulated_fleet import DRAFTS

FLEET = {"engines": 2, "prefill_engines": 1, "pipeline_parallel_size": 2, "prefill_pipeline_parallel_size": 1}
SIZES = {"num_blocks": 80, "max_num_batched_tokens": 8}
GRAMMAR = {"regex": "([ab]{2}[0-3],){200}"}  # It repeats, so that n-grams find drafts, and is too long to end.
USERS = 4
TOKENS = 40
WAIT_SECONDS = 600  # It only keeps a failure from hanging.
OVERLAP = 0.25  # the share of faults that do not wait for the fleet to be whole again


class Fault(NamedTuple):
    signal: signal.Signals
    role: str
    stage: int | None  # None for the engine's own process
    in_transfer: bool

    def __str__(self):
        victim = "engine" if self.stage is None else f"worker of stage {self.stage}"
        moment = " in mid-transfer" if self.in_transfer else ""
        return f"{self.signal.name} for a {self.role} {victim}{moment}"


VICTIMS = [("decode", 0), ("decode", 1), ("decode", None), ("prefill", 0), ("prefill", None)]
FAULTS = [
    Fault(number, *victim, in_transfer)
    for number, victim, in_transfer in itertools.product((signal.SIGKILL, signal.SIGSTOP), VICTIMS, (False, True))
]


def draw_faults(rng, count, only):
    """Every kind comes before any comes again."""
    kinds = [fault for fault in FAULTS if only in str(fault)]
    assert kinds, f"No fault's description has {only!r}."
    faults = []
    while len(faults) < count:
        faults += rng.sample(kinds, len(kinds))
    return faults[:count]


def start_fleet(folder, compile_cache, variables=None):
    model = copy_checkpoint("llama", folder / "model")
    settings = engine_settings(compile_cache) | SIZES | FLEET | {"speculative_config": json.dumps(DRAFTS)}
    return ProcessServer(model, folder / "log", environment=os.environ | (variables or {}), **settings)


def _load(engine):
    return engine["waiting"], engine["ranks"][0]["blocks_in_use"]


class Chaos:
    def __init__(self, server, seed):
        self._server, self._rng = server, random.Random(seed)
        server.openai.timeout = WAIT_SECONDS
        self._requests = [
            {"prompt": self._rng.choices(range(5, VOCAB_SIZE), k=length), "seed": length, **sampling, **grammar}
            for grammar in ({}, {"structure": GRAMMAR})
            for length in (60, 3, 17, 41)
            for sampling in ({"temperature": 0}, {"temperature": 1, "frequency_penalty": 0.5, "top_p": 0.9})
        ]
        self._open = {}  # for each open stream, by its salt: when it began, and when each token came
        self._frozen = []
        self._stopping = False
        self._in_fault = threading.Event()
        self._undisturbed = [self._ask(request)[0] for request in self._requests]
        self.completions, self.pauses = 0, collections.defaultdict(list)

    def run(self, faults, report=lambda line: None):
        """Raises as soon as a completion fails or differs."""
        with ThreadPoolExecutor(USERS + 1) as self._threads:
            self._users = [self._threads.submit(self._use, random.Random(self._rng.random())) for _ in range(USERS)]
            try:
                for fault in faults:
                    report(f"{fault}: a pause of {self._inflict(fault):.2f} s")
            finally:
                self._stopping = True
                self._in_fault.set()
        for user in self._users:
            user.result()
        self._wait(lambda: self._is_whole() and self._server.idle())
        before = sum(engine["kv_bytes_received"] for engine in self._server.engines())
        self._check(0)
        assert sum(engine["kv_bytes_received"] for engine in self._server.engines()) > before
        for index in range(len(self._requests)):  # Those engines that are new have had no drafts yet.
            self._check(index)
        assert any(engine["accepted_draft_tokens"] for engine in self._server.engines())
        eventually(lambda: not any(process.is_running() for process in self._frozen))
        assert not any(engine["compiles_after_ready"] for engine in self._server.engines())

    def _ask(self, request):
        """The tokens, and when each came. A salt of its own makes a long prompt move every time."""
        tokens, times, salt = [], [time.monotonic()], secrets.token_hex(8)
        self._open[salt] = times
        try:
            for token in self._server.stream(max_tokens=TOKENS, cache_salt=salt, **request):
                tokens.append(token)
                times.append(time.monotonic())
        finally:
            del self._open[salt]
        return tokens, times

    def _check(self, index):
        assert self._ask(self._requests[index])[0] == self._undisturbed[index]
        self.completions += 1

    def _use(self, rng):
        while not self._stopping:
            self._check(rng.randrange(len(self._requests)))
            time.sleep(rng.random())
            self._in_fault.wait(20 * rng.random())  # Between faults, this leaves the CPU to engines that start.

    def _wait(self, condition):
        def look():
            for user in self._users:
                if user.done():
                    user.result()  # It raises if that user's completion failed.
            if condition():
                return True
            time.sleep(0.2)  # Asking for the status more often would take CPU from engines that start.
            return False

        return eventually(look, WAIT_SECONDS)

    def _ready(self, role):
        """Not those that are frozen and have yet to be found out."""
        frozen = {process.pid for process in self._frozen}

        def is_alive(engine):
            pids = [engine["pid"], *(worker["pid"] for worker in engine["workers"])]
            return all(psutil.pid_exists(pid) and pid not in frozen for pid in pids)

        engines = [engine for engine in self._server.engines() if engine["role"] == role]
        return [engine for engine in engines if engine["state"] == "ready" and is_alive(engine)]

    def _is_whole(self):
        return [len(self._ready(role)) for role in ("decode", "prefill")] == [FLEET["engines"], 1]

    def _inflict(self, fault):
        """Returns the longest that a stream which was open went without a token."""
        if self._rng.random() > OVERLAP:
            self._wait(self._is_whole)
        self._wait(lambda: all(map(self._ready, ("decode", "prefill") if fault.in_transfer else [fault.role])))
        self._in_fault.set()
        has_spare = len(self._ready("decode")) > (1 if fault.role == "decode" else 0)
        holding = self._holding_a_transfer() if fault.in_transfer else self._holding_a_stream()
        with holding as extra:
            engine = max(self._ready(fault.role), key=_load)
            victim = psutil.Process((engine if fault.stage is None else engine["workers"][fault.stage])["pid"])
            streams, moment = dict(self._open), time.monotonic()
            victim.send_signal(fault.signal)
            if fault.signal == signal.SIGSTOP:
                self._frozen.append(victim)
        self._wait(lambda: extra.done() and streams.keys().isdisjoint(self._open.copy()))
        self._in_fault.clear()
        extra.result()
        gaps = (end - max(start, moment) for times in streams.values() for start, end in itertools.pairwise(times))
        pause = max(gaps, default=0)
        self.pauses[f"{fault.signal.name}, {'with a' if has_spare else 'with no'} spare"].append(pause)
        return pause

    @contextlib.contextmanager
    def _holding_a_stream(self):
        """So that the fault meets a stream that has begun."""
        extra = self._threads.submit(self._check, self._rng.choice([1, 1 + len(self._requests) // 2]))
        eventually(lambda: extra.done() or any(times[1:] for times in self._open.copy().values()), WAIT_SECONDS)
        yield extra

    @contextlib.contextmanager
    def _holding_a_transfer(self):
        """While the decode engines' first stages stand still, a KV transfer gets only the layers of the second."""

        def is_half_done():
            (sender,) = self._ready("prefill")[0]["ranks"]
            receivers = [engine for engine in self._ready("decode") if engine["waiting"]]
            return receivers and sender["blocks_in_use"] and not sender["running"]

        held = [engine["workers"][0]["pid"] for engine in self._ready("decode")]
        for pid in held:
            os.kill(pid, signal.SIGSTOP)
        try:
            extra = self._threads.submit(self._check, 0)
            eventually(is_half_done)
            yield extra
        finally:
            for pid in set(held) - {process.pid for process in self._frozen}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Text that a fault's description must have, such as SIGKILL.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, start_fleet(Path(folder), Path(folder, "compiled")) as server:
        server.wait_for("curl")
        chaos, began = Chaos(server, arguments.seed), time.monotonic()
        faults = draw_faults(random.Random(arguments.seed), arguments.faults, arguments.only)
        chaos.run(faults, lambda line: print(line, flush=True))
        pauses = {
            kind: {"faults": len(times), "median": round(statistics.median(times), 2), "longest": round(max(times), 2)}
            for kind, times in sorted(chaos.pauses.items())
        }
        resumed, seconds = server.resumed(), round(time.monotonic() - began)
        print(json.dumps({"completions": chaos.completions, "resumed": resumed, "seconds": seconds, "pauses": pauses}))


if __name__ == "__main__":
    main()

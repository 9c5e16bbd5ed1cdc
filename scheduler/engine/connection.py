"""The engine's end of its stream to one API server."""

import asyncio
from typing import NamedTuple

from podserve.common.grammar.processes import GrammarProcesses
from podserve.protos.engine_pb2 import FromEngine, Submission
from podserve.protos.worker_pb2 import ImagePatch
from podserve.scheduler.sequence import Sequence


class HeldLease(NamedTuple):
    id: int
    expiry: asyncio.TimerHandle


class Connection:
    def __init__(self) -> None:
        self.outbox: asyncio.Queue[FromEngine] = asyncio.Queue()  # for whoever opened the connection to deliver
        self.sequences: dict[int, Sequence] = {}  # by request id
        self.leases: dict[int, HeldLease] = {}  # likewise
        self.pixels: dict[bytes, bytes] = {}  # by digest, for the next submission
        self.grammars: dict[int, str] = {}  # by slot
        self.grammar_processes: GrammarProcesses | None = None  # once it has sent its tokenizer

    def send(self, message: FromEngine) -> None:
        self.outbox.put_nowait(message)

    def keep_pixels(self, patch: ImagePatch) -> None:
        self.pixels[patch.digest] = patch.pixels

    def restore_pixels(self, submission: Submission) -> None:
        for request in submission.requests:
            for patch in request.patches:
                patch.pixels = self.pixels[patch.digest]
        self.pixels.clear()

"""The process that holds the tokenizer, and from which each grammar's worker is forked."""

import asyncio
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from podserve.common.grammar import grammar_worker
from podserve.protos.engine_pb2 import GrammarTokenizer

FORK_SECONDS = 60  # It answers within this, even if it must first load the tokenizer.


class ForkServer:
    """It starts at once, since a large tokenizer takes a second to load, and again if it has died."""

    def __init__(self, tokenizer: GrammarTokenizer) -> None:
        self._tokenizer_json, self._end_tokens = tokenizer.json, list(tokenizer.end_tokens)
        self._control: socket.socket | None = None
        self._thread = ThreadPoolExecutor(1, "podserve-fork")
        self._thread.submit(self._start)

    async def fork(self) -> socket.socket:
        """A connection to a new worker."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._fork)

    def close(self) -> None:
        self._thread.submit(self._stop)
        self._thread.shutdown(wait=False)

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            if not self._hand_over(self._control or self._start(), theirs):
                self._hand_over(self._start(), theirs)
        return ours

    @staticmethod
    def _hand_over(control: socket.socket, connection: socket.socket) -> bool:
        """Whether the server took it. A dying one's socket still accepts messages, so only its reply tells."""
        try:
            socket.send_fds(control, [b"w"], [connection.fileno()])
            return bool(control.recv(1))
        except OSError:
            control.close()
            return False

    def _start(self) -> socket.socket:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(FORK_SECONDS)
        weakref.finalize(self, self._control.close)
        with theirs:
            command = [sys.executable, "-P", grammar_worker.__file__, str(theirs.fileno()), str(self._end_tokens)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])
        # This writes the tokenizer, and then waits for the process to end.
        threading.Thread(target=process.communicate, args=[self._tokenizer_json], daemon=True).start()
        return self._control

    def _stop(self) -> None:
        """The process ends when its socket does."""
        if self._control:
            self._control.close()

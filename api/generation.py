"""The answers to one request, as they grow."""

import asyncio
from collections.abc import Awaitable, Callable

from ..protos.engine_pb2 import Output, Request
from ..protos.worker_pb2 import Logprobs
from .detokenizer import Detokenizer, StopScanner
from .dispatcher import Dispatcher
from .errors import RequestError
from .grammars import Guide
from .metrics import Meter
from .params import SamplingParams
from .tickets import Interjection, Ticket


class Choice:
    def __init__(self, request: Request, params: SamplingParams, detokenizer: Detokenizer) -> None:
        self.request = request
        self.text = ""
        self.tokens: list[int] = []
        self.offsets: list[int] = []  # where each token's text begins
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.embedding = b""
        self.finish_reason: str | None = None
        self.interject: Interjection | None = None
        self._params, self._detokenizer = params, detokenizer
        self._scanner = StopScanner(params.stop, params.include_stop_str_in_output)
        self._decoded = 0

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if any did."""
        return self._scanner.matched

    def add(self, output: Output) -> None:
        if not output.position:
            self.cached_tokens, self.prompt_logprobs = output.cached_tokens, list(output.prompt_logprobs)
            self.embedding = output.embedding
        if self._params.max_tokens == 0:  # The engine ran the prompt, for its log-probabilities or its embedding.
            self.finish_reason = "length"
            return
        self.tokens.append(output.token)
        self.offsets.append(self._decoded)
        if self._params.logprobs is not None:
            self.logprobs.append(output.logprobs)
        silent = output.finish == Output.STOP and not self._params.include_stop_str_in_output
        text = "" if silent else self._detokenizer.push(output.token)
        if output.finish:
            text += self._detokenizer.flush()
        self._decoded += len(text)
        self.text += self._scanner.push(text, may_stop=len(self.tokens) > self._params.min_tokens)
        if self._scanner.stopped or output.finish:
            self.text += self._scanner.flush()
            self.finish_reason = "stop" if self._scanner.stopped or output.finish == Output.STOP else "length"


class Generation:
    """`n` choices for each prompt. Whoever starts one must close it, which cancels what is unfinished."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        choices: list[Choice],
        n: int,
        guides: Callable[[], Awaitable[tuple[list[Guide], bytes]]] | None,
    ) -> None:
        self.choices, self.n = choices, n
        self.error: RequestError | None = None
        self.changed, self.ended = asyncio.Event(), asyncio.Event()
        self._dispatcher, self._guides = dispatcher, guides
        self._unfinished = len(choices)
        self._meters: list[Meter] = []

    async def start(self) -> None:
        metrics = self._dispatcher.metrics
        self._meters = [Meter(metrics, len(choice.request.prompt)) for choice in self.choices]
        tickets = list(map(self._ticket, self.choices, self._meters))
        if self._guides:
            guides, mask = await self._guides()
            for ticket, guide in zip(tickets, guides, strict=True):
                ticket.guide, ticket.request.guided, ticket.request.mask = guide, True, mask
        try:
            await self._dispatcher.submit(tickets)
        except RequestError as error:
            metrics.rejected.inc(error.status == 429)
            raise

    def close(self) -> None:
        self._dispatcher.cancel([choice.request.id for choice in self.choices])
        for meter in self._meters:
            meter.end("error" if self.error else "abort")

    async def run(self) -> None:
        """Start, and wait for the end."""
        await self.start()
        try:
            await self.ended.wait()
        finally:
            self.close()
        if self.error:
            raise self.error

    def _ticket(self, choice: Choice, meter: Meter) -> Ticket:
        def listen(output: Output | RequestError) -> None:
            self.changed.set()
            if isinstance(output, RequestError):
                self.error = output
                self.close()
                self.ended.set()
                return
            choice.add(output)
            meter.add(output)
            if choice.finish_reason:
                meter.end(choice.finish_reason)
                self._dispatcher.cancel([output.id])  # The engine knows nothing of stop strings.
                self._unfinished -= 1
                if not self._unfinished:
                    self.ended.set()

        return Ticket(choice.request, listen, choice.interject)

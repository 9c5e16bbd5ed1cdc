"""The answers to one request, as they grow."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from podserve.api.engine_client.dispatcher import Dispatcher
from podserve.api.engine_client.request_state import Interjection, RequestState
from podserve.api.errors import RequestError
from podserve.api.memory_budget import MemoryAccount
from podserve.api.metrics import RequestStats
from podserve.api.parsers.output_parser import OutputParser, ParserConfig
from podserve.api.sampling_params import SamplingParams
from podserve.api.structured_output.manager import Guide
from podserve.api.tokenizer.detokenizer import Detokenizer
from podserve.api.tokenizer.stop_strings import NO_STOPS, StopScanner, StopStrings
from podserve.protos.engine_pb2 import Output, Request
from podserve.protos.worker_pb2 import Logprobs

LOGPROB_BYTES, ALTERNATIVE_BYTES = 320, 24  # for one token, as protobuf holds them


class Choice:
    def __init__(
        self, request: Request, params: SamplingParams, detokenizer: Detokenizer, stops: StopStrings | None = None
    ) -> None:
        self.request = request
        self.text = ""
        self.tokens: list[int] = []
        self.offsets: list[int] = []  # where each token's text begins
        self.logprobs: list[Logprobs] = []  # those that no reply has taken yet
        self._most_logprobs = 0
        self.prompt_logprobs: Sequence[Logprobs] = []  # A list would take the event loop long to make and to free.
        self.cached_tokens = 0
        self.embedding = b""
        self.finish_reason: str | None = None
        self.interject: Interjection | None = None
        self._params, self._detokenizer = params, detokenizer
        self._special_stops = stops.special_tokens if stops else {}
        self._raw_scanner = StopScanner(stops.anywhere if stops else NO_STOPS, params.include_stop_str_in_output)
        self._content_scanner = StopScanner(stops.in_content if stops else NO_STOPS, params.include_stop_str_in_output)
        self._reader: OutputParser | None = None
        self._decoded = 0

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if any did."""
        return self._content_scanner.matched or self._raw_scanner.matched

    def parse_with(self, expected: ParserConfig) -> OutputParser:
        """Make this a chat's choice, whose content is only a part of `text`. The reader cuts that at a stop string."""
        self._reader = OutputParser(expected, self._content_scanner)
        return self._reader

    def text_until_stop(self) -> str:
        """For `LLM`, whose text holds the reasoning too."""
        if not self._reader or self._reader.stop_end is None:
            return self.text
        text = self.text[: self._reader.stop_end]
        return text if self._params.include_stop_str_in_output else text.removesuffix(self.stop_string or "")

    def take_logprobs(self) -> list[Logprobs]:
        taken, self.logprobs = self.logprobs, []
        return taken

    def charge(self, account: MemoryAccount) -> None:
        """For the most log-probabilities that it has held at once. A stream's are few, and a whole reply's are all."""
        if len(self.logprobs) > self._most_logprobs:
            self._most_logprobs += 1
            account.reserve_now(LOGPROB_BYTES + ALTERNATIVE_BYTES * (self._params.logprobs or 0))

    def add(self, output: Output) -> None:
        if not output.position:
            self.cached_tokens, self.prompt_logprobs = output.cached_tokens, output.prompt_logprobs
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
        self._extend(text, None if silent else output.token, bool(output.finish))
        if self.stop_string or output.finish:
            self.finish_reason = "stop" if self.stop_string or output.finish == Output.STOP else "length"

    def _extend(self, text: str, token: int | None, ended: bool) -> None:
        raw, content = self._raw_scanner, self._content_scanner
        raw.may_stop = content.may_stop = len(self.tokens) > self._params.min_tokens
        released = raw.push(text)
        if token in self._special_stops and self._special_stops[token] not in text:  # The detokenizer skipped it.
            released += raw.push(self._special_stops[token], hidden=True)
        ended = ended or bool(raw.matched)
        if ended:
            released += raw.flush()

        if self._reader:
            self.text += released
            if content.automaton.stops:  # Otherwise the reading can wait until the reply is built.
                self._reader.follow(self.text, ended)
        else:
            self.text += content.push(released)
            if ended:
                self.text += content.flush()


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
        self._meters: list[RequestStats] = []
        self._open_guides: list[Guide] = []
        self._account: MemoryAccount | None = None

    async def start(self, account: MemoryAccount | None = None) -> None:
        """Without an account, the outputs are the caller's memory."""
        self._account = account
        metrics = self._dispatcher.metrics
        self._meters = [RequestStats(metrics, len(choice.request.prompt)) for choice in self.choices]
        request_states = list(map(self._ticket, self.choices, self._meters))
        if self._guides:
            self._open_guides, mask = await self._guides()
            for state, guide in zip(request_states, self._open_guides, strict=True):
                state.guide, state.request.guided, state.request.mask = guide, True, mask
        try:
            await self._dispatcher.submit(request_states)
        except BaseException as error:
            metrics.rejected.inc(isinstance(error, RequestError) and error.status == 429)
            self._close_guides()
            raise

    def close(self) -> None:
        self._dispatcher.cancel([choice.request.id for choice in self.choices])
        for meter in self._meters:
            meter.end("error" if self.error else "abort")
        self._close_guides()

    async def run(self) -> None:
        """Start, and wait for the end."""
        await self.start()
        try:
            await self.ended.wait()
        finally:
            self.close()
        if self.error:
            raise self.error

    def _close_guides(self) -> None:
        for guide in self._open_guides:
            guide.close()

    def _fail(self, error: RequestError) -> None:
        self.error = error
        self.close()
        self.ended.set()

    def _ticket(self, choice: Choice, meter: RequestStats) -> RequestState:
        def listen(output: Output | RequestError) -> None:
            self.changed.set()
            if isinstance(output, RequestError):
                self._fail(output)
                return
            choice.add(output)
            meter.add(output)
            if choice.logprobs and self._account:
                try:
                    choice.charge(self._account)
                except RequestError as error:
                    self._fail(error)
                    return
            if choice.finish_reason:
                meter.end(choice.finish_reason)
                self._dispatcher.cancel([output.id])  # The engine knows nothing of stop strings.
                self._unfinished -= 1
                if not self._unfinished:
                    self._close_guides()
                    self.ended.set()

        return RequestState(choice.request, listen, choice.interject)

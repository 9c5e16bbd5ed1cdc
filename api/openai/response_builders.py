"""A generation in OpenAI's shapes. A whole reply is one chunk that covers everything, so the two agree.

Long arrays are iterators over copies, so a thread can write them while the choices go on growing.
"""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from podserve.api.generation import Choice, Generation
from podserve.api.http.schemas import Json
from podserve.api.memory_budget import MemoryAccount
from podserve.api.openai.protocol import ChatRequest, CompletionRequest
from podserve.api.parsers.output_parser import Call, OutputParser, ParserConfig
from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.api.tokenizer.detokenizer import Detokenizer
from podserve.api.tokenizer.history import new_id
from podserve.protos.worker_pb2 import Logprobs


@dataclass
class Sent:
    """How much of a choice the client has."""

    begun: bool = False
    ended: bool = False
    tokens: int = 0
    characters: int = 0


class ResponseBuilder[R: (CompletionRequest, ChatRequest)]:
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self, request: R, generation: Generation, account: MemoryAccount, tokenizer: Tokenizer, model: str
    ) -> None:
        self.request: R = request
        self.generation, self.account, self._tokenizer = generation, account, tokenizer
        sampling = generation.choices[0].request.sampling
        self._scores = sampling.logprobs + 1 if sampling.HasField("logprobs") else 0  # for each token
        self._echoes = isinstance(request, CompletionRequest) and request.echo
        self.is_detailed = bool(self._scores or self._echoes or request.return_token_ids)
        self._sent = [Sent() for _ in generation.choices]
        self._header = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if request.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        return {**self._header, "choices": self._news(), "usage": self._usage()}

    def chunks(self) -> list[Json]:
        """What has happened since the last call."""
        return self._as_chunks(self._news())

    def unsent_values(self) -> int:
        """About how many tokens and numbers `whole` or `chunks` would give."""
        tokens = 0
        for choice, sent in zip(self.generation.choices, self._sent, strict=True):
            tokens += len(choice.tokens) - sent.tokens
            shows_prompt = self._echoes or self.request.return_token_ids
            if shows_prompt and not sent.begun and (choice.tokens or choice.finish_reason):
                tokens += len(choice.request.prompt)
        return tokens * (1 + 4 * self._scores)

    def _as_chunks(self, choices: list[Json]) -> list[Json]:
        options = self.request.stream_options
        usage = {"usage": self._usage() if options.continuous_usage_stats else None} if options.include_usage else {}
        return [{**self._header, "choices": [choice], **usage} for choice in choices]

    def usage_chunk(self) -> Json:
        return {**self._header, "choices": [], "usage": self._usage()}

    def _content(self, index: int, choice: Choice, sent: Sent) -> Json:
        raise NotImplementedError

    def _news(self) -> list[Json]:
        news = []
        shows_tokens = self.request.return_token_ids
        for index, (choice, sent) in enumerate(zip(self.generation.choices, self._sent, strict=True)):
            new_tokens = len(choice.tokens) > sent.tokens and (shows_tokens or choice.logprobs or not sent.begun)
            if sent.ended or not (new_tokens or len(choice.text) > sent.characters or choice.finish_reason):
                continue
            ending = {"finish_reason": choice.finish_reason, "stop_reason": self._stop_reason(choice)}
            news.append({"index": index, **ending, **self._content(index, choice, sent)})
            if shows_tokens:
                news[-1]["token_ids"] = choice.tokens[sent.tokens :]
                if not sent.begun:
                    news[-1]["prompt_token_ids"] = iter(choice.request.prompt)
            self._sent[index] = Sent(True, bool(choice.finish_reason), len(choice.tokens), len(choice.text))
        return news

    def _stop_reason(self, choice: Choice) -> str | int | None:
        """Which of the request's own stops ended the answer."""
        by_token = choice.finish_reason == "stop" and choice.tokens[-1] in self.request.stop_token_ids
        return choice.stop_string or (choice.tokens[-1] if by_token else None)

    def _usage(self) -> Json:
        choices = self.generation.choices
        firsts = choices[:: self.generation.n]
        prompt, completion = sum(len(c.request.prompt) for c in firsts), sum(len(c.tokens) for c in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }

    def _label(self, token: int) -> str:
        raw = self._tokenizer.token_bytes[token]
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class CompletionResponseBuilder(ResponseBuilder[CompletionRequest]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, choice: Choice, sent: Sent) -> Json:
        echoed = self.request.prompt[index // self.generation.n] if self.request.echo else ""
        text = ("" if sent.begun else echoed) + choice.text[sent.characters :]
        if self.request.logprobs is None:
            return {"text": text, "logprobs": None}

        prompt = choice.request.prompt if self.request.echo and not sent.begun else ()
        tokens, offsets = choice.tokens[sent.tokens :], choice.offsets[sent.tokens :]
        own_scores = choice.take_logprobs()

        def scores() -> Iterable[Logprobs | None]:
            return itertools.chain([None], choice.prompt_logprobs, own_scores) if prompt else own_scores

        scored = zip(itertools.chain(prompt, tokens), scores(), strict=True)
        logprobs = {
            "tokens": map(self._label, itertools.chain(prompt, tokens)),
            "token_logprobs": (score and score.logprob for score in scores()),
            "top_logprobs": (score and self._top(token, score) for token, score in scored),
            "text_offset": itertools.chain(self._offsets(prompt, echoed), (len(echoed) + at for at in offsets)),
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: int, score: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, logprob in [*zip(score.top_tokens, score.top_logprobs, strict=True), (token, score.logprob)]:
            top.setdefault(self._label(other), logprob)
        return top

    def _offsets(self, tokens: Iterable[int], text: str) -> Iterator[int]:
        """Where each token begins in the prompt. One that the tokenizer added, such as BOS, has no width."""
        pieces, at = Detokenizer(self._tokenizer, skip_special_tokens=False, begins_text=False), 0
        for token in tokens:
            yield at
            piece = pieces.push(token)
            at += next(len(form) for form in (piece, piece.removeprefix(" "), "") if text.startswith(form, at))


class ChatResponseBuilder(ResponseBuilder[ChatRequest]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        request: ChatRequest,
        generation: Generation,
        account: MemoryAccount,
        tokenizer: Tokenizer,
        model: str,
        expected: ParserConfig,
    ) -> None:
        super().__init__(request, generation, account, tokenizer, model)
        self._expected, self._readers = expected, [choice.parse_with(expected) for choice in generation.choices]
        self._announced = False

    def chunks(self) -> list[Json]:
        """Of several choices, OpenAI's SDK needs each to begin in order, with a chunk that holds nothing."""
        if self._announced or self.generation.n == 1:
            return super().chunks()
        self._announced = True
        delta = {"role": "assistant", "content": None if self._expected.calls else ""}
        empty: Json = {"finish_reason": None, "stop_reason": None, "delta": delta, "logprobs": None}
        if self.request.return_token_ids:
            empty["token_ids"] = []
        return self._as_chunks([{"index": index, **empty} for index in range(self.generation.n)]) + super().chunks()

    def _content(self, index: int, choice: Choice, sent: Sent) -> Json:
        reader = self._readers[index]
        message = ({} if sent.begun or self._announced else {"role": "assistant"}) | self._message(reader, choice)
        content: Json = {"delta" if self.request.stream else "message": message, "logprobs": None}
        if choice.finish_reason == "stop" and reader.called:
            content["finish_reason"] = "tool_calls"
        if self.request.logprobs:
            scored = zip(choice.tokens[sent.tokens :], choice.take_logprobs(), strict=True)
            content["logprobs"] = {
                "content": (
                    self._entry(token, score.logprob)
                    | {"top_logprobs": list(map(self._entry, score.top_tokens, score.top_logprobs))}
                    for token, score in scored
                )
            }
        return content

    def _message(self, reader: OutputParser, choice: Choice) -> Json:
        news = reader.read(choice.text, ended=bool(choice.finish_reason))
        # Beside calls, no content is null. A stream that had sent "" could not take it back.
        may_call = reader.count or (self._expected.calls and not choice.finish_reason)
        message: Json = {"content": news.content or (None if may_call else "")}
        if news.reasoning:  # DeepSeek's clients read the first name, and vLLM's the second.
            message |= {"reasoning_content": news.reasoning, "reasoning": news.reasoning}
        if news.calls:
            message["tool_calls"] = list(map(self._call, news.calls))
        return message

    def _call(self, call: Call) -> Json:
        place = {"index": call.index} if self.request.stream else {}
        if call.name is None:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": new_id(self._expected.calls), "type": "function", "function": function}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._label(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes[token])}

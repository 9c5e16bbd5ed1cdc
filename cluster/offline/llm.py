"""Offline generation from Python."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from podserve.api.errors import from_validation
from podserve.api.generation import Generation
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.api.openai.conversation import Conversation
from podserve.api.openai.embeddings import embedding_vectors
from podserve.api.openai.protocol import Prompt, listed_prompts
from podserve.api.openai.tool_choice import find_reasoning
from podserve.api.parsers.output_parser import ParserConfig
from podserve.api.sampling_params import Priority, SamplingParams
from podserve.cluster.offline.engine import LocalEngine
from podserve.cluster.serve.report import describe_engine
from podserve.config.settings import parse_settings
from podserve.protos.worker_pb2 import Logprobs

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
AdapterChoice = str | Sequence[str | None] | None  # for all prompts, or for each
PRIORITIES = TypeAdapter(list[Priority])


@dataclass(frozen=True)
class TokenLogprobs:
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True)
class CompletionOutput:
    text: str
    token_ids: list[int]
    finish_reason: str  # stop or length
    logprobs: list[TokenLogprobs] | None


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None  # None for the first token
    num_cached_tokens: int
    outputs: list[CompletionOutput]  # `n` of them


def _listed(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    return listed_prompts(prompts if isinstance(prompts, str) else list(prompts)) if prompts != [] else []


def _priorities(priority: int | Sequence[int] | None, count: int) -> list[int]:
    given = list(priority) if isinstance(priority, Iterable) else [priority or 0] * count
    if len(given) != count:
        raise ValueError(f"There are {count} prompts but {len(given)} priorities.")
    try:
        return PRIORITIES.validate_python(given)
    except ValidationError as error:
        raise ValueError(f"priority: {from_validation(error).reason}") from None


def _scores(scores: Iterable[Logprobs]) -> list[TokenLogprobs]:
    return [TokenLogprobs(s.logprob, dict(zip(s.top_tokens, s.top_logprobs, strict=True))) for s in scores]


def _without(markers: Iterable[str], text: str) -> str:
    for marker in markers:
        text = text.replace(marker, "")
    return text


def _result(generation: Generation, params: SamplingParams, skipped_markers: Sequence[str]) -> RequestOutput:
    first = generation.choices[0]
    return RequestOutput(
        prompt_token_ids=list(first.request.prompt),
        prompt_logprobs=None if params.prompt_logprobs is None else [None, *_scores(first.prompt_logprobs)],
        num_cached_tokens=first.cached_tokens,
        outputs=[
            CompletionOutput(
                _without(skipped_markers, choice.text_until_stop()),
                choice.tokens,
                str(choice.finish_reason),
                None if params.logprobs is None else _scores(choice.logprobs),
            )
            for choice in generation.choices
        ],
    )


class LLM:
    """Offline generation. The keywords are the settings of `podserve serve`, with underscores.

    Bad settings and bad prompts raise ValueError. Every prompt of a call is checked before any runs.
    """

    def __init__(self, model: str, **settings: Any) -> None:
        self._local = LocalEngine(parse_settings({"model": str(model), **settings}))
        log.info("The engine is ready.\n%s", describe_engine(self._local.link.status))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: AdapterChoice = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, which is a text or a list of token ids. Results are in the same order."""
        encoded = [self._local.frontend.encode([prompt], n=1)[0] for prompt in _listed(prompts)]
        return self._run(encoded, sampling_params, adapter, priority)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        adapter: AdapterChoice = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        listed: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        try:
            options = dict(chat_template_kwargs or {})
            conversations = [Conversation(messages=item, chat_template_kwargs=options) for item in listed]
        except ValidationError as error:
            raise from_validation(error) from None
        frontend = self._local.frontend
        pictures = [self._local.within_budget(frontend.images.open, item) for item in conversations]
        texts = list(map(frontend.images.render, conversations, pictures))
        expected = [
            ParserConfig(*find_reasoning(frontend.tokenizer.thinking, conversation, text))
            for conversation, text in zip(conversations, texts, strict=True)
        ]
        prompts = list(map(frontend.encode_rendered, texts))
        return self._run(prompts, sampling_params, adapter, priority, expected, pictures)

    def embed(self, inputs: Prompt | Sequence[Prompt], *, adapter: str | None = None) -> list[list[float]]:
        """The embedding of each text or list of token ids."""
        frontend = self._local.frontend
        adapter = frontend.check_model(adapter)
        generations = [
            frontend.prepare_embeddings(frontend.embedding_inputs([given]), adapter) for given in _listed(inputs)
        ]
        self._finish(generations)
        return [embedding_vectors(frontend, generation)[0].tolist() for generation in generations]

    def close(self) -> None:
        """Free the model and its cache. Leaving a `with` block does this."""
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams] | None,
        adapter: AdapterChoice,
        priority: int | Sequence[int] | None,
        expected: Sequence[ParserConfig] = (),  # for each prompt of a chat
        pictures: Sequence[list[EncodedImage]] = (),
    ) -> list[RequestOutput]:
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.")
        adapters = [adapter] * len(prompts) if adapter is None or isinstance(adapter, str) else adapter
        if len(adapters) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts but {len(adapters)} adapters.")
        priorities, frontend = _priorities(priority, len(prompts)), self._local.frontend
        generations, skipped = [], []
        for number, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            # Stop strings pass over the reasoning, which is found by its markers.
            reading = expected[number] if expected and own.stop else None
            markers = reading.markers if reading else []
            generation = frontend.prepare(
                [prompt],
                own,
                chat=bool(expected),
                markers=markers,
                adapter=frontend.check_model(adapters[number]),
                priority=priorities[number],
            )
            for choice in generation.choices if reading else ():
                choice.parse_with(expected[number])
            generations.append(generation)
            skipped.append(list(filter(frontend.tokenizer.is_special, markers)) if own.skip_special_tokens else [])
        for generation, own_pictures in zip(generations, pictures, strict=False):
            self._local.within_budget(frontend.images.attach, generation, own_pictures)
        self._finish(generations)
        return list(map(_result, generations, each, skipped))

    def _finish(self, generations: list[Generation]) -> None:
        # Only --max-queued-requests of them reach the engine at a time, so its own order is not enough.
        by_priority = sorted(generations, key=lambda generation: generation.choices[0].request.priority)
        futures = list(map(self._local.submit, by_priority))
        try:
            for future in futures:
                future.result()
        finally:
            for future in futures:
                future.cancel()

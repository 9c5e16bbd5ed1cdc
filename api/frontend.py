"""Turns prompts and settings into the engine's requests. HTTP and `LLM` both come through here."""

import functools
from collections.abc import Collection, Sequence, Sized

from ..config.checkpoint import Checkpoint
from ..config.limits import MAX_CHOICES, MAX_EMBEDDINGS, MAX_PROMPT_TOKENS
from ..config.settings import Settings
from ..protos.capacity import longest_sequence
from ..protos.engine_pb2 import Request
from .detokenizer import Detokenizer
from .dispatcher import Dispatcher
from .errors import RequestError
from .generation import Choice, Generation
from .grammars import Grammars
from .images.prompts import Images
from .params import SamplingParams
from .sampling import SamplingDefaults
from .schemas import Prompt
from .tokenizer import Tokenizer


class Frontend:
    def __init__(self, settings: Settings) -> None:
        checkpoint = Checkpoint(settings)
        self.name, self.dispatcher = settings.model_name, Dispatcher(settings)
        self.spec, self.pooling, self.adapters = checkpoint.spec, checkpoint.pooling, settings.adapters
        self.tokenizer = Tokenizer(
            checkpoint.tokenizer_folder(), self.spec.vocab_size, settings.chat_template, settings.tool_call_parser
        )
        self.images = Images(checkpoint, self.tokenizer, self.dispatcher)
        self._defaults = SamplingDefaults(settings, checkpoint, self.tokenizer)
        self.grammars = Grammars(self.tokenizer.as_json(), self._defaults.end_tokens)

    def check_model(self, name: str | None) -> str:
        """Returns the adapter that it names, if it names one."""
        if not name or name == self.name:
            return ""
        if name not in self.adapters:
            served = ", ".join([self.name, *self.adapters])
            raise RequestError(f"This server has only {served}.", "model", 404, "model_not_found")
        return name

    def encode(self, prompts: Sequence[Prompt], n: int, add_special_tokens: bool = True) -> list[list[int]]:
        """Slow for long texts, and safe to call from any thread."""
        if len(prompts) * n > MAX_CHOICES:
            raise RequestError(
                f"The number of prompts times n may be {MAX_CHOICES} at most.", "n" if n > 1 else "prompt"
            )
        return [self._encode(prompt, "prompt", add_special_tokens) for prompt in prompts]

    def encode_rendered(self, conversation: str) -> list[int]:
        self._check_characters(conversation, "messages")
        return self._encode(self.tokenizer.encode_rendered(conversation), "messages", add_special_tokens=False)

    def prepare(
        self,
        prompts: list[list[int]],
        params: SamplingParams,
        chat: bool = False,
        limit_field: str = "max_tokens",
        markers: Collection[str] = (),
        continues: bool = False,
        adapter: str = "",
    ) -> Generation:
        """Check a request, and build its generation, not yet started. `markers` stay in the text even if special."""
        if self.pooling:
            raise RequestError("This server makes embeddings only. Use /v1/embeddings, or --runner generate.", "model")
        kept = {self.tokenizer.added_tokens[marker] for marker in markers if marker in self.tokenizer.added_tokens}
        sampling, choices = self._defaults.complete(params), []
        if params.max_tokens is None:  # Then only the prompt can be at fault.
            limit_field = "messages" if chat else "prompt"
        for prompt in prompts:
            max_tokens = max(self._max_tokens(len(prompt), params, limit_field), 1)
            for index in range(params.n):
                request = Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling, cache_salt=params.cache_salt)
                request.sampling.choice, request.adapter = index, adapter
                detokenizer = Detokenizer(self.tokenizer, params.skip_special_tokens, chat and not continues, kept)
                choices.append(Choice(request, params, detokenizer))
            if params.seed is None:
                sampling.seed = self._defaults.next_seed()
        structure = params.structured_outputs
        guides = functools.partial(self.grammars.guides, structure, len(choices)) if structure else None
        return Generation(self.dispatcher, choices, params.n, guides)

    def prepare_embeddings(
        self, inputs: Sequence[Prompt], adapter: str = "", add_special_tokens: bool = True, cache_salt: str = ""
    ) -> Generation:
        """Slow for long texts, and safe to call from any thread."""
        if not (pooling := self.pooling):
            raise RequestError("This server makes no embeddings. Serve the model with --runner pooling.", "model")
        if len(inputs) > MAX_EMBEDDINGS:
            raise RequestError(f"There may be {MAX_EMBEDDINGS} at most.", "input")
        params, choices, tokens = SamplingParams(max_tokens=0), [], 0
        for given in inputs:
            given = pooling.prefix + given if given and isinstance(given, str) else given
            prompt = self._encode(given, "input", add_special_tokens)
            if (tokens := tokens + len(prompt)) > MAX_PROMPT_TOKENS:
                raise RequestError(f"There may be {MAX_PROMPT_TOKENS} tokens at most.", "input")
            request = Request(prompt=prompt, max_tokens=1, cache_salt=cache_salt, adapter=adapter)
            request.pool_from, request.sampling.repetition_penalty = 0 if pooling.mean else len(prompt) - 1, 1
            choices.append(Choice(request, params, Detokenizer(self.tokenizer, True, False)))
        return Generation(self.dispatcher, choices, 1, None)

    def room_after(self, prompt: Sized) -> int:
        """The most tokens that an answer to it may have. Like any request, it needs an engine."""
        return self._context()[0] - len(prompt)

    def _context(self) -> tuple[int, str]:
        """The most tokens that a prompt and its answer may have, and what sets that limit."""
        self.dispatcher.check_open()
        capacity = self.dispatcher.fleet.capacity
        assert capacity
        cache = longest_sequence(capacity)
        if cache < capacity.max_model_len:
            return cache, f"This server's cache holds {cache} tokens"
        return capacity.max_model_len, f"This model's maximum context length is {capacity.max_model_len} tokens"

    def _check_characters(self, text: str, field: str) -> None:
        """Refuse, without tokenizing it, a text that cannot fit."""
        context, limit = self._context()
        if len(text) > context * self.tokenizer.longest_token:
            raise RequestError(f"{limit}, but the prompt has more.", field, code="context_length_exceeded")

    def _encode(self, prompt: Prompt, field: str, add_special_tokens: bool) -> list[int]:
        context, limit = self._context()
        if isinstance(prompt, str):
            self._check_characters(prompt, field)
        tokens = self.tokenizer.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
        if not prompt or not tokens:
            raise RequestError("The prompt is empty.", field)
        if len(tokens) > context:
            raise RequestError(f"{limit}, but the prompt has {len(tokens)}.", field, code="context_length_exceeded")
        self.tokenizer.check(tokens, field)
        return tokens

    def _max_tokens(self, prompt_length: int, params: SamplingParams, field: str) -> int:
        context, limit = self._context()
        room, wanted = context - prompt_length, params.max_tokens
        if wanted is None:
            wanted = max(min(room, max(self._defaults.max_tokens or room, params.min_tokens)), 1)
        if wanted > room:
            message = f"{limit}, but the prompt has {prompt_length} and the answer may have {wanted}."
            raise RequestError(message, field, code="context_length_exceeded")
        if params.min_tokens > wanted:
            raise RequestError(f"This is more than the {wanted} tokens that the answer may have.", "min_tokens")
        return wanted

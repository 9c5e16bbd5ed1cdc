"""Mistral's tokenizer, through mistral-common: the vocabulary in `tekken.json`, and the prompts of its version."""

import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import tokenizers
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy, TokenizerVersion
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import AddedToken, processors

from podserve.api.http.schemas import Json
from podserve.api.tokenizer.history import as_text
from podserve.api.tokenizer.ranked_bpe import from_ranked_tokens
from podserve.config.files import read_json

BOS, EOS = "<s>", "</s>"
THINKING = re.compile(r"\[THINK\](?P<thinking>.*?)(?:(?P<closing>\[/THINK\])|\Z)", re.DOTALL)
NO_CALL_ID = "000000000"  # mistral-common needs one, and a client may have given none.


def _read_config(path: Path) -> Json:
    config = read_json(path)["config"]
    if config.get("version") not in TokenizerVersion.__members__:
        raise ValueError(
            f"mistral-common {metadata.version('mistral-common')} does not know its version, "
            f"{config.get('version')}. Run `pip install --upgrade mistral-common`."
        )
    return config


def load_backend(path: Path) -> tokenizers.Tokenizer:
    pattern = _read_config(path)["pattern"]
    tekken = Tekkenizer.from_file(path)
    tokens: list[bytes | AddedToken] = []
    for token_id in range(tekken.n_words):
        piece = tekken.id_to_byte_piece(token_id, SpecialTokenPolicy.KEEP)
        is_special = token_id < tekken.num_special_tokens
        tokens.append(AddedToken(piece.decode(), special=True, normalized=False) if is_special else piece)
    backend = from_ranked_tokens(tokens, pattern)
    backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, tekken.bos_id)])
    return backend


class _TextKeeper(Tekkenizer):
    """Takes the place of the tokenizer for one prompt, and gives each text a single id past the vocabulary.

    The prompt is tokenized later like any template's, once its length is checked and within the memory budget.
    """

    def __init__(self, tekken: Tekkenizer) -> None:
        vars(self).update(vars(tekken))
        self.texts: dict[int, str] = {}

    def encode(self, s: str, bos: bool, eos: bool) -> list[int]:
        token_id = self.n_words + len(self.texts)
        self.texts[token_id] = s
        return [token_id]

    def decode(self, tokens: list[int], special_token_policy: Any = None) -> str:
        return ""  # mistral-common asks for a copy of each prompt, which nothing reads.

    def text_of(self, token: int, escape: Callable[[str], str]) -> str:
        if token not in self.texts:
            return self.id_to_byte_piece(token, SpecialTokenPolicy.KEEP).decode()
        # Results and arguments were parsed, so JSON's escapes may have become a marker, or half a surrogate pair.
        return escape(self.texts[token].encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


class MistralTemplate:
    """Stands in for a Jinja template. mistral-common is given only text, so it has no image to fetch."""

    def __init__(self, path: Path) -> None:
        _read_config(path)
        self._mistral: Any = MistralTokenizer.from_file(path)
        self._tekken = cast(Tekkenizer, self._mistral.instruct_tokenizer.tokenizer)
        self._has_thinking = self._tekken.is_special("[THINK]")

    @property
    def markers(self) -> str:
        """What its prompts and outputs may hold, which tells their formats as a template's source does."""
        markers = ["[INST]", "[TOOL_CALLS]"]
        if self._tekken.version >= TokenizerVersion.v11:
            markers.append("[ARGS]")
        if self._has_thinking:
            markers += ["[THINK]", "[/THINK]"]
        elif self._tekken.version == TokenizerVersion.v11 and not self._tekken.image:
            markers += ["<think>", "</think>"]  # The first Magistral writes these as ordinary text.
        return " ".join(markers)

    def apply(
        self,
        escape: Callable[[str], str],
        conversation: list[Json],
        tools: list[Json] | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        **unused: Any,
    ) -> str:
        """As transformers' `apply_chat_template`, for messages in which `escape` has broken the client's markers."""
        messages = [self._message(message) for message in conversation]
        if continue_final_message and messages[-1]["role"] == "assistant":
            messages[-1]["prefix"] = True
        request: Json = {"messages": messages, "tools": tools}
        if reasoning_effort and getattr(self._tekken, "model_settings_builder", None):  # From v15 on.
            request["reasoning_effort"] = "none" if reasoning_effort == "none" else "high"

        keeper = _TextKeeper(self._tekken)
        try:
            # This is `encode_chat_completion` without its validator, which refuses much that clients send and that
            # the format can hold: a dot in a tool's name, a late system message, a call that has no result.
            normalizer = self._mistral._instruct_request_normalizer
            normalized = normalizer.from_chat_completion_request(ChatCompletionRequest(**request))
            tokens = type(self._mistral.instruct_tokenizer)(keeper).encode_instruct(normalized).tokens
        except (MistralCommonException, AssertionError) as error:
            raise ValueError(str(error)) from None
        return "".join(keeper.text_of(token, escape) for token in tokens)

    def _message(self, message: Json) -> Json:
        role, content = message["role"], message["content"]
        if not isinstance(content, str):
            raise ValueError("A message must be text.")
        if role == "tool":
            return {"role": role, "content": content, "tool_call_id": message.get("tool_call_id") or NO_CALL_ID}
        converted = {"role": role, "content": _with_thinking_chunks(content) if self._has_thinking else content}
        if role == "assistant" and message.get("tool_calls"):
            converted["tool_calls"] = [_call(call) for call in message["tool_calls"]]
        return converted


def _call(call: Json) -> Json:
    function = {"name": call["function"]["name"], "arguments": as_text(call["function"]["arguments"])}
    return {"id": call.get("id") or NO_CALL_ID, "function": function}


def _with_thinking_chunks(content: str) -> str | list[Json]:
    """Markers that are still whole are the server's, which has put them around a message's reasoning."""
    chunks: list[Json] = []
    position = 0
    for found in THINKING.finditer(content):
        chunks.append({"type": "text", "text": content[position : found.start()]})
        chunks.append({"type": "thinking", "thinking": found["thinking"], "closed": bool(found["closing"])})
        position = found.end()
    if not chunks:
        return content
    chunks.append({"type": "text", "text": content[position:]})
    return [chunk for chunk in chunks if chunk.get("text") != ""]

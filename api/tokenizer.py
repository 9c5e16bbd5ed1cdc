"""Text and conversations to token ids, and each token id to its bytes."""

import functools
import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from ..config.errors import SetupError
from ..config.sources import read_json
from .errors import RequestError
from .schemas import Conversation
from .tools.formats import CHANNELS, HARMONY, find_calls, find_thinking
from .tools.history import adapt

SPACE_MARK = "▁"
TEMPLATE_ERRORS = jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError, RecursionError
PROBE = "one\ntwo"  # A template that prints a list as it is escapes the newline.


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}


def _piece_reader(decoder: str) -> Callable[[str], bytes]:
    """From a vocabulary entry to the bytes that it stands for, given the tokenizer's decoder as JSON."""
    alphabet = _byte_level_alphabet()

    def byte_level(piece: str) -> bytes:
        try:
            return bytes(map(alphabet.__getitem__, piece))
        except KeyError:
            return piece.encode()

    def sentence_piece(piece: str) -> bytes:
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE_MARK, " ").encode()

    return byte_level if '"ByteLevel"' in decoder else sentence_piece


def _read_template(template: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        if "{%" not in template and "{{" not in template:
            template = Path(template).expanduser().read_text("utf-8-sig")
        render_jinja_template([], chat_template=template)  # With no conversations, this only compiles it.
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise SetupError(f"--chat-template is not a Jinja template or a file holding one: {error}") from None
    return template


def _processor_template(folder: Path, own: Any) -> Any:
    """Older multimodal checkpoints keep it in a file that tokenizers do not read, and may leave them another."""
    path = folder / "chat_template.json"
    return read_json(path).get("chat_template", own) if path.exists() and "image" not in str(own) else own


def _as_parts(content: str, placeholder: str) -> list[dict[str, str]]:
    pieces = re.split(f"({re.escape(placeholder)})", content) if placeholder else [content]
    parts = [{"type": "image"} if it == placeholder else {"type": "text", "text": it} for it in pieces if it]
    return parts or [{"type": "text", "text": ""}]


def _load(folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that torch is missing.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        # It also reads config.json, and fails on a model type or a tokenizer class that only a checkpoint's code has.
        if not (folder / "tokenizer.json").exists():
            raise
        return PreTrainedTokenizerFast.from_pretrained(folder)


class Tokenizer:
    def __init__(
        self, folder: Path, vocab_size: int, chat_template: str | None = None, tool_format: str = "auto"
    ) -> None:
        try:
            self._full = _load(folder)
            self._backend = self._full.backend_tokenizer
        except Exception as error:
            raise SetupError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        if chat_template:
            self._full.chat_template = _read_template(chat_template)
        elif not (folder / "chat_template.jinja").exists():
            self._full.chat_template = _processor_template(folder, self._full.chat_template)
        self.end_token: int | None = self._full.eos_token_id

        decoder = self._backend.decoder.__getstate__().decode() if self._backend.decoder else ""
        read, added = _piece_reader(decoder), self._backend.get_added_tokens_decoder()
        # A model's vocabulary is often padded past its tokenizer's; those ids have no text.
        self.token_bytes = [read(self._backend.id_to_token(token) or "") for token in range(vocab_size)]
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.longest_token = max(map(len, self.token_bytes))
        # SentencePiece marks the first word with a space that is no part of the text.
        self.pads_first_word = bool(decoder) and self._backend.decoder.decode([SPACE_MARK + "a"]) == "a"

        self._template = str(self._full.chat_template or "")  # A checkpoint may have several.
        self.added_tokens = {entry.content: token for token, entry in added.items() if token < vocab_size}
        self.calls = find_calls(self._template, self.added_tokens, tool_format)
        self.thinking = CHANNELS if self.calls is HARMONY else find_thinking(self._template, self.added_tokens)

    @functools.cached_property
    def shows_tools(self) -> bool:
        tool = {"function": {"name": "a", "description": "b", "parameters": {"type": "object", "properties": {}}}}
        without, given = ({"messages": [{"role": "user", "content": "c"}], "tools": tools} for tools in ([], [tool]))
        try:
            return self.render(Conversation.model_validate(without)) != self.render(Conversation.model_validate(given))
        except RequestError:
            return "tools" in self._template

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Such a template drops a content that is a string, without a word."""
        return PROBE not in self._shown(PROBE) and PROBE in self._shown(_as_parts(PROBE, ""))

    def _shown(self, content: Any) -> str:
        try:
            return self._full.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        except TEMPLATE_ERRORS:
            return ""

    def named(self, name: str, default: str) -> str:
        """The special token that has this name in the tokenizer's config."""
        return str(getattr(self._full, name, None) or default)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens = encoding.ids
        twice = add_special_tokens and tokens[:2] == [self._full.bos_token_id] * 2
        return tokens[1:] if twice else tokens

    def spell(self, token: int) -> str | None:
        """Its entry in the vocabulary."""
        return self._backend.id_to_token(token)

    def as_json(self) -> str:
        return self._backend.to_str()

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def render(self, conversation: Conversation, placeholder: str = "") -> str:
        """A conversation as the model expects it. The template writes all special tokens, BOS included.

        Images are left out, unless there is a `placeholder` for them.
        """
        if not self._full.chat_template:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template.", "messages"
            )
        reserved = {"messages", "self", *inspect.signature(self._full.apply_chat_template).parameters}
        if clash := reserved.intersection(conversation.chat_template_kwargs):
            raise RequestError(f"{min(clash)} cannot be set here.", "chat_template_kwargs")
        options = dict(conversation.chat_template_kwargs)
        if conversation.reasoning_effort:
            if "reasoning_effort" not in self._template:
                raise RequestError("This model's chat template has no such setting. Leave it out.", "reasoning_effort")
            options["reasoning_effort"] = conversation.reasoning_effort
        messages = self._messages(conversation, placeholder)
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.tools]
        for tool in tools if self.calls is HARMONY else ():
            tool["function"].setdefault("description", "")  # Its template fails without one.
        opens_reply = conversation.add_generation_prompt
        apply = functools.partial(
            self._full.apply_chat_template,
            messages,
            tools=tools or None,
            add_generation_prompt=not conversation.continue_final_message if opens_reply is None else opens_reply,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
            **options,
        )
        try:
            try:
                return apply()
            except TypeError:  # Some templates, such as DeepSeek's, take arguments only as text.
                for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
                    if not isinstance(function["arguments"], str):
                        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
                return apply()
        except TEMPLATE_ERRORS as error:
            raise RequestError(f"The chat template refused these: {error}", "messages") from None

    def _messages(self, conversation: Conversation, placeholder: str) -> list[dict[str, Any]]:
        messages = [
            message.model_dump(exclude_none=True) | ({"content": message.text(placeholder)} if placeholder else {})
            for message in conversation.messages
        ]
        messages = adapt(messages, self._template, self.calls)
        # A template that knows nothing of images gets their placeholders as text.
        knows_images = placeholder and placeholder in self._shown(_as_parts(placeholder + PROBE, placeholder))
        mark = placeholder if knows_images else ""
        for message in messages:
            if self._needs_parts or (mark and mark in message["content"]):
                message["content"] = _as_parts(message["content"], mark)
        return messages

"""Conversations to text, by the model's chat template."""

import functools
import inspect
import json
import re
from pathlib import Path
from typing import Any

import jinja2

from ..config.errors import SetupError
from ..config.files import read_json
from .conversation import Conversation
from .errors import RequestError
from .tools.formats import CHANNELS, HARMONY, find_calls, find_thinking
from .tools.history import adapt
from .vocabulary import Vocabulary

TEMPLATE_ERRORS = jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError, RecursionError
PROBE = "one\ntwo"  # A template that prints a list as it is escapes the newline.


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


class Tokenizer(Vocabulary):
    """A vocabulary with a chat template, and the formats of calls and of reasoning that the template shows."""

    def __init__(
        self, folder: Path, vocab_size: int, chat_template: str | None = None, tool_format: str = "auto"
    ) -> None:
        super().__init__(folder, vocab_size)
        if chat_template:
            self._full.chat_template = _read_template(chat_template)
        elif not (folder / "chat_template.jinja").exists():
            self._full.chat_template = _processor_template(folder, self._full.chat_template)
        self._template = str(self._full.chat_template or "")  # A checkpoint may have several.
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

    def encode_rendered(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.encode(text, add_special_tokens)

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

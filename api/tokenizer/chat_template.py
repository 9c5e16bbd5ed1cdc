"""Conversations to text, by the model's chat template."""

import inspect
import re
from pathlib import Path
from typing import Any

import jinja2

from podserve.api.errors import RequestError
from podserve.api.http.schemas import Json
from podserve.api.openai.conversation import Conversation
from podserve.api.parsers.formats import CHANNELS, HARMONY, find_calls, find_thinking
from podserve.api.tokenizer.control_tokens import ControlTokens, is_marker, unescape
from podserve.api.tokenizer.history import History, adapt_tool
from podserve.api.tokenizer.template_traits import find_traits
from podserve.api.tokenizer.vocabulary import Vocabulary
from podserve.config.errors import SetupError
from podserve.config.files import read_json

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

        written = [self._template, *self._full.all_special_tokens, "<image>"]
        written += [marker for part in (self.calls, self.thinking) if part for marker in part.markers]
        added, all_written = self.backend.get_added_tokens_decoder().values(), "\n".join(written)
        markers = [token.content for token in added if is_marker(token, all_written)]
        self._markers = ControlTokens(self.backend, markers, self._template)

        # Such a template drops a content that is a string, without a word.
        self._needs_parts = PROBE not in self._shown(PROBE) and PROBE in self._shown(_as_parts(PROBE, ""))
        self._traits = find_traits(self._try, self._template)
        self.shows_tools = self._traits.shows_tools

    def render(self, conversation: Conversation, placeholder: str = "") -> str:
        """A conversation as the model expects it, for `encode_rendered`. The template writes BOS too.

        Images are left out, unless there is a `placeholder` for them.
        """
        if not self._full.chat_template:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template.", "messages"
            )
        options, continues = self._options(conversation), conversation.continue_final_message
        messages = self._messages(conversation, placeholder)
        history = History(messages, self._traits, self._template, self.calls, placeholder)
        tools = self._markers.escape([tool.for_the_model() for tool in conversation.tools])
        opens_reply = conversation.add_generation_prompt
        try:
            prompt = self._full.apply_chat_template(
                self._with_parts(history.messages, placeholder),
                tools=[adapt_tool(tool, self._traits, self.calls) for tool in tools] or None,
                add_generation_prompt=not continues if opens_reply is None else opens_reply,
                continue_final_message=continues,
                tokenize=False,
                **options,
            )
        except TEMPLATE_ERRORS as error:
            raise RequestError(f"The chat template refused these: {unescape(str(error))}", "messages") from None
        return history.fill_in(prompt)

    def encode_rendered(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Only the markers that the template wrote become control tokens."""
        tokens = self._markers.encode(text, add_special_tokens)
        return self._begun_once(tokens) if add_special_tokens else tokens

    def _options(self, conversation: Conversation) -> Json:
        reserved = {"messages", "self", *inspect.signature(self._full.apply_chat_template).parameters}
        if clash := reserved.intersection(conversation.chat_template_kwargs):
            raise RequestError(f"{min(clash)} cannot be set here.", "chat_template_kwargs")
        options = {name: self._markers.escape(value) for name, value in conversation.chat_template_kwargs.items()}
        if not (effort := conversation.reasoning_effort):
            return options
        # Templates differ in what they call the switch, and ignore the names that they do not know.
        switches = dict.fromkeys(["enable_thinking", "thinking"], effort != "none")
        return switches | options | {"reasoning_effort": effort}

    def _messages(self, conversation: Conversation, placeholder: str) -> list[Json]:
        messages = []
        for message in conversation.messages:
            fields = self._markers.escape(message.model_dump(exclude={"role", "content"}, exclude_none=True))
            content = message.text(placeholder, self._markers.escape)
            if message.role == "assistant" and message.reasoning_content is None:
                is_begun = conversation.continue_final_message and message is conversation.messages[-1]
                content = self._with_own_reasoning(content, is_begun)
            messages.append({"role": message.role, "content": content, **fields})
        return messages

    def _with_own_reasoning(self, content: str, is_begun: bool) -> str:
        """An answer may come back raw, with its reasoning at the start. Templates find that by its two markers."""
        if not self.thinking or self.thinking is CHANNELS:
            return content
        opening, closing = self.thinking.opening, self.thinking.closing
        escaped_opening, escaped_closing = self._markers.escape([opening, closing])
        has_opening = content.lstrip().startswith(escaped_opening)
        if has_opening and (is_begun or escaped_closing in content):
            content = content.replace(escaped_opening, opening, 1)
        if has_opening or self._traits.generation_prompt.rstrip().endswith(opening):
            content = content.replace(escaped_closing, closing, 1)
        return content

    def _with_parts(self, messages: list[Json], placeholder: str = "") -> list[Json]:
        # A template that knows nothing of images gets their placeholders as text.
        knows_images = placeholder and placeholder in self._shown(_as_parts(placeholder + PROBE, placeholder))
        mark = placeholder if knows_images else ""
        for message in messages:
            if self._needs_parts or (mark and mark in message["content"]):
                message["content"] = _as_parts(message["content"], mark)
        return messages

    def _shown(self, content: Any) -> str:
        try:
            return self._full.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        except TEMPLATE_ERRORS:
            return ""

    def _try(self, messages: list[Json], tools: list[Json] | None) -> str:
        try:
            messages = self._with_parts(messages)
            return self._full.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        except TEMPLATE_ERRORS:
            return ""

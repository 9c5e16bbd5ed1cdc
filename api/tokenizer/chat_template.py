"""Conversations to text, by the model's chat template."""

import dataclasses
import functools
import inspect
import re
from pathlib import Path
from typing import Any

import jinja2

from podserve.api.errors import RequestError
from podserve.api.http.schemas import Json
from podserve.api.openai.conversation import Conversation
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.registry import find_reasoning_format, find_tool_format
from podserve.api.tokenizer.control_tokens import ControlTokens, is_control_token, unescape
from podserve.api.tokenizer.history import History
from podserve.api.tokenizer.loading import load_mistral_template
from podserve.api.tokenizer.template_traits import TOOL, find_traits, thinking_variables
from podserve.api.tokenizer.vocabulary import Vocabulary
from podserve.common.checkpoint.sources import Folder
from podserve.common.checkpoint.tokenizer_files import processor_template
from podserve.config.errors import SetupError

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


def _processor_template(folder: Path, tokenizer_template: Any) -> Any:
    """Older multimodal checkpoints keep it in a file that tokenizers do not read, and may leave them another."""
    if "image" in str(tokenizer_template):
        return tokenizer_template
    return processor_template(Folder(folder)) or tokenizer_template


def _as_parts(content: str, image_placeholder: str = "") -> list[Json]:
    pieces = re.split(f"({re.escape(image_placeholder)})", content) if image_placeholder else [content]
    parts = []
    for piece in filter(None, pieces):
        parts.append({"type": "image"} if piece == image_placeholder else {"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]


class Tokenizer(Vocabulary):
    """A vocabulary with a chat template, and the formats of tool calls and of reasoning that go with it."""

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        chat_template: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        super().__init__(folder, vocab_size)
        if chat_template:
            self._hf_tokenizer.chat_template = _read_template(chat_template)
        elif not (folder / "chat_template.jinja").exists():
            self._hf_tokenizer.chat_template = _processor_template(folder, self._hf_tokenizer.chat_template)
        template = str(self._hf_tokenizer.chat_template or "")  # A checkpoint may have several.
        mistral_template = None if chat_template else load_mistral_template(folder, template)
        if mistral_template:
            template = self._hf_tokenizer.chat_template = mistral_template.markers

        self.tool_format = find_tool_format(template, self.added_tokens, tool_call_parser)
        self.reasoning_format = find_reasoning_format(template, self.added_tokens, self.tool_format, reasoning_parser)
        self._template_tool_format = find_tool_format(template, self.added_tokens)
        self._template_reasoning_format = find_reasoning_format(template)
        if self._template_tool_format and isinstance(self._hf_tokenizer.chat_template, str):
            self._hf_tokenizer.chat_template = self._template_tool_format.adapt_template(template)
        self._control_tokens = ControlTokens(self.backend, self._find_control_tokens(template), template)
        self._apply_template = self._hf_tokenizer.apply_chat_template
        if mistral_template:
            self._apply_template = functools.partial(mistral_template.apply, self._control_tokens.escape)

        # Such a template drops a content that is a string, without a word.
        self._needs_parts = PROBE not in self._try_content(PROBE) and PROBE in self._try_content(_as_parts(PROBE))
        self._traits = find_traits(self._try_messages, template)
        if mistral_template:  # Its third version quotes them on purpose: that is what the model was trained on.
            self._traits = dataclasses.replace(self._traits, quotes_results=False)
        self.shows_tools = self._traits.shows_tools or self._format_lists_tools()

    def render(self, conversation: Conversation, image_placeholder: str = "") -> str:
        """A conversation as the model expects it, for `encode_rendered`. The template writes BOS too.

        Images are left out, unless there is a placeholder for them.
        """
        if not self._hf_tokenizer.chat_template:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template.", "messages"
            )
        template_kwargs = self._template_kwargs(conversation)
        history, escape = self._new_history(), self._control_tokens.escape
        tools = history.adapt_tools(escape([tool.for_the_model() for tool in conversation.tools]))
        messages = self._escaped_messages(conversation, image_placeholder)
        messages = history.adapt_messages(messages, tools, image_placeholder)
        if tools and self._template_tool_format:
            template_kwargs = escape(self._template_tool_format.template_variables(tools)) | template_kwargs
        add_generation_prompt = conversation.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not conversation.continue_final_message
        try:
            prompt = self._apply_template(
                self._with_parts(messages, image_placeholder),
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **template_kwargs,
            )
        except TEMPLATE_ERRORS as error:
            raise RequestError(f"The chat template refused these: {unescape(str(error))}", "messages") from None
        return history.fill_in(prompt)

    def encode_rendered(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Only what the template wrote becomes a control token."""
        tokens = self._control_tokens.encode(text, add_special_tokens)
        return self._with_one_bos(tokens) if add_special_tokens else tokens

    def reasoning_after(self, conversation: Conversation, prompt: str) -> tuple[ReasoningFormat | None, bool]:
        """The format of the reasoning that an output may begin with, and whether its prompt has opened that."""
        reasoning_format = self.reasoning_format
        if not reasoning_format:
            return None, False
        if conversation.continue_final_message:
            is_open = reasoning_format.is_open_in(conversation.messages[-1].content)
            return (reasoning_format, True) if is_open else (None, False)
        if reasoning_format.is_closed_by(prompt):
            return None, False
        return reasoning_format, reasoning_format.is_opened_by(prompt)

    def _new_history(self) -> History:
        return History(self._traits, self._template_tool_format, self._template_reasoning_format, self.tool_format)

    def _format_lists_tools(self) -> bool:
        """Whether the tool format gets them into the prompt, by way of the system message."""
        messages = self._new_history().adapt_messages([{"role": "user", "content": PROBE}], [TOOL])
        return "Probes." in self._try_messages(messages, None, {})

    def _find_control_tokens(self, template: str) -> list[str]:
        written = [template, *self._hf_tokenizer.all_special_tokens, "<image>"]
        for output_format in (self.tool_format, self.reasoning_format):
            if output_format:
                written += output_format.markers
        written_by_server = "\n".join(written)
        added_tokens = self.backend.get_added_tokens_decoder().values()
        return [token.content for token in added_tokens if is_control_token(token, written_by_server)]

    def _template_kwargs(self, conversation: Conversation) -> Json:
        reserved = {"messages", "self", *inspect.signature(self._hf_tokenizer.apply_chat_template).parameters}
        if clashes := reserved.intersection(conversation.chat_template_kwargs):
            raise RequestError(f"{min(clashes)} cannot be set here.", "chat_template_kwargs")
        given = {name: self._control_tokens.escape(value) for name, value in conversation.chat_template_kwargs.items()}
        return thinking_variables(self._traits, given, conversation.reasoning_effort)

    def _escaped_messages(self, conversation: Conversation, image_placeholder: str) -> list[Json]:
        escape, messages = self._control_tokens.escape, []
        for message in conversation.messages:
            fields = escape(message.model_dump(exclude={"role", "content"}, exclude_none=True))
            content = message.text(image_placeholder, escape, self._thinking_markers())
            if self.reasoning_format and message.role == "assistant" and message.reasoning_content is None:
                is_open = self.reasoning_format.is_opened_by(self._traits.generation_prompt)
                is_continued = conversation.continue_final_message and message is conversation.messages[-1]
                content = self.reasoning_format.restore_markers(content, escape, is_open, is_continued)
            messages.append({"role": message.role, "content": content, **fields})
        return messages

    def _thinking_markers(self) -> tuple[str, str]:
        """Those around a thinking part of a system message. To a model without such tokens, it is a line of text."""
        reasoning_format = self.reasoning_format
        if reasoning_format and reasoning_format.opening in self.added_tokens:
            return reasoning_format.opening, reasoning_format.closing
        return "\n", "\n"

    def _with_parts(self, messages: list[Json], image_placeholder: str = "") -> list[Json]:
        """Turn each content into a list of parts, where the template needs that."""
        if image_placeholder and not self._writes_placeholder(image_placeholder):
            image_placeholder = ""  # A template that knows nothing of images gets their placeholders as text.
        for message in messages:
            has_image = image_placeholder and image_placeholder in message["content"]
            if self._needs_parts or has_image:
                message["content"] = _as_parts(message["content"], image_placeholder)
        return messages

    def _writes_placeholder(self, image_placeholder: str) -> bool:
        return image_placeholder in self._try_content(_as_parts(image_placeholder + PROBE, image_placeholder))

    def _try_content(self, content: Any) -> str:
        """The prompt for one message of a user's, or nothing if the template refuses it."""
        try:
            return self._apply_template([{"role": "user", "content": content}], tokenize=False)
        except TEMPLATE_ERRORS:
            return ""

    def _try_messages(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        try:
            return self._apply_template(
                self._with_parts(messages), tools=tools, add_generation_prompt=True, tokenize=False, **variables
            )
        except TEMPLATE_ERRORS:
            return ""

"""The messages of a chat, with their images and tools, as a request gives them."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PlainValidator, model_validator

from podserve.api.errors import RequestError
from podserve.api.http.json_parser import parse_json
from podserve.api.http.schemas import Json, LenientModel, StrictModel
from podserve.config.limits import MAX_MESSAGES, MAX_TOOLS

DETAILS = None, "auto", "low", "high", "original"  # A model sees each image in its one way.


@dataclass(frozen=True)
class ImageSource:
    url: str
    field: str = ""  # where the request has it


@dataclass(frozen=True)
class Thinking:
    """A part in Mistral's API. Its reasoning models learn the form of their outputs from one in the system prompt."""

    text: str


Part = str | ImageSource | Thinking


def _parse_part(part: Any) -> Part:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url)}:
            return ImageSource(url)
        case {"type": "image_url", "image_url": {"url": str(url), **rest}} if rest.get("detail") in DETAILS:
            return ImageSource(url)
        case {"type": "thinking", "thinking": str(text)} if part.get("closed", True):
            return Thinking(text)
        case ImageSource():  # from a request in another shape
            return part
    raise ValueError(
        'Each part must be {"type": "text", "text": "..."} or {"type": "image_url", "image_url": {"url": "..."}}, '
        "where detail may be auto, low, high or original"
    )


def _joined_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "\n".join(part for part in map(_parse_part, content) if isinstance(part, str))


def _parts_unless_all_text(content: Any) -> list[Part]:
    parts = list(map(_parse_part, content)) if isinstance(content, list) else []
    return [] if all(isinstance(part, str) for part in parts) else parts


def _parsed_arguments(arguments: Any) -> Any:
    """Templates expect an object where the API has a string of JSON. Whatever else a model wrote stays text."""
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(arguments, str):
        return json.dumps(arguments, ensure_ascii=False)
    try:
        value = parse_json(arguments.strip() or "null")
    except RequestError:
        return arguments
    if value is None:
        return {}
    return value if isinstance(value, dict) else arguments


class FunctionCall(LenientModel):
    name: str
    arguments: Annotated[Any, BeforeValidator(_parsed_arguments)] = Field({})


class ToolCall(LenientModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


ToolCalls = Annotated[list[ToolCall], Field(fail_fast=True)]


class Message(LenientModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined_text)] = ""
    # All of the content, if it has images or thinking.
    parts: Annotated[list[Part], PlainValidator(_parts_unless_all_text)] = Field(
        default_factory=list, validation_alias=AliasChoices("content"), exclude=True
    )
    refusal: str | None = Field(None, exclude=True)
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[ToolCalls | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None
    function_call: None = None  # The older form of tool_calls would not reach the prompt.

    @model_validator(mode="after")
    def _take_reasoning_from_parts(self) -> "Message":
        thoughts = [part.text for part in self.parts if isinstance(part, Thinking)]
        if thoughts and self.role in ("user", "tool"):
            raise ValueError("Only a system or assistant message may have a thinking part")
        if thoughts and self.role == "assistant":
            self.reasoning_content = self.reasoning_content or "\n".join(thoughts)
            self.parts = [part for part in self.parts if not isinstance(part, Thinking)]
        return self

    def text(self, placeholder: str, escape: Callable[[str], str], thinking_markers: tuple[str, str]) -> str:
        """All that it says, with `placeholder` in the place of each image."""
        parts: list[Part] = []
        if self.parts:
            parts += [part for part in self.parts if placeholder or not isinstance(part, ImageSource)]
        elif self.content:
            parts.append(self.content)
        if self.refusal:
            parts.append(self.refusal)
        opening, closing = thinking_markers
        text = ""
        for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                text += escape("\n".join(map(str, group)))
                continue
            for part in group:
                text += opening + escape(part.text) + closing if isinstance(part, Thinking) else placeholder
        return text


class FunctionDefinition(StrictModel):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False  # Every tool is shown in full.


class Tool(StrictModel):
    """A tool in `tools`, or by its name alone in `tool_choice`."""

    type: Literal["function"] = "function"
    function: FunctionDefinition
    defer_loading: bool = False

    def for_the_model(self) -> Json:
        """Without the options that are meant for the server."""
        function = self.function.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        function.get("parameters", {}).pop("x-guidance", None)
        return {"type": self.type, "function": function}


class Conversation(BaseModel):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def images(self) -> list[ImageSource]:
        sources = []
        for number, message in enumerate(self.messages):
            for index, part in enumerate(message.parts):
                if isinstance(part, ImageSource):
                    field = part.field or f"messages[{number}].content[{index}].image_url"
                    if message.role in ("system", "developer"):  # Templates move these, and keep only their text.
                        raise RequestError(f"A {message.role} message cannot hold an image.", field)
                    sources.append(ImageSource(part.url, field))
        return sources

"""The messages of a chat, with their images and tools, as a request gives them."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PlainValidator

from podserve.api.errors import RequestError
from podserve.api.http.json_parser import parse_json
from podserve.api.http.schemas import Json, LenientModel, StrictModel
from podserve.config.limits import MAX_MESSAGES, MAX_TOOLS

DETAILS = None, "auto", "low", "high", "original"  # A model sees each image in its one way.


@dataclass(frozen=True)
class ImageSource:
    url: str
    field: str = ""  # where the request has it


def _parse_part(part: Any) -> str | ImageSource:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url)}:
            return ImageSource(url)
        case {"type": "image_url", "image_url": {"url": str(url), **rest}} if rest.get("detail") in DETAILS:
            return ImageSource(url)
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


def _parts_if_any_image(content: Any) -> list[str | ImageSource]:
    parts = list(map(_parse_part, content)) if isinstance(content, list) else []
    has_image = any(isinstance(part, ImageSource) for part in parts)
    return parts if has_image else []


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
    # All of the content, if it has images.
    parts: Annotated[list[str | ImageSource], PlainValidator(_parts_if_any_image)] = Field(
        default_factory=list, validation_alias=AliasChoices("content"), exclude=True
    )
    refusal: str | None = Field(None, exclude=True)
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[ToolCalls | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None
    function_call: None = None  # The older form of tool_calls would not reach the prompt.

    def text(self, placeholder: str, escape: Callable[[str], str]) -> str:
        """All that it says, with `placeholder` in the place of each image."""
        parts: list[str | ImageSource] = []
        if self.parts and placeholder:
            parts += self.parts
        elif self.content:
            parts.append(self.content)
        if self.refusal:
            parts.append(self.refusal)
        text = ""
        for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                text += escape("\n".join(map(str, group)))
            else:
                text += placeholder * len(list(group))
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

"""The bodies of requests. A parameter that is not here is refused, so none is silently ignored."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    WrapValidator,
)

from ..config.errors import suggest
from ..config.limits import MAX_MESSAGES, MAX_TOOLS
from .bodies import Body, Part, Setting
from .errors import RequestError
from .grammars import StructuredOutputs
from .guards import parse_json
from .params import Alternatives, SamplingParams, SharedParams, TokenCount

Prompt = str | list[int]
DETAILS = None, "auto", "low", "high", "original"  # A model sees each image in its one way.


@dataclass(frozen=True)
class ImageSource:
    url: str
    field: str = ""  # where the request has it


def listed_prompts(prompt: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

    prompts = [prompt] if is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise ValueError("Give a string, a list of token ids, or a list of those")
    return prompts


def _part(part: Any) -> str | ImageSource:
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


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "\n".join(part for part in map(_part, content) if isinstance(part, str))


def _mixed(content: Any) -> list[str | ImageSource]:
    parts = list(map(_part, content)) if isinstance(content, list) else []
    return parts if ImageSource in map(type, parts) else []


def _arguments(arguments: Any) -> Any:
    """Templates expect an object where the API has a string of JSON."""
    try:
        return parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except RequestError:
        return arguments


class Function(Part):
    name: str
    arguments: Annotated[Any, BeforeValidator(_arguments)] = Field({})


class ToolCall(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    # All of the content, if it has images.
    parts: Annotated[list[str | ImageSource], PlainValidator(_mixed)] = Field(
        default_factory=list, validation_alias=AliasChoices("content"), exclude=True
    )
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[
        Annotated[list[ToolCall], Field(fail_fast=True)] | None, BeforeValidator(lambda calls: calls or None)
    ] = None
    tool_call_id: str | None = None
    function_call: None = None  # The older form of tool_calls would not reach the prompt.

    def text(self, placeholder: str) -> str:
        """Its content, with this in the place of each image."""
        runs = itertools.groupby(self.parts or [self.content], lambda part: isinstance(part, str))
        return "".join("\n".join(map(str, run)) if is_text else placeholder * len(list(run)) for is_text, run in runs)


class Definition(Setting):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Setting):
    """In `tools`, or by its name alone in `tool_choice`."""

    type: Literal["function"] = "function"
    function: Definition


def _tool_choice(choice: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(choice)
    except ValidationError:
        raise ValueError('Give auto, none, required or {"type": "function", "function": {"name": "..."}}') from None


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


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Setting):
    """It is enforced whether or not it is `strict`."""

    value: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Setting):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def structure(self) -> StructuredOutputs | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise RequestError("json_schema goes with the type of that name.", "response_format")
        schema = (self.json_schema or JsonSchema()).value
        return None if self.type == "text" else StructuredOutputs(json=schema).blaming("response_format")


class GenerationRequest(Body, SharedParams):
    IGNORED = frozenset({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"})

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False

    def _params(self, **own: Any) -> SamplingParams:
        shared = {name: getattr(self, name) for name in SharedParams.model_fields}
        if structure := self.response_format and self.response_format.structure():
            if self.structured_outputs:
                raise RequestError("Give this or response_format, not both.", "structured_outputs")
            shared["structured_outputs"] = structure
        return SamplingParams(**shared, **own)


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[Any], BeforeValidator(listed_prompts)]
    max_tokens: TokenCount = 16
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda count: None if count is False else count)] = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""

    def params(self) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise RequestError("Only a value equal to n is supported.", "best_of")
        prompt_logprobs = self.logprobs if self.echo else None
        return self._params(max_tokens=self.max_tokens, logprobs=self.logprobs, prompt_logprobs=prompt_logprobs)


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Annotated[Literal["none", "auto", "required"] | Tool, WrapValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True

    def functions(self) -> list[Definition]:
        """Those that the answer may call."""
        functions = {tool.function.name: tool.function for tool in self.tools}
        if len(functions) < len(self.tools):
            raise RequestError("Two functions have the same name.", "tools")
        if isinstance(self.tool_choice, Tool):
            if (name := self.tool_choice.function.name) not in functions:
                raise RequestError(f"There is no {name} among the tools.{suggest(name, functions)}", "tool_choice")
            return [functions[name]]
        if self.tool_choice == "required" and not functions:
            raise RequestError("A call is required, but there are no tools.", "tool_choice")
        return [] if self.tool_choice == "none" else list(functions.values())

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("This needs logprobs to be true.", "top_logprobs")
        return self._params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

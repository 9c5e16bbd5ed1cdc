"""Anthropic's Messages request, and the chat request that means the same."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from podserve.api.errors import RequestError
from podserve.api.http.schemas import Json, LenientModel, RequestBody, StrictModel
from podserve.api.openai.conversation import ImageSource
from podserve.config.limits import MAX_MESSAGES

# Claude Code opens its system prompt with this note for Anthropic's servers. It differs in every request, and so would
# defeat the prefix cache.
BILLING_NOTE = "x-anthropic-billing-header:"

type Blocks[B] = Annotated[
    list[Annotated[B, Field(discriminator="type")]],
    Field(fail_fast=True),
    BeforeValidator(lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content),
]


class Text(LenientModel):
    type: Literal["text"]
    text: str


class InlineImage(LenientModel):
    type: Literal["base64"]
    data: str  # It tells its own format, whatever media_type says.

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class LinkedImage(LenientModel):
    type: Literal["url"]
    url: str


class Image(LenientModel):
    type: Literal["image"]
    source: InlineImage | LinkedImage = Field(discriminator="type")
    field: str = ""  # Set by `_locate`.


class SearchResult(LenientModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: Blocks[Text]

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *(block.text for block in self.content)])


class PlainSource(LenientModel):
    type: Literal["text"]
    data: str


class BlocksSource(LenientModel):
    type: Literal["content"]
    content: Blocks[Text]

    @property
    def data(self) -> str:
        return "\n".join(block.text for block in self.content)


class Document(LenientModel):
    type: Literal["document"]
    source: PlainSource | BlocksSource = Field(discriminator="type")
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ToolReference(LenientModel):
    """A tool that a search has found. The prompt has every tool's definition already."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


class HostedTool(LenientModel):
    """A call or a result of a tool that Anthropic ran, in a history that began there."""

    type: Literal[
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "mcp_tool_use",
        "mcp_tool_result",
    ]
    name: str | None = None
    input: Any = None
    content: Any = None

    @property
    def text(self) -> str:
        return json.dumps(_readable(self.model_dump(exclude_none=True)), ensure_ascii=False)


class RedactedThinkingBlock(LenientModel):
    """Only Anthropic's servers can read it."""

    type: Literal["redacted_thinking"]


class ThinkingBlock(LenientModel):
    type: Literal["thinking"]
    thinking: str


TEXTUAL = Text, SearchResult, Document, ToolReference, HostedTool  # The model sees their `text`.


class ToolUse(LenientModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def to_openai(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class ToolResult(LenientModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Blocks[Text | Image | SearchResult | Document | ToolReference] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def to_openai(self) -> Json:
        mark = "Error: " if self.is_error or self.status == "failed" else ""  # Templates have no such flag.
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": _content(self.content, mark)}


class SystemTurn(LenientModel):
    role: Literal["system"]
    content: Blocks[Text]


class UserTurn(LenientModel):
    role: Literal["user"]
    content: Blocks[Text | Image | SearchResult | Document | ToolResult]


class AssistantTurn(LenientModel):
    role: Literal["assistant"]
    content: Blocks[Text | ThinkingBlock | RedactedThinkingBlock | ToolUse | HostedTool]


class Tool(StrictModel):
    type: Literal["custom"] = "custom"  # The other types are tools that Anthropic defines or runs.
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False  # Every tool is shown in full.
    cache_control: Any = None
    eager_input_streaming: bool = False

    def to_openai(self) -> Json:
        function: Json = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        if self.strict:
            function["strict"] = True
        return {"type": "function", "function": function}


def _without_tool_search(tools: Any) -> Any:
    """Anthropic's search finds deferred tools, and here none is deferred."""

    def searches(tool: Any) -> bool:
        return isinstance(tool, dict) and str(tool.get("type")).startswith("tool_search_tool_")

    return [tool for tool in tools if not searches(tool)] if isinstance(tools, list) else tools


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_openai(self) -> str | Json:
        if (self.type == "tool") != bool(self.name):
            raise RequestError('A name goes with the type "tool".', "tool_choice")
        if self.name:
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(StrictModel):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class Format(StrictModel):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(StrictModel):
    format: Format | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class KeepThinking(StrictModel):
    """The one edit of the context that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[Literal["all"], BeforeValidator(lambda keep: "all" if keep == {"type": "all"} else keep)]


class ContextManagement(StrictModel):
    edits: list[KeepThinking] = Field([], fail_fast=True)


class CountTokensRequest(RequestBody):
    IGNORED = frozenset({"metadata", "cache_control", "service_tier", "speed", "inference_geo"})

    model: str | None = None
    system: Blocks[Text] = Field([])
    messages: list[Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]] = Field(
        min_length=1, max_length=MAX_MESSAGES, fail_fast=True
    )
    tools: Annotated[list[Tool], BeforeValidator(_without_tool_search)] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the beta's name for output_config.format
    context_management: ContextManagement = ContextManagement()

    def to_openai(self) -> Json:
        messages = self._chat_messages()
        prefill = messages.pop() if messages[-1]["role"] == "assistant" else {}
        continues = bool(prefill.get("content"))
        if prefill.get("tool_calls") or (prefill.get("reasoning_content") and not continues):
            raise RequestError("A last message from the assistant is continued, so it must end with text.", "messages")
        if continues:
            messages.append(prefill)
        tools = [] if self.tool_choice.type == "none" else self.tools
        return {
            "model": self.model,
            "messages": messages,
            "continue_final_message": continues,
            "tools": [tool.to_openai() for tool in tools],
            "tool_choice": self.tool_choice.to_openai(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": self._response_format(),
            "chat_template_kwargs": self._template_kwargs(),
        }

    def _chat_messages(self) -> list[Json]:
        system = _joined([block for block in self.system if not block.text.startswith(BILLING_NOTE)])
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for number, turn in enumerate(self.messages):  # Errors name an image by its place here, not in the chat.
            _locate(turn.content, f"messages[{number}]")
        for role, turns in itertools.groupby(self.messages, lambda turn: turn.role):  # A run of one role is one turn.
            messages += _messages(role, [block for turn in turns for block in turn.content])
        return messages

    def _response_format(self) -> Json | None:
        output_format = self.output_config.format or self.output_format
        if not output_format:
            return None
        return {"type": "json_schema", "json_schema": {"schema": output_format.value}}

    def _template_kwargs(self) -> Json:
        """Templates know three levels of effort."""
        kwargs: Json = {"enable_thinking": self.thinking.type != "disabled"}
        if effort := self.output_config.effort:
            kwargs["reasoning_effort"] = effort if effort in ("low", "medium") else "high"
        return kwargs


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=1)
    stream: bool = False
    stop_sequences: list[str] = Field([], fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    def to_openai(self) -> Json:
        same = self.model_dump(include={"max_tokens", "stream", "temperature", "top_p", "top_k"})
        return super().to_openai() | same | {"stop": self.stop_sequences}


def _joined(blocks: Sequence[LenientModel]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, TEXTUAL))


def _readable(value: Any) -> Any:
    """Without what is encrypted for Anthropic's servers, or is a file in base64."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return None
    return {key: _readable(item) for key, item in value.items() if not key.startswith("encrypted_")}


def _locate(blocks: Sequence[LenientModel], holder: str) -> None:
    for index, block in enumerate(blocks):
        if isinstance(block, Image):
            block.field = f"{holder}.content[{index}].source"
        elif isinstance(block, ToolResult):
            _locate(block.content, f"{holder}.content[{index}]")


def _content(blocks: Sequence[LenientModel], prefix: str = "") -> str | list[Json | ImageSource]:
    if not any(isinstance(block, Image) for block in blocks):
        return prefix + _joined(blocks)
    parts: list[Json | ImageSource] = [{"type": "text", "text": prefix}] if prefix else []
    for block in blocks:
        if isinstance(block, TEXTUAL):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, Image):
            parts.append(ImageSource(block.source.url, block.field))
    return parts


def _messages(role: str, blocks: Sequence[LenientModel]) -> Iterator[Json]:
    results = [block.to_openai() for block in blocks if isinstance(block, ToolResult)]
    yield from results
    if not results or len(results) < len(blocks):
        thoughts = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        calls = [block.to_openai() for block in blocks if isinstance(block, ToolUse)]
        yield {"role": role, "content": _content(blocks), "reasoning_content": thoughts or None, "tool_calls": calls}

"""The bodies of requests. A parameter that is not here is refused, so none is silently ignored."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from podserve.api.errors import RequestError
from podserve.api.http.schemas import LenientModel, RequestBody, StrictModel
from podserve.api.openai.conversation import Conversation, FunctionDefinition, Tool
from podserve.api.sampling_params import Priority, SamplingParams, SharedParams, TokenCount, TopLogprobs
from podserve.api.structured_output.params import StructuredOutputs
from podserve.config.errors import suggest

Prompt = str | Sequence[int]


def listed_prompts(prompt: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        if isinstance(item, list):
            return set(map(type, item)) <= {int}  # Unlike isinstance, this refuses booleans.
        return isinstance(item, str)

    prompts = [prompt] if is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise ValueError("Give a string, a list of token ids, or a list of those")
    return prompts


def _tool_choice(choice: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(choice)
    except ValidationError:
        raise ValueError('Give auto, none, required or {"type": "function", "function": {"name": "..."}}') from None


class StreamOptions(LenientModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(StrictModel):
    """It is enforced whether or not it is `strict`."""

    value: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def structure(self) -> StructuredOutputs | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise RequestError("json_schema goes with the type of that name.", "response_format")
        if self.type == "text":
            return None
        schema = (self.json_schema or JsonSchema()).value
        return StructuredOutputs(json=schema).for_param("response_format")


class GenerationRequest(RequestBody, SharedParams):
    IGNORED = frozenset({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"})

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    priority: Priority = 0

    def _params(self, **own: Any) -> SamplingParams:
        shared = {name: getattr(self, name) for name in SharedParams.model_fields}
        structure = self.response_format.structure() if self.response_format else None
        if structure:
            if self.structured_outputs:
                raise RequestError("Give this or response_format, not both.", "structured_outputs")
            shared["structured_outputs"] = structure
        return SamplingParams(**shared, **own)


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[Any], BeforeValidator(listed_prompts)]
    max_tokens: TokenCount = 16
    max_completion_tokens: TokenCount | None = None
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda count: None if count is False else count)] = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""

    def params(self) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise RequestError("Only a value equal to n is supported.", "best_of")
        prompt_logprobs = self.logprobs if self.echo else None
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._params(max_tokens=max_tokens, logprobs=self.logprobs, prompt_logprobs=prompt_logprobs)


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Annotated[Literal["none", "auto", "required"] | Tool, WrapValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def functions(self) -> list[FunctionDefinition]:
        """Those that the output may call."""
        functions = {tool.function.name: tool.function for tool in self.tools}
        if len(functions) < len(self.tools):
            raise RequestError("Two functions have the same name.", "tools")
        if isinstance(self.tool_choice, Tool):
            name = self.tool_choice.function.name
            if name not in functions:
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

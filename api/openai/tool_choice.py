"""From a chat request's tools and format to what its outputs may hold, and the grammar that keeps them to that."""

import dataclasses

from podserve.api.errors import RequestError
from podserve.api.openai.conversation import FunctionDefinition
from podserve.api.openai.protocol import ChatRequest
from podserve.api.parsers.lark_builder import ANYTHING, LarkBuilder
from podserve.api.parsers.output_parser import ParserConfig
from podserve.api.parsers.tool_format import CallRules, ToolSchema
from podserve.api.structured_output.params import StructuredOutputs
from podserve.api.tokenizer.chat_template import Tokenizer

ANY_OBJECT = {"type": "object"}
NO_ARGUMENTS = {"additionalProperties": False}


def check_tools(tokenizer: Tokenizer, request: ChatRequest, is_structured: bool) -> None:
    if request.continue_final_message and (is_structured or request.forces_call):
        raise RequestError("An output that has a format or must be a call cannot be begun for the model.", "messages")
    if request.tools and not tokenizer.tool_format:
        raise RequestError(
            "This model's format for calls is not known. Leave tools out, or serve it with --tool-call-parser.", "tools"
        )
    if request.tools and not tokenizer.shows_tools:
        raise RequestError(
            "This model's chat template ignores tools. Serve it with a --chat-template that shows them.", "tools"
        )


def parser_config(tokenizer: Tokenizer, request: ChatRequest, prompt: str, is_structured: bool) -> ParserConfig:
    reasoning_format, is_reasoning_open = tokenizer.reasoning_after(request, prompt)
    tools = {function.name: function.parameters or {} for function in request.functions()}
    tool_format = tokenizer.tool_format if tools else None
    earlier_calls = sum(len(message.tool_calls or ()) for message in request.messages)
    return ParserConfig(reasoning_format, is_reasoning_open, tool_format, tools, is_structured, earlier_calls)


def output_grammar(
    tokenizer: Tokenizer, request: ChatRequest, config: ParserConfig, structure: StructuredOutputs | None
) -> StructuredOutputs | None:
    """The grammar of a whole output: free reasoning, then calls or content. The content must follow `structure`.

    A grammar keeps steps from overlapping, so there is one only if the request asks for a guarantee.
    """
    is_forced = request.forces_call
    is_parallel = request.parallel_tool_calls and isinstance(request.tool_choice, str)
    tools = [_tool_schema(function, is_forced) for function in request.functions()]
    is_strict = any(tool.is_strict for tool in tools)

    guards_calls = False
    if config.tool_format:
        limits_calls = config.tool_format.has_parallel_calls and not is_parallel
        guards_calls = bool(structure) or is_forced or is_strict or limits_calls
    if not guards_calls and not (structure and config.reasoning_format):
        return structure

    content_lark = structure.lark() if structure and not is_forced else None
    param = structure.param if structure and not (is_forced or is_strict) else "tools"

    def grammar_for(tools: list[ToolSchema]) -> StructuredOutputs:
        lark = LarkBuilder(tokenizer.added_tokens)
        start = _start_rule(lark, config, tools, content_lark, is_forced, is_parallel)
        return StructuredOutputs(grammar=lark.grammar(start)).for_param(param)

    grammar = grammar_for(tools)
    if structure and content_lark and is_strict:  # Either may be at fault.
        return grammar.with_part(structure)
    if is_forced and not all(tool.is_strict for tool in tools):  # A schema that is not strict may even be invalid.
        relaxed = [tool if tool.is_strict else dataclasses.replace(tool, schema=ANY_OBJECT) for tool in tools]
        return grammar.with_fallback(grammar_for(relaxed))
    return grammar


def _tool_schema(function: FunctionDefinition, is_forced: bool) -> ToolSchema:
    if not (is_forced or function.strict):
        return ToolSchema(function.name, ANY_OBJECT, is_strict=False)
    return ToolSchema(function.name, (function.parameters or NO_ARGUMENTS) | ANY_OBJECT, bool(function.strict))


def _start_rule(
    lark: LarkBuilder,
    config: ParserConfig,
    tools: list[ToolSchema],
    content_lark: str | None,
    is_forced: bool,
    is_parallel: bool,
) -> str:
    tool_format, reasoning_format = config.tool_format, config.reasoning_format
    content_header = lark.literal(reasoning_format.content_header) if reasoning_format else ""

    content = text_before_calls = ""
    if content_lark:
        content = f"{content_header} {lark.subgrammar(content_lark)}"
    elif not is_forced and content_header:
        content = f"{content_header} {ANYTHING}"
    elif not is_forced and tool_format:
        content = text_before_calls = tool_format.content_grammar(lark, config.tools)

    branches = []
    if tool_format:
        rules = CallRules(tools, is_parallel, text_before_calls, needs_opener=config.is_structured)
        branches.append(tool_format.calls_grammar(lark, rules))
    if content:
        branches.append(content)
    after_reasoning = f"({' | '.join(branches)})"
    if not reasoning_format:
        return after_reasoning
    return f"{reasoning_format.grammar(lark, config.is_reasoning_open)} {after_reasoning}"

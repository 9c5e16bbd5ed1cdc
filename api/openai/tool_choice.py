"""From a chat request to its prompt, what its answers may hold, and the grammar that keeps them to that."""

from podserve.api.errors import RequestError
from podserve.api.openai.conversation import Conversation, Definition
from podserve.api.openai.protocol import ChatRequest
from podserve.api.parsers.formats import CHANNELS, Thinking
from podserve.api.parsers.lark_builder import Lark
from podserve.api.parsers.output_parser import ParserConfig
from podserve.api.structured_output.manager import StructuredOutputs
from podserve.api.tokenizer.chat_template import Tokenizer


def check_tools(tokenizer: Tokenizer, request: ChatRequest, structured: bool) -> None:
    if request.continue_final_message and (structured or request.tool_choice not in ("auto", "none")):
        raise RequestError("An answer that has a format or must be a call cannot be begun for the model.", "messages")
    if request.tools and not tokenizer.calls:
        raise RequestError(
            "This model's format for calls is not known. Leave tools out, or serve it with --tool-call-parser.", "tools"
        )
    if request.tools and not tokenizer.shows_tools:
        raise RequestError(
            "This model's chat template ignores tools. Serve it with a --chat-template that shows them.", "tools"
        )


def expect(tokenizer: Tokenizer, request: ChatRequest, prompt: str, structured: bool) -> ParserConfig:
    thinking, already = find_reasoning(tokenizer.thinking, request, prompt)
    names = {function.name for function in request.functions()}
    return ParserConfig(thinking, already, tokenizer.calls if names else None, names, structured)


def find_reasoning(thinking: Thinking | None, request: Conversation, prompt: str) -> tuple[Thinking | None, bool]:
    """The reasoning that an answer may begin with, and whether the prompt has opened it."""
    if not thinking:
        return None, False
    if request.continue_final_message:
        begun = request.messages[-1].content
        inside = thinking is not CHANNELS and thinking.opening in begun and thinking.closing not in begun
        return thinking if inside else None, inside
    if thinking is not CHANNELS and prompt.rstrip().endswith(thinking.closing):
        return None, False
    return thinking, prompt.rstrip().endswith(thinking.opening)


def constrain(
    tokenizer: Tokenizer, request: ChatRequest, expected: ParserConfig, structure: StructuredOutputs | None
) -> StructuredOutputs | None:
    """A grammar keeps steps from overlapping, so there is one only if the request asks for a guarantee."""
    functions, forced, calls = request.functions(), request.tool_choice not in ("auto", "none"), expected.calls
    parallel = request.parallel_tool_calls and isinstance(request.tool_choice, str)
    strict = any(function.strict for function in functions)
    guarded = calls and (structure or forced or strict or (calls.later and not parallel))
    if not guarded and not (structure and expected.thinking):
        return structure
    content = structure.lark() if structure and not forced else None
    field = structure.blamed if structure and not (forced or strict) else "tools"

    def whole(functions: list[Definition]) -> StructuredOutputs:
        lark, answers = Lark(tokenizer.added_tokens), []
        if calls:
            answers.append(lark.calls(expected, functions, forced, parallel))
        if content:
            answers.append(lark.structured(expected.thinking, content))
        elif calls and not forced:
            answers.append(lark.free(expected, calls))
        return StructuredOutputs(grammar=lark.whole(expected, answers)).blaming(field)

    if structure and content and strict:  # Either may be at fault.
        return whole(functions).containing(structure)
    if not forced or all(function.strict for function in functions):
        return whole(functions)
    return whole(functions).falling_back_on(whole([_unless_strict(function) for function in functions]))


def _unless_strict(function: Definition) -> Definition:
    """With any object for arguments, since a schema that is not strict may even be invalid."""
    return function if function.strict else function.model_copy(update={"parameters": {"type": "object"}})

"""GPT-OSS. It writes a row of messages, each under a header that names a channel and perhaps a function."""

from collections.abc import Callable, Container

import regex

from podserve.api.http.schemas import Json
from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat, copy_json_object
from podserve.api.parsers.lark_builder import LarkBuilder
from podserve.api.parsers.patterns import TOOL_NAME
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import ToolFormat
from podserve.api.tokenizer.history import PREAMBLE_KEY, as_text, join_paragraphs

HEADER = r"(?:<\|start\|>\w{0,16})?((?: to=|<\|channel\|>).{0,256}?)<\|message\|>"
HEADER_START = r"(?:<\|start\|>\w{0,16})?(?:<\|channel\|>\w{0,16})?"
END = "<|end|>"


class HarmonyTools(JsonToolFormat):
    """Calls are messages too, so `HarmonyReasoning` parses them, unless the model continues a client's message."""

    template_signs = ("<|channel|>",)
    syntax = CallSyntax(first="<|channel|>commentary to=functions.", middle=" <|constrain|>json<|message|>")
    end_markers = ("<|call|>",)  # The model then waits for the result, and not every checkpoint says so.
    reasoning_parser = "openai_gptoss"
    preamble_anchor = "<|start|>"

    def adapt_tool(self, function: Json) -> None:
        """The template adds the default of an `enum` or a `oneOf` to a string."""
        properties = function.get("parameters", {}).get("properties")
        if not isinstance(properties, dict):
            return
        for schema in properties.values():
            if isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf")) and "default" in schema:
                schema["default"] = as_text(schema["default"])

    def preamble(self, content: str, is_in_last_turn: bool) -> str:
        if is_in_last_turn:  # There the template shows it, as reasoning.
            return ""
        return f"<|start|>assistant<|channel|>commentary<|message|>{content}{END}"


class HarmonyReasoning(ReasoningFormat):
    signs = ("<|channel|>",)
    opening = "<|channel|>analysis<|message|>"
    closing = f"{END}<|start|>assistant"
    content_header = "<|channel|>final<|message|>"

    def is_closed_by(self, prompt: str) -> bool:
        return False  # Every prompt ends as reasoning does.

    def is_open_in(self, content: str) -> bool:
        return False  # A message's content never holds its reasoning.

    def restore_markers(self, content: str, escape: Callable[[str], str], is_open: bool, is_continued: bool) -> str:
        return content

    def parse(self, state: ParserState, is_open: bool, tool_format: ToolFormat | None) -> Step[bool]:
        """All of the output, since any message may be reasoning."""
        while header := (yield from state.take(HEADER)):
            function = _recipient(header[1], state.tools)
            sink = state.add_reasoning if "<|channel|>analysis" in header[1] else state.add_content
            if function and tool_format:
                sink = state.add_arguments
                state.begin_call(function)
                state.last_call_is_whole = yield from copy_json_object(state, sink, [END])
            elif "to=" in header[1]:  # The request offered no such tool.
                sink(header[0])
            yield from state.copy_until(regex.escape(END), sink)
        # A header that is cut off says nothing, unless it names a function.
        if not (yield from state.take_last(HEADER_START)):
            yield from state.copy_rest(state.add_content)
        return True

    def _rest_grammar(self, lark: LarkBuilder) -> str:
        return lark.text_through(self.closing)

    def adapt_message(self, message: Json) -> None:
        message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message:  # Beside a call, the template takes one text only.
            message["thinking"] = join_paragraphs(message["thinking"], message["content"])
            message[PREAMBLE_KEY], message["content"] = message["content"], ""


def _recipient(header: str, tool_names: Container[str]) -> str | None:
    """The model may leave `functions.` out. Then only the name tells a function from a tool of its own."""
    for name in regex.findall(rf"to=({TOOL_NAME})", header):
        if name.startswith("functions.") and name != "functions.":
            return name.removeprefix("functions.")
        if name in tool_names:
            return name
    return None

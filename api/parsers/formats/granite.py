"""Granite 3."""

from podserve.api.parsers.formats.deepseek import ThinkTagReasoning
from podserve.api.parsers.formats.hermes import TAGGED_LIST, TAGGED_OBJECT
from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat
from podserve.api.parsers.patterns import loosely
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import ToolFormat

THOUGHT_HEADING, RESPONSE_HEADING = "Here is my thought process:", "Here is my response:"


class GraniteTools(JsonToolFormat):
    template_signs = ("<|tool_call|>",)
    syntax = CallSyntax(first="<|tool_call|>[", later=", ", last="]")
    variants = TAGGED_LIST, TAGGED_OBJECT  # Granite 3.1 spells <tool_call>, though its template asks for the token.
    is_opener_optional = True


class GraniteReasoning(ThinkTagReasoning):
    """After its reasoning, Granite 3.3 puts content between tags too. Granite 3.2 has two headings, and no tags."""

    signs = "<response></response>", THOUGHT_HEADING

    def __init__(self, template: str) -> None:
        if THOUGHT_HEADING in template:
            self.opening, self.closing = THOUGHT_HEADING, RESPONSE_HEADING

    @property
    def markers(self) -> list[str]:
        return [*super().markers, "<response>", "</response>"]

    def parse(self, state: ParserState, is_open: bool, tool_format: ToolFormat | None) -> Step[bool]:
        has_reasoning = yield from super().parse(state, is_open, tool_format)
        if has_reasoning and (yield from state.take(loosely("<response>"))):
            yield from state.copy_until(loosely("</response>"), state.add_content)
        return has_reasoning

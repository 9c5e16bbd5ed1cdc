"""The XML of Qwen3-Coder, Qwen3.5 and later and Nemotron 3, and Seed-OSS's variant of it."""

from collections.abc import Container, Sequence

from podserve.api.parsers.json_tool_format import CallSyntax
from podserve.api.parsers.literals import SCALARS
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.xml_tool_format import ArgumentTags, XmlToolFormat

FUNCTION = "<function="


def _syntax(tag: str) -> CallSyntax:
    first = f"<{tag}>\n{FUNCTION}"
    return CallSyntax(first=first, later="\n" + first, middle=">\n", tail=f"</function>\n</{tag}>")


class QwenXmlTools(XmlToolFormat):
    template_signs: Sequence[str] = ("<parameter=",)
    syntax = _syntax("tool_call")
    tags = ArgumentTags("<parameter=", ">\n", "\n</parameter>\n")
    scalars = SCALARS  # Most of these templates write True and None.

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        super().__init__(template, vocabulary)
        self.openers = [*self.openers, FUNCTION]

    def parse_calls(self, state: ParserState) -> Step[bool]:
        if (yield from super().parse_calls(state)):
            return True
        # After text, Qwen3-Coder often leaves the outer tag out.
        return (yield from self._parse_run(state, FUNCTION, known_tools_only=True))


class SeedTools(QwenXmlTools):
    template_signs = ("<seed:tool_call>",)
    syntax = _syntax("seed:tool_call")
    tags = ArgumentTags("<parameter=", ">", "</parameter>\n")


class SeedReasoning(ReasoningFormat):
    signs = ("<seed:think>",)
    opening = "<seed:think>"
    closing = "</seed:think>"

"""Calls in Python's syntax, such as `get(city='Oslo', days=2)`: in a list, or in OLMo 3's tags."""

import json
from collections.abc import Container

from podserve.api.http.schemas import Json
from podserve.api.parsers.json_tool_format import CallSyntax
from podserve.api.parsers.literals import BARE_KEY
from podserve.api.parsers.patterns import GAP
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import ToolSchema
from podserve.api.parsers.typed_tool_format import TypedToolFormat
from podserve.api.parsers.value_grammar import ValueGrammar

LITERAL_START = r"""['"\[({0-9-]|True|False|None|true|false|null"""


class PythonCalls(TypedToolFormat):
    def _parse_arguments(self, state: ParserState, name: str) -> Step[bool]:
        return self._parse_bracketed(state, name)

    def _arguments_grammar(self, values: ValueGrammar, tool: ToolSchema) -> str:
        return values.bare_arguments("=") + ' ")"'

    def _write_arguments(self, arguments: Json) -> str:
        return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items()) + ")"


class PythonList(PythonCalls):
    """A part of Llama's formats. No marker tells it from code, so it must name a tool and begin with a literal."""

    syntax = CallSyntax(first="[", later=", ", middle="(", last="]")
    arguments_start = rf"{GAP}(?:\)|{BARE_KEY}{GAP}={GAP}(?:{LITERAL_START}))"

    def parse_calls(self, state: ParserState) -> Step[bool]:
        if not (yield from self._parse_run(state, self.syntax.first, known_tools_only=True)):
            return False
        if (yield from state.take(rf"{GAP},{GAP}\]")):
            yield from state.take_last(GAP)
        return True


class Olmo3Tools(PythonCalls):
    template_signs = ("<function_calls>",)
    syntax = CallSyntax(first="<function_calls>", later="\n", middle="(", last="</function_calls>")

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        super().__init__(template, vocabulary)
        self.result_role = "environment" if "environment" in template else "user"

    def list_tools(self, system: Json, tools: list[Json]) -> None:
        """The Think models' template reads them from the system message, and says nothing of how to call them."""
        usage = (
            "You can call the functions that are listed in <functions></functions>. Write the calls as Python, "
            "one on each line, in <function_calls></function_calls>."
        )
        system["content"] = f"{system['content']} {usage}".lstrip()
        system["functions"] = json.dumps(tools, ensure_ascii=False)

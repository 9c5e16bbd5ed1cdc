"""Phi-4-mini."""

import json
from collections.abc import Container

from podserve.api.http.schemas import Json
from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat

TOKEN_LIST = CallSyntax(first="<|tool_call|>[", later=", ", last="]<|/tool_call|>")
FUNCTOOLS_LIST = CallSyntax(first="functools[", later=", ", last="]")  # what vLLM's template asks for


class Phi4MiniTools(JsonToolFormat):
    template_signs = "<|/tool|>", FUNCTOOLS_LIST.first
    is_opener_optional = True

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        asks_for_functools = FUNCTOOLS_LIST.first in template
        self.syntax = FUNCTOOLS_LIST if asks_for_functools else TOKEN_LIST
        self.variants = (TOKEN_LIST if asks_for_functools else FUNCTOOLS_LIST,)
        super().__init__(template, vocabulary)

    def list_tools(self, system: Json, tools: list[Json]) -> None:
        """The template reads them from the system message."""
        system["content"] = system["content"] or "You are an assistant that can call tools."
        system["tools"] = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)

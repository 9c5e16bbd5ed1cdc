"""Hermes, Qwen2.5, Qwen3 and Granite 4."""

from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat

TAGGED_OBJECT = CallSyntax(first="<tool_call>\n", later="\n<tool_call>\n", tail="\n</tool_call>")
TAGGED_LIST = CallSyntax(first="<tool_call>[", later=", ", last="]</tool_call>")


class HermesTools(JsonToolFormat):
    template_signs = ("<tool_call>",)
    syntax = TAGGED_OBJECT
    variants = (TAGGED_LIST,)

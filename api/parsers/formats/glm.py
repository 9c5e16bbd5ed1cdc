"""GLM-4.5 and later."""

from collections.abc import Container

from podserve.api.parsers.formats.deepseek import ThinkTagReasoning
from podserve.api.parsers.json_tool_format import CallSyntax
from podserve.api.parsers.lark_builder import LarkBuilder
from podserve.api.parsers.xml_tool_format import ArgumentTags, XmlToolFormat


class GlmTools(XmlToolFormat):
    template_signs = ("<arg_key>",)
    end_markers = ("<|observation|>",)

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        gap = "" if "</arg_key><arg_value>" in template else "\n"  # GLM-4.7 dropped the line breaks.
        self.syntax = CallSyntax(first="<tool_call>", later=gap + "<tool_call>", middle=gap, tail="</tool_call>")
        self.tags = ArgumentTags("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>" + gap)
        super().__init__(template, vocabulary)


class GlmReasoning(ThinkTagReasoning):
    signs = ("<arg_key>",)

    def grammar(self, lark: LarkBuilder, is_open: bool) -> str:
        """GLM-4.5 and 4.6 begin with a line break, which their prompts leave to them."""
        reasoning = super().grammar(lark, is_open)
        return reasoning if is_open else f'"\\n"? {reasoning}'

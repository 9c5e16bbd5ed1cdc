"""Kimi K2 to K2.7. A call is headed by its id, `functions.name:number`, which counts the calls of the conversation."""

import dataclasses
from collections.abc import Container

from podserve.api.http.schemas import Json
from podserve.api.parsers.formats.kimi_typescript import declare_tools, in_declared_order
from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat
from podserve.api.parsers.lark_builder import LarkBuilder
from podserve.api.parsers.tool_format import CallRules

SECTION_BEGIN = "<|tool_calls_section_begin|>"
CALL_BEGIN = "<|tool_call_begin|>"
NAMESPACE = "functions."
NUMBER = "[0-9]{1,9}"
TYPESCRIPT_VARIABLE = "tools_ts_str"
# llama.cpp's copies of K2's templates queue the ids in a list, which transformers' sandbox lets no template change.
WITHOUT_QUEUE = {
    "tool_response_queue.ids.append(formatted_id)": "none",
    "'functions.' + message.get('name', 'unknown') + ':' + (tool_call_counter.value | string)": "message.tool_call_id",
}


class KimiTools(JsonToolFormat):
    template_signs = SECTION_BEGIN, "<|im_system|>tool_declare"
    syntax = CallSyntax(
        first=SECTION_BEGIN + CALL_BEGIN + NAMESPACE,
        later=CALL_BEGIN + NAMESPACE,
        after_name=f":{NUMBER}",
        middle="<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        last="<|tool_calls_section_end|>",
    )
    variants = (dataclasses.replace(syntax, first=SECTION_BEGIN + CALL_BEGIN, later=CALL_BEGIN),)

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        super().__init__(template, vocabulary)
        self._reads_typescript = TYPESCRIPT_VARIABLE in template

    def new_call_id(self, name: str, number: int) -> str:
        return f"{NAMESPACE}{name}:{number}"

    def adapt_call_id(self, call_id: str, name: str, number: int) -> str:
        """The model imitates the ids in its prompt, and after one of another form its calls name no function."""
        return self.new_call_id(name, number)

    def adapt_template(self, template: str) -> str:
        for expression, replacement in WITHOUT_QUEUE.items():
            template = template.replace(expression, replacement)
        return template

    def template_variables(self, tools: list[Json]) -> Json:
        """From K2.5 on, the checkpoint's own code, which is never run here, would set this."""
        return {TYPESCRIPT_VARIABLE: declare_tools(tools)} if self._reads_typescript else {}

    def calls_grammar(self, lark: LarkBuilder, rules: CallRules) -> str:
        """JSON's grammar keeps the schema's order, and the model follows the one that it was shown."""
        if self._reads_typescript:
            tools = [dataclasses.replace(tool, schema=in_declared_order(tool.schema)) for tool in rules.tools]
            rules = dataclasses.replace(rules, tools=tools)
        return super().calls_grammar(lark, rules)

    def _head_grammar(self, lark: LarkBuilder, text_before: str, lead: str, name: str) -> str:
        return f"{lark.text_then(text_before, f'{lead}{name}:')} /{NUMBER}/ {lark.literal(self.syntax.middle)}"

    def _write_head(self, name: str, number: int) -> str:
        return f"{name}:{number}{self.syntax.middle}"

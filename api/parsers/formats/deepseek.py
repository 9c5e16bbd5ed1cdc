"""DeepSeek-V3, V3.1 and R1."""

import json
from collections.abc import Sequence

from podserve.api.http.schemas import Json
from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat
from podserve.api.parsers.reasoning_format import ReasoningFormat

CALLS_BEGIN = "<\uff5ctool▁calls▁begin\uff5c>"
CALL_BEGIN = "<\uff5ctool▁call▁begin\uff5c>"
SEPARATOR = "<\uff5ctool▁sep\uff5c>"
CALL_END = "<\uff5ctool▁call▁end\uff5c>"
CALLS_END = "<\uff5ctool▁calls▁end\uff5c>"


class DeepSeekTools(JsonToolFormat):
    def list_tools(self, system: Json, tools: list[Json]) -> None:
        """The published templates ignore tools. This is the layout of V3.1's model card."""
        sections = ["## Tools\nThese tools are available to you:"]
        for tool in tools:
            function = tool["function"]
            parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
            description = function.get("description", "")
            sections.append(f"### {function['name']}\nDescription: {description}\n\nParameters: {parameters}")
        example = self.write_calls([("tool_name", {"argument": "value"}), ("other_tool_name", {})])
        sections.append(f"To call one tool or several, write exactly this form:\n{example}")
        sections.append("Use only the names above, and give arguments as JSON that follows the tool's parameters.")
        system["content"] = "\n\n".join(filter(None, [system["content"], *sections]))


class DeepSeekV3Tools(DeepSeekTools):
    template_signs = (f"['type'] + '{SEPARATOR}",)
    syntax = CallSyntax(
        first=f"{CALLS_BEGIN}{CALL_BEGIN}function{SEPARATOR}",
        later=f"\n{CALL_BEGIN}function{SEPARATOR}",
        middle="\n```json\n",
        tail=f"\n```{CALL_END}",
        last=CALLS_END,
    )


class DeepSeekV31Tools(DeepSeekTools):
    template_signs = (SEPARATOR,)
    syntax = CallSyntax(
        first=CALLS_BEGIN + CALL_BEGIN, later=CALL_BEGIN, middle=SEPARATOR, tail=CALL_END, last=CALLS_END
    )


class ThinkTagReasoning(ReasoningFormat):
    """R1's format, which Qwen3 and most others share."""

    # Phi-4-mini-reasoning spells the tags, and only its template's system prompt tells it from Phi-4-mini.
    signs: Sequence[str] = "<think>", "</think>", "Phi, an AI math expert"
    opening = "<think>"
    closing = "</think>"

"""DeepSeek-V3, V3.1 and R1."""

from collections.abc import Sequence

from podserve.api.parsers.json_tool_format import CallSyntax, JsonToolFormat
from podserve.api.parsers.reasoning_format import ReasoningFormat

CALLS_BEGIN = "<\uff5ctool▁calls▁begin\uff5c>"
CALL_BEGIN = "<\uff5ctool▁call▁begin\uff5c>"
SEPARATOR = "<\uff5ctool▁sep\uff5c>"
CALL_END = "<\uff5ctool▁call▁end\uff5c>"
CALLS_END = "<\uff5ctool▁calls▁end\uff5c>"


class DeepSeekV3Tools(JsonToolFormat):
    template_signs = (f"['type'] + '{SEPARATOR}",)
    syntax = CallSyntax(
        first=f"{CALLS_BEGIN}{CALL_BEGIN}function{SEPARATOR}",
        later=f"\n{CALL_BEGIN}function{SEPARATOR}",
        middle="\n```json\n",
        tail=f"\n```{CALL_END}",
        last=CALLS_END,
    )


class DeepSeekV31Tools(JsonToolFormat):
    template_signs = (SEPARATOR,)
    syntax = CallSyntax(
        first=CALLS_BEGIN + CALL_BEGIN, later=CALL_BEGIN, middle=SEPARATOR, tail=CALL_END, last=CALLS_END
    )


class ThinkTagReasoning(ReasoningFormat):
    """R1's format, which Qwen3 and most others share."""

    signs: Sequence[str] = "<think>", "</think>"
    opening = "<think>"
    closing = "</think>"

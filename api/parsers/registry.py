"""Every format, under the name that vLLM gives its parser. Detection takes the first that a model shows."""

from collections.abc import Container

from podserve.api.parsers.formats import deepseek, granite, harmony, hermes, llama, mistral
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.tool_format import ToolFormat
from podserve.config.errors import SetupError, suggest

TOOL_FORMATS: dict[str, type[ToolFormat]] = {
    "openai": harmony.HarmonyTools,
    "granite": granite.GraniteTools,
    "hermes": hermes.HermesTools,
    "llama4_json": llama.Llama4Tools,
    "llama4_pythonic": llama.Llama4Tools,
    "llama3_json": llama.Llama3Tools,
    "pythonic": llama.PythonicTools,
    "mistral": mistral.MistralTools,
    "deepseek_v3": deepseek.DeepSeekV3Tools,
    "deepseek_v31": deepseek.DeepSeekV31Tools,
}
REASONING_FORMATS: dict[str, type[ReasoningFormat]] = {
    "openai_gptoss": harmony.HarmonyReasoning,
    "mistral": mistral.MistralReasoning,
    "granite": granite.GraniteReasoning,
    "deepseek_r1": deepseek.ThinkTagReasoning,
}


def check_tool_call_parser(name: str) -> None:
    if name != "auto" and name not in TOOL_FORMATS:
        names = ", ".join(["auto", *sorted(TOOL_FORMATS)])
        raise SetupError(
            f"--tool-call-parser {name} is not supported.{suggest(name, TOOL_FORMATS)} Use one of {names}."
        )


def find_tool_format(template: str, vocabulary: Container[str], name: str = "auto") -> ToolFormat | None:
    check_tool_call_parser(name)
    if name != "auto":
        return TOOL_FORMATS[name](template, vocabulary)
    for tool_format in TOOL_FORMATS.values():
        if tool_format.detect(template):
            return tool_format(template, vocabulary)
    return None


def find_reasoning_format(
    template: str, vocabulary: Container[str] = (), tool_format: ToolFormat | None = None
) -> ReasoningFormat | None:
    if tool_format and tool_format.reasoning_parser:
        return REASONING_FORMATS[tool_format.reasoning_parser]()
    for source in (template, vocabulary):
        for reasoning_format in REASONING_FORMATS.values():
            if reasoning_format.detect(source):
                return reasoning_format()
    return None

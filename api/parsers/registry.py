"""Every format, under the name that vLLM gives its parser. Detection takes the first that a model shows."""

from collections.abc import Container

from podserve.api.parsers.formats import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    llama,
    minimax,
    mistral,
    phi,
    pythonic,
    qwen,
)
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.tool_format import ToolFormat
from podserve.config.errors import SetupError, suggest

TOOL_FORMATS: dict[str, type[ToolFormat]] = {
    "openai": harmony.HarmonyTools,
    "granite": granite.GraniteTools,
    # The next three come before Hermes, whose markers some of them put around XML.
    "seed_oss": qwen.SeedTools,
    **dict.fromkeys(["qwen3_coder", "qwen3_xml"], qwen.QwenXmlTools),
    **dict.fromkeys(["glm45", "glm47"], glm.GlmTools),
    **dict.fromkeys(["hermes", "granite4"], hermes.HermesTools),
    "gemma4": gemma.Gemma4Tools,
    "kimi_k2": kimi.KimiTools,
    "minimax_m2": minimax.MiniMaxTools,
    "olmo3": pythonic.Olmo3Tools,
    "phi4_mini_json": phi.Phi4MiniTools,
    **dict.fromkeys(["pythonic", "llama4_pythonic"], llama.PythonicTools),
    "llama4_json": llama.Llama4Tools,
    "llama3_json": llama.Llama3Tools,
    "mistral": mistral.MistralTools,
    "deepseek_v3": deepseek.DeepSeekV3Tools,
    "deepseek_v31": deepseek.DeepSeekV31Tools,
}
THINK_TAG_NAMES = "deepseek_r1", "deepseek_v3", "qwen3", "nemotron_v3", "kimi_k2", "minimax_m2", "olmo3"
REASONING_FORMATS: dict[str, type[ReasoningFormat]] = {
    "openai_gptoss": harmony.HarmonyReasoning,
    "mistral": mistral.MistralReasoning,
    "granite": granite.GraniteReasoning,
    "gemma4": gemma.Gemma4Reasoning,
    "seed_oss": qwen.SeedReasoning,
    **dict.fromkeys(["glm45", "glm47"], glm.GlmReasoning),
    # The prompt shows whether it has opened or closed the reasoning, which is all that these differ in.
    **dict.fromkeys([*THINK_TAG_NAMES, "minimax_m2_append_think"], deepseek.ThinkTagReasoning),
}


def check_parser_names(tool_call_parser: str = "auto", reasoning_parser: str = "auto") -> None:
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, list(TOOL_FORMATS)),
        ("--reasoning-parser", reasoning_parser, list(REASONING_FORMATS)),
    ):
        if name != "auto" and name not in known:
            names = ", ".join(["auto", *sorted(known)])
            raise SetupError(f"{flag} {name} is not supported.{suggest(name, known)} Use one of {names}.")


def find_tool_format(template: str, vocabulary: Container[str], name: str = "auto") -> ToolFormat | None:
    check_parser_names(tool_call_parser=name)
    if name != "auto":
        return TOOL_FORMATS[name](template, vocabulary)
    for tool_format in TOOL_FORMATS.values():
        if tool_format.detect(template):
            return tool_format(template, vocabulary)
    return None


def find_reasoning_format(
    template: str, vocabulary: Container[str] = (), tool_format: ToolFormat | None = None, name: str = "auto"
) -> ReasoningFormat | None:
    check_parser_names(reasoning_parser=name)
    if tool_format and tool_format.reasoning_parser:
        return REASONING_FORMATS[tool_format.reasoning_parser]()
    if name != "auto":
        return REASONING_FORMATS[name]()
    for source in (template, vocabulary):
        for reasoning_format in REASONING_FORMATS.values():
            if reasoning_format.detect(source):
                return reasoning_format()
    return None

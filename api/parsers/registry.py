"""Every format, under the name that vLLM gives its parser. Detection takes the first that a model shows."""

import logging
from collections.abc import Collection, Container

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

log = logging.getLogger(__name__)

TOOL_FORMATS: dict[str, type[ToolFormat]] = {
    "openai": harmony.HarmonyTools,
    "granite": granite.GraniteTools,
    # The next three come before Hermes, whose markers some of them put around XML.
    "seed_oss": qwen.SeedTools,
    **dict.fromkeys(["qwen3_coder", "qwen3_xml", "mimo"], qwen.QwenXmlTools),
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
THINK_TAG_NAMES = [
    *["deepseek_r1", "deepseek_v3", "qwen3", "mimo", "holo2", "nemotron_v3"],
    *["kimi_k2", "minimax_m2", "minimax_m2_append_think", "olmo3"],
]
REASONING_FORMATS: dict[str, type[ReasoningFormat]] = {
    "openai_gptoss": harmony.HarmonyReasoning,
    "mistral": mistral.MistralReasoning,
    "granite": granite.GraniteReasoning,
    "gemma4": gemma.Gemma4Reasoning,
    "seed_oss": qwen.SeedReasoning,
    **dict.fromkeys(["glm45", "glm47"], glm.GlmReasoning),
    # The prompt shows whether it has opened or closed the reasoning, which is all that these differ in.
    **dict.fromkeys(THINK_TAG_NAMES, deepseek.ThinkTagReasoning),
}


def check_parser_names(tool_call_parser: str = "auto", reasoning_parser: str = "auto") -> None:
    if tool_call_parser not in ("auto", *TOOL_FORMATS):
        raise SetupError(f"--tool-call-parser {_unknown(tool_call_parser, TOOL_FORMATS)}")
    # Model cards also name their own plugins, such as Nemotron's nano_v3, whose formats are detected.
    if reasoning_parser not in ("auto", *REASONING_FORMATS):
        log.warning("--reasoning-parser %s Using auto.", _unknown(reasoning_parser, REASONING_FORMATS))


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
        name = tool_format.reasoning_parser
    named, detected = REASONING_FORMATS.get(name), _detect_reasoning_format(template, vocabulary)
    # People name deepseek_r1 for any model with think tags, and the detected format may be a dialect of those.
    is_dialect = named and detected and issubclass(detected, named)
    chosen = detected if is_dialect or not named else named
    return chosen(template) if chosen else None


def _detect_reasoning_format(template: str, vocabulary: Container[str]) -> type[ReasoningFormat] | None:
    for source in (template, vocabulary):
        for reasoning_format in REASONING_FORMATS.values():
            if reasoning_format.detect(source):
                return reasoning_format
    return None


def _unknown(name: str, known: Collection[str]) -> str:
    names = ", ".join(["auto", *sorted(known)])
    return f"{name} is not supported.{suggest(name, list(known))} The names are {names}."

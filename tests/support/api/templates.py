"""The templates whose calls are typed by a schema or headed by an id, and the calls that they write."""

import json

import jinja2
import pytest

from podserve.api.tokenizer.control_tokens import SEPARATOR
from support.api.tools import END, OUR_TEMPLATES, TEMPLATES, read_template

# For each: its tool parser, its reasoning parser, and what the model writes after a prompt with thinking on.
THINKING = "Hm.\n</think>\n\n"
QWEN = "qwen3_coder", "qwen3", THINKING
SEED = "seed_oss", "seed_oss", "<seed:think>Hm.</seed:think>\n"
GLM_45, GLM_47 = ("glm45", "glm45", "\n<think>Hm.</think>\n"), ("glm47", "glm47", "Hm.</think>")
GEMMA = "gemma4", "gemma4", "<|channel>thought\nHm.\n<channel|>"
FORMATS = {
    "qwen3-coder": QWEN,
    "seed-oss": SEED,
    "glm-4.5": GLM_45,
    "glm-4.7": GLM_47,
    "minimax-m2": ("minimax_m2", "minimax_m2", THINKING),
    "gemma-4": GEMMA,
    "kimi-k2.5": ("kimi_k2", "kimi_k2", "Hm.</think>"),
    "olmo-3": ("olmo3", None, ""),
    "pythonic": ("pythonic", None, ""),
    # Published ones, as TRL and llama.cpp name their copies.
    "Qwen3-Coder": ("qwen3_coder", None, ""),
    **dict.fromkeys(["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"], QWEN),
    **dict.fromkeys(["nemotron_3_nano", "nemotron_3_super", "nemotron_3_ultra"], QWEN),
    "ByteDance-Seed-OSS": SEED,
    **dict.fromkeys(["glm4moe", "GLM-4.6"], GLM_45),
    **dict.fromkeys(["GLM-4.7-Flash", "GLM-5.2"], GLM_47),
    "MiniMax-M2": ("minimax_m2", "minimax_m2", THINKING),
    "google-gemma-4-31B-it": GEMMA,
    "Kimi-K2-Instruct": ("kimi_k2", None, ""),
    "Kimi-K2-Thinking": ("kimi_k2", "kimi_k2", "<think>Hm.</think>"),
}
NAMES = [name for name in FORMATS if any((folder / f"{name}.jinja").exists() for folder in (OUR_TEMPLATES, TEMPLATES))]
TYPED_NAMES = [name for name in NAMES if FORMATS[name][0] != "kimi_k2"]
every_template = pytest.mark.parametrize("name", NAMES)
THINKING_ON = {"chat_template_kwargs": {"enable_thinking": True}}
# Where the calls of each format begin and end.
EDGES = {
    "qwen3_coder": ("<tool_call>", "</tool_call>"),
    "seed_oss": ("<seed:tool_call>", "</seed:tool_call>"),
    **dict.fromkeys(["glm45", "glm47"], ("<tool_call>", "</tool_call>")),
    "minimax_m2": ("<minimax:tool_call>", "</minimax:tool_call>"),
    "gemma4": ("<|tool_call>", "<tool_call|>"),
    "kimi_k2": ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    "olmo3": ("<function_calls>", "</function_calls>"),
    "pythonic": ("[", "]"),
}

# Not transformers' sandbox, since llama.cpp's copies of Kimi's templates change a list.
_JINJA = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_JINJA.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
    value, ensure_ascii=ensure_ascii, **options
)
_JINJA.loader = jinja2.FunctionLoader(read_template)


def _spelled(value):
    """So that a marker within a string is not encoded as a token."""
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    return value.replace("<", "<" + SEPARATOR) if isinstance(value, str) else value


def write_calls(name, calls):
    """As the template writes them, with none of our code. `unescape` gives the text, and `encode_rendered` the ids."""
    listed = [
        {"id": f"functions.{tool}:{number}", "function": {"name": tool, "arguments": _spelled(arguments)}}
        for number, (tool, arguments) in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "", "tool_calls": listed}]
    turn = _JINJA.get_template(name).render(messages=messages, tools=None, eos_token=END).partition("Ahoy")[2]
    first, last = EDGES[FORMATS[name][0]]
    return turn[turn.index(first) : turn.rindex(last) + len(last)]


def tool(parameters, name="f", **options):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **options}}

"""How each family of models writes its calls and its reasoning, and how to tell the family."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, replace

# What a vocabulary may hold as one token, such as <tool_call> or [ARGS].
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


@dataclass(frozen=True)
class Calls:
    """Two calls are: first, call, tail, later, call, tail, last.

    A call is its name, `middle` and its arguments. With no `middle`, it is a JSON object with the arguments at `key`.
    """

    name: str  # vLLM's
    sign: str  # what the model's template has
    first: str
    later: str = ""  # Without it, an answer has one call.
    middle: str = ""
    key: str = "arguments"
    tail: str = ""
    last: str = ""
    bare: bool = False  # At the start of an answer, the model may leave the opener out.
    variants: tuple["Calls", ...] = ()  # other ways in which these models write calls
    pythonic: bool = False  # Calls may come anywhere with no opener, as JSON or as [name(key=value)].
    ignored: tuple[str, ...] = ()  # markers that the model may put around calls, or around the text before them

    @property
    def opener(self) -> str:
        return next(iter(MARKER.findall(self.first)), self.first)

    @property
    def forms(self) -> tuple["Calls", ...]:
        return self, *self.variants

    @property
    def openers(self) -> list[str]:
        return list(dict.fromkeys(form.opener for form in self.forms))

    @property
    def markers(self) -> list[str]:
        own = MARKER.findall(self.first + self.middle + self.tail + self.last)
        return own + [marker for variant in self.variants for marker in variant.markers]

    def around(self, name: str) -> tuple[str, str]:
        """What comes before and after the arguments of a call."""
        if self.middle:
            return name + self.middle, self.tail
        return f'{{"name": "{name}", "{self.key}": ', "}" + self.tail

    def write(self, calls: list[tuple[str, object]]) -> str:
        written = (json.dumps(arguments, ensure_ascii=False).join(self.around(name)) for name, arguments in calls)
        return self.first + self.later.join(written) + self.last


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    answer: str = ""  # what then leads an answer that is no call
    answer_end: str = ""

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(self.opening + self.closing + self.answer + self.answer_end)


def _deepseek(text: str) -> str:
    return re.sub(r"<(.+?)>", lambda it: f"<\uff5ctool▁{it[1].replace(' ', '▁')}\uff5c>", text)


HARMONY = Calls("openai", "<|channel|>", "<|channel|>commentary to=functions.", middle=" <|constrain|>json<|message|>")
LLAMA = Calls(
    "llama3_json",
    '"parameters": dictionary',
    "<|python_tag|>",
    "; ",
    key="parameters",
    bare=True,
    variants=(Calls("", "", "<function=", "<function=", middle=">", tail="</function>"),),
    pythonic=True,
    ignored=("<|python_start|>", "<|python_end|>"),
)
TAGGED_OBJECT = Calls("hermes", "<tool_call>", "<tool_call>\n", "\n<tool_call>\n", tail="\n</tool_call>")
TAGGED_LIST = Calls("", "", "<tool_call>[", ", ", last="]</tool_call>")
# The first whose sign a template has is taken.
CALLS = [
    HARMONY,
    # Granite 3.1 spells <tool_call>, though its template asks for the token.
    Calls(
        "granite", "<|tool_call|>", "<|tool_call|>[", ", ", last="]", bare=True, variants=(TAGGED_LIST, TAGGED_OBJECT)
    ),
    replace(TAGGED_OBJECT, variants=(TAGGED_LIST,)),
    replace(LLAMA, name="llama4_json", sign="<|python_start|>", first="<|python_start|>"),
    LLAMA,
    replace(LLAMA, name="pythonic", sign="[func_name1("),
    Calls("mistral", "[ARGS]", "[TOOL_CALLS]", "[TOOL_CALLS]", middle="[ARGS]"),
    Calls("mistral", "[TOOL_CALLS] [", "[TOOL_CALLS] [", ", ", last="]"),
    Calls("mistral", "[TOOL_CALLS]", "[TOOL_CALLS][", ", ", last="]"),
    Calls(
        "deepseek_v3",
        _deepseek("['type'] + '<sep>"),
        _deepseek("<calls begin><call begin>function<sep>"),
        _deepseek("\n<call begin>function<sep>"),
        middle="\n```json\n",
        tail=_deepseek("\n```<call end>"),
        last=_deepseek("<calls end>"),
    ),
    Calls(
        "deepseek_v31",
        _deepseek("<sep>"),
        _deepseek("<calls begin><call begin>"),
        _deepseek("<call begin>"),
        middle=_deepseek("<sep>"),
        tail=_deepseek("<call end>"),
        last=_deepseek("<calls end>"),
    ),
]
# Qwen3-Coder, Nemotron 3 and GLM put XML between the same markers as Hermes.
UNKNOWN_SIGNS = ("<function=", "<arg_key>")

CHANNELS = Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
MISTRAL_THINKING = Thinking("[THINK]", "[/THINK]")
THINKING = {
    "<|channel|>": CHANNELS,
    "[THINK]": MISTRAL_THINKING,
    "<response></response>": Thinking("<think>", "</think>", "<response>", "</response>"),
    "</think>": Thinking("<think>", "</think>"),
    "<think>": Thinking("<think>", "</think>"),
}


def find_calls(template: str, vocabulary: Container[str], name: str) -> Calls | None:
    """Unless a format is named, only the template counts: vocabularies hold markers that a model never learned."""
    name = "llama4_json" if name == "llama4_pythonic" else name  # It reads both.
    named = [calls for calls in CALLS if name in ("auto", calls.name)]
    shown = [calls for calls in named if calls.sign in template]
    if name != "auto":
        return (shown or [calls for calls in named if calls.sign in vocabulary] or named[-1:])[0]
    return shown[0] if shown and not any(sign in template for sign in UNKNOWN_SIGNS) else None


def find_thinking(template: str, vocabulary: Container[str]) -> Thinking | None:
    found = (thinking for source in (template, vocabulary) for sign, thinking in THINKING.items() if sign in source)
    return next(found, None)

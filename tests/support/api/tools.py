"""For each family of models: a chat template, a tokenizer with its markers, and calls as it writes them.

The templates are small ones of our own. PODSERVE_TEST_TEMPLATES names a folder of others, such as the published ones.
"""

import asyncio
import functools
import json
import os
from pathlib import Path

import transformers

from podserve.protos.worker_pb2 import Capacity, Ready
from support import ROOT, copy_checkpoint, edit_json
from support.api.scripted import ScriptedExecutor

OUR_TEMPLATES = ROOT / "tests" / "api" / "templates"
TEMPLATES = Path(os.environ.get("PODSERVE_TEST_TEMPLATES") or OUR_TEMPLATES)
VOCAB_SIZE = 400
END = "</s>"
DEEPSEEK = ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"]
KIMI = ["s_section_begin", "_begin", "_argument_begin", "_end", "s_section_end"]
MARKERS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"],
    *["<|python_start|>", "<|python_end|>"],
    *["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    *["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"],
    *["<seed:think>", "</seed:think>", "<seed:tool_call>", "</seed:tool_call>"],
    *["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<minimax:tool_call>", "</minimax:tool_call>"],
    *["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"],
    *["<function_calls>", "</function_calls>", "<|/tool_call|>"],
    *(f"<|tool_call{name}|>" for name in KIMI),
    *(f"<\uff5ctool▁{name}\uff5c>" for name in DEEPSEEK),
]
FAMILIES = {
    "qwen3": "hermes",
    "qwen3-thinking": "hermes",
    "granite-4": "hermes",
    "granite-3.3": "granite",
    "llama-like": "llama3_json",
    "mistral-nemo": "mistral",
    "mistral-small-3.2": "mistral",
    "ministral-3": "mistral",
    "deepseek-r1": "deepseek_v3",
    "deepseek-v3.1": "deepseek_v31",
    "gpt-oss": "openai",
}
ONE_CALL = ("llama-like", "gpt-oss")

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "Weather.", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]
CALLS = [("get", {"city": '語 "}\\'}), ("get_time", {})]
USER = [{"role": "user", "content": "Hello"}]


def read_template(family):
    """Ours, unless PODSERVE_TEST_TEMPLATES has one. A mistyped folder fails, or it would seem to have passed."""
    other = TEMPLATES.resolve(strict=True) / f"{family}.jinja"
    return (other if other.exists() else OUR_TEMPLATES / other.name).read_text("utf-8")


def make_checkpoint(folder, family=None):
    """Its special tokens are the markers that the family writes."""
    copy_checkpoint("llama", folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, eos_token=END)
    if family:
        own = {
            "gpt-oss": "<|constrain|>",
            "llama-like": "<|python_tag|>",
            "phi-4-mini": "<|tool_call|><|/tool_call|>",
        }.get(family, "")
        tokenizer.add_tokens(
            [marker for marker in MARKERS if marker in read_template(family) + own], special_tokens=True
        )
        tokenizer.chat_template = read_template(family)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "config.json", vocab_size=VOCAB_SIZE, eos_token_id=tokenizer.eos_token_id)
    edit_json(folder / "generation_config.json", eos_token_id=...)
    return tokenizer


def turn(calls, ids=("abcdefgh1", "abcdefgh2"), form=lambda arguments: arguments):
    listed = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": form(arguments)}}
        for id, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def written(truth, family, calls):
    """What the model writes for these calls, after any reasoning, according to its template."""
    dump = functools.partial(json.dumps, ensure_ascii=False)
    if family == "granite-3.3":  # Its template writes no calls. The model writes the marker, then a JSON list.
        return "<|tool_call|>" + dump([{"name": name, "arguments": arguments} for name, arguments in calls])
    render = functools.partial(truth.apply_chat_template, tools=TOOLS[:1], tokenize=False)
    takes_text = family.startswith("deepseek") and "tojson" not in truth.chat_template
    whole = render([*USER, turn(calls, form=dump) if takes_text else turn(calls)])
    prompt = render(USER, add_generation_prompt=True)
    text = whole[len(os.path.commonprefix([whole, prompt])) :]  # noqa: RUF071 (They are not paths.)
    if family.startswith("deepseek"):
        text = whole[whole.index(f"<\uff5ctool▁{DEEPSEEK[0]}") :]
    for end in (END, "<|im_end|>", "<|end_of_text|>", "<|call|>", "<\uff5cend▁of"):
        text = text.partition(end)[0]
    return text.rpartition("</think>")[2].lstrip("\n")


class RoomyExecutor(ScriptedExecutor):
    """Published templates are long at a byte a token."""

    async def start(self, report):
        sizes = {"max_num_batched_tokens": 8192, "max_model_len": 8192, "block_size": 256, "blocks": {"full": 128}}
        return Ready(capacity=Capacity(dp_size=1, max_num_seqs=2, **sizes))

    async def receive(self):
        await asyncio.sleep(0)
        return self._run(await self._queue.get())

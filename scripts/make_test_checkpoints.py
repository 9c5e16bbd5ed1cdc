"""Make the small random checkpoints in `tests/data/checkpoints`, and what transformers computes with them.

Needs torch, which podserve and its tests do not. Name the checkpoints to make, or none to make them all.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from checkpoint_recipes import DENSE, RECIPES, SHAPE
from checkpoint_results import continuation, draw_prompts, expect, log_probabilities, require_difference
from family_checkpoints import make_checkpoint
from transformers.generation import logits_process

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "data" / "checkpoints"
PRETRAINED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}

TEMPLATE = """{{ bos_token }}{% for message in messages %}<|user|>{{ message.role }}
{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}{{ message.content }}\
{% for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}\
{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|user|>assistant
{{ opening }}{% endif %}"""


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Byte-level, with a few merges. Both the tokenizer and the template write BOS."""
    specials = ["<s>", "</s>", "<|user|>", "<|end|>", "<|stop|>"]
    merges = [("o", "k"), ("Ġ", "H"), ("ĠH", "A"), ("T", "!"), ("t", "h"), ("th", "e"), ("Ġ", "the")]
    pieces = [*specials, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def build(family: str, settings: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SHAPE | settings)))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def randomize(model: Any) -> None:
    """Weights large enough for attention to be sharp, and exact in bfloat16, in which they are stored."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if weight.ndim == 2:
            weight.copy_(noise * 1.5 * weight.shape[1] ** -0.5)
        else:
            weight.copy_(noise * 0.3 + ("norm" in name))
        weight.copy_(weight.bfloat16())


def expect_sampling() -> list[dict[str, Any]]:
    """What transformers' own processors make of some logits."""
    logits, history = (
        (torch.randn(1, 300) * 2).bfloat16().float() + torch.rand(1, 300) / 64,
        torch.randint(300, (1, 60)),
    )
    processors = {
        "repetition_penalty": logits_process.RepetitionPenaltyLogitsProcessor,
        "temperature": logits_process.TemperatureLogitsWarper,
        "min_p": logits_process.MinPLogitsWarper,
        "top_k": logits_process.TopKLogitsWarper,
        "top_p": logits_process.TopPLogitsWarper,
    }
    cases = []
    for settings in [
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.05},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 1.3, "temperature": 1.4, "min_p": 0.02, "top_k": 40, "top_p": 0.9},
    ]:
        scores = logits
        for name, value in settings.items():
            scores = processors[name](value)(history, scores)
        cases.append({"settings": settings, "chances": [float(f"{p:.5g}") for p in scores.softmax(-1)[0].tolist()]})
    return [{"logits": logits[0].tolist(), "history": history[0].tolist()}, *cases]


def save(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_dense(names: set[str], folder: Path) -> None:
    """These and the sampling cases draw from one stream of random numbers, so all are computed to write any."""
    torch.manual_seed(0)
    for name, (family, settings, ablations) in DENSE.items():
        model = build(family, settings)
        randomize(model)
        prompts = draw_prompts()
        baseline = log_probabilities(model, prompts[3])
        for change in ablations:
            other = build(family, settings | change)
            other.load_state_dict(model.state_dict(), strict=False)
            require_difference(baseline, other, prompts[3], f"{name}: {change}")
        if name in names:
            expected = [expect(model, prompt, continuation(model, prompt)) for prompt in prompts]
            model.bfloat16().save_pretrained(folder / name, max_shard_size="30KB" if name == "qwen2" else "1GB")
            save(folder / name / "expected.jsonl", expected)
    if "sampling" in names:
        save(folder / "sampling.jsonl", expect_sampling())


def expect_pretrained(repository: str) -> list[dict[str, Any]]:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(repository)  # Other classes rebuild the pipeline.
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    story = "A lighthouse keeper counted the ships that passed each night, and wrote their names in a book. " * 4
    texts = ["The capital of France is", "def fibonacci(n):", story + "One night", story + "In winter, the"]
    return [expect(model, prompt, continuation(model, prompt)) for prompt in map(tokenizer.encode, texts)]


def main() -> None:
    known = ["tokenizer", *DENSE, "sampling", *RECIPES, *PRETRAINED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=known, help=", ".join(known))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    names, folder = set(arguments.names), arguments.folder
    if unknown := names - set(known):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")

    torch.set_grad_enabled(False)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.rmtree(folder / name, ignore_errors=True)
    if "tokenizer" in names:
        make_tokenizer().save_pretrained(folder / "tokenizer")
    if names & {*DENSE, "sampling"}:
        make_dense(names, folder)
    for name in sorted(names & RECIPES.keys()):
        save(folder / name / "expected.jsonl", make_checkpoint(RECIPES[name], folder / name))
    for name in sorted(names & PRETRAINED.keys()):
        save(folder / f"{name}.jsonl", expect_pretrained(PRETRAINED[name]))


if __name__ == "__main__":
    main()

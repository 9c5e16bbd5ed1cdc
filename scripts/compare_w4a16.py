"""Quantize a model to W4A16 with llm-compressor's GPTQ, and compare that library's perplexity with podserve's.

    python scripts/compare_w4a16.py quantize FOLDER    # in an environment that has llmcompressor
    python scripts/compare_w4a16.py score FOLDER       # in podserve's

The text is the language reference that comes with Python. Its longest topics are scored, and the next ones calibrate.
Both sides compute in float32.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

PASSAGES, TOKENS = 8, 512
RESULTS = "perplexity.json"
TOLERANCE = 1e-3  # on each token's log-probability


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def library_logprobs(model: Any, passages: list[list[int]]) -> list[float]:
    import torch

    logprobs = []
    for tokens in map(torch.tensor, passages):
        with torch.no_grad():
            table = model(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
        logprobs += table.gather(1, tokens[1:, None]).flatten().tolist()
    return logprobs


def quantize(repository: str, preset: str, group_size: int, folder: Path) -> None:
    import datasets
    import llmcompressor
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(repository)
    texts = sorted(set(topics.values()), key=len, reverse=True)[: 2 * PASSAGES]
    passages = [tokenizer.encode(" ".join(text.split()))[:TOKENS] for text in texts]
    scored, calibration = passages[:PASSAGES], passages[PASSAGES:]

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = group_size
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    unquantized = perplexity(library_logprobs(model, scored))
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        dataset=datasets.Dataset.from_dict({"input_ids": calibration}),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=PASSAGES,
        max_seq_length=TOKENS,
    )
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)
    logprobs = library_logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), scored)
    (folder / RESULTS).write_text(json.dumps({"passages": scored, "logprobs": logprobs}))
    print(f"Perplexity: {unquantized:.4f} unquantized, and {perplexity(logprobs):.4f} as saved.")


def score(folder: Path) -> None:
    from podserve.bench.measure.offline import compile_only
    from podserve.cluster import LLM, SamplingParams

    library = json.loads((folder / RESULTS).read_text())
    compile_only(lambda largest: [largest])
    with LLM(str(folder), dtype="float32", max_model_len=TOKENS + 1) as llm:
        results = llm.generate(library["passages"], SamplingParams(max_tokens=1, prompt_logprobs=0))
    # A passage's first token has no entry.
    logprobs = [entry.logprob for result in results for entry in result.prompt_logprobs or () if entry]
    worst = max(abs(ours - theirs) for ours, theirs in zip(logprobs, library["logprobs"], strict=True))
    print(f"Perplexity: {perplexity(logprobs):.4f}, and the library's {perplexity(library['logprobs']):.4f}.")
    print(f"Over {len(logprobs)} tokens, log-probabilities differ by at most {worst:.1e}.")
    if worst > TOLERANCE:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["quantize", "score"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scheme", default="W4A16", choices=["W4A16", "W4A16_ASYM"])
    parser.add_argument("--group-size", type=int, default=64, help="It must divide the model's widths.")
    arguments = parser.parse_args()
    if arguments.step == "quantize":
        quantize(arguments.model, arguments.scheme, arguments.group_size, arguments.folder)
    else:
        score(arguments.folder)


if __name__ == "__main__":
    main()

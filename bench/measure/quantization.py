"""Print a model's weight bytes, perplexity and top-1 agreement with bfloat16, for each scheme.

The text is the language reference that comes with Python (`pydoc_data.topics`): the starts of its longest topics.
"""

import argparse
import json
import math
from pydoc_data.topics import topics

import numpy as np

from podserve.api.tokenizer.chat_template import Tokenizer
from podserve.bench.measure.offline import compile_only
from podserve.cluster import LLM, SamplingParams
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.settings import parse_settings

SCHEMES = ["int8", "w8a8-int8", "w8a16-fp8", "fp8", "int4", "fp4", "deepseek-mixed", "fp8-cache"]
PASSAGES = 8
TOKENS = 512


def score(model: str, scheme: str, passages: list[list[int]]) -> tuple[int, float, np.ndarray]:
    """The weights' bytes, the perplexity, and the likeliest token at each position."""
    choice = {"kv_cache_dtype": "fp8"} if scheme == "fp8-cache" else {"quantization": scheme}
    with LLM(model, dtype="bfloat16", max_model_len=TOKENS + 1, **choice) as llm:
        results = llm.generate(passages, SamplingParams(max_tokens=1, prompt_logprobs=1))
        weight_bytes = llm._local.link.status.workers[0].weight_bytes
    # A passage's first token has no entry.
    entries = [entry for result in results for entry in result.prompt_logprobs or () if entry]
    best = np.array([next(iter(entry.top)) for entry in entries])
    return weight_bytes, math.exp(-np.mean([entry.logprob for entry in entries])), best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    arguments = parser.parse_args()
    compile_only(lambda largest: [largest])
    checkpoint = Checkpoint(parse_settings({"model": arguments.model}))
    tokenizer = Tokenizer(checkpoint.tokenizer_folder(), checkpoint.vocab_size)
    texts = sorted(set(topics.values()), key=len, reverse=True)[:PASSAGES]
    passages = [tokenizer.encode(" ".join(text.split())[: 10 * TOKENS])[:TOKENS] for text in texts]
    baseline = None
    for scheme in ["none", *arguments.schemes]:
        weight_bytes, perplexity, best = score(arguments.model, scheme, passages)
        baseline = baseline or (perplexity, best)
        report = {
            "scheme": scheme,
            "weight_bytes": weight_bytes,
            "perplexity": round(perplexity, 3),
            "increase": round(perplexity / baseline[0] - 1, 4),
            "top_1_agreement": round(float((best == baseline[1]).mean()), 4),
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()

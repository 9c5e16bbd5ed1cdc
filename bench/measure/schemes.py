"""Time decode and prefill with dummy weights in each scheme, one after another, against bfloat16.

A decode step's time is the difference of two runs on cached prompts, which differ only in their number of steps.
A scheme is a value of --quantization, and `+cache` after it asks for an FP8 KV cache.
"""

import argparse
import json
import statistics

import numpy as np

from podserve.bench.measure.offline import cached_prompts, compile_only, generation_seconds
from podserve.cluster import LLM

SCHEMES = ["fp8", "w8a8-int8", "int8", "w8a16-fp8", "int4", "fp4", "fp8+cache"]
BATCH = 128
CONTEXT = 1024
PREFILL_PROMPTS = 8
PREFILL_TOKENS = 2048
SHORT_STEPS = 16
TIMED_STEPS = 96
REPEATS = 3
TOKEN_IDS = 1000  # Prompts draw from so many.


def decode_ms(llm: LLM, rng: np.random.Generator, batch: int) -> float:
    prompts = cached_prompts(llm, rng, batch, CONTEXT, TOKEN_IDS)
    differences = []
    for _ in range(REPEATS):
        longer = generation_seconds(llm, prompts, SHORT_STEPS + TIMED_STEPS)
        differences.append(longer - generation_seconds(llm, prompts, SHORT_STEPS))
    return 1000 * statistics.median(differences) / TIMED_STEPS


def prefill_ms(llm: LLM, rng: np.random.Generator) -> float:
    batches = rng.integers(TOKEN_IDS, size=(REPEATS, PREFILL_PROMPTS, PREFILL_TOKENS))
    return 1000 * statistics.median(generation_seconds(llm, prompts, 1) for prompts in batches) / PREFILL_PROMPTS


def measure(model: str, scheme: str) -> dict[str, float]:
    quantization, _, fp8_kv_cache = scheme.partition("+")
    rng = np.random.default_rng(0)
    with LLM(
        model,
        load_format="dummy",
        quantization=quantization,
        kv_cache_dtype="fp8" if fp8_kv_cache else "auto",
        max_num_seqs=BATCH,
        max_model_len=PREFILL_TOKENS + 1,
        block_size=64,
        num_blocks=20 * BATCH,
    ) as llm:
        return {
            "decode_1_ms": decode_ms(llm, rng, 1),
            f"decode_{BATCH}_ms": decode_ms(llm, rng, BATCH),
            f"prefill_{PREFILL_TOKENS}_ms": prefill_ms(llm, rng),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    arguments = parser.parse_args()
    compile_only(lambda largest: (1, BATCH, largest))
    baseline = None
    for scheme in ["none", *arguments.schemes]:
        times = measure(arguments.model, scheme)
        baseline = baseline or times
        speedups = [round(baseline[name] / ms, 2) for name, ms in times.items()]
        rounded = {name: round(ms, 2) for name, ms in times.items()}
        print(json.dumps({"scheme": scheme, **rounded, "speedups": speedups}), flush=True)


if __name__ == "__main__":
    main()

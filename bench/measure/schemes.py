"""Time decode and prefill with dummy weights in each scheme, one after another, against bfloat16.

A decode step's time is the difference of two runs on cached prompts, which differ only in their number of steps.
A scheme is a value of --quantization, and `+cache` after it asks for an FP8 cache.
"""

import argparse
import json
import statistics
import time

import numpy as np

from podserve.cluster import LLM, SamplingParams
from podserve.config import sizing

SCHEMES = ["fp8", "w8a8-int8", "int8", "w8a16-fp8", "int4", "fp4", "fp8+cache"]
BATCH, CONTEXT, PROMPT = 128, 1024, 2048
SHORT, STEPS, REPEATS = 16, 96, 3


def measure(model: str, scheme: str) -> dict[str, float]:
    quantization, _, cache = scheme.partition("+")
    # Other buckets would only take minutes to compile.
    sizing._buckets = lambda largest, platform: tuple(sorted({1, BATCH, largest}))
    rng = np.random.default_rng(0)
    sizes = {"max_num_seqs": BATCH, "max_model_len": PROMPT + 1, "block_size": 64, "num_blocks": 20 * BATCH}
    choices = {"quantization": quantization, "kv_cache_dtype": "fp8" if cache else "auto"}
    with LLM(model, load_format="dummy", **sizes, **choices) as llm:

        def seconds(prompts: np.ndarray, tokens: int) -> float:
            began = time.perf_counter()
            llm.generate(prompts.tolist(), SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
            return time.perf_counter() - began

        def decode_ms(batch: int) -> float:
            # One token past a block's end, so that a cached prompt leaves only a token to compute.
            seconds(prompts := rng.integers(1000, size=(batch, CONTEXT + 1)), 1)
            runs = (seconds(prompts, SHORT + STEPS) - seconds(prompts, SHORT) for _ in range(REPEATS))
            return 1000 * statistics.median(runs) / STEPS

        report = {"decode_1_ms": decode_ms(1), f"decode_{BATCH}_ms": decode_ms(BATCH)}
        prefills = (seconds(rng.integers(1000, size=(8, PROMPT)), 1) for _ in range(REPEATS))
        return report | {f"prefill_{PROMPT}_ms": 1000 * statistics.median(prefills) / 8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    arguments, baseline = parser.parse_args(), None
    for scheme in ["none", *arguments.schemes]:
        times = measure(arguments.model, scheme)
        baseline = baseline or times
        speedups = [round(baseline[name] / ms, 2) for name, ms in times.items()]
        print(
            json.dumps({"scheme": scheme, **{name: round(ms, 2) for name, ms in times.items()}, "speedups": speedups})
        )


if __name__ == "__main__":
    main()

"""What the measurements on an `LLM` in this process share."""

import time
from collections.abc import Callable, Iterable

import numpy as np

from podserve.cluster import LLM, SamplingParams
from podserve.config import sizes as sizing


def compile_only(buckets: Callable[[int], Iterable[int]]) -> None:
    """Make later engines compile only these buckets, which saves minutes. `buckets` gets the largest size."""
    sizing._buckets = lambda largest, platform: tuple(sorted(set(buckets(largest))))


def generation_seconds(llm: LLM, prompts: np.ndarray, tokens: int) -> float:
    began = time.perf_counter()
    llm.generate(prompts.tolist(), SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
    return time.perf_counter() - began


def cached_prompts(llm: LLM, rng: np.random.Generator, batch: int, context: int, vocab_size: int) -> np.ndarray:
    """Random prompts that are now in the prefix cache, so that two runs on them differ only in their decode steps."""
    # One token past a block's end, so that a cached prompt leaves only a token to compute.
    prompts = rng.integers(vocab_size, size=(batch, context + 1))
    generation_seconds(llm, prompts, 1)
    return prompts

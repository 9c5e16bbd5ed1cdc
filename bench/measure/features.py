"""What speculation and the host cache gain. Engines with and without each take turns."""

import argparse
import random
import statistics
import textwrap
import time
from typing import NamedTuple

import numpy as np

from podserve.cluster import LLM, SamplingParams

CODE = textwrap.dedent('''\
    def summarize(orders, tax_rate):
        """Return the total, the tax and the largest order."""
        total = 0
        largest = None
        for order in orders:
            price = order["quantity"] * order["unit_price"]
            if order.get("discount"):
                price -= price * order["discount"]
            if largest is None or price > largest["price"]:
                largest = {"name": order["name"], "price": price}
            total += price
        tax = round(total * tax_rate, 2)
        return {"total": total, "tax": tax, "largest": largest}
''')
QUESTIONS = [
    "Why is the sky blue?",
    "Give me some advice for my first job interview.",
    "Write a short story about a lighthouse keeper.",
    "How do vaccines work?",
    "Plan a weekend in Rome.",
    "What should I cook tonight?",
]
WORKLOADS = {  # batches, which run one after another
    "copy and edit": [[f"Rename the function to `report`, and write out the whole code.\n\n```python\n{CODE}```"]],
    "chat": [[question] for question in QUESTIONS[:3]],
    "chat, six at once": [QUESTIONS],
}


class Run(NamedTuple):
    seconds: float
    outputs: list[list[int]]


def run_chats(llm: LLM, batches: list[list[str]], salt: str) -> Run:
    params = SamplingParams(temperature=0, max_tokens=128, cache_salt=salt)
    began = time.perf_counter()
    outputs = []
    for batch in batches:
        conversations = [[{"role": "user", "content": prompt}] for prompt in batch]
        outputs += [result.outputs[0].token_ids for result in llm.chat(conversations, params)]
    return Run(time.perf_counter() - began, outputs)


def draft_counts(llm: LLM) -> np.ndarray:
    status = llm._local.call(llm._local.link.fresh_status()).result()
    return np.array([status.draft_tokens, status.accepted_draft_tokens])


def measure_speculation(model: str, rounds: int, config: str) -> None:
    with LLM(model) as plain, LLM(model, speculative_config=config) as drafting:
        for name, batches in WORKLOADS.items():
            plain_seconds, drafting_seconds, ratios = [], [], []
            same, counts_before = True, draft_counts(drafting)
            for number in range(rounds):
                without = run_chats(plain, batches, salt=str(number))
                with_drafts = run_chats(drafting, batches, salt=str(number))
                plain_seconds.append(without.seconds)
                drafting_seconds.append(with_drafts.seconds)
                ratios.append(without.seconds / with_drafts.seconds)
                same &= without.outputs == with_drafts.outputs
            tokens = sum(map(len, without.outputs))
            drafted, accepted = draft_counts(drafting) - counts_before
            print(
                f"{name}: {tokens} tokens at {tokens / statistics.median(plain_seconds):.1f} tokens/s, and "
                f"{tokens / statistics.median(drafting_seconds):.1f} with drafts. Ratio "
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}). "
                f"{accepted} of {drafted} drafts accepted. The same tokens: {same}"
            )


def measure_host_cache(model: str, rounds: int, tokens: int = 1024) -> None:
    """The device holds one prompt, so each pushes the one before out."""
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 200), k=tokens + 1) for _ in range(rounds + 1)]
    with LLM(model, host_cache_gb=2, block_size=16, num_blocks=tokens // 16 + 2) as llm:
        for name, cached_tokens in ("recomputed", 0), ("restored", tokens):
            seconds = []
            for prompt in prompts:
                began = time.perf_counter()
                (result,) = llm.generate([prompt], SamplingParams(max_tokens=1))
                seconds.append(time.perf_counter() - began)
                if result.num_cached_tokens != cached_tokens:
                    raise SystemExit(f"{result.num_cached_tokens} tokens were cached, and not {cached_tokens}.")
            print(f"TTFT of {tokens} tokens, {name}: {1000 * statistics.median(seconds):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature", choices=["speculation", "host-cache"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    arguments = parser.parse_args()
    if arguments.feature == "speculation":
        measure_speculation(arguments.model, arguments.rounds, arguments.speculative_config)
    else:
        measure_host_cache(arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()

"""What n-gram speculation and the host cache gain. Engines with and without each take turns."""

import argparse
import random
import statistics
import textwrap
import time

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


def answer(llm: LLM, batches: list[list[str]], salt: str) -> tuple[float, list[list[int]]]:
    """The seconds for all, and their tokens."""
    params, began = SamplingParams(temperature=0, max_tokens=128, cache_salt=salt), time.perf_counter()
    results = [llm.chat([[{"role": "user", "content": prompt}] for prompt in batch], params) for batch in batches]
    return time.perf_counter() - began, [result.outputs[0].token_ids for batch in results for result in batch]


def measure_speculation(model: str, rounds: int) -> None:
    with LLM(model) as plain, LLM(model, speculative_config={"method": "ngram"}) as drafting:
        for name, batches in WORKLOADS.items():
            pairs = [[answer(llm, batches, str(turn)) for llm in (plain, drafting)] for turn in range(rounds)]
            ratios = sorted(without / with_drafts for (without, _), (with_drafts, _) in pairs)
            count, same = sum(map(len, pairs[0][0][1])), all(one[1] == other[1] for one, other in pairs)
            rates = [count / statistics.median(seconds for seconds, _ in each) for each in zip(*pairs, strict=True)]
            print(
                f"{name}: {count} tokens at {rates[0]:.1f} tokens/s, and {rates[1]:.1f} with n-grams. Ratio "
                f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}). The same tokens: {same}"
            )


def measure_host_cache(model: str, rounds: int, tokens: int = 1024) -> None:
    """The device holds one prompt, so each pushes the one before out."""
    rng, seconds = random.Random(0), {"recomputed": list[float](), "restored": []}
    prompts = [rng.choices(range(100, 200), k=tokens + 1) for _ in range(rounds + 1)]
    with LLM(model, host_cache_gb=2, block_size=16, num_blocks=tokens // 16 + 2) as llm:
        for name, hit in ("recomputed", 0), ("restored", tokens):
            for prompt in prompts:
                began = time.perf_counter()
                (result,) = llm.generate([prompt], SamplingParams(max_tokens=1))
                seconds[name].append(time.perf_counter() - began)
                if result.num_cached_tokens != hit:
                    raise SystemExit(f"{result.num_cached_tokens} tokens were cached, and not {hit}.")
            print(f"First token after {tokens} tokens, {name}: {1000 * statistics.median(seconds[name]):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature", choices=["speculation", "host-cache"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    measure = measure_speculation if arguments.feature == "speculation" else measure_host_cache
    measure(arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()

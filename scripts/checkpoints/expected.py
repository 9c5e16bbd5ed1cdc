"""What transformers computes with a checkpoint, and whether a test could tell it from a near miss."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

NOTICEABLE = 0.05  # fifty times the tests' tolerance
NEW_TOKENS = 12
ROUTING_MARGIN = 1e-4  # Rounding to float32 moves a router's scores by about 1e-6.
TOKEN_MARGIN = 2e-3  # twice the tests' tolerance
DISTINCT_TOKENS = 5  # An output that repeats itself would hide a token put in the wrong place.
ATTEMPTS = 200


def draw_prompts() -> list[list[int]]:
    prompts = [torch.randint(5, 300, (length,)).tolist() for length in (1, 7, 37, 90)]
    return [*prompts, prompts[-1][:50] + prompts[1]]  # The last shares a prefix.


def log_probabilities(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def continuation(model: Any, prompt: list[int]) -> list[int]:
    output: list[int] = []
    cache = None
    for _ in range(NEW_TOKENS):
        step = model(input_ids=torch.tensor([output[-1:] or prompt]), cache=cache, use_cache=True)
        cache = step.cache
        output.append(int(step.logits[0, -1].argmax()))
    return output


def expect(model: Any, prompt: list[int], output: list[int]) -> dict[str, Any]:
    """The greedy continuation, and the log-probability of each token after the first."""
    tokens = prompt + output
    table = log_probabilities(model, tokens[:-1])
    if table[len(prompt) - 1 :].argmax(-1).tolist() != output:
        raise SystemExit(f"{type(model).__name__} continues differently with a cache and without.")
    top = table[len(prompt) - 1].topk(5)
    return {
        "prompt": prompt,
        "output": output,
        "logprobs": token_logprobs(table, tokens),
        "top_after_prompt": {
            token: round(value, 6) for token, value in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        },
    }


def require_difference(baseline: torch.Tensor, other: Any, tokens: list[int], change: str) -> None:
    gap = baseline - log_probabilities(other, tokens)
    if not gap.gather(1, torch.tensor(tokens[1:])[:, None]).abs().max() >= NOTICEABLE:
        raise SystemExit(f"{change} makes too little difference.")


class RoutingMargin(torch.overrides.TorchFunctionMode):
    """While entered, finds the least lead of a chosen expert, or group of experts or keys, over one left out."""

    least = math.inf

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        # The top two inside a group, in three dimensions, are only summed: a swap there changes nothing. An
        # indexer's scores have three dimensions too, but are masked.
        if func in (torch.topk, torch.Tensor.topk) and (args[0].ndim == 2 or args[0].isinf().any()):
            scores, count = args[0].sort(descending=True).values, result.values.shape[-1]
            if count < scores.shape[-1]:
                leads = scores[..., count - 1] - scores[..., count]
                self.least = min(self.least, float(leads.nan_to_num(math.inf).min()))
        return result


def is_decisive(model: Any, prompt: list[int], output: list[int]) -> bool:
    """Whether rounding can change no choice of an expert, of a token, or of the top tokens after the prompt."""
    with RoutingMargin() as routing:
        table = log_probabilities(model, prompt + output)
    best = table[len(prompt) - 1 : -1].topk(6).values
    leads = torch.cat([best[:, 0] - best[:, 1], -best[0].diff()])
    return routing.least >= ROUTING_MARGIN and float(leads.min()) >= TOKEN_MARGIN


def draw_cases(
    model: Any, distinct: int = DISTINCT_TOKENS, planted: dict[int, int] | None = None
) -> list[dict[str, Any]] | None:
    """For new prompts. None if an output has too few distinct tokens, or is not decisive."""
    cases = []
    for drawn in draw_prompts():
        prompt = [(planted or {}).get(position, token) for position, token in enumerate(drawn)]
        output = continuation(model, prompt)
        if len(set(output)) < distinct or not is_decisive(model, prompt, output):
            return None
        cases.append(expect(model, prompt, output))
    return cases


def token_logprobs(table: torch.Tensor, tokens: list[int]) -> list[float]:
    """Of each token after the first, from the table of `log_probabilities`."""
    return [round(float(table[position, token]), 6) for position, token in enumerate(tokens[1:])]


def save_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_config(path: Path, config: dict[str, Any]) -> None:
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

"""The requests of each comparison, and how they are timed.

Dummy weights agree on nothing, so the rate of acceptance is *synthetic*. A `logit_bias` leaves two tokens, between
which the model and its drafts draw with the same noise, and so agree more as the temperature rises. With one token, the
drafts are always right, and with no bias and no temperature they are always wrong. The server verifies them as ever.
"""

import itertools
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from podserve.bench.clients import HttpClient
from podserve.bench.load import Completion, StepCounts, Workload, run_workload, warm_up

Fields = Mapping[str, Any]

PROMPT_VOCABULARY = 256  # Every tokenizer has these ids.
ALWAYS_RIGHT: Fields = {"logit_bias": {"300": 100}}
TWO_TOKENS = dict.fromkeys(map(str, range(300, 302)), 100)
MAX_TEMPERATURE = 2
CALIBRATIONS = 5
CALIBRATION = Workload(users=8, input_len=128, output_len=128)

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "status": {"enum": ["open", "closed", "waiting"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 9999},
        "urgent": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 10}, "maxItems": 3},
    },
    "required": ["name", "status", "count", "urgent", "tags"],
    "additionalProperties": False,
}
SCHEMA = {  # No output is long enough to end it.
    "type": "object",
    "properties": {"records": {"type": "array", "items": RECORD, "minItems": 100}},
    "required": ["records"],
    "additionalProperties": False,
}
CHAT: Fields = {"messages": None}
JSON_SCHEMA: Fields = {
    **CHAT,
    "ignore_eos": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "records", "schema": SCHEMA}},
}
FORCED_TOOL: Fields = {
    **CHAT,
    "ignore_eos": False,
    "tools": [{"type": "function", "function": {"name": "file_records", "parameters": SCHEMA, "strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "file_records"}},
}


class Requests:
    """A client whose requests take turns at some sets of fields."""

    def __init__(self, client: HttpClient, *fields: Fields) -> None:
        self.client, self._fields = client, itertools.cycle(fields or [{}])

    async def complete(self, prompt: list[int], tokens: int) -> Completion:
        fields = {**next(self._fields), "max_tokens": tokens}
        if "messages" not in fields:
            return await self.client.stream("/v1/completions", fields | {"prompt": prompt})
        # A message of about as many tokens, and a salt, since the tools before it are the same in all.
        fields |= {
            "messages": [{"role": "user", "content": " a" * len(prompt)}],
            "cache_salt": str(hash(tuple(prompt))),
        }
        return await self.client.stream("/v1/chat/completions", fields)

    async def step_counts(self) -> StepCounts:
        return await self.client.step_counts()


class Timing(NamedTuple):
    ms_per_token: float  # the median over requests, without their first tokens
    steps: int  # summed over sequences
    drafted: int
    accepted: int

    @property
    def chance(self) -> float:
        """That of a draft whose predecessors were accepted, given how many drafts a step had on average."""
        chances = np.linspace(0, 0.999, 1000)
        expected = chances * (1 - chances ** max(self.drafted / self.steps, 1)) / (1 - chances)
        return float(np.interp(self.accepted / min(self.steps, max(self.drafted, 1)), expected, chances))

    @classmethod
    def median(cls, timings: Iterable["Timing"]) -> "Timing":
        times, *counts = zip(*timings, strict=True)
        return cls(statistics.median(times), *map(sum, counts))


async def time_requests(requests: Requests, workload: Workload) -> Timing:
    await warm_up(requests, workload, PROMPT_VOCABULARY)
    (before,) = await requests.client.engines()
    figures = await run_workload(requests, workload, PROMPT_VOCABULARY)
    (after,) = await requests.client.engines()
    drafted, accepted = (after[name] - before[name] for name in ("draft_tokens", "accepted_draft_tokens"))
    steps = workload.requests * (workload.output_len - 1) - accepted
    return Timing(figures["per_token_ms"]["median"], steps, drafted, accepted)


async def with_acceptance(client: HttpClient, chance: float) -> Fields:
    """Fields with which `Timing.chance` is about this."""
    low, high = 0.0, float(MAX_TEMPERATURE)
    for _ in range(CALIBRATIONS):
        fields = {"logit_bias": TWO_TOKENS, "temperature": (low + high) / 2}
        timing = await time_requests(Requests(client, fields), CALIBRATION)
        low, high = ((low + high) / 2, high) if timing.chance < chance else (low, (low + high) / 2)
    return {"logit_bias": TWO_TOKENS, "temperature": (low + high) / 2}

"""The requests of each comparison, and how they are timed.

Dummy weights agree on nothing, so the rate of acceptance is *synthetic*. A `logit_bias` leaves a few tokens, among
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
FEW_TOKENS = dict.fromkeys(map(str, range(300, 303)), 100)
MAX_TEMPERATURE = 2
CALIBRATIONS = 5

CHAT: Fields = {"messages": None}


def schema(**limits_of_strings: int) -> Fields:
    """No output is long enough to end it. Near a string's `maxLength`, each mask takes ten times as long."""
    fields = {
        "name": {"type": "string", **limits_of_strings},
        "status": {"enum": ["open", "closed", "waiting"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 9999},
        "urgent": {"type": "boolean"},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    records = {"records": {"type": "array", "items": record, "minItems": 100}}
    return {"type": "object", "properties": records, "required": ["records"], "additionalProperties": False}


def json_schema(schema: Fields) -> Fields:
    response_format = {"type": "json_schema", "json_schema": {"name": "records", "schema": schema}}
    return {**CHAT, "ignore_eos": False, "response_format": response_format}


def forced_tool(schema: Fields) -> Fields:
    tool = {"type": "function", "function": {"name": "file_records", "parameters": schema, "strict": True}}
    choice = {"type": "function", "function": {"name": "file_records"}}
    return {**CHAT, "ignore_eos": False, "tools": [tool], "tool_choice": choice}


class Requests:
    """A client whose requests take turns at some sets of fields."""

    def __init__(self, client: HttpClient, *fields: Fields) -> None:
        self.client, self._fields = client, itertools.cycle(fields or [{}])

    async def complete(self, prompt: list[int], tokens: int) -> Completion:
        fields = {"max_tokens": tokens, "cache_salt": str(hash(tuple(prompt))), **next(self._fields)}
        if "messages" in fields:
            fields["messages"] = [{"role": "user", "content": " a" * len(prompt)}]
            return await self.client.stream("/v1/chat/completions", fields)
        if "seed" in fields:  # Then every request is the same, and so is its acceptance.
            prompt = [position % PROMPT_VOCABULARY for position in range(len(prompt))]
        return await self.client.stream("/v1/completions", fields | {"prompt": prompt})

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


async def with_acceptance(client: HttpClient, workload: Workload, chance: float) -> Fields:
    """Of the fields that a search tries, those with which `Timing.chance` comes nearest to this."""
    low, high, tried = 0.0, float(MAX_TEMPERATURE), []
    for _ in range(CALIBRATIONS):
        temperature = (low + high) / 2
        fields = {"logit_bias": FEW_TOKENS, "temperature": temperature, "seed": 0}
        timing = await time_requests(Requests(client, fields), workload)
        tried.append((abs(timing.chance - chance), fields))
        low, high = (temperature, high) if timing.chance < chance else (low, temperature)
    return min(tried, key=lambda pair: pair[0])[1]

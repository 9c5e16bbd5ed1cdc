"""The requests of each comparison, and how they are timed.

Dummy weights agree on nothing, so the rate of acceptance is *synthetic*. A `logit_bias` leaves a few tokens, among
which the model and its drafts draw with the same noise, and so often agree. With one token, the drafts are always
right, and with no bias and no temperature they are always wrong. The server verifies them as it does any others.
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
MAX_TRIES = 12
NEAR_ENOUGH = 0.02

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


def few_tokens(count: int, first: int = 300) -> Fields:
    """Among two, a draft's chance is about 85%, and among eight about 70%, though it varies with the tokens."""
    return {"logit_bias": dict.fromkeys(map(str, range(first, first + count)), 100), "temperature": 2}


async def with_chance(client: HttpClient, workload: Workload, chance: float) -> Fields:
    """Of the sets of tokens that it tries, the one with which `Timing.chance` comes nearest to this."""
    count, tried = 4, []
    for number in range(MAX_TRIES):
        fields = {**few_tokens(count, first=300 + 20 * number), "seed": 0}
        error = (await time_requests(Requests(client, fields), workload)).chance - chance
        tried.append((abs(error), fields))
        if abs(error) < NEAR_ENOUGH:
            break
        count = count + 1 if error > 0 else max(count - 1, 2)
    return min(tried, key=lambda pair: pair[0])[1]

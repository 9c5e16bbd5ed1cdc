"""Seeded users for the scheduler's simulation. Each sends a request, waits for its output, and sends the next."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

TURNS = 6
RAMP_SECONDS = 5  # If all began at once, TTFT would measure only that burst.
PAUSE_SECONDS = 0.05  # from the end of an output to the user's next request
SIGMA = 0.8  # of the log-normal lengths
LONGEST = 8  # times the median
OUTPUT_TOKEN = 0
SYSTEM_PROMPTS = range(1, 17)  # the token that each repeats


@dataclass(frozen=True)
class Turn:
    texts: list[tuple[int, int]]  # runs of one token, as (token, length), that make up the prompt
    output_length: int


@dataclass(frozen=True)
class User:
    start: float
    turns: list[Turn]


class Writer:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._tokens = itertools.count(SYSTEM_PROMPTS.stop)

    def length(self, median: int) -> int:
        return max(1, round(median * min(self.random.lognormvariate(0, SIGMA), LONGEST)))

    def text(self, median: int) -> tuple[int, int]:
        """A text unlike any other."""
        return next(self._tokens), self.length(median)


def _chat(writer: Writer) -> list[Turn]:
    turns: list[Turn] = []
    history: list[tuple[int, int]] = []
    for _ in range(TURNS):
        turn = Turn([*history, writer.text(400)], writer.length(150))
        turns.append(turn)
        history = [*turn.texts, (OUTPUT_TOKEN, turn.output_length)]
    return turns


def _system(writer: Writer) -> list[Turn]:
    zipf_weights = [1 / prompt for prompt in SYSTEM_PROMPTS]
    prompts = writer.random.choices(SYSTEM_PROMPTS, zipf_weights, k=TURNS)
    return [Turn([(prompt, 2000), writer.text(100)], writer.length(150)) for prompt in prompts]


def _mixed(writer: Writer) -> list[Turn]:
    medians = writer.random.choices([200, 6000], [9, 1], k=TURNS)
    return [Turn([writer.text(median)], writer.length(150)) for median in medians]


# Users for each DP rank, and what each of them sends.
TRAFFIC: dict[str, tuple[int, Callable[[Writer], list[Turn]]]] = {
    "chat": (64, _chat),
    "system": (64, _system),
    "mixed": (32, _mixed),
}


def make_users(workload: str, dp_size: int, seed: int) -> list[User]:
    users_per_dp_rank, write_turns = TRAFFIC[workload]
    writer = Writer(seed)
    return [
        User(writer.random.uniform(0, RAMP_SECONDS), write_turns(writer)) for _ in range(users_per_dp_rank * dp_size)
    ]

"""A request as the scheduler tracks it."""

import enum
import hashlib
from array import array

from ..protos.engine_pb2 import Request
from ..protos.worker_pb2 import Logprobs


class State(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()  # It waits again once its steps in flight have returned.
    ENDED = enum.auto()


class Sequence:
    def __init__(self, request: Request, arrival: int, owner: object = None) -> None:
        self.request = request
        self.arrival = arrival
        self.owner = owner
        self.state = State.WAITING
        self.tokens = [*request.prompt, *request.output]
        self.prompt_length = len(request.prompt)
        self.max_length = self.prompt_length + request.max_tokens
        self.stop_tokens = frozenset(request.sampling.stop_tokens)
        self.cached_tokens: int | None = None  # as of its first admission
        self.started = False  # whether it has produced anything

        # A NaN spreads to the earlier tokens of its chunk, so a failure may come from another's cached blocks.
        self.borrowed = False  # whether it has read cached blocks
        self.retried = False
        self.spoiled = False  # whether its steps in flight are to be ignored

        # The prompt's log-probabilities: how many are wanted, how many steps were asked for, and those here.
        self.scores_wanted = self.prompt_length - 1 if request.sampling.HasField("prompt_logprobs") else 0
        self.scores_planned = 0
        self.scores: list[Logprobs] = []

        # While it is on a rank:
        self.rank = self.slot = -1
        self.blocks: dict[str, list[int]] = {}  # by pool
        self.planned = 0  # tokens that are in the cache, or will be once the steps in flight have run
        self.published = 0  # blocks offered to the prefix cache
        self.steps_in_flight = 0
        self.tokens_in_flight = 0  # sampled on the device, but not yet seen here

        self._keys = [hashlib.sha256(request.cache_salt.encode()).digest()]

    def __lt__(self, other: "Sequence") -> bool:
        return self.arrival < other.arrival

    @property
    def unplanned(self) -> int:
        """How many tokens a step could take now."""
        length = len(self.tokens) + self.tokens_in_flight
        return length - self.planned if length < self.max_length else 0

    @property
    def skippable(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits nobody needs."""
        if self.retried:
            return 0
        return self.scores_planned if self.scores_planned < self.scores_wanted else len(self.tokens) - 1

    def keys(self, first: int, end: int, block_size: int) -> list[bytes]:
        """The keys of blocks `first` to `end`. A key covers the salt and every token up to its block's end."""
        for index in range(len(self._keys) - 1, end):
            tokens = array("i", self.tokens[index * block_size : (index + 1) * block_size])
            self._keys.append(hashlib.sha256(self._keys[-1] + tokens.tobytes()).digest())
        return self._keys[first + 1 : end + 1]

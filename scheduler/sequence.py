"""A request and its sequences, as the scheduler tracks them."""

import enum
import hashlib
import math
from array import array
from operator import attrgetter
from typing import Any

from podserve.protos.engine_pb2 import Output, Request
from podserve.protos.worker_pb2 import Logprobs

LAST_SAMPLED = -1  # stands in a step for a token that is still in flight
ORDER = attrgetter("order")  # As a key for `bisect`, it spares a call of `Sequence.__lt__` for each comparison.


class State(enum.Enum):
    WAITING = enum.auto()
    PULLING = enum.auto()  # Its prompt's cache is on its way from another engine, and then it waits again.
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()  # It waits again once its steps in flight have returned.
    ENDED = enum.auto()


class Group:
    """The sequences of one request: its choices, its prompts or its inputs. They share what a request may hold."""

    __slots__ = (
        "ceiling", "context", "held_until", "key", "leases", "live", "position", "priority", "running", "turn",
        "waiting",
    )  # fmt: skip

    def __init__(self, priority: int, turn: int, key: tuple[object, int] | None = None) -> None:
        self.priority, self.turn, self.key = priority, turn, key
        self.position: tuple[int, float, int] = priority, 0, turn  # in the queue
        self.waiting: list[Sequence] = []  # oldest first
        self.running: list[Sequence] = []  # likewise
        self.leases: dict[int, int] = {}  # the rank of each that holds blocks for it, oldest first
        self.live = 0  # how many of its sequences have not ended
        self.context = 0  # the sum of the extents of those that run
        self.held_until = self.ceiling = 0

    def hold_back(self, until: int) -> None:
        """Keep it from growing before that step."""
        self.held_until, self.ceiling = until, max(len(self.running), 1)

    def is_held_back(self, step: int) -> bool:
        return step < self.held_until and len(self.running) >= self.ceiling


class Sequence:
    # Without slots, CPython reads an object of 30 or more attributes slowly enough to show in every step.
    __slots__ = (
        "_bare",
        "_keys",
        "admitted_at",
        "arrival",
        "attempt",
        "blocks",
        "borrowed",
        "cached_tokens",
        "drafts_from",
        "expected_hit",
        "extent",
        "group",
        "id",
        "ignored",
        "kept",
        "last_step",
        "lent",
        "mask",
        "max_length",
        "misses",
        "order",
        "owner",
        "patches",
        "planned",
        "prompt_length",
        "proposal",
        "published",
        "queued_at",
        "rank",
        "request",
        "retried",
        "routed_at",
        "scores",
        "scores_planned",
        "scores_wanted",
        "shared",
        "slot",
        "started",
        "state",
        "stop_tokens",
        "sums",
        "tokens",
        "tokens_in_flight",
    )  # fmt: skip

    def __init__(self, request: Request, arrival: int, owner: object = None, group: Group | None = None) -> None:
        self.request = request
        self.arrival = arrival
        self.owner = owner
        self.group = group or Group(request.priority, arrival)
        self.order = self.group.priority, arrival
        self.state = State.WAITING
        self.id, self.attempt = request.id, request.attempt
        # The garbage collector would walk a list's every token, again and again.
        self.tokens = array("i", request.prompt[:] + request.output[:])
        self.prompt_length = len(request.prompt)
        self.max_length = len(self.tokens) + 1 if request.hand_over else self.prompt_length + request.max_tokens
        self.lent = request.lease.boundary  # the blocks that it may still pull
        self.stop_tokens = frozenset(request.sampling.stop_tokens)
        self._bare = not (request.guided or request.alone or request.sampling.HasField("logprobs"))
        self.cached_tokens: int | None = None  # as of its first admission
        self.queued_at = self.admitted_at = 0.0  # The engine, which has a clock, keeps these.
        self.mask = request.mask if request.guided else None  # for its next token; empty until the Api has sent it
        self.started = False  # whether it has produced anything
        self.ignored = False  # whether what its steps in flight produce is dropped, as it has ended or must start over

        # A NaN spreads to the earlier tokens of its chunk, so a failure may come from another's cached blocks.
        self.borrowed = False  # whether it has read cached blocks
        self.retried = False

        self.patches = request.patches[:]
        self.begin_scores()

        self.proposal: tuple[int, list[int]] = 0, []  # the workers' drafts, and the length that they follow
        self.misses = self.drafts_from = 0  # steps in a row with poor drafts, and the length at which it tries again

        self.rank = -1  # the one that it runs on, or waits for
        self.routed_at = 0  # the step in which that was chosen
        self.expected_hit = 0  # how many of its tokens were cached there then

        # While it is on a rank:
        self.slot = -1
        self.blocks: dict[str, list[int]] = {}  # those that it holds, by pool
        self.extent = 0  # its length, rounded up to whole blocks
        self.shared = 0  # blocks that it had in common with an earlier sequence, even if it could not skip them all
        self.kept: tuple[int, ...] = ()  # the boundaries that stay cached as it moves on; none without prefix caching
        self.planned = 0  # tokens that are in the cache, or will be once the steps in flight have run
        self.published = 0  # blocks offered to the prefix cache
        self.last_step = -1  # the latest that it is in
        self.tokens_in_flight = 0  # sampled on the device, but not yet seen here

        self._keys = [hashlib.sha256(repr((request.cache_salt, request.adapter)).encode()).digest()]

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    def begin_scores(self) -> None:
        """Log-probabilities of the prompt, or an embedding, need the hidden states of a run of positions."""
        request = self.request
        scored = self.prompt_length - 1 if request.sampling.HasField("prompt_logprobs") else 0
        self.scores_wanted = self.prompt_length if request.HasField("pool_from") else scored  # the run's end
        self.scores_planned = request.pool_from  # the first that no step has been asked for
        self.scores: list[Logprobs] = []
        self.sums: Any = 0

    def patch_around(self, position: int, patch_tokens: int) -> range | None:
        """The positions of the patch that has this one."""
        for patch in self.patches:
            if patch.start <= position < patch.start + patch_tokens:
                return range(patch.start, patch.start + patch_tokens)
        return None

    @property
    def unplanned(self) -> int:
        """How many tokens a step could take now."""
        if self.mask is not None and (self.tokens_in_flight or not self.mask):
            return 0
        length = len(self.tokens) + self.tokens_in_flight
        return length - self.planned if length < self.max_length else 0

    @property
    def is_ending(self) -> bool:
        """Whether its last token is in flight."""
        return len(self.tokens) + self.tokens_in_flight >= self.max_length

    @property
    def skippable(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits nobody needs."""
        if self.retried:
            return 0
        return self.scores_planned if self.scores_planned < self.scores_wanted else len(self.tokens) - 1

    @property
    def is_plain(self) -> bool:
        """Whether its next tokens need no mask, no step of their own, and nothing sent with them."""
        return self.started and self._bare

    @property
    def has_bad_score(self) -> bool:
        return not all(math.isfinite(score.logprob) for score in self.scores)

    def start(self, output: Output) -> None:
        """Fill in what comes with the first token."""
        output.cached_tokens, output.queue_seconds = self.cached_tokens or 0, self.admitted_at - self.queued_at
        output.prompt_logprobs.extend(self.scores)
        if self.request.HasField("pool_from"):
            output.embedding = (self.sums / (self.prompt_length - self.request.pool_from)).tobytes()
        self.started, self.scores = True, []

    def append(self, token: int) -> Output.Finish | None:
        """Take a sampled token. If it is the last, returns why."""
        self.tokens.append(token)
        if self.mask:
            self.mask = b""
        if token in self.stop_tokens:
            return Output.STOP
        if len(self.tokens) < self.max_length:
            return None
        return Output.LENGTH if self.max_length == self.prompt_length + self.request.max_tokens else Output.HANDED_OVER

    def keys(self, first: int, end: int, block_size: int) -> list[bytes]:
        """The keys of blocks `first` to `end`. A key covers the salt, the adapter, and all up to its block's end."""
        for index in range(len(self._keys) - 1, end):
            tokens = self.tokens[index * block_size : (index + 1) * block_size]
            content = self._keys[-1] + tokens.tobytes()
            for patch in self.patches:
                content += patch.digest + patch.start.to_bytes(4) if patch.start // block_size == index else b""
            self._keys.append(hashlib.sha256(content).digest())
        return self._keys[first + 1 : end + 1]

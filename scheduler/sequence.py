"""A sequence is one choice of a request. Its state is in small records, grouped by who writes them."""

import enum
import functools
import hashlib
import math
from array import array
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import ImagePatch, Logprobs
from podserve.scheduler.slot_table import SlotProgress

NO_DP_RANK = -1
ORDER = attrgetter("order")  # As a key for `bisect`, it spares a call of `Sequence.__lt__` for each comparison.


class Status(enum.Enum):
    WAITING = enum.auto()
    WAITING_FOR_REMOTE_KV = enum.auto()  # It rejoins the queue when its prompt's KV cache has come from another engine.
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()  # It rejoins the queue when its steps in flight have returned.
    FINISHED = enum.auto()


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """The sequences of one request: its choices, its prompts or its inputs. They share what a request may hold."""

    priority: int
    turn: int  # orders the requests that hold equal shares
    key: tuple[object, int] | None = None  # its client, and that client's id for it
    queue_position: tuple[int, float, int] = (0, 0, 0)  # its priority, share and turn when it was last queued
    waiting: list["Sequence"] = field(default_factory=list)  # oldest first
    running: list["Sequence"] = field(default_factory=list)  # likewise
    leases: dict[int, int] = field(default_factory=dict)  # the DP rank of each lease that it holds, oldest first
    unfinished: int = 0
    context: int = 0  # the sum of the extents of its running sequences
    held_until: int = 0  # Before this step, it may not have more than `max_running` sequences running.
    max_running: int = 0

    def hold_back(self, until: int) -> None:
        """Keep it from growing before that step."""
        self.held_until = until
        self.max_running = max(len(self.running), 1)

    def is_held_back(self, step: int) -> bool:
        return step < self.held_until and len(self.running) >= self.max_running


@dataclass(slots=True)
class Params:
    """The parts of the request that are read often. To read them from the message is several times slower."""

    id: int
    attempt: int
    prompt_length: int
    submitted_length: int  # with the output of earlier attempts
    max_length: int  # of the prompt and the output together, in this engine
    stop_tokens: frozenset[int]
    patches: list[ImagePatch]


@dataclass(slots=True)
class Route:
    """Where it runs or waits to run. Written by the scheduler."""

    remote_boundary: int  # the blocks that it may still pull from a prefill engine
    dp_rank: int = NO_DP_RANK
    chosen_at: int = 0  # the step
    expected_hit: int = 0  # how many of its tokens were cached there then


@dataclass(slots=True)
class Allocation:
    """What it holds on its DP rank. Written by `DPRank` and its caches, and made anew for each admission."""

    slot: int = -1
    adapter_slot: int | None = None
    extent: int = 0  # its length with any room for drafts, rounded up to whole blocks
    published: int = 0  # how many of its blocks have been offered to the prefix cache
    shared: int = 0  # blocks that it had in common with an earlier sequence, even if it could not skip them all
    kept: tuple[int, ...] = ()  # the boundaries that stay cached as it moves on; none without prefix caching
    blocks: dict[str, list[int]] = field(default_factory=dict)  # by pool


@dataclass(slots=True)
class Admission:
    """Written as it is admitted. The times come from the engine, since the scheduler has no clock."""

    cached_tokens: int | None = None  # as of its first admission
    read_cached_blocks: bool = False  # in any admission
    may_use_prefix_cache: bool = True  # not after a NaN that cached blocks may have caused
    queued_at: float = 0
    admitted_at: float = 0


@dataclass(slots=True)
class PromptScores:
    """The prompt's log-probabilities, or its embedding. `ScheduledBatch` gathers either over a run of positions."""

    next: int  # the first position that no step has been asked for
    end: int
    logprobs: list[Logprobs] = field(default_factory=list)
    hidden_sum: np.ndarray | None = None

    @classmethod
    def of(cls, request: Request) -> "PromptScores":
        if request.HasField("pool_from"):
            return cls(next=request.pool_from, end=len(request.prompt))
        if request.sampling.HasField("prompt_logprobs"):
            return cls(next=0, end=len(request.prompt) - 1)
        return cls(next=0, end=0)

    def are_finite(self) -> bool:
        return all(math.isfinite(score.logprob) for score in self.logprobs)


@dataclass(slots=True)
class GuideState:
    """Where a sequence is with the masks of its grammar. Written by `Guidance`."""

    masks: list[bytes] = field(default_factory=list)  # for its next token, and for that after each of its drafts
    length: int = 0  # the length of the sequence for which they were made
    steps: deque[int] = field(default_factory=deque)  # those in flight that sample it
    is_slow: bool = False
    was_late: bool = False  # Then it stays slow.


@functools.lru_cache(maxsize=256)
def _token_set(*tokens: int) -> frozenset[int]:
    """Most requests have the same stop tokens, and a set that they share stays in the processor's cache."""
    return frozenset(tokens)


class Sequence:
    __slots__ = (
        "_block_keys", "admission", "allocation", "client", "group", "guide", "order", "params",
        "progress", "prompt_scores", "request", "route", "status", "tokens",
    )  # fmt: skip

    progress: SlotProgress  # only while it holds a slot

    def __init__(self, request: Request, group: SequenceGroup, arrival: int, client: object = None) -> None:
        self.request = request
        self.client = client  # whoever gets its outputs
        self.group = group
        self.order = group.priority, arrival
        self.status = Status.WAITING
        # Not a list, whose every token the garbage collector would walk, again and again.
        self.tokens = array("i", request.prompt[:] + request.output[:])
        self.guide = GuideState() if request.guided else None

        prompt_length = len(request.prompt)
        self.params = Params(
            id=request.id,
            attempt=request.attempt,
            prompt_length=prompt_length,
            submitted_length=len(self.tokens),
            max_length=len(self.tokens) + 1 if request.prefill_only else prompt_length + request.max_tokens,
            stop_tokens=_token_set(*request.sampling.stop_tokens),
            patches=request.patches[:],
        )
        self.route = Route(remote_boundary=request.lease.boundary)
        self.allocation = Allocation()
        self.admission = Admission()
        self.prompt_scores = PromptScores.of(request)
        self._block_keys = [hashlib.sha256(repr((request.cache_salt, request.adapter)).encode()).digest()]

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def output_length(self) -> int:
        """With the tokens of earlier attempts."""
        return len(self.tokens) - self.params.prompt_length

    @property
    def has_started(self) -> bool:
        """Whether it has produced a token in this engine."""
        return len(self.tokens) > self.params.submitted_length

    @property
    def is_finishing(self) -> bool:
        """Whether its last token is in flight, unless a draft is rejected."""
        return len(self.tokens) + self.progress.in_flight >= self.params.max_length

    @property
    def lacks_mask(self) -> bool:
        """Whether it has a grammar, and no mask for the token after those that have come back."""
        return self.guide is not None and self.guide.length != len(self.tokens)

    @property
    def awaits_mask(self) -> bool:
        """Whether a running sequence must sit out a step, which its slow grammar would hold up."""
        return self.guide is not None and self.guide.is_slow and (self.lacks_mask or self.progress.in_flight > 0)

    def tokens_to_prefill(self) -> int:
        """The tokens left to compute, for a running sequence with no token in flight."""
        return len(self.tokens) - self.progress.scheduled

    def skippable_tokens(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits nobody needs."""
        if not self.admission.may_use_prefix_cache:
            return 0
        if self.prompt_scores.next < self.prompt_scores.end:
            return self.prompt_scores.next
        return len(self.tokens) - 1

    def patch_around(self, position: int, patch_tokens: int) -> range | None:
        """The positions of the image patch that has this one."""
        for patch in self.params.patches:
            if patch.start <= position < patch.start + patch_tokens:
                return range(patch.start, patch.start + patch_tokens)
        return None

    def block_keys(self, first: int, end: int, block_size: int) -> list[bytes]:
        """The keys of blocks `first` to `end`. A key covers the salt, the adapter, and all up to its block's end."""
        keys = self._block_keys
        for index in range(len(keys) - 1, end):
            content = keys[-1] + self.tokens[index * block_size : (index + 1) * block_size].tobytes()
            for patch in self.params.patches:
                if patch.start // block_size == index:
                    content += patch.digest + patch.start.to_bytes(4)
            keys.append(hashlib.sha256(content).digest())
        return keys[first + 1 : end + 1]

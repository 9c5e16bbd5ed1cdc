"""The sequences that follow their grammar in one process, and whether steps can afford to wait for it."""

import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from podserve.common.grammar.grammar_worker import Answer, Query
from podserve.common.grammar.processes import GrammarProcesses
from podserve.scheduler.guidance import MaskRequest
from podserve.scheduler.sequence import Sequence, SequenceGroup

if TYPE_CHECKING:
    from podserve.scheduler.engine.matchers import Matchers

# Masks that take longer than this share of a step delay it, since they must also travel to the workers.
HIDDEN_SHARE = 0.5
# Such delays add up, and this share of a step is forgiven with each reply. So steps lose no more than that on average.
FORGIVEN_SHARE = 0.05
SLOW_DELAY_SECONDS = 0.02  # A process is slow while the sum is above this.


class ProcessKey(NamedTuple):
    """Sequences with the same one may share a process."""

    pool: GrammarProcesses
    lark: str
    owner: SequenceGroup | None = None  # the only request that may use it


@dataclass(eq=False, slots=True)
class Matcher:
    """The engine's record of where one sequence is in its grammar."""

    sequence: Sequence
    process: "MatcherProcess"
    number: int  # in that process
    length: int  # how many of the sequence's tokens that process has been given, counting the prompt's
    awaited: MaskRequest | None = None
    has_lost_process: bool = False


class MatcherProcess:
    def __init__(self, key: ProcessKey, matchers: "Matchers", is_urgent: bool) -> None:
        self.key = key
        self.members: dict[Sequence, Matcher] = {}
        self.sequences_seen = 0
        self.slow_replies = 0  # in a row
        self.child = key.pool.start(key.lark, self, is_urgent)
        self._matchers = matchers
        self._unsent: list[tuple[Matcher, MaskRequest]] = []
        self._unanswered: deque[list[tuple[Matcher, MaskRequest]]] = deque()
        self._is_compiled = False
        self._job_began = 0.0
        self._delay_seconds = 0.0

    @property
    def is_slow(self) -> bool:
        return self._delay_seconds > SLOW_DELAY_SECONDS

    @property
    def has_queries(self) -> bool:
        return bool(self._unanswered)

    @property
    def has_several_requests(self) -> bool:
        return len({sequence.group for sequence in self.members}) > 1

    def busy_seconds(self) -> float:
        """Spent so far on the next reply. A compilation does not count, since all its members need that."""
        return time.monotonic() - self._job_began if self._is_compiled and self._unanswered else 0

    def add(self, sequence: Sequence) -> Matcher:
        self.sequences_seen += 1
        matcher = self.members[sequence] = Matcher(sequence, self, self.sequences_seen, sequence.params.prompt_length)
        return matcher

    def remove(self, matcher: Matcher) -> None:
        matcher.awaited = None
        del self.members[matcher.sequence]
        self.child.forget(matcher.number)

    def distrust(self, step_seconds: float) -> None:
        """It counts as slow until a few replies have been quick."""
        self._delay_seconds = SLOW_DELAY_SECONDS + 4 * FORGIVEN_SHARE * step_seconds

    def queue(self, matcher: Matcher, request: MaskRequest) -> None:
        matcher.awaited = request
        self._unsent.append((matcher, request))

    def flush(self) -> None:
        """Send all that is queued as one message."""
        if not self._unsent:
            return
        queries: list[Query] = []
        for matcher, (sequence, length, drafts) in self._unsent:
            queries.append((matcher.number, sequence.tokens[matcher.length : length].tolist(), drafts))
            matcher.length = length
        self.child.ask(queries)
        if not self._unanswered:
            self._job_began = time.monotonic()
        self._unanswered.append(self._unsent)
        self._unsent = []

    def on_answers(self, answers: list[Answer], seconds: float) -> None:
        self._is_compiled = True
        self._job_began = time.monotonic()
        self._count_delay(seconds, self._matchers.step_seconds)
        answered = []
        for (matcher, request), answer in zip(self._unanswered.popleft(), answers, strict=True):
            if matcher.awaited is request:  # Or else it has ended, or asked again.
                matcher.awaited = None
                answered.append((request, answer))
        self._matchers.deliver(self, answered)

    def on_death(self) -> None:
        self._matchers.replace(self)

    def _count_delay(self, seconds: float, step_seconds: float) -> None:
        delay = max(seconds - HIDDEN_SHARE * step_seconds, 0) - FORGIVEN_SHARE * step_seconds
        # The upper bound lets a grammar that has been slow for long become quick again.
        self._delay_seconds = min(max(self._delay_seconds + delay, 0), 2 * SLOW_DELAY_SECONDS)
        self.slow_replies = self.slow_replies + 1 if self.is_slow else 0

"""How many drafts a step should have: the number that gives the most tokens a second, which may be none.

Both sides of that are measured. Acceptance is counted over recent steps. A step's time is kept for each number of
drafts and each load, since drafts are nearly free for one sequence, and cost as much as any token in a full batch.
Now and then another number is tried, so that what is known of it stays true.
"""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

PERIOD = 6  # steps for which a choice holds, so that they can be timed
FEWEST_BETWEEN_TRIALS, MOST_BETWEEN_TRIALS = 4, 48  # periods. They double while trials change nothing.
CLEAR_GAIN = 1.3  # Drafts that gain this much are not compared with plain steps again.
# The most drafts are tried too if they would give so many times the tokens. On a CPU, one costs as much as three.
FAR_GAIN = 2
MEMORY = 0.92  # of the weight of a verified draft, from one step to the next
TIMES_KEPT = 5
LEAST_DRAFT_COST = 0.01  # of a step
# Until they have been measured:
USUAL_ACCEPTANCE = 0.7
USUAL_DRAFT_COST = 0.1  # of a plain step


class StepKind(NamedTuple):
    decodes: int  # of the fullest DP rank
    drafts: int

    @property
    def load(self) -> int:
        """Steps whose decodes round up to the same power of two are taken to be alike."""
        return (self.decodes - 1).bit_length()


@dataclass
class Load:
    """What is known of the steps at one load."""

    seconds: dict[int, deque[float]] = field(default_factory=dict)  # by the number of drafts, the latest
    last_used: dict[int, int] = field(default_factory=dict)  # likewise, the period
    best: int = 0
    chosen: int = 0
    steps: int = 0
    between_trials: int = FEWEST_BETWEEN_TRIALS
    next_trial: int = FEWEST_BETWEEN_TRIALS

    def costs(self, most: int) -> list[float]:
        """Of each number of drafts. Fewer never cost more, whatever held up the steps that were last timed."""
        costs = []
        for drafts in range(most + 1):
            nearest = min(self.seconds, key=lambda timed: abs(timed - drafts), default=0)
            seconds = statistics.median(self.seconds.get(nearest, [1]))
            costs.append(seconds * (1 + USUAL_DRAFT_COST * drafts) / (1 + USUAL_DRAFT_COST * nearest))
        for drafts in reversed(range(most)):
            costs[drafts] = min(costs[drafts], costs[drafts + 1] / (1 + LEAST_DRAFT_COST))
        return costs


class DraftPolicy:
    def __init__(self) -> None:
        self._loads: dict[int, Load] = defaultdict(Load)
        self._acceptance = USUAL_ACCEPTANCE  # the chance of a draft whose predecessors were accepted
        self._evidence = 1.0  # the weight of the drafts behind that
        self._share = 1.0  # of the decodes that have drafts, in a step in which any has
        self._last_steps: deque[tuple[tuple[int, int] | None, float]] = deque(maxlen=3)

    def choose(self, decodes: int, most: int) -> int:
        """Call it once for each step."""
        load = self._loads[StepKind(decodes, 0).load]
        period, in_period = divmod(load.steps, PERIOD)
        load.steps += 1
        self._evidence *= MEMORY
        if not in_period:
            load.chosen = self._choose_for_period(load, period, most)
            load.last_used[load.chosen] = period
        return min(load.chosen, most)

    def record_acceptance(self, accepted: int, first_rejected: int, share: float) -> None:
        """Drafts after a sequence's first rejected one tell nothing."""
        weight = self._evidence + accepted + first_rejected
        self._acceptance = (self._acceptance * self._evidence + accepted) / weight
        self._evidence = weight
        self._share += (share - self._share) / PERIOD

    def record_time(self, kind: StepKind | None, now: float) -> None:
        """A step's result has come. It is timed with the one before, whose result may only have been late."""
        self._last_steps.append(((kind.load, kind.drafts) if kind else None, now))
        kinds, times = zip(*self._last_steps, strict=True)
        if kind and kinds.count(kinds[-1]) == 3 and times[-1] > times[0]:
            seconds = self._loads[kind.load].seconds.setdefault(kind.drafts, deque(maxlen=TIMES_KEPT))
            seconds.append((times[-1] - times[0]) / 2)

    def _choose_for_period(self, load: Load, period: int, most: int) -> int:
        speeds = [self._tokens(drafts) / cost for drafts, cost in enumerate(load.costs(most))]
        best = speeds.index(max(speeds))
        if bool(best) != bool(load.best):
            load.between_trials = FEWEST_BETWEEN_TRIALS
            load.next_trial = period + FEWEST_BETWEEN_TRIALS
        load.best = best
        if period < load.next_trial:
            return best

        load.between_trials = min(2 * load.between_trials, MOST_BETWEEN_TRIALS)
        load.next_trial = period + load.between_trials
        trials = [drafts for drafts in (best + 1, best - 1) if 0 < drafts <= most]
        if self._tokens(most) >= FAR_GAIN * self._tokens(best):
            trials.append(most)
        if best and (0 not in load.seconds or speeds[best] < CLEAR_GAIN * speeds[0]):
            trials.insert(0, 0)
        return min(trials, key=lambda drafts: load.last_used.get(drafts, -1), default=best)

    def _tokens(self, drafts: int) -> float:
        """Those that a step is expected to give a sequence."""
        return 1 + self._share * sum(self._acceptance**depth for depth in range(1, drafts + 1))

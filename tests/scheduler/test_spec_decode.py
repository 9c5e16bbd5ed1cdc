"""How many drafts steps have, and what they leave in the cache. `test_properties.py` shows that outputs stay right."""

import itertools
import random
from collections import deque

import pytest

from podserve.config.options import Speculation
from podserve.protos.engine_pb2 import FinishReason, Request
from podserve.protos.tokens import FAILED, NO_DRAFT, REJECTED
from podserve.protos.worker_pb2 import Capacity, StepResult
from podserve.scheduler.scheduler import Scheduler
from support.simulated_worker import MIXES, Device, alone, rows_of, run_step

SIZES = {"max_num_seqs": 64, "max_num_batched_tokens": 512, "max_model_len": 4000, "block_size": 64, "dp_size": 1}


def make(max_draft_tokens=192, **options):
    capacity = Capacity(**SIZES, blocks={"full": 5000}, max_draft_tokens=max_draft_tokens)
    return Scheduler(capacity, speculation=Speculation(method="ngram", **options))


def memory_bound(tokens, rounds):
    return 1 + 0.002 * tokens + 0.15 * rounds


def compute_bound(tokens, rounds):
    return 1 + 0.2 * tokens + 0.15 * rounds


def run(scheduler, sequences, acceptance, seconds=memory_bound, tokens=1000, found=lambda slot: True):
    """Returns the time against that of plain steps, and the number of drafts in each step."""
    for _ in range(sequences):
        scheduler.add(Request(prompt=[1], max_tokens=tokens))
    rng, steps, now, drafts = random.Random(0), deque(), 0, []
    while steps.extend(scheduler.schedule_all()) or steps:
        step = steps.popleft()
        (batch,), sampled = step.dp_ranks, []
        for count in batch.counts:
            kept = 1
            while kept < count and rng.random() < acceptance(len(drafts)):
                kept += 1
            sampled += [1] * kept + [REJECTED] * (count - kept)
        proposed = [1 if found(slot) else NO_DRAFT for slot in batch.slots for _ in range(step.num_drafts)]
        now += seconds(len(batch.tokens), step.num_drafts) * rng.uniform(0.95, 1.05)
        scheduler.process(StepResult(id=step.id, dp_ranks=[{"tokens": sampled, "drafts": proposed}]), now)
        drafts.append(len(batch.tokens) - len(batch.slots))
    return now / (tokens * seconds(sequences, 0)), drafts


def test_steps_with_drafts_overlap_and_cross_blocks():
    scheduler = make(adaptive=False)
    _, drafts = run(scheduler, 1, lambda step: 1)
    assert drafts == [0, 0] + [3] * 249 + [1]
    assert (scheduler.speculator.drafted, scheduler.speculator.accepted) == (748, 748)

    scheduler.add(Request(prompt=[1], max_tokens=99))
    assert [list(scheduler.schedule().dp_ranks[0].tokens) for _ in range(4)] == [[1], [-1], [-1] * 4, [-1] * 4]


@pytest.mark.parametrize("sequences", [1, 64])
@pytest.mark.parametrize("seconds", [memory_bound, compute_bound])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.7, 1])
def test_drafts_are_nearly_as_fast_as_their_best_fixed_number_which_may_be_none(sequences, seconds, acceptance):
    tokens = [sum(acceptance**depth for depth in range(count + 1)) for count in range(4)]
    best = min(seconds(sequences * (1 + count), count) / tokens[count] for count in range(4)) / seconds(sequences, 0)
    taken, _ = run(make(), sequences, lambda step: acceptance, seconds, tokens=2000)
    assert taken < 1.07 * best and taken < 1.05


def test_drafts_come_back_when_they_get_better():
    _, drafts = run(make(), 1, lambda step: step > 500, tokens=3000)
    assert sum(drafts[100:500]) < 40 and sum(drafts[-200:]) > 550


def test_drafts_come_back_after_slow_steps_even_if_a_single_one_does_not_pay():
    steps = itertools.count()

    def like_a_cpu_that_is_busy_at_first(tokens, rounds):
        return (1 if tokens == 1 else 2.7) * (3 if next(steps) < 40 and tokens > 1 else 1)

    _, drafts = run(make(), 1, lambda step: 1, like_a_cpu_that_is_busy_at_first, tokens=2000)
    assert 0 in drafts[10:60] and sum(drafts[-200:]) > 550


@pytest.mark.parametrize("limit", [{"max_draft_tokens": 7}, {"disable_by_batch_size": 8}])
def test_a_large_batch_gets_no_drafts(limit):
    assert any(run(make(adaptive=False, **limit), 7, lambda step: 1, tokens=20)[1])
    assert not any(run(make(adaptive=False, **limit), 8, lambda step: 1, tokens=20)[1])


def test_a_sequence_whose_lookup_finds_nothing_takes_no_rows_for_drafts():
    _, drafts = run(make(adaptive=False), 10, lambda step: 1, tokens=100, found=lambda slot: slot == 0)
    assert set(drafts[4:20]) == {3}


def test_a_stop_token_among_the_drafts_is_the_last_token():
    scheduler = make(adaptive=False)
    sequence = scheduler.add(Request(prompt=[1], max_tokens=50, sampling={"stop_tokens": [5]}))
    for result in {"tokens": [1]}, {"tokens": [2], "drafts": [4, 5, 6]}, {"tokens": [4, 5, 6, 7], "drafts": [8] * 3}:
        step = scheduler.schedule()
        outputs = scheduler.process(StepResult(id=step.id, dp_ranks=[result]))
    assert step.dp_ranks[0].tokens == [2, 4, 5, 6]
    assert [(token, details.finish) for _, token, details in rows_of(outputs)] == [(4, 0), (5, FinishReason.STOP)]
    assert sequence.output_length == 4


def test_a_guided_sequence_that_starts_over_after_a_nan_among_its_drafts_asks_for_its_mask():
    scheduler, prompt = make(adaptive=False), [1] * 70
    scheduler.add(Request(prompt=prompt, max_tokens=1))
    scheduler.process(StepResult(id=scheduler.schedule().id, dp_ranks=[{"tokens": [1]}]))
    sequence = scheduler.add(Request(prompt=prompt, max_tokens=50, guided=True))
    drafts = {"drafts": [4, 5, 6]}
    for result in {"tokens": [1]}, {"tokens": [2], **drafts}, {"tokens": [4, FAILED, REJECTED, REJECTED], **drafts}:
        scheduler.guidance.deliver(*scheduler.guidance.take_requests(), [b"any"] * 4, is_slow=False)
        step = scheduler.schedule()
        assert list(scheduler.guidance.ready_masks())
        scheduler.process(StepResult(id=step.id, dp_ranks=[result]))
    scheduler.guidance.deliver(*scheduler.guidance.take_requests(), [b"any"], is_slow=False)
    assert scheduler.schedule().dp_ranks[0].tokens == sequence.tokens.tolist() == [*prompt, 1, 2, 4]


@pytest.mark.parametrize("pp_size", [1, 2])
@pytest.mark.parametrize("mix", MIXES)
def test_the_next_turn_finds_what_drafts_computed(mix, pp_size):
    blocks = dict.fromkeys(mix.split(), 40)
    capacity = Capacity(**SIZES | {"block_size": 16}, pp_size=pp_size, window=20, blocks=blocks, max_draft_tokens=3)
    scheduler, devices = Scheduler(capacity, True, Speculation(model="draft", adaptive=False)), [Device(capacity)]

    def complete(request):
        scheduler.add(request)
        results, rows = deque(), []
        while results.extend(run_step(devices, step)[0] for step in scheduler.schedule_all()) or results:
            rows += rows_of(scheduler.process(results.popleft()))
        assert [token for _, token, _ in rows] == alone(request)
        return rows[0][2].cached_tokens

    first = Request(prompt=[1, 2], max_tokens=70)
    complete(first)
    assert scheduler.speculator.accepted > 20
    assert complete(Request(prompt=[1, 2, *alone(first), 3], max_tokens=5)) == 64

"""When a step is repeated. `test_properties.py` shows that repeating changes no token."""

import pytest

from podserve.protos.engine_pb2 import FinishReason, Request
from podserve.protos.worker_pb2 import Capacity, DPRankResult, Sampling, StepResult
from podserve.scheduler.scheduler import Scheduler
from support.simulated_worker import rows_of


def make(pool="full", slots=4):
    capacity = Capacity(
        dp_size=1,
        max_num_seqs=slots,
        max_num_batched_tokens=32,
        token_buckets=[1, 32],
        max_model_len=100,
        block_size=16,
        blocks={pool: 16},
        num_scheduler_steps=4,
    )
    scheduler = Scheduler(capacity)
    scheduler.steps_are_short = True
    return scheduler


def request(prompt=(1, 2), max_tokens=30, guided=False, **sampling):
    sampling = Sampling(repetition_penalty=1, **sampling)
    return Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling, guided=guided)


def finish(scheduler, step, tokens=None):
    tokens = tokens or [7] * len(step.dp_ranks[0].sampled) * (step.num_steps or 1)
    return list(rows_of(scheduler.process(StepResult(id=step.id, dp_ranks=[DPRankResult(tokens=tokens)]))))


def run(scheduler):
    """Each step's count of decodes, and all outputs."""
    steps, counts, outputs = [], [], []
    while steps := [*steps, *scheduler.schedule_all()]:
        counts.append(steps[0].num_steps or 1)
        outputs += finish(scheduler, steps.pop(0))
    return counts, outputs


def second_step(scheduler, *requests):
    for each in requests:
        scheduler.add(each)
    finish(scheduler, scheduler.schedule())
    return scheduler.schedule()


def test_a_lone_sequence_s_steps_repeat_within_its_blocks_and_its_length():
    scheduler = make()
    scheduler.add(request(max_tokens=25))
    counts, outputs = run(scheduler)
    assert counts == [1, 1, 1, 4, 4, 4, 4, 4, 1, 1]
    assert len(outputs) == 25


def test_only_one_waits_behind_the_one_that_runs():
    scheduler = make()
    second_step(scheduler, request())
    assert [step.num_steps for step in scheduler.schedule_all()] == [4]


@pytest.mark.parametrize(
    ("requests", "slots", "short"),
    [([request()], 4, False), ([request(logprobs=0)], 4, True), ([request()] * 2, 4, True), ([request()] * 2, 1, True)],
    ids=["slow", "log-probabilities", "two run", "one waits"],
)
def test_other_steps_are_not_repeated(requests, slots, short):
    scheduler = make(slots=slots)
    scheduler.steps_are_short = short
    assert second_step(scheduler, *requests).num_steps == 0


def test_a_guided_sequence_needs_a_mask_for_each_token():
    scheduler = make()
    scheduler.add(request(guided=True))
    scheduler.guidance.deliver(*scheduler.guidance.take_requests(), [b"first"], is_slow=False)
    finish(scheduler, scheduler.schedule())
    assert scheduler.schedule().num_steps == 0


@pytest.mark.parametrize(("end", "sent", "reason"), [(9, 9, FinishReason.STOP), (-1, 0, FinishReason.ERROR)])
def test_nothing_follows_a_stop_token_or_a_failure(end, sent, reason):
    scheduler = make()
    outputs = finish(scheduler, second_step(scheduler, request(stop_tokens=[9])), [5, end, 6, end])
    assert [(token, details.finish) for _, token, details in outputs] == [(5, 0), (sent, reason)]
    assert scheduler.dp_ranks[0].status().blocks_in_use == 0


@pytest.mark.parametrize("pool", ["full", "state"])
def test_the_next_turn_finds_what_repeated_steps_computed(pool):
    scheduler = make(pool)
    scheduler.add(request(max_tokens=40))
    assert 4 in run(scheduler)[0]
    scheduler.add(request([1, 2, *[7] * 40], max_tokens=1))
    assert run(scheduler)[1][0][2].cached_tokens == 32

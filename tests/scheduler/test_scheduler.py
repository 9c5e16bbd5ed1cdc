import pytest

from podserve.protos.engine_pb2 import FinishReason, OutputDetails, Outputs, Request
from podserve.protos.worker_pb2 import Capacity, DPRankResult, Sampling, StepResult
from podserve.scheduler.scheduler import Scheduler
from support.simulated_worker import rows_of


def make(blocks=16, budget=8, pool="full", **options):
    capacity = Capacity(
        dp_size=1,
        max_num_seqs=4,
        max_num_batched_tokens=budget,
        max_model_len=100,
        block_size=4,
        blocks={pool: blocks},
    )
    return Scheduler(capacity, **options)


def request(prompt, max_tokens=1, sampling=None, **fields):
    sampling = Sampling(repetition_penalty=1, **(sampling or {}))
    return Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling, **fields)


def finish(scheduler, step, token=7):
    result = StepResult(id=step.id, dp_ranks=[DPRankResult(tokens=[token] * len(step.dp_ranks[0].sampled))])
    return [details for _, _, details in rows_of(scheduler.process(result))]


def run(scheduler, token=7):
    outputs = []
    while step := scheduler.schedule():
        outputs += finish(scheduler, step, token)
    return outputs


def cached(scheduler, prompt, **fields):
    scheduler.add(request(prompt, **fields))
    return run(scheduler)[0].cached_tokens


def test_a_long_prompt_is_chunked_beside_a_decode():
    scheduler = make()
    scheduler.add(request([1, 2], max_tokens=10))
    finish(scheduler, scheduler.schedule())
    scheduler.add(request(range(20)))
    counts = []
    for _ in range(3):
        step = scheduler.schedule()
        counts.append(list(step.dp_ranks[0].counts))
        finish(scheduler, step)
    assert counts == [[1, 7], [1, 7], [1, 6]]


def test_the_next_step_is_planned_before_the_last_returns_and_carries_only_changes():
    scheduler = make()
    scheduler.add(request([1, 2, 3], max_tokens=3))
    first, second, third = (scheduler.schedule().dp_ranks[0] for _ in range(3))
    assert (len(first.resets), list(first.tokens)) == (1, [1, 2, 3])
    assert (len(second.resets), list(second.tokens), len(second.grants)) == (0, [-1], 0)
    assert list(third.grants["full"].indices) == [1]
    assert scheduler.schedule() is None


def test_a_cancelled_sequence_keeps_its_blocks_until_its_step_returns():
    scheduler = make()
    sequence = scheduler.add(request(range(8), max_tokens=5))
    step = scheduler.schedule()
    scheduler.cancel(sequence)
    assert scheduler.dp_ranks[0].status().blocks_in_use == 2
    assert finish(scheduler, step) == []
    assert scheduler.dp_ranks[0].status().blocks_in_use == 0


def test_each_client_gets_one_message_of_columns_in_which_only_first_and_last_tokens_have_details():
    scheduler = make()
    for number, client in enumerate(["first", "second", "first"]):
        scheduler.add(request([1], max_tokens=2 + number, id=number, attempt=10 + number), client)

    def messages(tokens):
        outputs = scheduler.process(StepResult(id=scheduler.schedule().id, dp_ranks=[DPRankResult(tokens=tokens)]))
        return {client: message.outputs for client, message in outputs.messages().items()}

    assert messages([1, 2, 3])["first"].details.keys() == {0, 1}
    assert messages([5, 6, 7]) == {
        "first": Outputs(ids=[0, 2], attempts=[10, 12], tokens=[5, 7], details={0: {"finish": FinishReason.LENGTH}}),
        "second": Outputs(ids=[1], attempts=[11], tokens=[6]),
    }


def test_the_least_recently_used_prefix_is_evicted_first():
    scheduler = make(blocks=7)
    a, b, c = ([token] * 9 for token in (1, 2, 3))
    assert [cached(scheduler, prompt) for prompt in (a, b, a, c)] == [0, 0, 8, 0]
    assert cached(scheduler, [4] * 9) == 0
    assert [cached(scheduler, prompt) for prompt in (a, b)] == [8, 0]


def test_a_prefix_hit_needs_the_same_beginning_and_the_same_salt():
    scheduler = make()
    assert cached(scheduler, [1] * 4 + [2] * 5) == 0
    assert cached(scheduler, [2] * 5) == 0
    assert cached(scheduler, [1] * 4 + [2] * 5, cache_salt="tenant") == 0
    assert cached(scheduler, [1] * 4 + [2] * 5, cache_salt="tenant") == 8
    assert cached(scheduler, [1] * 4 + [2] * 4) == 4  # The last token is always computed.


def test_an_output_is_cached_for_the_next_turn():
    scheduler = make()
    scheduler.add(request([1] * 3, max_tokens=10))
    run(scheduler)
    assert cached(scheduler, [1] * 3 + [7] * 10 + [2]) == 12


def test_choices_that_arrive_together_compute_their_prompt_once():
    scheduler = make(budget=32)
    for _ in range(3):
        scheduler.add(request(range(13)))
    run(scheduler)
    assert scheduler.prompt_tokens_computed == 13 + 1 + 1


def test_prefix_caching_can_be_turned_off():
    scheduler = make(prefix_caching=False)
    assert [cached(scheduler, range(9)) for _ in range(2)] == [0, 0]


def test_the_blocks_of_a_failed_row_are_not_cached():
    scheduler = make()
    scheduler.add(request(range(20)))
    assert [details.finish for details in run(scheduler, token=-1)] == [FinishReason.ERROR]
    assert cached(scheduler, range(20)) == 0


def test_a_request_goes_on_from_the_output_of_an_earlier_attempt():
    scheduler = make()
    scheduler.add(request([1, 2], max_tokens=3, sampling={"presence_penalty": 1}, output=[5, 6], attempt=2))
    step = scheduler.schedule()
    reset = step.dp_ranks[0].resets[0]
    assert (list(reset.history), reset.prompt_length) == ([1, 2, 5, 6], 2)
    outputs = scheduler.process(StepResult(id=step.id, dp_ranks=[DPRankResult(tokens=[7])]))
    last = OutputDetails(finish=FinishReason.LENGTH)
    assert outputs.messages()[None].outputs == Outputs(ids=[0], attempts=[2], tokens=[7], details={0: last})


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "fits"), [(0, 1, False), (1, 0, False), (60, 5, True), (60, 6, False)]
)
def test_a_request_that_could_never_run_is_refused(prompt, max_tokens, fits):
    assert (make().validation_error(request(range(prompt), max_tokens)) is None) == fits


@pytest.mark.parametrize(("short", "slow", "in_flight"), [(False, False, 2), (True, False, 3), (True, True, 2)])
def test_a_third_step_is_in_flight_only_if_steps_are_short_and_no_grammar_is_slow(short, slow, in_flight):
    scheduler = make()
    scheduler.steps_are_short = short
    scheduler.add(request([1, 2], max_tokens=10))
    scheduler.add(request([3, 4], max_tokens=10, guided=True))
    for asked in scheduler.guidance.take_requests():
        scheduler.guidance.deliver(asked, [b"any"], slow)
    assert len(list(scheduler.schedule_all())) == in_flight


def test_a_third_step_in_flight_costs_no_snapshot_of_a_recurrent_state():
    scheduler, steps = make(pool="state"), []
    scheduler.steps_are_short = True
    scheduler.add(request([1, 2], max_tokens=12))
    while steps := [*steps, *scheduler.schedule_all()]:
        finish(scheduler, steps.pop(0))
    assert cached(scheduler, [1, 2, *[7] * 12]) == 12

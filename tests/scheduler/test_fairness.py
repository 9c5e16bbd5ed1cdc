"""How requests share an engine. `test_properties.py` shows that it keeps every output right."""

import itertools
import random
from collections import deque

import pytest

from podserve.bench.simulator.workers import fake_result
from podserve.common.capacity import fits_queue
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import Capacity, Sampling
from podserve.scheduler.preemption import HOLD_STEPS
from podserve.scheduler.scheduler import MAX_ADMISSIONS, REROUTE_STEPS, Scheduler
from podserve.scheduler.sequence import Status

ENDLESS = 8000


class Driver:
    def __init__(self, slots=8, blocks=10_000, dp_size=1, pp_size=1, budget=64, caching=True):
        capacity = Capacity(
            dp_size=dp_size,
            pp_size=pp_size,
            max_num_seqs=slots,
            max_num_batched_tokens=budget,
            max_model_len=10_000,
            block_size=16,
            blocks={"full": blocks},
        )
        self.scheduler, self.in_flight, self.numbers = Scheduler(capacity, caching), deque(), itertools.count(1)

    def add(self, count=1, prompt=3, max_tokens=ENDLESS, client=None, **fields):
        """One request of so many different prompts."""
        fields = {"group": next(self.numbers), "max_tokens": max_tokens, "sampling": Sampling()} | fields
        requests = [Request(prompt=[next(self.numbers)] * prompt, **fields) for _ in range(count)]
        return [self.scheduler.add(request, client) for request in requests]

    def run(self, steps):
        for _ in range(steps):
            self.in_flight.extend(self.scheduler.schedule_all())
            if self.in_flight:
                self.scheduler.process(fake_result(self.in_flight.popleft()))


def running(sequences):
    return sum(sequence.status is Status.RUNNING for sequence in sequences)


def finished(sequences):
    return sum(sequence.status is Status.FINISHED for sequence in sequences)


@pytest.mark.parametrize("seed", range(30))
def test_beside_large_requests_a_short_one_ends_promptly_whatever_is_scarce(seed):
    rng = random.Random(seed)
    dp_size, slots, pp_size = rng.choice([1, 2, 4]), rng.choice([6, 16]), rng.choice([1, 1, 2])
    driver = Driver(slots, rng.choice([40, 10_000]), dp_size, pp_size, rng.choice([slots, 64]), rng.random() < 0.5)
    for _ in range(rng.randint(1, 3)):
        driver.add(rng.choice([80, 256]), prompt=rng.choice([3, 40]), max_tokens=rng.choice([1, 100]))
        driver.run(rng.randrange(30))
    for _ in range(3):
        short = driver.add(max_tokens=2)
        # At worst a prompt under way on each slot takes the steps' tokens first.
        driver.run(REROUTE_STEPS + 10 * pp_size + 40 * slots // driver.scheduler.capacity.max_num_batched_tokens)
        assert finished(short)


@pytest.mark.parametrize("dp_size", [1, 4])
def test_a_request_alone_has_every_slot_and_later_ones_get_equal_shares(dp_size):
    driver, requests = Driver(slots=48 // dp_size, dp_size=dp_size), []
    for count in (1, 2, 3):
        requests.append(driver.add(256))
        driver.run(25)
        assert [running(request) for request in requests] == [48 // count] * count
    driver.run(2 * HOLD_STEPS)
    assert driver.scheduler.preemptions == 24 + 16  # no more than had to change hands
    for sequence in requests[1] + requests[2]:
        driver.scheduler.cancel(sequence)
    driver.run(25)
    assert running(requests[0]) == 48


def test_requests_of_two_api_servers_are_apart_though_their_ids_are_the_same():
    driver = Driver()
    first = driver.add(8, client="first", group=0)
    driver.run(5)
    second = driver.add(8, client="second", group=0)
    driver.run(10)
    assert (running(first), running(second)) == (4, 4)


def test_blocks_are_shared_by_what_a_request_holds_and_not_by_its_count_of_sequences():
    driver = Driver(slots=64, blocks=200, budget=1024)
    long = driver.add(20, prompt=400)
    driver.run(10)
    assert running(long) == 7
    short = driver.add(64, prompt=50)
    driver.run(10)
    held = [26 * running(long), 4 * running(short)]
    assert min(held) >= 200 / 2 - 26  # half of the blocks, to within one sequence


def test_small_sequences_preempt_no_more_large_ones_than_they_need():
    driver = Driver(slots=64, blocks=190, budget=1024)
    driver.add(20, prompt=400)
    driver.run(10)
    short = driver.add(8)
    driver.run(5)
    assert (running(short), driver.scheduler.preemptions) == (8, 1)


def test_when_blocks_run_out_the_large_request_gives_way_and_not_the_youngest():
    driver = Driver(slots=16, blocks=30)
    driver.add(8)
    driver.run(3)
    (single,) = driver.add()
    for _ in range(150):
        driver.run(1)
        assert single.status is Status.RUNNING
    assert driver.scheduler.preemptions


def test_many_large_requests_of_short_work_take_turns_with_a_newcomer():
    driver = Driver(slots=2)
    for _ in range(5):
        driver.add(200, prompt=100, max_tokens=1)
    driver.run(20)
    short = driver.add(max_tokens=1)
    driver.run(15)
    assert finished(short) and not driver.scheduler.preemptions


def test_a_stream_of_short_requests_does_not_have_one_sequence_computed_again_and_again():
    driver = Driver(caching=False)
    driver.add(16)
    driver.run(5)
    for _ in range(HOLD_STEPS // 4):
        short = driver.add(max_tokens=2)
        driver.run(8)
        assert finished(short)
    assert driver.scheduler.preemptions <= 3


def test_a_large_request_ends_among_more_short_ones_than_the_engine_can_serve():
    driver = Driver(slots=4)
    large = driver.add(6, max_tokens=10)
    for _ in range(400):
        if len(driver.scheduler.waiting) < 20:
            driver.add(max_tokens=10)
        driver.run(1)
    assert finished(large) == 6


def test_nothing_is_preempted_for_a_request_that_would_not_fit_anyway():
    driver = Driver(blocks=40, budget=1024)
    driver.add(prompt=400)
    driver.add(4)
    driver.run(3)
    driver.add(prompt=400)
    driver.run(10)
    assert not driver.scheduler.preemptions


def test_the_queue_goes_by_priority_and_then_by_age():
    driver, order = Driver(slots=1), []
    sequences = [driver.add(max_tokens=2, priority=priority)[0] for priority in (3, 0, -2, 0)]
    for _ in range(30):
        driver.run(1)
        order += [place for place, sequence in enumerate(sequences) if sequence.has_started and place not in order]
    assert order == [2, 1, 3, 0]


@pytest.mark.parametrize("dp_size", [1, 3])
def test_a_better_priority_takes_the_slot_of_the_worst_and_an_equal_one_waits(dp_size):
    driver = Driver(slots=3 // dp_size, dp_size=dp_size)
    others = [driver.add(priority=priority) for priority in (1, 2, 0)]
    driver.run(3)
    equal = driver.add(priority=2)
    driver.run(REROUTE_STEPS + 3)
    assert not driver.scheduler.preemptions
    urgent = driver.add(priority=1)
    driver.run(4)
    assert [running(request) for request in (*others, equal, urgent)] == [1, 0, 1, 0, 1]


def test_when_blocks_run_out_the_worst_priority_gives_way_though_it_is_older():
    driver = Driver(blocks=8)
    idle = driver.add(priority=1)
    driver.run(2)
    urgent = driver.add()
    driver.run(90)
    assert (running(idle), running(urgent)) == (0, 1)


def test_leases_of_a_large_request_do_not_keep_another_from_a_prefill_engine():
    driver = Driver(blocks=20)
    large = driver.add(30, prompt=70, prefill_only=True)
    driver.run(20)
    assert 0 < finished(large) < 30  # Nobody pulls, so its leases have taken all the blocks.
    other = driver.add(prompt=70, prefill_only=True)
    driver.run(5)
    assert finished(other)


def test_a_suspect_does_not_wait_for_the_end_of_a_large_request():
    driver = Driver()
    driver.add(16)
    driver.run(5)
    suspect = driver.add(max_tokens=3, alone=True)
    driver.run(10)
    assert finished(suspect)


def test_the_queue_is_bounded_even_if_every_request_is_as_large_as_it_may_be():
    sizes = []
    for size in range(2048, 0, -1):
        while fits_queue(size, sum(sizes), len(sizes), limit=1024):
            sizes.append(size)
    assert len(sizes) == 1024 and sum(sizes) < 9 * 1024


@pytest.mark.parametrize("others", [0, 1])
def test_a_burst_starts_a_few_sequences_a_step_only_if_others_would_wait(others):
    driver = Driver(slots=256, budget=2048)
    driver.add(others)
    driver.run(3)
    burst = driver.add(200)
    (rank,) = driver.scheduler.schedule().dp_ranks
    assert len(rank.resets) == running(burst) == (MAX_ADMISSIONS if others else 200)

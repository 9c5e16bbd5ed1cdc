"""Several DP ranks, and several PP stages."""

import itertools
import sys
from collections import deque

import pytest

from podserve.bench.simulator.traffic import OUTPUT_TOKEN
from podserve.bench.simulator.workers import fake_result
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import Capacity, Sampling
from podserve.scheduler.scheduler import REROUTE_STEPS, Scheduler


class Driver:
    """Keeps as many steps in flight as the scheduler asks for."""

    def __init__(self, dp_size=1, pp_size=1, slots=64, blocks=1000, block_size=4):
        capacity = Capacity(
            dp_size=dp_size,
            pp_size=pp_size,
            max_num_seqs=slots,
            max_num_batched_tokens=256,
            max_model_len=4000,
            block_size=block_size,
            blocks={"full": blocks},
            token_buckets=[4, 16, 32, 64, 128, 256],
        )
        self.scheduler, self.in_flight, self._texts = Scheduler(capacity), deque(), itertools.count(1)

    def text(self, length):
        return [next(self._texts)] * length

    def add(self, prompt, max_tokens=1000):
        return self.scheduler.add(
            Request(prompt=prompt, max_tokens=max_tokens, sampling=Sampling(repetition_penalty=1))
        )

    def run(self, results=1):
        """The tokens of each DP rank, in each step that is sent while so many results come."""
        sent = []
        for _ in range(results):
            while len(self.in_flight) < self.scheduler.max_in_flight and (step := self.scheduler.schedule()):
                self.in_flight.append(step)
                sent.append([len(rank.tokens) for rank in step.dp_ranks])
            if self.in_flight:
                self.scheduler.process(fake_result(self.in_flight.popleft()))
        return sent

    def decoding(self, count, max_tokens=1000):
        sequences = [self.add(self.text(2), max_tokens) for _ in range(count)]
        self.run(20)
        return sequences


def calls_during(work):
    """Of Python functions: a measure of cost that no other process can disturb."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_one_dp_rank_gives_a_prompt_the_whole_budget():
    driver = Driver()
    driver.decoding(1)
    driver.add(driver.text(600))
    assert driver.run(4) == [[256], [256], [91], [2]]


def test_a_prompt_that_stalls_nobody_gets_the_whole_budget():
    driver = Driver(dp_size=4)
    driver.add(driver.text(600), max_tokens=1)
    assert driver.run(3) == [[256, 0, 0, 0], [256, 0, 0, 0], [88, 0, 0, 0]]


def test_one_prompt_does_not_make_the_other_dp_ranks_pad_to_a_large_bucket():
    driver = Driver(dp_size=4)
    driver.decoding(4)
    driver.add(driver.text(93))
    assert [sorted(step) for step in driver.run(4)] == [[1, 1, 1, 32]] * 3 + [[1, 1, 1, 2]]


def test_prompts_line_up_on_all_dp_ranks_in_large_steps():
    driver = Driver(dp_size=4)
    driver.decoding(4)
    for _ in range(8):
        driver.add(driver.text(255))
    assert driver.run(2) == [[256] * 4, [256] * 4]


def test_a_prompt_advances_on_a_dp_rank_whose_decodes_fill_the_smallest_budget():
    driver = Driver(dp_size=4)
    driver.decoding(4 * 32)
    sequence = driver.add(driver.text(100))
    driver.run(6)
    assert sequence.has_started


def test_a_shared_system_prompt_spreads_over_the_dp_ranks():
    driver = Driver(dp_size=4)
    system = driver.text(200)
    for _ in range(80):
        driver.add(system + driver.text(8))
        driver.run(3)
    assert all(15 <= len(rank.running) <= 25 for rank in driver.scheduler.dp_ranks)
    assert driver.scheduler.prompt_tokens_computed == 4 * 200 + 80 * 8


def next_turn_for_a_full_dp_rank(steps_until_free):
    driver = Driver(dp_size=2, slots=1)
    history = driver.text(100)
    first = driver.add(history, max_tokens=1)
    driver.run(3)
    occupant = driver.add(history[:8] + driver.text(1), max_tokens=steps_until_free)
    driver.run()
    assert occupant.route.dp_rank == first.route.dp_rank
    return driver, first.route.dp_rank, driver.add([*history, OUTPUT_TOKEN, *driver.text(5)], max_tokens=1)


def test_a_next_turn_waits_briefly_for_its_dp_rank_while_others_pass():
    driver, home, turn = next_turn_for_a_full_dp_rank(steps_until_free=5)
    younger = driver.add(driver.text(3), max_tokens=1)
    driver.run(3)
    assert (younger.has_started, turn.has_started) == (True, False)
    driver.run(5)
    assert (turn.has_started, turn.route.dp_rank, turn.admission.cached_tokens) == (True, home, 100)


def test_a_next_turn_gives_up_on_a_dp_rank_that_stays_full():
    driver, home, turn = next_turn_for_a_full_dp_rank(steps_until_free=1000)
    driver.run(REROUTE_STEPS + 6)
    assert (turn.has_started, turn.route.dp_rank, turn.admission.cached_tokens) == (True, 1 - home, 0)


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    driver = Driver(dp_size=3, blocks=40)
    for step in range(100):
        for _ in range(3):
            driver.add(driver.text(20), max_tokens=10)
        if step == 10:
            large = driver.add(driver.text(150), max_tokens=1)
        driver.run()
    assert large.has_started
    assert driver.scheduler.waiting


def test_a_blocked_request_is_not_looked_up_on_every_dp_rank_in_every_step():
    def extra_calls(length):
        driver = Driver(dp_size=64, slots=1)
        system = driver.text(length)
        for _ in range(64):
            driver.add(system + driver.text(1))
        driver.run(10)
        before = calls_during(lambda: driver.run(2 * REROUTE_STEPS))
        blocked = driver.add(system + driver.text(1))
        choosing = calls_during(driver.run) - before / (2 * REROUTE_STEPS)
        waiting = calls_during(lambda: driver.run(2 * REROUTE_STEPS)) - before
        assert not blocked.has_started
        return choosing, waiting

    choosing, waiting = extra_calls(1000)
    assert waiting < choosing


def test_the_work_of_a_step_grows_no_faster_than_the_sequences():
    def calls(running):
        driver = Driver(dp_size=8, slots=128, blocks=4000)
        driver.decoding(running)
        return calls_during(lambda: driver.run(8))

    assert calls(1024) <= 4 * calls(256) <= 16 * calls(64)


@pytest.mark.parametrize("pp_size", [1, 4])
def test_a_decode_inside_a_block_costs_no_call_of_its_own(pp_size):
    def calls(running):
        driver = Driver(dp_size=2, pp_size=pp_size, slots=128, block_size=128)
        sequences = driver.decoding(running)
        driver.run(20)
        assert all(sequence.has_started for sequence in sequences)
        return calls_during(lambda: driver.run(12))

    assert calls(240) < calls(24) + 240


def test_decodes_are_spread_over_the_steps_in_flight_and_all_advance_alike():
    driver = Driver(dp_size=2, pp_size=4)
    sequences = driver.decoding(2 * 24)
    before = [len(sequence.tokens) for sequence in sequences]
    assert driver.run(60) == [[4, 4]] * 60
    assert [len(sequence.tokens) - 10 for sequence in sequences] == before


def test_a_decode_waits_for_its_token_in_a_pipeline():
    driver = Driver(pp_size=2)
    driver.add([1, 2])
    first = driver.scheduler.schedule()
    assert driver.scheduler.schedule() is None
    driver.scheduler.process(fake_result(first))
    assert driver.scheduler.schedule().dp_ranks[0].tokens == [OUTPUT_TOKEN]


def test_one_prompt_is_cut_to_occupy_every_stage():
    for length, chunks in (256, 4), (2000, 8):
        driver = Driver(pp_size=4)
        driver.add(driver.text(length))
        assert driver.run() == [[64]] * chunks

"""Window and state pools, against workers that check every read."""

import itertools
import random
from collections import deque

import pytest

from podserve.common.capacity import longest_sequence
from podserve.protos.engine_pb2 import FinishReason, Request
from podserve.protos.worker_pb2 import Capacity, Sampling, StepResult
from podserve.scheduler.scheduler import Scheduler
from support.simulated_worker import MIXES, POISON, VOCAB, Device, alone

every_mix = pytest.mark.parametrize("mix", MIXES)
partial_mixes = pytest.mark.parametrize("mix", MIXES[1:])


class Driver:
    """Blocks have 4 tokens and the window 10, so a token reads 4 window blocks at most."""

    def __init__(self, mix, *, dp_size=1, pp_size=1, budget=8, prefix_caching=True, **sizes):
        sizes = {"full": 200, "window": 40, "state": 12} | sizes
        self.capacity = Capacity(
            dp_size=dp_size,
            pp_size=pp_size,
            max_num_seqs=4,
            max_num_batched_tokens=budget,
            max_model_len=400,
            block_size=4,
            window=10,
            blocks={pool: sizes[pool] for pool in mix.split()},
        )
        self.scheduler = Scheduler(self.capacity, prefix_caching)
        self.devices = [Device(self.capacity) for _ in range(dp_size)]
        self.steps, self.results, self.finishes = [], deque(), {}
        self._random = random.Random(0)

    def text(self, length):
        return self._random.choices(range(VOCAB), k=length)

    def add(self, prompt, max_tokens=1, seed=0):
        request = Request(prompt=prompt, max_tokens=max_tokens, sampling=Sampling(seed=seed))
        assert self.scheduler.validation_error(request) is None
        return self.scheduler.add(request)

    def run(self, results=None):
        for _ in itertools.islice(itertools.count(), results):
            while len(self.results) < self.scheduler.max_in_flight and (step := self.scheduler.schedule()):
                self.steps.append(step)
                result = StepResult(id=step.id)
                self.results.append(result)
                for device, part in zip(self.devices, step.dp_ranks, strict=True):
                    device.run(part, result.dp_ranks.add())
            if not self.results:
                assert not any(rank.status().blocks_in_use for rank in self.scheduler.dp_ranks)
                return
            for sequence, details in self.scheduler.process(self.results.popleft()).finished:
                self.finishes[sequence] = details.finish
                output = list(sequence.tokens[sequence.params.prompt_length :])
                assert (None if details.finish == FinishReason.ERROR else output) == alone(sequence.request)

    def ask(self, prompt, max_tokens=1):
        sequence = self.add(prompt, max_tokens)
        self.run()
        assert sequence in self.finishes
        return sequence

    def cached(self, prompt):
        return self.ask(prompt).admission.cached_tokens

    def chunks(self):
        return [count for step in self.steps for count in step.dp_ranks[0].counts]

    def blocks_used(self, pool):
        parts = [step.dp_ranks[0] for step in self.steps]
        tables = [reset.blocks[pool].ids for part in parts for reset in part.resets]
        return set(itertools.chain(*tables, *(part.grants[pool].blocks for part in parts)))


@every_mix
def test_a_prompt_with_a_suffix_hits_after_an_unrelated_one(mix):
    driver = Driver(mix)
    a, b = driver.text(23), driver.text(30)
    assert [driver.cached(prompt) for prompt in (a, b, a + driver.text(6), a)] == [0, 0, 20, 20]


@every_mix
@pytest.mark.parametrize("results", [1, 2])
def test_a_prompt_cancelled_in_prefill_is_retried(mix, results):
    driver = Driver(mix, budget=7)
    prompt = driver.text(37)
    sequence = driver.add(prompt, 5)
    driver.run(results)
    driver.scheduler.cancel(sequence)
    assert not sequence.has_started
    driver.ask(prompt, 5)
    assert driver.cached(prompt) == 36


@pytest.mark.parametrize("mix", ["window", "full window"])
@pytest.mark.parametrize(("churn", "hit"), [(1, 36), (6, 0)])
def test_a_prefix_is_sent_again_after_the_window_pool_is_churned(mix, churn, hit):
    driver = Driver(mix, window=12)
    prompt = driver.text(37)
    driver.ask(prompt, 3)
    for _ in range(churn):
        driver.ask(driver.text(101), 3)
    assert driver.ask(prompt, 3).admission.cached_tokens == hit
    assert driver.ask(prompt[:22], 3).admission.cached_tokens in (0, 20)


@every_mix
@pytest.mark.parametrize(("dp_size", "pp_size"), [(1, 1), (3, 1), (1, 3)])
@pytest.mark.parametrize("output", [26, 27, 28, 29])
def test_a_next_turn_hits_with_the_output_or_without(mix, dp_size, pp_size, output):
    driver = Driver(mix, dp_size=dp_size, pp_size=pp_size, window=14, state=5)
    prompt = driver.text(22)
    first = driver.ask(prompt, output)
    assert driver.cached([*first.tokens, *driver.text(3)]) == (22 + output - 1) // 4 * 4
    assert driver.cached(prompt + [VOCAB] * 3) == 20


@partial_mixes
def test_a_shared_system_prompt_hits_from_its_third_use_on(mix):
    driver = Driver(mix, window=12)
    system = driver.text(41)
    hits = [driver.cached(system + [VOCAB + user] * 60) for user in range(5)]
    assert hits[2:] == [40 if "full" in mix else 0] * 3


@every_mix
def test_choices_that_arrive_together_compute_their_prompt_once(mix):
    driver = Driver(mix, budget=32)
    prompt = driver.text(14)
    for seed in range(3):
        driver.add(prompt, 6, seed)
    driver.run()
    assert driver.scheduler.prompt_tokens_computed == 14 + 2 + 2


def test_a_long_prompt_takes_window_blocks_chunk_by_chunk():
    driver = Driver("full window", budget=16, window=200, prefix_caching=False)
    driver.ask(driver.text(300), 30)
    assert driver.chunks()[:18] == [16] * 18
    assert len(driver.blocks_used("window")) == 3 + 16 // 4


def test_the_smallest_window_pool_shortens_chunks_and_sets_no_limit():
    driver = Driver("window", budget=32, window=4)
    driver.ask(driver.text(100), 20)
    assert driver.chunks()[:3] == [16, 4, 4]
    assert not driver.scheduler.preemptions


@pytest.mark.parametrize(("mix", "sizes"), [("window", {"window": 16}), ("state", {"state": 4})])
def test_a_pool_runs_as_many_sequences_as_it_was_sized_for(mix, sizes):
    driver = Driver(mix, **sizes)
    sequences = [driver.add(driver.text(21), 60) for _ in range(4)]
    driver.run(30)
    assert all(sequence.has_started for sequence in sequences)
    assert len(driver.scheduler.dp_ranks[0].running) == 4
    driver.run()
    assert not driver.scheduler.preemptions


@pytest.mark.parametrize("together", [1, 2])
def test_a_long_output_does_not_push_out_other_snapshots(together):
    driver = Driver("state", state=4 + together)
    other = driver.text(10)
    driver.ask(other)
    prompt = driver.text(10)
    for _ in range(together):
        driver.add(prompt, 100)
    driver.run()
    assert [driver.cached(other), driver.cached(prompt)] == [8, 8]


def test_a_chunk_ends_at_a_snapshot_only_with_prefix_caching():
    for prefix_caching, chunks, blocks in (True, [20, 3], 3), (False, [23, 1], 1):
        driver = Driver("full state", budget=32, prefix_caching=prefix_caching)
        driver.ask(driver.text(23), 12)
        assert (driver.chunks()[:2], len(driver.blocks_used("state"))) == (chunks, blocks)


@every_mix
def test_a_failure_leaves_nothing_findable(mix):
    driver = Driver(mix, budget=32)
    clean = driver.text(28)
    prompt = [*clean, POISON, *driver.text(35)]
    failed = driver.ask(prompt, 5)
    assert driver.finishes[failed] == FinishReason.ERROR
    rank = driver.scheduler.dp_ranks[0]
    assert not any(key in cache.pool for cache in rank.caches for key in failed.block_keys(0, len(prompt) // 4, 4))
    assert driver.cached(clean) == 0


@pytest.mark.parametrize(
    ("mix", "window", "longest"),
    [("full window state", 4, 800), ("full window", 3, 12), ("window", 3, 12), ("window", 4, 400), ("state", 0, 400)],
)
def test_the_longest_sequence_follows_from_the_pools(mix, window, longest):
    assert longest_sequence(Driver(mix, window=window).capacity) == longest


@pytest.mark.parametrize(("mix", "sizes"), [("full state", {"state": 9}), ("full window", {"window": 24})])
def test_a_prompts_boundary_outlasts_a_long_output_while_others_come_and_go(mix, sizes):
    """A template that drops the output's reasoning leaves the next turn nothing later to hit."""
    driver = Driver(mix, full=400, **sizes)
    prompt = driver.text(22)
    long = driver.add(prompt, max_tokens=150)
    driver.run(results=8)
    while len(long.tokens) < 150:
        driver.add(driver.text(14), max_tokens=6)
        driver.run(results=12)
    driver.run()
    assert driver.cached(prompt + driver.text(5)) == 20

"""Random workloads against a model of the workers that knows what every place in the cache holds."""

import random
import struct
from collections import Counter, deque

import pytest

from podserve.common.capacity import longest_sequence, window_blocks
from podserve.config.options import Speculation
from podserve.protos.engine_pb2 import FinishReason, Request
from podserve.protos.worker_pb2 import Capacity, Sampling
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import Status
from support.simulated_worker import (
    MIXES,
    POISON,
    VOCAB,
    Device,
    alone,
    mask_after,
    rows_of,
    run_step,
    score,
    seen_prompt,
)

REQUESTS, MAX_LENGTH = 30, 40


def random_capacity(rng, mix):
    block_size, slots = rng.choice([1, 2, 4, 7]), rng.randint(1, 6)
    window = rng.choice([2, 5, 10, 16, 25, 50])
    one_window = window_blocks(Capacity(window=window, block_size=block_size))
    sizes = {
        "full": rng.randint(8, 60) // block_size + 2,
        "window": max(one_window + rng.choice([-1, 0, 0, 1, 2, 3, one_window, 30]), 2),
        "state": rng.choice([3, 3, 4, 6, 20]),
    }
    budget, pp_size = slots + rng.choice([0, 3, 30]), rng.choice([0, 1, 2, 4])
    buckets = [size for size in range(1, budget) if rng.random() < 0.2] + [budget]
    return Capacity(
        dp_size=rng.choice([1, 1, 3, 5]),
        pp_size=pp_size,
        token_buckets=rng.choice([[], buckets, buckets]),
        max_num_seqs=slots,
        max_num_batched_tokens=budget,
        max_model_len=MAX_LENGTH,
        window=window,
        block_size=block_size,
        blocks={pool: sizes[pool] for pool in mix.split()},
    )


def add_engine_features(rng, capacity):
    """Adapters, embeddings, a host cache, images and drafts. Returns the settings for those."""
    capacity.adapters[:], capacity.embeds = ("a", "bb", "ccc"), rng.random() < 0.15
    capacity.max_loras = rng.randint(1, 3)
    if rng.random() < 0.6:
        capacity.host_blocks.update({pool: rng.choice([1, 5, 100]) for pool in sorted(capacity.blocks)})
    if "state" not in capacity.blocks and rng.random() < 0.6:
        capacity.patch_tokens, capacity.patch_bytes = rng.choice([2, 3, 9]), 1
    if rng.random() < 0.7:
        capacity.max_draft_tokens = rng.choice([1, 3, 8, 20])
    capacity.max_num_batched_tokens += capacity.patch_tokens + capacity.max_draft_tokens
    if capacity.token_buckets:
        capacity.token_buckets[-1] = capacity.max_num_batched_tokens
    speculation = Speculation(model="draft", num_speculative_tokens=rng.randint(1, 4), adaptive=rng.random() < 0.3)
    return speculation if capacity.max_draft_tokens else None


def random_request(rng, number, stems, longest):
    prompt = rng.choice(stems)[: rng.randint(0, longest)] + rng.choices(range(VOCAB), k=rng.randint(1, 4))
    prompt = prompt[: longest - 1]
    if rng.random() < 0.05:
        prompt[rng.randrange(len(prompt))] = POISON
    sampling = Sampling(
        seed=rng.randrange(3),
        stop_tokens=[0] if rng.random() < 0.3 else [],
        prompt_logprobs=rng.choice([None, None, 0]),
    )
    return Request(id=number, prompt=prompt, max_tokens=rng.randint(1, longest - len(prompt)), sampling=sampling)


def add_request_features(rng, request, capacity):
    """Image patches come at a few fixed places, so that prompts which differ only in pixels are common."""
    request.adapter, width = rng.choice(["", "", *capacity.adapters]), capacity.patch_tokens
    if width and rng.random() < 0.6:
        stride = width + 2 if width % 2 else width
        for start in range(1, len(request.prompt) - width, stride):
            if start % 5 != 4:
                pixels = bytes([rng.random() < 0.1])
                request.prompt[start : start + width] = [0] * width
                request.patches.add(start=start, pixels=pixels, digest=pixels)
    request.guided = not capacity.embeds and rng.random() < 0.3
    if capacity.embeds:
        request.max_tokens, request.pool_from = 1, rng.choice([0, len(request.prompt) - 1])
        request.sampling.ClearField("prompt_logprobs")


def check_first_output(request, details, patch_tokens):
    seen = seen_prompt(request, patch_tokens)
    wanted = range(1, len(seen)) if request.sampling.HasField("prompt_logprobs") else ()
    assert [scored.logprob for scored in details.prompt_logprobs] == [
        score((*seen[:n], request.prompt[n])) for n in wanted
    ]
    if request.HasField("pool_from"):
        pooled = [score(seen[: n + 1]) for n in range(request.pool_from, len(seen))]
        assert struct.unpack("<f", details.embedding) == pytest.approx([sum(pooled) / len(pooled)])


def check_pools(scheduler, in_flight, reserved_ahead):
    held = {sequence for rank in scheduler.dp_ranks for sequence in rank.running}
    for step in scheduler.in_flight:
        held.update(batch.dp_rank.sequence_in(slot) for batch in step.batches for slot in batch.slots)
    for rank in scheduler.dp_ranks:
        status = rank.status()
        here = [sequence for sequence in held if sequence.route.dp_rank == rank.index]
        blocks = {
            (pool, block) for sequence in here for pool, table in sequence.allocation.blocks.items() for block in table
        }
        for cache in rank.caches:
            blocks |= {(cache.name, snapshot.block) for snapshot in getattr(cache, "unfinished", {}).values()}
        assert status.blocks_in_use == len(blocks)
        assert len({sequence.allocation.slot for sequence in here}) == len(here) == status.running
        assert rank.context == sum(sequence.allocation.extent for sequence in here)
        for sequence in here:
            if "full" in sequence.allocation.blocks:
                assert sequence.allocation.extent == len(sequence.allocation.blocks["full"]) * rank.block_size
            most = window_blocks(scheduler.capacity) + -(-reserved_ahead // rank.block_size)
            assert len(sequence.allocation.blocks.get("window", ())) <= most
            assert len(sequence.allocation.blocks.get("state", ())) <= 2
            assert rank.sequence_in(sequence.allocation.slot) is sequence
        assert rank.running_slots == [sequence.allocation.slot for sequence in rank.running]
        assert all(used[rank.index] <= blocks for _, used in in_flight)


def check_groups(scheduler, live):
    running = [sequence for rank in scheduler.dp_ranks for sequence in rank.running]
    waiting = [sequence for sequence in live.values() if sequence.status is Status.WAITING]
    assert sorted(scheduler.waiting) == sorted(waiting) and len(scheduler.waiting) == len(waiting)
    priorities = [sequence.request.priority for sequence in scheduler.waiting]
    assert priorities == sorted(priorities)
    for group in {sequence.group for sequence in live.values()}:
        assert group.running == sorted(sequence for sequence in running if sequence.group is group)
        assert group.context == sum(sequence.allocation.extent for sequence in group.running)


class Workload:
    """With `grouped`, sequences belong to a few requests of different priorities."""

    def __init__(self, seed, mix, features, grouped, multi_step):
        rng = self.rng = random.Random(seed)
        capacity = self.capacity = random_capacity(rng, mix)
        speculation = add_engine_features(rng, capacity) if features else None
        if multi_step:
            speculation, capacity.pp_size, capacity.embeds, capacity.max_draft_tokens = None, 1, False, 0
            capacity.token_buckets[:] = rng.randint(1, capacity.max_num_seqs), capacity.max_num_batched_tokens
            capacity.num_scheduler_steps = rng.randint(2, 4)
        longest = capacity.max_model_len = min(MAX_LENGTH, longest_sequence(capacity))
        self.scheduler = Scheduler(capacity, rng.random() < 0.8, speculation)
        self.scheduler.steps_are_short = multi_step
        self.max_in_flight = rng.randint(1, max(4, 2 * capacity.pp_size))
        # The drafts of all steps in flight, and the room that a draft model needs beyond them.
        self.reserved_ahead = (self.max_in_flight + 1) * speculation.num_speculative_tokens if speculation else 0
        self.devices = [Device(capacity) for _ in range(capacity.dp_size)]

        stems = [rng.choices(range(VOCAB), k=longest) for _ in range(3)]
        self.unsent = deque(random_request(rng, number, stems, longest) for number in range(REQUESTS))
        if features:
            for request in self.unsent:
                add_request_features(rng, request, capacity)
        if grouped:
            priorities = [rng.choice([0, 0, 0, -1, 5]) for _ in range(8)]
            for request in self.unsent:
                request.group = int(len(priorities) * rng.random() ** 2)
                request.priority = priorities[request.group]
        self.grouped = grouped
        self.arrival_rate = 0.1 if multi_step else 0.3  # No step is repeated while a request waits.
        self.live, self.outputs, self.in_flight, self.events = {}, {}, deque(), Counter()
        self.unrun, self.masks, self.mask_requests, self.now = deque(), {}, [], 0

    def run(self):
        """Returns how often each kind of event happened."""
        scheduler, stalled = self.scheduler, 0
        while self.unsent or self.live or scheduler.in_flight:
            self.add_and_cancel()
            self.run_steps()
            assert self.in_flight or self.mask_requests or not self.live, "requests wait, and nothing runs"
            oldest = min(self.live, default=None)
            advanced = self.take_result() if self.in_flight else []
            # When requests share, the oldest may have to wait for its turn.
            has_progressed = oldest is None or oldest in advanced or (self.grouped and advanced)
            stalled = 0 if has_progressed else stalled + 1
            # At worst the oldest waits for one younger sequence to end, and is then computed a token at a time.
            assert stalled < 2 * self.capacity.max_model_len * self.max_in_flight + 10, "the oldest request starves"
            check_pools(scheduler, self.in_flight, self.reserved_ahead)
            if self.grouped:
                check_groups(scheduler, self.live)

        assert not scheduler.waiting
        assert all(rank.status().blocks_in_use == rank.status().running == 0 for rank in scheduler.dp_ranks)
        self.events["preemptions"] = scheduler.preemptions
        self.events["host hits"] = sum(rank.host_cache_hits for rank in scheduler.dp_ranks)
        if scheduler.speculator:
            self.events["accepted drafts"] = scheduler.speculator.accepted
            self.events["rejected drafts"] = scheduler.speculator.drafted - scheduler.speculator.accepted
        return self.events

    def add_and_cancel(self):
        while self.unsent and self.rng.random() < self.arrival_rate:
            request = self.unsent.popleft()
            if error := self.scheduler.validation_error(request):
                assert "beside a window" in error and "window" in self.capacity.blocks
            else:
                self.live[request.id], self.outputs[request.id] = self.scheduler.add(request), []
        if self.live and self.rng.random() < 0.03:
            self.scheduler.cancel(self.live.pop(self.rng.choice(list(self.live))))

    def run_steps(self):
        """Until the oldest step has run, if there is one. Masks come in any order, and some too late."""
        scheduler = self.scheduler
        self.deliver_masks(chance=0.7)
        while len(scheduler.in_flight) < self.max_in_flight and (step := scheduler.schedule()):
            self.unrun.append(step)
            self.run_ready_steps()
        self.run_ready_steps()
        if self.unrun and not self.in_flight:
            assert scheduler.guidance.awaited_step == self.unrun[0].id
            if self.rng.random() < 0.2:
                scheduler.skip_late_masks()
                self.events["late masks"] += 1
            else:
                self.deliver_masks(chance=1)
            self.run_ready_steps()
            assert self.in_flight

    def deliver_masks(self, chance):
        requests, self.mask_requests = self.mask_requests + self.scheduler.guidance.take_requests(), []
        for request in requests:
            if self.rng.random() > chance:
                self.mask_requests.append(request)
                continue
            output = list(request.sequence.tokens[len(request.sequence.request.prompt) : request.length])
            masks = [mask_after(output + request.drafts[:count]) for count in range(len(request.drafts) + 1)]
            self.scheduler.guidance.deliver(request, masks, is_slow=self.rng.random() < 0.1)
            self.events["masks"] += 1
            self.events["masks for drafts"] += bool(request.drafts)

    def run_ready_steps(self):
        self.masks |= {masks.id: masks for masks in self.scheduler.guidance.ready_masks()}
        while self.unrun and (not self.unrun[0].guided or self.unrun[0].id in self.masks):
            step = self.unrun.popleft()
            self.in_flight.append(run_step(self.devices, step, self.masks.pop(step.id, None)))
            self.events["multi-steps"] += bool(step.num_steps)
            self.events["adapter loads"] += len(step.adapter_loads)
            self.events["snapshots among drafts"] += any(batch.snapshots for batch in step.dp_ranks)
            check_pools(self.scheduler, self.in_flight, self.reserved_ahead)

    def take_result(self):
        """Returns the ids of the requests that got a token."""
        result, _ = self.in_flight.popleft()
        self.now += self.rng.random()
        rows, patch_tokens = list(rows_of(self.scheduler.process(result, self.now))), self.capacity.patch_tokens
        for request_id, token, details in rows:
            request, output = self.live[request_id].request, self.outputs[request_id]
            has_failed = details.finish == FinishReason.ERROR
            if not output and not has_failed:
                check_first_output(request, details, patch_tokens)
                self.events["hits"] += details.cached_tokens > 0
            output.append(token)
            if details.finish:
                assert (None if has_failed else output) == alone(request, patch_tokens)
                self.events[FinishReason.Name(details.finish)] += 1
                del self.live[request_id]
        return [request_id for request_id, _, _ in rows]


def run_workloads(seeds, wanted_events, mix, features, grouped=False, multi_step=False):
    """Goes on past `seeds` until each wanted kind of event has happened a few times, and fails if one never does."""
    events = Counter()
    for seed in range(seeds.start, seeds.stop + 40):
        try:
            events += Workload(seed, mix, features(seed), grouped, multi_step).run()
        except (AssertionError, LookupError, ValueError) as error:
            error.add_note(f"seed {seed}")
            raise
        if seed + 1 >= seeds.stop and all(events[kind] >= 5 for kind in wanted_events):
            return events
    pytest.fail(f"These workloads do not show all of {wanted_events}: {events}")


def seeds_for(mix, count):
    first = 10_000 * MIXES.index(mix)
    return range(first, first + count)


@pytest.mark.parametrize("count", [6, pytest.param(700, marks=pytest.mark.full)])
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("features", [False, True], ids=["plain", "with features"])
def test_every_request_gets_its_own_tokens_and_no_block_is_lost_or_misread(mix, count, features):
    wanted = ["hits", "STOP", "LENGTH", "ERROR"]
    if mix != "state":
        wanted.append("preemptions")
    if features:
        wanted += ["host hits", "adapter loads", "accepted drafts", "rejected drafts", "masks for drafts", "late masks"]
    if features and "state" in mix:
        wanted.append("snapshots among drafts")
    events = run_workloads(seeds_for(mix, count), wanted, mix, lambda seed: features)
    # A sequence never needs a second state, so nothing is preempted for one.
    assert (events["preemptions"] == 0) == (mix == "state")


@pytest.mark.parametrize("count", [6, pytest.param(400, marks=pytest.mark.full)])
@pytest.mark.parametrize("mix", MIXES)
def test_priorities_and_shares_change_no_output_and_lose_no_block(mix, count):
    events = run_workloads(seeds_for(mix, count), ["preemptions"], mix, lambda seed: seed % 3 == 0, grouped=True)
    assert events["LENGTH"] > count


@pytest.mark.parametrize("count", [6, pytest.param(400, marks=pytest.mark.full)])
@pytest.mark.parametrize("mix", MIXES)
def test_repeated_steps_change_no_output_and_lose_no_block(mix, count):
    wanted = ["multi-steps", "STOP", "hits"]
    run_workloads(seeds_for(mix, count), wanted, mix, lambda seed: seed % 3 == 0, multi_step=True)

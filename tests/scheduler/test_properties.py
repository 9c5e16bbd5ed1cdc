"""Random workloads against a model of the workers that knows what every place in the cache holds."""

import random
import struct
from collections import Counter, deque

import pytest

from podserve.common.capacity import longest_sequence, window_blocks
from podserve.config.options import Speculation
from podserve.protos.engine_pb2 import Output, Request
from podserve.protos.worker_pb2 import Capacity, Sampling, StepResult
from podserve.scheduler import steady
from podserve.scheduler.scheduler import Scheduler
from podserve.scheduler.sequence import State
from support.simulated_worker import MIXES, POISON, VOCAB, Device, alone, score, seen_prompt


def random_request(rng, number, stems, longest):
    prompt = rng.choice(stems)[: rng.randint(0, longest)] + rng.choices(range(VOCAB), k=rng.randint(1, 4))
    prompt = prompt[: longest - 1]
    if rng.random() < 0.05:
        prompt[rng.randrange(len(prompt))] = POISON
    sampling = Sampling(
        seed=rng.randrange(3), stop_tokens=[0] * (rng.random() < 0.3), prompt_logprobs=rng.choice([None, None, 0])
    )
    return Request(id=number, prompt=prompt, max_tokens=rng.randint(1, longest - len(prompt)), sampling=sampling)


def add_features(rng, request, capacity):
    """Tiles come at a few fixed places, so that prompts which differ only in pixels are common."""
    request.adapter, width = rng.choice(["", "", *capacity.adapters]), capacity.patch_tokens
    for start in range(1, len(request.prompt) - width, width + 2 * (width % 2)) if width and rng.random() < 0.6 else ():
        if start % 5 != 4:
            request.prompt[start : start + width] = [0] * width
            request.patches.add(start=start, pixels=(pixels := bytes([rng.random() < 0.1])), digest=pixels)
    if capacity.embeds:
        request.max_tokens, request.pool_from = 1, rng.choice([0, len(request.prompt) - 1])
        request.sampling.ClearField("prompt_logprobs")


def choose_features(rng, capacity):
    """Returns the kind of speculation."""
    capacity.adapters[:], capacity.embeds = ("a", "bb"), rng.random() < 0.15
    if rng.random() < 0.6:
        capacity.host_blocks.update({pool: rng.choice([1, 5, 100]) for pool in capacity.blocks})
    if "state" not in capacity.blocks and rng.random() < 0.6:
        capacity.patch_tokens, capacity.patch_bytes = rng.choice([2, 3, 9]), 1
    if "state" not in capacity.blocks and rng.random() < 0.7:
        capacity.max_draft_tokens = rng.choice([1, 3, 8])
    capacity.max_num_batched_tokens += capacity.patch_tokens + capacity.max_draft_tokens
    capacity.token_buckets[-1:] = [capacity.max_num_batched_tokens] * bool(capacity.token_buckets)
    kind = rng.choice([{"method": "ngram", "prompt_lookup_min": 1}, {"model": "draft"}])
    return Speculation(**kind, num_speculative_tokens=rng.randint(1, 4)) if capacity.max_draft_tokens else None


def check_first_output(request, output, patch_tokens):
    seen = seen_prompt(request, patch_tokens)
    wanted = range(1, len(seen)) if request.sampling.HasField("prompt_logprobs") else ()
    assert [s.logprob for s in output.prompt_logprobs] == [score((*seen[:n], request.prompt[n])) for n in wanted]
    if request.HasField("pool_from"):
        pooled = [score(seen[: n + 1]) for n in range(request.pool_from, len(seen))]
        assert struct.unpack("<f", output.embedding) == pytest.approx([sum(pooled) / len(pooled)])


def check_pools(scheduler, in_flight):
    held = {id(sequence): sequence for rank in scheduler.ranks for sequence in rank.running}
    held |= {id(s): s for _, plans in scheduler.in_flight for plan in plans for s in plan.sequences}
    for rank in scheduler.ranks:
        here = [sequence for sequence in held.values() if sequence.rank == rank.index]
        blocks = {(pool, block) for sequence in here for pool, table in sequence.blocks.items() for block in table}
        assert rank.status().blocks_in_use == len(blocks)
        assert len({sequence.slot for sequence in here}) == len(here) == rank.status().running
        assert rank.context == sum(sequence.extent for sequence in here)
        for sequence in here:
            if "full" in sequence.blocks:
                assert sequence.extent == len(sequence.blocks["full"]) * rank.block_size
            assert len(sequence.blocks.get("window", ())) <= window_blocks(scheduler.capacity)
            assert len(sequence.blocks.get("state", ())) <= 2
        assert all(used[rank.index] <= blocks for _, used in in_flight)


def check_groups(scheduler, live):
    running = [sequence for rank in scheduler.ranks for sequence in rank.running]
    waiting = [sequence for sequence in live.values() if sequence.state is State.WAITING]
    assert sorted(scheduler.waiting) == sorted(waiting) and len(scheduler.waiting) == len(waiting)
    priorities = [sequence.request.priority for sequence in scheduler.waiting]
    assert priorities == sorted(priorities)
    for group in {sequence.group for sequence in live.values()}:
        assert group.running == sorted(sequence for sequence in running if sequence.group is group)
        assert group.context == sum(sequence.extent for sequence in group.running)


def simulate(seed, mix, features, shared=False):
    """With `shared`, sequences belong to a few requests of different priorities."""
    rng = random.Random(seed)
    block_size, sequences = rng.choice([1, 2, 4, 7]), rng.randint(1, 6)
    window = rng.choice([2, 5, 10, 16, 25, 50])
    least = window_blocks(Capacity(window=window, block_size=block_size))
    sizes = {
        "full": rng.randint(8, 60) // block_size + 2,
        "window": max(least + rng.choice([-1, 0, 0, 1, 2, 3, least, 30]), 2),
        "state": rng.choice([3, 3, 4, 6, 20]),
    }
    budget, stages = sequences + rng.choice([0, 3, 30]), rng.choice([0, 1, 2, 4])
    buckets = [size for size in range(1, budget) if rng.random() < 0.2] + [budget]
    capacity = Capacity(
        dp_size=rng.choice([1, 1, 3, 5]),
        pp_size=stages,
        token_buckets=rng.choice([[], buckets, buckets]),
        max_num_seqs=sequences,
        max_num_batched_tokens=budget,
        max_model_len=40,
        window=window,
        block_size=block_size,
        blocks={pool: sizes[pool] for pool in mix.split()},
    )
    speculation = choose_features(rng, capacity) if features else None
    longest = capacity.max_model_len = min(40, longest_sequence(capacity))
    scheduler, depth = Scheduler(capacity, rng.random() < 0.8, speculation), rng.randint(1, max(4, 2 * stages))
    devices = [Device(capacity) for _ in range(capacity.dp_size)]
    stems = [rng.choices(range(VOCAB), k=longest) for _ in range(3)]
    requests = deque(random_request(rng, number, stems, longest) for number in range(30))
    for request in requests if features else ():
        add_features(rng, request, capacity)
    priorities = [rng.choice([0, 0, 0, -1, 5]) for _ in range(8)] if shared else []
    for request in requests if shared else ():
        request.group = int(len(priorities) * rng.random() ** 2)
        request.priority = priorities[request.group]
    live, produced, in_flight, events, stalled = {}, {}, deque(), Counter(), 0

    while requests or live or in_flight:
        while requests and rng.random() < 0.3:
            request = requests.popleft()
            if validation_error := scheduler.validation_error(request):
                assert "beside a window" in validation_error and "window" in mix
                continue
            live[request.id], produced[request.id] = scheduler.add(request), []
        if live and rng.random() < 0.03:
            scheduler.cancel(live.pop(rng.choice(list(live))))
        while len(in_flight) < depth and (step := scheduler.plan()):
            result = StepResult(id=step.id)
            for move in step.moves:
                devices[move.dp_rank].move(move)
            used = [
                device.run(part, result.dp_ranks.add()) for device, part in zip(devices, step.dp_ranks, strict=True)
            ]
            in_flight.append((result, used))
            check_pools(scheduler, in_flight)
        assert in_flight or not live, "requests wait, and nothing runs"
        oldest = min(live, default=None)
        stalled += bool(live)
        for _, output in scheduler.complete(in_flight.popleft()[0]) if in_flight else []:
            request, tokens = live[output.id].request, produced[output.id]
            if shared or output.id == oldest:  # When requests share, the oldest may have to wait for its turn.
                stalled = 0
            assert output.position == len(tokens)
            if not tokens and output.finish != Output.ERROR:
                check_first_output(request, output, capacity.patch_tokens)
                events["hits"] += output.cached_tokens > 0
            tokens.append(output.token)
            if output.finish:
                assert (None if output.finish == Output.ERROR else tokens) == alone(request, capacity.patch_tokens)
                events[Output.Finish.Name(output.finish)] += 1
                del live[output.id]
        # At worst the oldest waits for one younger sequence to end, and is then computed a token at a time.
        assert stalled < 2 * longest * depth + 10, "the oldest request starves"
        check_pools(scheduler, in_flight)
        if shared:
            check_groups(scheduler, live)

    assert not scheduler.waiting
    assert all(rank.status().blocks_in_use == rank.status().running == 0 for rank in scheduler.ranks)
    events["host hits"] = sum(rank.host_cache_hits for rank in scheduler.ranks)
    if speculator := scheduler.speculator:
        events.update({"right drafts": speculator.accepted, "wrong drafts": speculator.drafted - speculator.accepted})
    return events + Counter(preemptions=scheduler.preemptions)


@pytest.mark.parametrize(
    ("mix", "seeds"),
    [
        ("full", range(150)),
        *((mix, range(100 * place, 100 * place + 40)) for place, mix in enumerate(MIXES[1:])),
        pytest.param("full", range(150, 2000), marks=pytest.mark.full),
        *(pytest.param(mix, range(1000, 1500), marks=pytest.mark.full) for mix in MIXES[1:]),
    ],
    ids=str,
)
@pytest.mark.parametrize("features", [False, True], ids=["plain", "with features"])
def test_every_request_gets_its_own_tokens_and_no_block_is_lost_or_misread(mix, seeds, features, monkeypatch):
    events, crowds = Counter(), (steady.CROWD, 2)  # With 2, even these few sequences are at times kept in arrays.
    for seed in seeds:
        monkeypatch.setattr(steady, "CROWD", crowds[seed % 2])
        try:
            events += simulate(seed, mix, features)
        except (AssertionError, LookupError, ValueError) as error:
            error.add_note(f"seed {seed}")
            raise
    # A sequence never needs a second state, so nothing is preempted for one.
    assert (events["preemptions"] == 0) == (mix == "state")
    kinds = {"hits", "preemptions", "STOP", "LENGTH", "ERROR"} - ({"preemptions"} if mix == "state" else set())
    if features:
        kinds |= {"host hits"} | (set() if "state" in mix else {"right drafts", "wrong drafts"})
    assert all(events[kind] > len(seeds) // 3 for kind in kinds), events


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.full)], ids=str)
@pytest.mark.parametrize("mix", MIXES)
def test_priorities_and_shares_change_no_answer_and_lose_no_block(mix, seeds, monkeypatch):
    events, crowds = Counter(), (steady.CROWD, 2)
    for number in seeds:
        seed = 1000 * MIXES.index(mix) + number
        monkeypatch.setattr(steady, "CROWD", crowds[seed % 2])
        try:
            events += simulate(seed, mix, features=seed % 3 == 0, shared=True)
        except (AssertionError, LookupError, ValueError) as error:
            error.add_note(f"seed {seed}")
            raise
    assert events["preemptions"] > len(seeds) // 3, events

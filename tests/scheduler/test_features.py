"""The scheduler's rules for grammars, adapters and images. `test_properties.py` shows that outputs stay right."""

import pytest

from podserve.bench.simulator.workers import fake_result
from podserve.config.limits import MAX_PATCH_BYTES
from podserve.protos.engine_pb2 import Request
from podserve.protos.worker_pb2 import Capacity, ImagePatch
from podserve.scheduler.scheduler import Scheduler

SIZES = {"max_num_seqs": 64, "max_num_batched_tokens": 512, "max_model_len": 1000, "block_size": 64}


def capacity(**changes):
    return Capacity(**SIZES | {"dp_size": 1, "pp_size": 1, "blocks": {"full": 1000}} | changes)


def guided_beside_plain(is_slow):
    """After the first step, with the second in flight if it can be."""
    scheduler = Scheduler(capacity())
    scheduler.add(Request(prompt=[1], max_tokens=9))
    guided = scheduler.add(Request(prompt=[2], max_tokens=9, guided=True))
    scheduler.guidance.deliver(*scheduler.guidance.take_requests(), [b"first"], is_slow)
    first, second = scheduler.schedule_all()
    (masks,) = scheduler.guidance.ready_masks()
    assert first.guided and (masks.id, masks.masks, masks.dp_ranks[0].rows) == (0, [b"first"], [1])
    scheduler.process(fake_result(first))
    return scheduler, guided, second


def test_a_guided_sequence_is_in_every_step_and_its_mask_follows():
    scheduler, _, second = guided_beside_plain(is_slow=False)
    assert second.guided and len(second.dp_ranks[0].slots) == len(scheduler.schedule().dp_ranks[0].slots) == 2
    assert not list(scheduler.guidance.ready_masks())
    scheduler.guidance.deliver(*scheduler.guidance.take_requests(), [b"second"], is_slow=False)
    assert [(masks.id, masks.masks) for masks in scheduler.guidance.ready_masks()] == [(1, [b"second"])]


def test_no_step_waits_for_a_slow_grammar():
    scheduler, _, second = guided_beside_plain(is_slow=True)
    third = scheduler.schedule()
    assert not second.guided and not third.guided and len(third.dp_ranks[0].slots) == 1
    scheduler.guidance.deliver(*scheduler.guidance.take_requests(), [b"second"], is_slow=True)
    scheduler.process(fake_result(second))
    assert scheduler.schedule().guided
    assert [masks.masks for masks in scheduler.guidance.ready_masks()] == [[b"second"]]


def test_a_token_whose_mask_is_late_is_dropped_and_no_step_waits_for_that_grammar_again():
    scheduler, guided, second = guided_beside_plain(is_slow=False)
    scheduler.skip_late_masks()
    assert [(masks.id, masks.masks) for masks in scheduler.guidance.ready_masks()] == [(1, [])]
    scheduler.process(fake_result(second))
    assert guided.output_length == 1
    scheduler.guidance.deliver(*scheduler.guidance.take_requests(), [b"second"], is_slow=False)
    assert [step.guided for step in scheduler.schedule_all()] == [True, False]


def run_adapters(scheduler, *requests):
    """Each is an adapter and a length. Returns the adapters that were loaded, and the requests in order of starting."""
    sequences = [scheduler.add(Request(prompt=[1], adapter=name, max_tokens=length)) for name, length in requests]
    loads, started = [], []
    while step := scheduler.schedule():
        loads += [load.adapter for load in step.adapter_loads]
        started += map(sequences.index, scheduler.in_flight[-1].batches[0].first_admitted)
        scheduler.process(fake_result(step))
    return "".join(loads), started


def test_the_least_recently_used_adapter_gives_up_its_slot():
    scheduler = Scheduler(capacity(adapters="abc", max_loras=2))
    assert [run_adapters(scheduler, (name, 2))[0] for name in "abacab"] == ["a", "b", "", "c", "", "b"]


def test_only_the_base_model_passes_a_request_that_waits_for_an_adapter_slot():
    scheduler = Scheduler(capacity(adapters="ab", max_loras=1))
    assert run_adapters(scheduler, ("a", 5), ("b", 2), ("a", 2), ("", 2)) == ("aba", [0, 3, 1, 2])


@pytest.mark.parametrize(("priority", "preemptions"), [(-1, 1), (0, 0)])
def test_an_adapter_slot_is_taken_only_from_a_worse_priority(priority, preemptions):
    scheduler = Scheduler(capacity(adapters="ab", max_loras=1))
    scheduler.add(Request(prompt=[1], adapter="a", max_tokens=50))
    scheduler.process(fake_result(scheduler.schedule()))
    newcomer = scheduler.add(Request(prompt=[1], adapter="b", max_tokens=5, priority=priority))
    for _ in range(10):
        scheduler.process(fake_result(scheduler.schedule()))
    assert (scheduler.preemptions, newcomer.output_length) == (preemptions, 5 * preemptions)


def test_a_request_behind_one_that_waits_for_an_adapter_slot_preempts_nobody():
    scheduler = Scheduler(capacity(adapters="ab", max_loras=1, max_num_seqs=2))
    scheduler.add(Request(prompt=[1], adapter="a", max_tokens=50))
    scheduler.add(Request(prompt=[1], max_tokens=50, priority=5))
    scheduler.process(fake_result(scheduler.schedule()))
    for name in "ba":
        scheduler.add(Request(prompt=[1], adapter=name, max_tokens=5))
    for _ in range(10):
        scheduler.process(fake_result(scheduler.schedule()))
    assert not scheduler.preemptions


def test_the_pixels_of_all_dp_ranks_fit_one_message():
    each = MAX_PATCH_BYTES // 8
    scheduler = Scheduler(capacity(dp_size=4, patch_tokens=4, patch_bytes=each))
    for salt in "abcd":
        patches = [ImagePatch(start=start) for start in range(0, 40, 4)]
        scheduler.add(Request(prompt=[1] * 41, max_tokens=1, patches=patches, cache_salt=salt))
    counts = [sum(len(rank.patches) for rank in step.dp_ranks) for step in iter(scheduler.schedule, None)]
    assert sum(counts) == 40 and max(counts) == 8


@pytest.mark.parametrize(
    ("engine", "fields", "said"),
    [
        ({}, {"adapter": "mine"}, "no adapter mine"),
        ({}, {"pool_from": 0}, "no embeddings"),
        ({"embeds": True}, {}, "only embeddings"),
        ({}, {"patches": [ImagePatch()]}, "no images"),
        ({"patch_tokens": 2, "patch_bytes": 4}, {"patches": [ImagePatch(pixels=b"ab")]}, "size and type"),
        ({"patch_tokens": 3}, {"patches": [ImagePatch()]}, "end with an image"),
    ],
)
def test_a_request_that_was_made_for_another_kind_of_engine_is_refused(engine, fields, said):
    assert said in Scheduler(capacity(**engine)).validation_error(Request(prompt=[1, 2, 3], max_tokens=1, **fields))

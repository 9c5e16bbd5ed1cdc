"""The scheduler's rules for drafts, grammars and images. `test_properties.py` shows that outputs stay right."""

import random

import pytest

from podserve.bench.simulator.workers import fake_result
from podserve.config.limits import MAX_PATCH_BYTES
from podserve.config.options import Speculation
from podserve.protos.engine_pb2 import FinishReason, Request
from podserve.protos.worker_pb2 import Capacity, ImagePatch, StepResult
from podserve.scheduler.scheduler import Scheduler

SIZES = {"max_num_seqs": 64, "max_num_batched_tokens": 512, "max_model_len": 1000, "block_size": 64}


def capacity(**changes):
    return Capacity(**SIZES | {"dp_size": 1, "pp_size": 1, "blocks": {"full": 1000}} | changes)


def run(prompts, token_at, max_draft_tokens=128, **options):
    """Each output has 200 tokens. Returns the number of drafts in each step."""
    scheduler = Scheduler(
        capacity(max_draft_tokens=max_draft_tokens), speculation=Speculation(method="ngram", **options)
    )
    for prompt in prompts:
        scheduler.add(Request(prompt=prompt, max_tokens=200))
    drafts = []
    while step := scheduler.schedule():
        (rank,), result = step.dp_ranks, StepResult(id=step.id)
        sampled, tokens = list(rank.sampled), []
        for row, span in enumerate(sampled):
            later_rows = sampled[row + 1 :].count(span)
            tokens.append(token_at(rank.slots[span], rank.starts[span] + rank.counts[span] - later_rows))
        result.dp_ranks.add(tokens=tokens)
        scheduler.process(result)
        drafts.append(len(sampled) - len(set(sampled)))
    return drafts


def repeating(slot, position):
    return position % 10


def test_an_output_that_copies_takes_few_steps():
    assert len(run([range(10)], repeating)) < 60
    assert len(run([range(10)], repeating, num_speculative_tokens=7)) < 35


def test_wrong_drafts_become_rare():
    def noise(slot, position):
        return random.Random(position).randrange(30)

    drafts = run([range(30)], noise, prompt_lookup_min=1)
    assert 0 < sum(map(bool, drafts)) < len(drafts) / 10


@pytest.mark.parametrize("limit", [{"max_draft_tokens": 7}, {"disable_by_batch_size": 8}])
def test_a_large_batch_gets_no_drafts(limit):
    assert any(run([range(10)] * 7, repeating, **limit))
    assert not any(run([range(10)] * 8, repeating, **limit))


def test_one_that_copies_does_not_hold_up_a_crowd():
    drafts = run([range(10)] * 40, lambda slot, position: position if slot else position % 10)
    assert 0 < sum(map(bool, drafts)) < len(drafts) / 10


def test_a_stop_token_among_the_drafts_is_the_last_token():
    scheduler = Scheduler(capacity(max_draft_tokens=8), speculation=Speculation(method="ngram"))
    sequence = scheduler.add(Request(prompt=[*range(10), 0, 1], max_tokens=50, sampling={"stop_tokens": [4]}))
    scheduler.process(StepResult(id=scheduler.schedule().id, dp_ranks=[{"tokens": [2]}]))
    step = scheduler.schedule()
    assert step.dp_ranks[0].tokens[:4] == [2, 3, 4, 5]
    echo = [token + 1 for token in step.dp_ranks[0].tokens]
    outputs = scheduler.process(StepResult(id=step.id, dp_ranks=[{"tokens": echo}])).messages()[None].outputs
    assert (outputs.tokens, outputs.details[1].finish) == ([3, 4], FinishReason.STOP)
    assert sequence.output_length == 3


def test_a_guided_sequence_takes_a_step_only_with_a_mask_and_holds_up_no_other():
    scheduler = Scheduler(capacity())
    scheduler.add(Request(prompt=[1], max_tokens=9))
    guided = scheduler.add(Request(prompt=[2], max_tokens=9, guided=True, mask=b"first"))

    def masks_and_rows():
        step = scheduler.schedule()
        scheduler.process(fake_result(step))
        return dict(step.dp_ranks[0].masks), len(step.dp_ranks[0].sampled)

    assert [masks_and_rows(), masks_and_rows()] == [({1: b"first"}, 2), ({}, 1)]
    guided.mask = b"second"
    assert [masks_and_rows(), masks_and_rows()] == [({1: b"second"}, 2), ({}, 1)]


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

"""A crowd of decodes, which is kept in arrays, against the same requests taken one by one."""

import random
from collections import deque

import numpy as np
import pytest

from podserve.protos.engine_pb2 import Output, Request
from podserve.protos.worker_pb2 import Capacity, Sampling, StepResult
from podserve.scheduler import steady
from podserve.scheduler.outputs import News
from podserve.scheduler.scheduler import Scheduler


def serve(blocks, depth):
    """Each step's spans, and each result's outputs by owner. A token depends on its position and the one before it."""
    sizes = {"max_num_seqs": 40, "max_num_batched_tokens": 256, "max_model_len": 100, "block_size": 16}
    scheduler, rng = Scheduler(Capacity(dp_size=3, blocks={"full": blocks}, **sizes)), random.Random(0)
    sequences, in_flight, last, log = [], deque(), {}, []
    for number in range(200):
        sampling = Sampling(stop_tokens=[number % 3] * (number % 2))
        request = Request(id=number, attempt=number % 4, max_tokens=rng.randint(1, 60), sampling=sampling)
        request.prompt.extend(rng.choices(range(100), k=rng.randint(1, 30)))
        sequences.append(scheduler.add(request, owner=f"api {number % 3}"))
    while scheduler.waiting or in_flight or any(rank.running for rank in scheduler.ranks):
        while len(in_flight) < depth and (step := scheduler.plan()):
            in_flight.append(result := StepResult(id=step.id))
            for rank, part in enumerate(step.dp_ranks):
                spans = np.split(part.tokens, np.cumsum(part.counts, dtype=int))
                log.append(sorted((start, span.tolist()) for start, span in zip(part.starts, spans, strict=False)))
                drawn = result.dp_ranks.add().tokens
                for span in part.sampled:
                    before = last[rank, part.slots[span]] if spans[span][-1] < 0 else spans[span][-1]
                    last[rank, part.slots[span]] = token = (31 * before + part.starts[span]) % 211
                    drawn.append(-1 if token == 210 else token)
        news = scheduler.complete(in_flight.popleft())
        assert all(output.id == sequence.id for sequence, output in news)
        log.append({owner: sorted(it.outputs.outputs, key=lambda it: it.id) for owner, it in news.messages.items()})
        scheduler.cancel(rng.choice(sequences))
    assert all(rank.status().blocks_in_use == 0 for rank in scheduler.ranks)
    return log, [sequence.tokens for sequence in sequences]


@pytest.mark.parametrize(("blocks", "depth"), [(400, 1), (400, 2), (400, 4), (80, 2)])
def test_a_crowd_gets_the_same_steps_and_outputs_as_if_taken_one_by_one(blocks, depth, monkeypatch):
    monkeypatch.setattr(steady, "CROWD", 1)
    together = serve(blocks, depth)
    monkeypatch.setattr(steady, "CROWD", 1000)
    assert together == serve(blocks, depth)


@pytest.mark.parametrize("largest", [0, 127, 128, 2**31, 2**63 - 1, -1])
def test_outputs_that_are_encoded_together_read_as_protobuf_writes_them(largest):
    news, rows = News(), [(largest, 0, 0, 0), (0, 1, 127, 100), (5, 0, 0, 2)]
    news.add_plain(iter(()), np.array(["a", "b", "a"], object), np.array(rows).T)
    outputs = [Output(**dict(zip(("id", "attempt", "position", "token"), row, strict=True))) for row in rows]
    sent = {owner: list(message.outputs.outputs) for owner, message in news.messages.items()}
    assert sent == {"a": [outputs[0], outputs[2]], "b": [outputs[1]]}

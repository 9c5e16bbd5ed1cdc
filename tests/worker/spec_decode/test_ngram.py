"""The n-gram lookup in a ring, against a search of a plain list."""

import functools
import random

import jax
import numpy as np
import pytest

from podserve.protos.tokens import NO_DRAFT
from podserve.worker.spec_decode.ngram import look_up

KNOWN, COUNT = 20, 3


def search(tokens, lengths):
    for length in lengths:
        for end in reversed(range(length, len(tokens))):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * COUNT)[:COUNT]
    return [NO_DRAFT] * COUNT


@pytest.mark.parametrize("lengths", [range(1, 0, -1), range(4, 1, -1)])
def test_drafts_follow_the_latest_of_the_longest_matches_among_the_last_tokens(lengths):
    rng, found = random.Random(0), 0
    program = jax.jit(functools.partial(look_up, lengths=lengths, count=COUNT))
    for _ in range(300):
        tokens = rng.choices(range(4), k=rng.randint(1, 3 * KNOWN))
        ring = np.array(rng.choices(range(4), k=KNOWN + COUNT), np.int32)  # what the slot's last sequence left
        for position, token in enumerate(tokens + rng.choices(range(4), k=COUNT)):  # with rejected drafts
            ring[position % len(ring)] = token
        drafts = search(tokens[-KNOWN:], lengths)
        assert program(ring, len(tokens)).tolist() == drafts
        found += NO_DRAFT not in drafts
    assert 100 < found < 300

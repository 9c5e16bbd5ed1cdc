"""What Qwen4's small checkpoints are too small to show."""

import itertools

import jax.numpy as jnp
import numpy as np
from transformers import Qwen4MoeTextConfig

from podserve.worker.models.hybrid.qwen4_ngrams import hash_multipliers, hash_ngrams, primes_from

# As Qwen3.8-Flash-Next's checkpoint stores them.
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
FIRST_HEAD_SIZES, ROWS = [20000003, 20000023, 20000033, 20000047], 320001446


def test_the_constants_of_the_hash_are_those_of_the_published_checkpoint():
    config = Qwen4MoeTextConfig()
    assert hash_multipliers(config, 0) == MULTIPLIERS
    sizes = list(itertools.islice(primes_from(config.ngram_vocab_size_base), 16))
    assert (sizes[:4], sum(sizes)) == (FIRST_HEAD_SIZES, ROWS)


def test_the_hash_in_32_bits_equals_that_in_64():
    ids = np.random.default_rng(0).integers(248320, size=(500, 3))
    ids[0], ids[1] = 0, 248319
    sizes = np.array([*FIRST_HEAD_SIZES, 2**28 - 57])
    wanted = np.bitwise_xor.reduce(ids * MULTIPLIERS, axis=1)[:, None] % sizes
    np.testing.assert_array_equal(hash_ngrams(jnp.array(ids), MULTIPLIERS, sizes), wanted)

"""The references for the heads are made of layers that match transformers."""

import numpy as np
import pytest

from support import DATA, expected
from support.heads.checkpoints import MTP_MODELS
from support.heads.layers import softmax
from support.heads.reference import Model


@pytest.mark.parametrize("name", sorted({*MTP_MODELS, "deep", "gemma4-shared", "gemma4-unified"} - {"mimo"}))
def test_the_reference_of_a_heads_target_matches_transformers(name):
    case = expected(name)[2]
    tokens = case["prompt"] + case["output"]
    chances = softmax(Model(DATA / name)(tokens[:-1]).logits)
    assert np.log(chances[range(len(chances)), tokens[1:]]) == pytest.approx(case["logprobs"], abs=1e-4)

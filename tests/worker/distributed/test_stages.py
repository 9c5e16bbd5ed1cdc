import itertools

import pytest

from podserve.bench import reference_model
from podserve.config.errors import SetupError
from podserve.config.parallel import Layout
from podserve.worker.distributed.stages import split_layers
from podserve.worker.sizing.memory import StageMemory
from support.models import SHAPES, config_of, from_config

LLAMA_8B = from_config(reference_model.LLAMA_8B)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 31, 32])
def test_every_layer_is_on_one_stage_and_no_stage_is_empty(count):
    stages = split_layers(LLAMA_8B, count)
    assert [layer for stage in stages for layer in stage.layers] == list(range(32))
    assert all(stage.layers for stage in stages)
    assert [stage.first for stage in stages] == [stage.last for stage in stages][::-1] == [True] + [False] * (count - 1)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_no_other_split_has_a_lighter_heaviest_stage(count):
    table = 128256 * 4096 / 218_103_808  # the embedding or the LM head, in layers

    def heaviest(cuts):
        work = [end - start + table * (end == 32) for start, end in itertools.pairwise(cuts)]
        weights = [work[0] + table, *work[1:]]
        return max(max(work) / sum(work), max(weights) / sum(weights))

    best = min(heaviest([0, *cuts, 32]) for cuts in itertools.combinations(range(1, 32), count - 1))
    assert heaviest([0, *(stage.layers.stop for stage in split_layers(LLAMA_8B, count))]) == pytest.approx(best)


def test_the_stage_with_qwen4s_table_of_ngrams_gets_few_layers():
    """The table is 51 of its 177 billion parameters."""
    model = from_config(config_of(SHAPES / "qwen3.8-flash-next"))
    weights = [StageMemory(model, stage, Layout(), "bfloat16").weights() for stage in split_layers(model, 4)]
    assert max(weights) < sum(weights) / 3


def test_more_stages_than_layers_are_refused():
    with pytest.raises(SetupError, match="more than the model's 32 layers"):
        split_layers(LLAMA_8B, 33)

"""Every family in every kind of layout, against transformers. Prompts are up to nine windows long."""

import pytest

from podserve.cluster import LLM
from support import ROOT, expected
from support.checks import check, check_hits, check_preempted, fill_cache_with_nan, status
from support.families import LAYOUTS, MATRIX, SPECS, growing, scarce, table
from support.layouts import layout

SPREAD = {"enable_expert_parallel": True}


def check_everything(name, settings, checkpoints):
    cases = expected(name)
    with LLM(checkpoints[name], **settings | scarce(name)) as llm:
        fill_cache_with_nan(llm)
        check(llm, cases + cases[::-1], prompt_logprobs=0)
        check_hits(llm, cases, SPECS[name])
        check_preempted(llm, growing(name), copies=5 * len(status(llm).ranks))


@pytest.mark.full
@pytest.mark.parametrize(("name", "kind"), MATRIX)
def test_a_family_matches_transformers_in_chunks_after_hits_and_after_preemption(name, kind, checkpoints, small):
    check_everything(name, small | LAYOUTS[kind], checkpoints)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek-v3", layout(tensor=2, data=2) | SPREAD),
        # Shards divide a Mamba group's three heads, and the first stage has no attention.
        ("nemotron-h", layout(tensor=4, stages=2) | {"block_size": 5, "num_blocks": 27}),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("nemotron-h", layout(stages=5)),  # Two stages have no cache at all.
                ("nemotron-h", layout(tensor=3, data=2) | SPREAD | {"block_size": 7, "num_blocks": 20}),
                ("qwen3-next", layout(tensor=3, stages=2) | {"block_size": 3, "num_blocks": 45}),
                ("granitemoe", layout(tensor=4) | SPREAD),  # One device has none of the six experts.
                ("gpt-oss", layout(tensor=2, data=2, stages=2) | SPREAD),
                ("llama4", layout(tensor=2, data=2)),
                ("kimi-k2", layout(tensor=8)),
                ("gemma3", layout(tensor=4, stages=2)),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_mixed_layouts_and_odd_block_sizes_match_transformers(name, settings, checkpoints, small):
    check_everything(name, small | settings, checkpoints)


def test_the_docs_table_is_that_of_the_registry_and_these_tests():
    assert table() in (ROOT / "docs" / "models.md").read_text()

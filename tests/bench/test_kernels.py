"""`bench kernels` on a CPU, with the reference and spoilt copies of it standing for an accelerator's kernels."""

import sys
import types

import jax
import pytest

from podserve.bench.kernels import CASES, Case, check_kernels
from podserve.kernels import registry
from podserve.kernels.attention import xla
from podserve.kernels.attention.base import AttentionShape, Scoring

REFERENCE = registry.Row("attention", "xla", None, "XLA reference")
CASE = Case("small", AttentionShape(2, 1, 8, 4, window=6), ((20, 1), (3, 5)))
LATENT = Case("latent", AttentionShape(2, 1, 8, 4, window=6, chunked=True, latent=5), CASE.batch)


def test_each_kind_of_fault_is_found_and_the_other_kernels_still_run(monkeypatch):
    variants = {
        "right": {},
        "wrong": {"attend": lambda *given: xla.attend(*given[:5], Scoring(given[5].scale, window=5))},
        "failed": {"attend": lambda *_: 1 / 0},
        "skipped": {"unsupported_reason": lambda *_: "it does not want to"},
    }
    for name, changes in variants.items():
        monkeypatch.setitem(
            sys.modules, f"podserve.kernels.attention.{name}", types.SimpleNamespace(**vars(xla) | changes)
        )
    monkeypatch.setattr(
        registry, "KERNELS", [*(registry.Row("attention", name, "cpu", name) for name in variants), REFERENCE]
    )
    reference, *others = check_kernels(jax.devices("cpu")[0], (CASE,))
    assert reference["verdict"] == "reference" and reference["seconds"] > 0
    assert [result["verdict"] for result in others] == [result["kernel"] for result in others] == list(variants)[::-1]


def test_padded_and_idle_batches_are_compared_by_their_real_tokens(monkeypatch):
    monkeypatch.setattr(registry, "KERNELS", [REFERENCE] * 2)
    results = check_kernels(jax.devices("cpu")[0], tuple(case for case in CASES if case.padding))
    assert [result["verdict"] for result in results] == ["reference", "right"] * 2


@pytest.mark.full
def test_latent_attention_is_compared_by_its_narrower_output(monkeypatch):
    monkeypatch.setattr(registry, "KERNELS", [REFERENCE] * 2)
    assert [result["verdict"] for result in check_kernels(jax.devices("cpu")[0], (LATENT,))] == ["reference", "right"]


def test_work_counts_only_what_the_window_shows():
    assert CASE.work() == ((6 + 8) * 2 * 8 * 2, 4 * (6 + 4 + 5 + 6 + 6 + 6) * 2 * 8)
    assert LATENT.work() == ((3 + 8) * 8 * 2, 2 * (3 + 4 + 5 + 6 + 1 + 2) * 2 * (8 + 5))

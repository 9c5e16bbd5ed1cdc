"""`python -m podserve.bench.measure.steps`, on this host's devices."""

import json
import sys

import jax
import pytest

from podserve.bench.measure import steps
from podserve.kernels.attention import xla

pytestmark = pytest.mark.full


@pytest.fixture
def run(monkeypatch, capsys, checkpoints):
    def run(*flags, **settings):
        settings |= {"dtype": "float32", "num_blocks": 101, "max_num_seqs": 2, "max_num_batched_tokens": 4}
        monkeypatch.setattr(
            sys, "argv", ["steps", str(checkpoints["llama"]), "--settings", json.dumps(settings), *flags]
        )
        with pytest.raises(SystemExit) as stopped:
            steps.main()
        return stopped.value.code, capsys.readouterr().out

    return run


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="its kernels for float32 wait")
def test_it_inspects_every_stage(run, tmp_path):
    code, printed = run("--programs", "backbone", "head", "--dump", str(tmp_path), pipeline_parallel_size=2)
    assert not code
    for label in "stage 0 backbone 4", "stage 1 backbone 4", "stage 1 head 2":
        assert f"{label}: nothing found" in printed
    assert (tmp_path / "stage_1_backbone_4.hlo").read_text().startswith("HloModule")


def test_it_fails_if_a_kernel_works_on_a_whole_cache(run, monkeypatch):
    attend = xla.attend
    monkeypatch.setattr(xla, "attend", lambda q, k, v, cache, *rest: attend(q, k, v, cache[::-1], *rest))
    code, printed = run("--programs", "backbone")
    assert code == 1 and "works on a whole pool" in printed


def test_it_names_the_programs_if_given_another(run):
    code, _ = run("--programs", "bakbone")
    assert "There is no program bakbone. Choose from backbone, " in code

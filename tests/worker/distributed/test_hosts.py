"""A PP stage on several hosts: what each reads and compiles, and what happens when one fails."""

import itertools
import os
import signal
import time

import pytest
from safetensors.numpy import load_file

from podserve.api.errors import RequestError
from support import expected
from support.checks import check, status
from support.layouts import in_processes, layout, layout_id
from support.stores import Store


def test_a_second_start_compiles_nothing_on_either_host_and_a_killed_host_fails_the_engine(
    checkpoints, small, tmp_path
):
    """These workers compile with all of XLA's optimisations, which the other tests do without."""
    settings = small | layout(tp=2, hosts=2) | {"compile_cache_dir": str(tmp_path)}
    settings |= {"max_num_seqs": 1, "max_num_batched_tokens": 1}
    with in_processes(checkpoints["llama"], unpatched=True, **settings) as llm:
        assert status(llm).workers[0].compiles_before_ready > 0
    with in_processes(checkpoints["llama"], unpatched=True, **settings) as llm:
        assert [worker.compiles_before_ready for worker in status(llm).workers] == [0, 0]
        check(llm, expected("llama")[:3])
        os.kill(status(llm).workers[1].pid, signal.SIGKILL)
        with pytest.raises(RequestError, match=r"Stage 0, host .: The worker failed"):
            llm.generate("a")


@pytest.mark.full
def test_a_slow_host_is_waited_for_and_a_frozen_one_fails_the_engine(checkpoints, small, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Store(checkpoints["llama"]) as store:
        reads = itertools.count()
        # After both hosts' headers. Opening a link between hosts gives up after 30 s.
        store.before_sending = lambda name: time.sleep(40) if name == "model.safetensors" and next(reads) == 4 else None
        with in_processes(store.url, **small | layout(tp=2, hosts=2)) as llm:
            check(llm, expected("llama"))
            os.kill(status(llm).workers[1].pid, signal.SIGSTOP)
            with pytest.raises(RequestError, match="The worker failed"):
                llm.generate("a")


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", layout(dp=2, hosts=2, ep=True)),
        *(
            (name, layout(tp=2, hosts=2, ep=ep))
            for name in ("qwen3-moe", "granitemoe", "gpt-oss", "llama4")
            for ep in (False, True)
        ),
    ],
    ids=layout_id,
)
def test_each_of_two_hosts_reads_half_of_the_experts(name, settings, checkpoints, small):
    sizes = {key: tensor.nbytes for key, tensor in load_file(checkpoints[name] / "model.safetensors").items()}
    sizes = {key: size for key, size in sizes.items() if "vision" not in key and "projector" not in key}
    routed = sum(size for key, size in sizes.items() if ".experts." in key or "put_linear" in key)
    others = sum(sizes.values()) - routed
    with in_processes(checkpoints[name], **small | settings) as llm:
        check(llm, expected(name), prompt_logprobs=0)
        read = [worker.bytes_read for worker in status(llm).workers]
    if settings["data_parallel_size"] == 2:
        assert read == [others + routed // 2] * 2
    else:  # Both read the norms, the routers and the experts' biases.
        assert routed + others <= sum(read) <= 1.05 * (routed + others)


@pytest.mark.full
@pytest.mark.parametrize("ep", [False, True], ids=["TP", "EP"])
def test_experts_follow_a_hosts_devices_and_not_its_number(ep, checkpoints, small):
    with in_processes(checkpoints["gpt-oss"], shuffled=True, **small | layout(2, 2, hosts=2, ep=ep)) as llm:
        check(llm, expected("gpt-oss"), prompt_logprobs=0)

"""Each private use of JAX still does what we need of it. After an upgrade, mend `kernels/jax_compat.py`."""

import inspect
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.pallas import tpu as pltpu

from podserve.kernels import jax_compat
from podserve.worker.compilation import compile_cache, compiles
from support import ROOT, free_port


def test_no_other_file_uses_private_parts_of_jax():
    private = re.compile(
        r"^\s*(from|import) (jax\S*\._|jaxlib\b|jax\S* import .*\b_[a-z])|\w\._lowering\b", re.MULTILINE
    )
    files = [
        path for folder in ROOT.iterdir() if folder.name not in (".venv", "build") for path in folder.rglob("*.py")
    ]
    users = {str(path.relative_to(ROOT)) for path in files if private.search(path.read_text())}
    assert users == {"kernels/jax_compat.py"}


class Store(dict):
    location = "memory"
    read, write = dict.get, dict.__setitem__


def test_jax_keeps_programs_in_our_store_unless_this_thread_says_not_to():
    before = compile_cache.installed()
    compile_cache.install(before)
    store = Store()
    jax_compat.set_cache_store(store)
    try:
        with jax_compat.without_cache_writes():
            jax.jit(lambda x: x + 2).lower(1.0).compile()
        assert not store.keys()
        jax.jit(lambda x: x + 3).lower(1.0).compile()
        assert len(store) == 1 and jax_compat.cache_store() is store
    finally:
        compile_cache.install(before)


def test_jax_reports_a_compilation_and_a_hit_in_its_cache():
    before = compile_cache.installed()
    compile_cache.install(before)
    jax_compat.set_cache_store(Store())
    try:
        requested, hits = compiles.in_this_thread(), compiles.cache_hits_in_this_thread()
        for _ in range(2):
            jax.jit(lambda x: x + 4).lower(1.0).compile()
        assert (compiles.in_this_thread() - requested, compiles.cache_hits_in_this_thread() - hits) == (2, 1)
    finally:
        compile_cache.install(before)


def test_a_lowered_program_tells_which_arguments_it_reads():
    assert jax_compat.used_arguments(jax.jit(lambda a, b, c: a + c).lower(1.0, 2.0, 3.0)) == [0, 2]


def test_a_topology_has_a_fingerprint():
    assert isinstance(jax_compat.topology_fingerprint(jax.devices("cpu")[:1]), int)


JOIN = """
import sys, jax, psutil
from podserve.kernels import jax_compat
address = sys.argv[1]
jax.distributed.initialize(address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address)
jax_compat.bind_cpu_collectives("127.0.0.2")
jax.devices()
state = jax_compat.distributed.global_state
assert state.process_id == 0  # It must exist before it is set.
jax_compat.let_this_process_write_the_cache()
print(*(socket.laddr.ip for socket in psutil.Process().net_connections() if socket.status == "LISTEN"))
"""


def test_gloo_listens_on_the_address_that_it_is_given(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    command = [sys.executable, "-P", "-c", JOIN, f"127.0.0.1:{free_port()}"]
    assert "127.0.0.2" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def test_mosaic_gpu_makes_an_array_from_registers():
    """The quantized kernel's lowering for CUDA, in `test_quantized_hopper.py`, makes this call and the fused one."""
    assert {"_registers", "_layout", "_is_signed"} <= inspect.signature(FragmentedArray).parameters.keys()


@pytest.mark.parametrize("waits", [True, False])
def test_the_tpu_interpreter_reports_a_race_and_only_a_race(waits):
    def kernel(source, out, buffer, arrived):
        copy = pltpu.make_async_copy(source, buffer, arrived)
        copy.start()
        if waits:
            copy.wait()
        out[...] = buffer[...]
        if not waits:
            copy.wait()

    x = np.ones((8, 128), np.float32)
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM(x.shape, jnp.float32), pltpu.SemaphoreType.DMA],
        interpret=pltpu.InterpretParams(detect_races=True, dma_execution_mode="eager"),
    )
    jax.jit(call)(x).block_until_ready()
    found = jax_compat.tpu_interpreter_found_races()
    pltpu.reset_tpu_interpret_mode_state()
    assert found == (not waits)

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from podserve.config.settings import Settings
from podserve.worker.distributed.device import divide_cpu, prepare_environment

# The tests' models are so small that compiling is nearly all of their cost. These flags make it five times cheaper,
# and change only how XLA turns its optimised graph into machine code. Children inherit them.
# To test with a user's compiler, set XLA_FLAGS to an empty string.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
if not Path("/dev/nvidiactl").exists():  # A GPU's compiler reads some of them too.
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILES))

prepare_environment(Settings(model="any"))  # It keeps libtpu from looking for a TPU, here and in every child.

pytest.register_assert_rewrite("support")

from support import CHECKPOINTS, copy_checkpoint, engine_settings  # noqa: E402

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
divide_cpu(8)  # so that most layouts fit in this process


def pytest_runtest_logstart():
    """JAX's caches grow through a run. No collection of garbage need scan them again, or what imports made."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """XLA reads its flags once in a process, and its old emitters cannot make FP4's bits into an integer."""
    if not (pyfuncitem.get_closest_marker("stock_compiler") and os.environ.get("XLA_FLAGS")):
        return None
    command = [sys.executable, "-P", "-m", "pytest", "-q", pyfuncitem.nodeid]
    subprocess.run(command, cwd=pyfuncitem.config.rootpath, env=os.environ | {"XLA_FLAGS": ""}, check=True)
    return True


@pytest.fixture(scope="session")
def small(pytestconfig):
    """Settings under which prompts need many chunks and blocks, and little is compiled.

    Every process of a run has the same compile cache, and so has the next run, unless it is given `--cache-clear`.
    """
    return engine_settings(pytestconfig.cache.mkdir("compiled"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder of each small checkpoint, by name. Tests that change one make their own copy."""
    root = tmp_path_factory.mktemp("checkpoints")
    return {name: copy_checkpoint(name, root / name) for name in CHECKPOINTS}

import os

import pytest

from podserve.config.settings import Settings
from podserve.worker.distributed.device import prepare_environment

prepare_environment(Settings(model="any"))  # It keeps libtpu from looking for a TPU, here and in every child.
import jax  # noqa: E402

pytest.register_assert_rewrite("support")

from support import CHECKPOINTS, copy_checkpoint, engine_settings  # noqa: E402

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)  # so that most layouts fit in this process


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Settings under which prompts need many chunks and blocks, and little is compiled."""
    return engine_settings(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder of each small checkpoint, by name. Tests that change one make their own copy."""
    root = tmp_path_factory.mktemp("checkpoints")
    return {name: copy_checkpoint(name, root / name) for name in CHECKPOINTS}

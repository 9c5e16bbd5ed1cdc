"""Builds a checkpoint's model in a process that will run nothing, to plan it or to refuse it early."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.parallel import engine_roles
from podserve.config.settings import Settings
from podserve.worker.distributed.device import keep_libtpu_idle

if TYPE_CHECKING:
    from podserve.worker.loader.abstract_model import AbstractModel


def inspect_model(checkpoint: Checkpoint) -> "AbstractModel":
    """It imports JAX, but starts no backend, so the process holds no accelerator."""
    keep_libtpu_idle()
    from podserve.worker.loader.abstract_model import build_model

    return build_model(checkpoint)


def check_servable(checkpoint: Checkpoint) -> None:
    """Raises what the workers would, before anything is started or a running deployment is replaced."""
    model = inspect_model(checkpoint)
    from podserve.worker.distributed.stages import split_layers

    for settings in engine_roles(checkpoint.pinned).values():
        split_layers(model, settings.pipeline_parallel_size)


def check_servable_in_child(settings: Settings) -> None:
    """Keeps JAX out of the scheduler's process, where its modules would lengthen every garbage collection."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(_open_and_check, settings).result()


def _open_and_check(settings: Settings) -> None:
    check_servable(Checkpoint(settings))

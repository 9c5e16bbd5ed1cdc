"""Runs Pallas kernels for TPUs in JAX's interpreter."""

import contextlib

from jax.experimental.pallas import tpu as pltpu

from podserve.kernels import jax_compat


@contextlib.contextmanager
def interpreting(copies):
    """Memory starts as NaN, a read past an array's end raises, and a race in the last launch fails.

    A copy happens either at once ("eager"), which shows one that starts too early, or only when it is waited for
    ("on_wait").
    """
    # By default all copies share one entry of the vector clock, so that to wait for one hides the races of the others.
    pltpu.set_tpu_interpret_mode(
        pltpu.InterpretParams(detect_races=True, dma_execution_mode=copies, vector_clock_size=256)
    )
    try:
        yield
        assert not jax_compat.tpu_interpreter_found_races()
    finally:
        pltpu.set_tpu_interpret_mode(None)
        pltpu.reset_tpu_interpret_mode_state()

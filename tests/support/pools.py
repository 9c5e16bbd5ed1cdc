"""The recurrent layers of real models at TP 4, compiled to see that a step does not copy their pools."""

import jax.numpy as jnp

from podserve.kernels.ragged import Spans, locate_tokens
from podserve.kernels.recurrent import xla as recurrent
from podserve.kernels.recurrent.xla import gated_delta, mamba2

TOKENS, SPANS = 2048, 256
HALF, FULL = jnp.bfloat16, jnp.float32


def _convolution(channels):
    # A pool of 600 is smaller than the activations, so its copy would not stand out.
    inputs = [((TOKENS, channels), HALF), ((channels, 4), HALF), ((channels,), HALF)]
    return recurrent.causal_conv1d, inputs, ((30_000, 3 * channels), HALF)


POOLS = {  # a layer, the types of its inputs, and that of its pool
    "Nemotron-3-Nano's convolution": _convolution(1536),
    "Nemotron-3-Nano's Mamba-2": (
        mamba2,
        [((TOKENS, 16, 64), HALF), ((TOKENS, 16), FULL), ((16,), FULL), *[((TOKENS, 2, 128), HALF)] * 2],
        ((600, 16, 64, 128), FULL),
    ),
    "Qwen3-Next's convolution": _convolution(2048),
    "Qwen3-Next's delta rule": (
        gated_delta,
        [*[((TOKENS, 4, 128), HALF)] * 2, ((TOKENS, 8, 128), HALF), *[((TOKENS, 8), FULL)] * 2],
        ((600, 8, 128, 128), FULL),
    ),
}


def assert_pool_stays_in_place(mesh, name):
    """Returns the bytes of temporaries."""
    layer, inputs, pool = POOLS[name]

    def step(inputs, cache, spans, table):
        return layer(
            *inputs, cache, recurrent.build_metadata(spans, locate_tokens(spans, TOKENS), table, len(cache), 256)
        )

    inputs, cache = [mesh.type(*each) for each in inputs], mesh.type(*pool)
    arguments = inputs, cache, Spans(*[mesh.type((SPANS,), jnp.int32)] * 3), mesh.type((SPANS, 128), jnp.int32)
    program = mesh.program(step, arguments, (inputs[0], cache), donate=(1,)).lower(*arguments).compile()
    temporaries = program.memory_analysis().temp_size_in_bytes
    assert temporaries < cache.size * cache.dtype.itemsize / 8, name
    return temporaries

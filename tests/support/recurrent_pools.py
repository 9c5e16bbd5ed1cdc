"""The recurrent layers of real models at TP 4, compiled to see that a step does not copy their pools."""

import jax.numpy as jnp

from podserve.kernels.ragged import Spans, locate_tokens
from podserve.kernels.recurrent import xla

TOKENS, SPANS = 2048, 256
BF16, F32 = jnp.bfloat16, jnp.float32


def _convolution(channels):
    # A pool of 600 is smaller than the activations, so its copy would not stand out.
    inputs = [((TOKENS, channels), BF16), ((channels, 4), BF16), ((channels,), BF16)]
    return xla.causal_conv1d, inputs, ((30_000, 3 * channels), BF16)


POOLS = {  # a layer, the types of its inputs, and that of its pool
    "Nemotron-3-Nano's convolution": _convolution(1536),
    "Nemotron-3-Nano's Mamba-2": (
        xla.mamba2,
        [((TOKENS, 16, 64), BF16), ((TOKENS, 16), F32), ((16,), F32), *[((TOKENS, 2, 128), BF16)] * 2],
        ((600, 16, 64, 128), F32),
    ),
    "Qwen3-Next's convolution": _convolution(2048),
    "Qwen3-Next's delta rule": (
        xla.gated_delta,
        [*[((TOKENS, 4, 128), BF16)] * 2, ((TOKENS, 8, 128), BF16), *[((TOKENS, 8), F32)] * 2],
        ((600, 8, 128, 128), F32),
    ),
}


def assert_pool_stays_in_place(mesh, name):
    layer, input_types, pool_type = POOLS[name]

    def step(inputs, cache, spans, table):
        metadata = xla.build_metadata(spans, locate_tokens(spans, TOKENS), table, len(cache), 256)
        return layer(*inputs, cache, metadata)

    inputs, cache = [mesh.type(*type_) for type_ in input_types], mesh.type(*pool_type)
    column = mesh.type((SPANS,), jnp.int32)
    arguments = inputs, cache, Spans(column, column, column), mesh.type((SPANS, 128), jnp.int32)
    program = mesh.program(step, arguments, (inputs[0], cache), donate=(1,)).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < cache.size * cache.dtype.itemsize / 8, name

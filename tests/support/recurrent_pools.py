"""The recurrent layers of real models at TP 4, compiled to see that a step does not copy their pools."""

import jax
import jax.numpy as jnp
import numpy as np

from podserve.kernels.ragged import Spans, locate_tokens
from podserve.kernels.recurrent.base import RecurrentShape
from support.recurrence import Layer

TOKENS, SPANS, BLOCKS = 256, 256, 30_000  # A copy of either pool then stands out beside the activations.
POOLS = {
    "Nemotron-3-Nano": RecurrentShape("mamba2", 16, 2, 128, 64, 4),
    "Qwen3-Next": RecurrentShape("gated_delta", 8, 4, 128, 128, 4),
}


def assert_pool_stays_in_place(mesh, name):
    shape, rng = POOLS[name], np.random.default_rng(0)
    kernel, _ = mesh.kernels.recurrent(shape, jnp.bfloat16)
    layer = Layer(kernel, shape, TOKENS, SPANS, jnp.bfloat16)

    def step(inputs, weights, cache, spans, table):
        metadata = kernel.build_metadata(spans, locate_tokens(spans, TOKENS), table, BLOCKS, 256)
        return layer.apply(*inputs, weights, cache, metadata)

    inputs = [mesh.type(x.shape, jnp.bfloat16) for x in layer.inputs(rng)]
    weights = jax.tree.map(lambda weight: mesh.type(weight.shape, weight.dtype), layer.weights(rng))
    history, _ = cache = tuple(map(mesh.type, kernel.cache_shapes(BLOCKS, shape), (jnp.bfloat16, jnp.float32)))
    column = mesh.type((SPANS,), jnp.int32)
    arguments = inputs, weights, cache, Spans(column, column, column), mesh.type((SPANS, 128), jnp.int32)
    program = mesh.program(step, arguments, (inputs[0], cache), donate=(2,)).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < history.size * history.dtype.itemsize / 4, name

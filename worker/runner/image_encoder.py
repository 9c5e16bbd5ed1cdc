"""Encodes the image patches of a step, ahead of its forward pass."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from podserve.protos.worker_pb2 import DPRankStep, SpanPatch
from podserve.worker.compilation.program_set import Program, precision_for
from podserve.worker.distributed.mesh import Place, shard_shape
from podserve.worker.quantization.quantizer import Weight, type_of
from podserve.worker.runner.programs import Programs


def encoder_program(weight_types: list[Any], programs: Programs) -> Program:
    """It encodes one patch on each DP rank, into the given row of the state's images."""
    encoder, mesh, images = programs.model.image_encoder, programs.mesh, programs.state_types.images
    assert encoder
    graph, state = nnx.split(encoder)

    def encode(weights: list[Array], images: Array, pixels: Array, row: Array) -> Array:
        loaded = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), weights))
        return images.at[row[0]].set(loaded(pixels))

    pixels = mesh.type((3, encoder.spec.image_size, encoder.spec.image_size), images.dtype, ("tokens",))
    arguments = weight_types, images, pixels, mesh.type((1,), jnp.int32)
    return Program(mesh.program(encode, arguments, images, donate=(1,)), arguments)


class EncoderRunner:
    def __init__(self, weights: list[Weight], programs: Programs) -> None:
        self._weights, self._mesh = weights, programs.mesh
        program = encoder_program(jax.tree.map(type_of, weights), programs)
        *_, self._pixels_type, self._row_type = program.arguments
        with precision_for(self._pixels_type.dtype):
            self._program = program.jitted.lower(*program.arguments).compile()

    def encode(self, dp_ranks: Sequence[DPRankStep], images: Array) -> Array:
        for row, patches in enumerate(itertools.zip_longest(*(rank.patches for rank in dp_ranks))):
            images = self._encode_row(row, patches, images)
        return images

    def _encode_row(self, row: int, patches: Sequence[SpanPatch | None], images: Array) -> Array:
        shape, dtype = shard_shape(self._pixels_type), self._pixels_type.dtype

        def pixels(place: Place) -> np.ndarray:
            patch = patches[place.dp_rank]
            if patch is None or not patch.patch.pixels:
                return np.zeros(shape, dtype)
            return np.frombuffer(patch.patch.pixels, dtype).reshape(shape)

        rows = self._mesh.put(self._row_type, lambda place: np.array([row], np.int32))
        return self._program(self._weights, images, self._mesh.put(self._pixels_type, pixels), rows)

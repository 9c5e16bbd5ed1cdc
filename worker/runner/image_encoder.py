"""Encodes a step's tiles, ahead of its forward pass."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from podserve.protos.worker_pb2 import RankStep, SpanPatch
from podserve.worker.distributed.mesh import Place, shard_shape
from podserve.worker.models.siglip import Siglip
from podserve.worker.quantization.quantizer import Weight, type_of
from podserve.worker.runner.programs import Programs, precision_for


def encoder_program(model: Siglip, weight_types: list[Any], programs: Programs) -> tuple[Any, tuple[Any, ...]]:
    """The program, and the types of its arguments."""
    mesh, images = programs.mesh, programs.state_types.images
    graph, state = nnx.split(model)

    def encode(weights: list[Array], images: Array, pixels: Array, index: Array) -> Array:
        encoder = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), weights))
        return images.at[index[0]].set(encoder(pixels))

    pixels = mesh.type((3, model.spec.size, model.spec.size), images.dtype, ("tokens",))
    arguments = weight_types, images, pixels, mesh.type((1,), jnp.int32)
    return mesh.program(encode, arguments, images, donate=(1,)), arguments


class Encoder:
    def __init__(self, model: Siglip, weights: list[Weight], programs: Programs) -> None:
        self._weights, self._mesh = weights, programs.mesh
        program, arguments = encoder_program(model, jax.tree.map(type_of, weights), programs)
        *_, self._pixels, self._index = arguments
        with precision_for(self._pixels.dtype):
            self._program = program.lower(*arguments).compile()

    def encode(self, ranks: Sequence[RankStep], images: Array) -> Array:
        for index, tiles in enumerate(itertools.zip_longest(*(rank.patches for rank in ranks))):
            images = self._encode_one(index, tiles, images)
        return images

    def _encode_one(self, index: int, tiles: Sequence[SpanPatch | None], images: Array) -> Array:
        """Of each rank."""
        shape, dtype = shard_shape(self._pixels), self._pixels.dtype

        def pixels(place: Place) -> np.ndarray:
            given = (tile := tiles[place.dp_rank]) and tile.patch.pixels
            return np.frombuffer(given, dtype).reshape(shape) if given else np.zeros(shape, dtype)

        at = self._mesh.put(self._index, lambda place: np.array([index], np.int32))
        return self._program(self._weights, images, self._mesh.put(self._pixels, pixels), at)

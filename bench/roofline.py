"""The least time that a workload could take on a device. It depends on nothing that the server does."""

from dataclasses import dataclass

import numpy as np

from podserve.config.cuts import WHOLE
from podserve.config.mixers import MixerSpec
from podserve.config.model import ModelSpec
from podserve.config.sizing import DTYPE_BYTES


@dataclass(frozen=True)
class Workload:
    """Each user sends `rounds` requests, one after another."""

    users: int
    input_len: int
    output_len: int
    rounds: int = 1

    @property
    def requests(self) -> int:
        return self.users * self.rounds

    def prompts(self, vocab_size: int, rng: np.random.Generator) -> list[list[int]]:
        return rng.integers(vocab_size, size=(self.requests, self.input_len)).tolist()


@dataclass(frozen=True)
class Rates:
    device: str
    dtype: str
    copy_bytes_per_second: float  # bytes read plus bytes written
    matmul_flops_per_second: float

    def times(self, devices: int) -> "Rates":
        """So many devices together, as if the links between them cost nothing."""
        name = f"{devices} x {self.device}" if devices > 1 else self.device
        return Rates(name, self.dtype, self.copy_bytes_per_second * devices, self.matmul_flops_per_second * devices)


def _entries_used(mixer: MixerSpec, first: int, last: int) -> int:
    """By all the tokens numbered `first` to `last`, counting from 1."""
    return int(mixer.entries_used(np.arange(first, last + 1)).sum())


def prompt_flops(spec: ModelSpec, length: int) -> float:
    """The layers for each token, causal attention, and the head once."""
    layers = length * sum(layer.products(spec.embed) for layer in spec.layers)
    attention = sum(mixer.entry_products(1) * _entries_used(mixer, 1, length) for mixer in spec.mixers())
    return 2 * (layers + attention + spec.head_parameters)


def decode_bytes(spec: ModelSpec, workload: Workload, dtype: str, weights_dtype: str | None = None) -> float:
    """The weights once for each of a user's tokens, and the context for each token after a request's first.

    Of the experts, it counts those that the users' tokens would touch if they chose at random.
    """
    first, last = workload.input_len + 1, workload.input_len + workload.output_len - 1
    cache = sum(it.entry_bytes(1, DTYPE_BYTES[dtype]) * _entries_used(it, first, last) for it in spec.mixers())
    size = DTYPE_BYTES[weights_dtype or dtype]
    weights = sum(layer.read(spec.embed, workload.users, size) for layer in spec.layers)
    weights += spec.table(WHOLE).bytes(spec.head_scheme, size)
    return weights * workload.output_len * workload.rounds + cache * workload.requests


def roofline_seconds(spec: ModelSpec, workload: Workload, rates: Rates, weights_dtype: str | None = None) -> float:
    prefill = workload.requests * prompt_flops(spec, workload.input_len) / rates.matmul_flops_per_second
    return prefill + decode_bytes(spec, workload, rates.dtype, weights_dtype) / rates.copy_bytes_per_second

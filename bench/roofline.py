"""The least time that a workload could take on a device. It depends on nothing that the server does."""

import numpy as np

from podserve.bench.load import Workload
from podserve.bench.rates import Rates
from podserve.worker.distributed.stages import whole_model
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.sizing.roofline import Roofline


def prompt_flops(model: AbstractModel, length: int) -> float:
    """The layers for each token, causal attention, and the LM head once."""
    roofline = Roofline(model, whole_model(model))
    return (roofline.matmuls(length) + roofline.attention_of_tokens(np.arange(1, length + 1)) + roofline.head(1)).flops


def decode_bytes(model: AbstractModel, workload: Workload, dtype: str, weights_dtype: str | None = None) -> float:
    """The weights once for each of a user's tokens, and the context for each token after a request's first.

    Of the experts, it counts those that the users' tokens would touch if they chose at random.
    """
    roofline = Roofline(model, whole_model(model), dtype=dtype, weights_dtype=weights_dtype)
    weights = roofline.matmuls(workload.users) + roofline.head(workload.users)
    cache = roofline.attention_of_tokens(workload.input_len + np.arange(1, workload.output_len))
    return weights.bytes * workload.output_len * workload.rounds + cache.bytes * workload.requests


def roofline_seconds(model: AbstractModel, workload: Workload, rates: Rates, weights_dtype: str | None = None) -> float:
    prefill = workload.requests * prompt_flops(model, workload.input_len) / rates.matmul_flops_per_second
    return prefill + decode_bytes(model, workload, rates.dtype, weights_dtype) / rates.copy_bytes_per_second

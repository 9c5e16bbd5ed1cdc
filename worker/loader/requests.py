"""The arrays to read for a parameter: its numbers, or the checkpoint's codes and all that goes with them."""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike

from podserve.config.parallel import Layout
from podserve.config.quantization import BITS
from podserve.worker.distributed.shard_specs import Even
from podserve.worker.layers.weights import Source
from podserve.worker.loader.parameters import GLOBAL_SCALE_TYPE, ORDER_TYPE, ZERO_POINT_TYPE, Parameter
from podserve.worker.loader.shard_reader import ReadRequest
from podserve.worker.quantization.stored_weights import StoredWeights


def is_read_as_codes(parameter: Parameter, stored: StoredWeights) -> bool:
    """Whether the checkpoint has the codes that the parameter is to have."""
    found = stored.scheme(parameter.tensors())
    return bool(parameter.scheme and found and parameter.scheme.has_codes_of(found))


def read_requests(parameter: Parameter, stored: StoredWeights, layout: Layout) -> dict[str, ReadRequest]:
    """One for `numbers`, or else one for each field of `Encoded` that the scheme has."""
    scheme, by_matrix = parameter.scheme, stored.has_inputs_first(parameter.tensors())
    if not (scheme and is_read_as_codes(parameter, stored)):
        return {"numbers": ReadRequest(parameter, stored.numbers, by_matrix)}
    code_type = jnp.dtype(scheme.weights if BITS[scheme.weights] == 8 else jnp.uint8)
    groups = parameter.scale_groups(layout)
    requests = {
        "codes": ReadRequest(dataclasses.replace(parameter, dtype=code_type), stored.codes, by_matrix),
        "scales": ReadRequest(_with_columns(parameter, groups.count, scheme.scales), stored.scales, by_matrix),
    }
    if scheme.asymmetric:
        zero_points = _with_columns(parameter, groups.count, ZERO_POINT_TYPE)
        requests["zero_points"] = ReadRequest(zero_points, stored.zero_points, by_matrix=True)
    if scheme.has_global_scale:
        global_scales = _with_columns(parameter, 1, GLOBAL_SCALE_TYPE)
        requests["global_scales"] = ReadRequest(global_scales, stored.global_scales, by_matrix=True)
    if scheme.act_order:
        requests["order"] = ReadRequest(
            _with_columns(_one_row(parameter), groups.inputs.size, ORDER_TYPE), stored.order
        )
    return requests


def _with_columns(parameter: Parameter, count: int, dtype: DTypeLike) -> Parameter:
    """An array with the same rows, and with columns of which every device gets all."""
    spec = dataclasses.replace(parameter.spec, inputs=Even(count), axes=(*parameter.spec.axes[:-1], None))
    return dataclasses.replace(parameter, spec=spec, dtype=jnp.dtype(dtype))


def _one_row(parameter: Parameter) -> Parameter:
    """An array with one row for each matrix, which the first of the fused tensors fills."""
    *stack, _, inputs = parameter.spec.axes
    spec = dataclasses.replace(parameter.spec, outputs=(Even(1),), axes=(*stack, None, inputs))
    return dataclasses.replace(parameter, spec=spec, source=Source(parameter.source.names[:1]))

"""GPT-OSS's experts: FP4 codes, two to a byte, with a power of two for each block of 32."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from podserve.config.quantization import FP4, MXFP4, Scheme
from podserve.worker.layers.weights import Role
from podserve.worker.loader.parameters import Parameter
from podserve.worker.quantization.formats.base import CheckpointFormat, ConfigGroup, Shape
from podserve.worker.quantization.formats.packing import unpack

BLOCK = 32


class Mxfp4Format(CheckpointFormat):
    method = "mxfp4"
    code_tensors = {("_blocks", "U8"): {FP4}}

    def read_groups(self, config: Mapping[str, Any]) -> list[ConfigGroup]:
        return [ConfigGroup(MXFP4, targets=("experts",))]

    def adapt(self, parameter: Parameter) -> Parameter:
        """Blocks run along the inputs, so those come last even where the model's own checkpoints have them first."""
        if parameter.spec.role != Role.EXPERTS:
            return parameter
        return dataclasses.replace(parameter, source=parameter.source._replace(transposed=False))

    def weight_of(self, tensor: str) -> str:
        return tensor.removesuffix("_blocks").removesuffix("_scales")

    def packed_shape(self, shape: Shape, dtype: str, scheme: Scheme) -> Shape:
        return *shape[:-1], math.ceil(shape[-1] / BLOCK), BLOCK // 2

    def unpack_codes(self, rows: np.ndarray, scheme: Scheme) -> np.ndarray:
        return unpack(rows, scheme)

    def scale_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return ("_scales",)

"""How a matrix is quantized, and what a device's piece of it then takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from podserve.config.cuts import Cut

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
BITS = {"int8": 8, FP8: 8, "int4": 4, FP4: 4, "bfloat16": 16, "float32": 32}
SHORT_NAMES = {FP8: "fp8", FP4: "fp4"}


@dataclass(frozen=True)
class Scheme:
    weights: str
    activations: str | None = None
    tile: int | None = None  # Each output has a scale for every so many inputs, or else one for all.
    scales: str = "float32"

    def __str__(self) -> str:
        weights, activations = (SHORT_NAMES.get(name or "", name) for name in (self.weights, self.activations))
        tiles = f" in tiles of {self.tile}" if self.tile else ""
        return f"{weights} weights{tiles}" + f" and {activations} activations" * bool(activations)


@dataclass(frozen=True)
class Tiling:
    """Tiles belong to the whole matrix, whatever the layout. Where they straddle shards, they fall into equal groups.

    Each group has a copy of its tile's scale.
    """

    inputs: Cut
    shards: int
    tile: int | None

    @property
    def tiles(self) -> int:
        return -(-self.inputs.size // (self.tile or self.inputs.size))

    @property
    def group(self) -> int:
        width = self.inputs.width(self.shards)
        return width if self.tiles == 1 else math.gcd(self.tile or 0, width, *self._starts())

    def tiles_of_groups(self) -> list[list[int]]:
        """For each shard. Padding counts with the last tile."""
        offsets, tile = range(0, self.inputs.width(self.shards), self.group), self.tile or self.inputs.size
        return [[min((start + offset) // tile, self.tiles - 1) for offset in offsets] for start in self._starts()]

    def _starts(self) -> list[int]:
        return [span.start if (span := self.inputs.span(shard, self.shards)) else 0 for shard in range(self.shards)]


class Matrix(NamedTuple):
    """One device's piece."""

    outputs: int
    inputs: Cut
    shards: int = 1  # among which the inputs are cut
    experts: int = 0
    spared: bool = False  # It stays unquantized unless a rule singles it out.

    @property
    def numbers(self) -> int:
        return (self.experts or 1) * self.outputs * self.inputs.width(self.shards)

    def bytes(self, scheme: Scheme | None, size: int) -> int:
        """`size` is the bytes of a number that is not quantized."""
        if not scheme:
            return self.numbers * size
        width = self.inputs.width(self.shards)
        scales = width // Tiling(self.inputs, self.shards, scheme.tile).group * BITS[scheme.scales] // 8
        return (self.experts or 1) * self.outputs * (-(-width * BITS[scheme.weights] // 8) + scales)

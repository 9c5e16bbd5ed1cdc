"""What the name of a TPU slice says about it. docs/parallelism.md gives the sources of the figures."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from podserve.config.errors import SetupError
from podserve.config.schemes import FP4, FP8, Scheme

KERNEL_GROUPS = (16, 32, 64, 128, 256, 512)  # of inputs that share a scale. Others get the XLA reference.


@dataclass(frozen=True)
class Chip:
    """Google's published peaks, for a second."""

    flops: float  # in bfloat16
    hbm_bytes: float
    interconnect_bytes: float  # sent to the other chips of its slice: half of the figure for both directions
    network_bytes: float  # its share of the data centre's network
    fast: str | None = None  # the 8-bit type in which it multiplies twice as fast


@dataclass(frozen=True)
class Generation:
    label: str  # as Google and Ray spell it
    compiler_name: str
    chip: Chip
    device_gib: float  # the HBM that the compiler lets a program use
    cores_per_chip: int  # A slice's name counts cores.
    shapes: Mapping[int, str] = field(hash=False)  # the topology of each size of slice, by its chips
    devices_per_chip: int = 1
    largest_host: int = 4  # in chips; a slice of several hosts has four on each

    @property
    def device_memory(self) -> int:
        return int(self.device_gib * 2**30)

    def support(self, scheme: Scheme) -> str:
        """Native if the chip has the scheme's types, and with quantized activations multiplies in 8 bits."""
        if scheme.tile not in (None, *KERNEL_GROUPS):
            return "emulated"
        has_weights = scheme.weights in ("int8", "int4") or self.chip.fast == FP8
        if not scheme.activations:
            return "native" if has_weights else "emulated"
        fits = scheme.weights in (scheme.activations, "int4") or (scheme.weights, scheme.activations) == (FP4, FP8)
        is_narrow = fits and scheme.activations == self.chip.fast and (scheme.tile or 128) >= 128
        return "native" if is_narrow else "emulated"


def _by_chips(topologies: str) -> dict[int, str]:
    return {math.prod(map(int, topology.split("x"))): topology for topology in topologies.split()}


FLAT = _by_chips("1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16")
SOLID = _by_chips("2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8")
GENERATIONS = {
    "v4": Generation("v4", "v4", Chip(275e12, 1200e9, 269e9, 50e9 / 8), 30.75, 2, SOLID),
    "v5e": Generation("v5litepod", "v5e", Chip(197e12, 819e9, 200e9, 25e9 / 8, "int8"), 15.75, 1, FLAT, largest_host=8),
    "v5p": Generation("v5p", "v5p", Chip(459e12, 2765e9, 600e9, 50e9 / 8, "int8"), 95.73, 2, SOLID),
    "v6e": Generation("v6e", "v6e", Chip(918e12, 1638e9, 400e9, 100e9 / 8, "int8"), 31.24, 1, FLAT, largest_host=8),
    "v7x": Generation(
        "v7x", "tpu7x", Chip(2307e12, 7380e9, 600e9, 100e9 / 8, FP8), 94.74, 2, SOLID, devices_per_chip=2
    ),
}
SPELLINGS = {"v5litepod": "v5e", "tpu7x": "v7x"}


@dataclass(frozen=True)
class SliceType:
    name: str
    generation: Generation
    chips: int

    @property
    def label(self) -> str:
        return f"{self.generation.label}-{self.chips * self.generation.cores_per_chip}"

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def topology(self) -> str:
        if (shape := self.generation.shapes.get(self.chips)) is None:
            raise SetupError(f"{self.name} has no standard topology. Sizes in chips: {list(self.generation.shapes)}.")
        return shape

    @property
    def hosts(self) -> int:
        return 1 if self.chips <= self.generation.largest_host else self.chips // 4

    def and_larger(self) -> list["SliceType"]:
        """This type, and then each larger standard one of its generation."""
        family, cores = self.name.rpartition("-")[0], self.generation.cores_per_chip
        larger = (chips for chips in self.generation.shapes if chips > self.chips)
        return [self, *(SliceType(f"{family}-{chips * cores}", self.generation, chips) for chips in larger)]


def read_slice_type(name: str) -> SliceType:
    parts = re.fullmatch(r"(\w+)-([1-9][0-9]{0,4})", name.lower())
    if not parts or not (generation := GENERATIONS.get(SPELLINGS.get(parts[1], parts[1]))):
        raise SetupError(f"--tpu {name} is not a slice type such as v6e-16. Generations: {', '.join(GENERATIONS)}.")
    chips, odd_cores = divmod(int(parts[2]), generation.cores_per_chip)
    if odd_cores or (chips % 4 and chips != 1):
        raise SetupError(f"There is no slice {name}: a slice has one chip, or a multiple of four.")
    return SliceType(name, generation, chips)

"""The TPU hardware that a layout needs."""

from dataclasses import dataclass

from podserve.config.chips import SliceType
from podserve.config.errors import SetupError
from podserve.config.parallel import choose_layout, engine_roles
from podserve.config.settings import Settings


@dataclass(frozen=True)
class Hardware:
    tpu: SliceType
    slices: int
    most_slices: int
    hosts: int  # in each slice
    spot: bool

    @property
    def chips_per_host(self) -> int:
        return self.tpu.chips // self.hosts

    def __str__(self) -> str:
        slices = f"{self.slices} {'spot ' * self.spot}{self.tpu.name} slice{'s' * (self.slices > 1)}"
        return f"{slices} of {self.hosts} host{'s' * (self.hosts > 1)}"


def hardware_for(settings: Settings, spot: bool) -> Hardware:
    """Each engine has slices of its own."""
    layout, *prefill = map(choose_layout, engine_roles(settings).values())
    if not layout.tpu:
        raise SetupError("Launch files need a type of slice, such as --tpu v6e-16.")
    hosts = layout.hosts if layout.hosts > 1 else layout.tpu.hosts
    fixed = sum(settings.prefill_engines * each.slices for each in prefill)
    slices, most_slices = (fixed + engines * layout.slices for engines in (settings.engines, settings.most_engines))
    return Hardware(layout.tpu, slices, most_slices, hosts, spot)

"""What a kernel may ask about the device for which it is chosen."""

from typing import Protocol


class Device(Protocol):
    """A `jax.Device`, or a `jax.sharding.AbstractDevice` when programs are lowered for a chip that is not here."""

    @property
    def platform(self) -> str: ...

    @property
    def device_kind(self) -> str: ...

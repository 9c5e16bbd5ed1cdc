"""A worker's position in its engine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class WorkerRank:
    stage: int  # its PP stage
    host: int  # within that stage
    address: str  # of this machine, as the other workers reach it
    token: str = field(repr=False)  # for every port of the engine's workers
    first_device: int = 0  # Stages in one process take its devices in turn.
    role: str = "both"  # of its engine. A prefill engine's workers send blocks, and a decode engine's pull them.

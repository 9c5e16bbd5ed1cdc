"""Which engines can go on with a completion that another has begun."""

from typing import NamedTuple, Self

from podserve.protos.engine_pb2 import EngineStatus


class Weights(NamedTuple):
    """What computes one request's tokens. An engine's other adapters are no part of it."""

    model: str
    adapter: str | None
    dtypes: frozenset[str]  # unknown while an engine starts

    @classmethod
    def of(cls, status: EngineStatus, adapter: str = "") -> Self:
        dtypes = frozenset(worker.dtype for worker in status.workers)
        return cls(status.model_digest, status.adapter_digests.get(adapter), dtypes)

    def mismatch(self, status: EngineStatus, adapter: str) -> str | None:
        """Why that engine would compute something else, if it would."""
        other = self.of(status, adapter)
        if other.model != self.model or (other.dtypes and other.dtypes != self.dtypes):
            return "The model's weights, quantization or type have changed since it began."
        if other.adapter != self.adapter:
            return f"The adapter {adapter} has changed or been removed since it began."
        return None


def can_share_kv_cache(first: EngineStatus, second: EngineStatus, adapter: str = "") -> bool:
    same_block_size = first.capacity.block_size == second.capacity.block_size
    return same_block_size and Weights.of(first, adapter) == Weights.of(second, adapter)

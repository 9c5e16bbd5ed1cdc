"""Short names for an engine's weights, by which the API server tells where a request can go on."""

import hashlib

from podserve.common.checkpoint.fingerprint import Fingerprint
from podserve.config.settings import Settings
from podserve.protos.engine_pb2 import EngineStatus
from podserve.protos.worker_pb2 import Ready


def _digest(facts: str) -> str:
    return hashlib.sha256(facts.encode()).hexdigest()[:16]


def model_digest(settings: Settings, files: Fingerprint) -> str:
    facts = settings.model_dump_json(include={"model", "revision", "quantization"})
    dummy_seed = (settings.seed or 0) if settings.load_format == "dummy" else False
    facts += repr([dummy_seed, settings.kv_cache_dtype == "auto"])
    if files.rope_length:  # Keys that were cached for another length are rotated otherwise.
        facts += str(files.rope_length)
    return _digest(facts + files.model)


def adapter_digests(files: Fingerprint) -> dict[str, str]:
    return {name: _digest(fingerprint) for name, fingerprint in files.adapters.items()}


def weights_digest(identity: EngineStatus, ready: Ready) -> str:
    """A digest of all that decides what a KV cache holds."""
    adapters = sorted(identity.adapter_digests.items())
    dtypes = sorted({worker.dtype for worker in ready.workers})
    return _digest(repr([identity.model_digest, adapters, dtypes, ready.capacity.block_size]))

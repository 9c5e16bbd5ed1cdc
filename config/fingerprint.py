"""Tells a checkpoint's files from others that were put in their place."""

import contextlib
import hashlib
import json
from dataclasses import dataclass, field

from .checkpoint import Checkpoint


@dataclass(frozen=True)
class Fingerprint:
    model: str = ""
    adapters: dict[str, str] = field(default_factory=dict)  # by name


def fingerprint(checkpoint: Checkpoint) -> Fingerprint:
    files, sample = checkpoint.weight_files(), json.dumps(checkpoint.config, sort_keys=True).encode()
    with contextlib.suppress(FileNotFoundError):  # The workers will say so, if they need it.
        sample += checkpoint.source.sample(files[len(files) // 2])
    adapters = {adapter.name: adapter.digest().hex() for adapter in checkpoint.adapters}
    return Fingerprint(hashlib.sha256(sample).hexdigest(), adapters)

"""Tells a checkpoint's files from others that were put in their place.

Only content counts, so a copy matches whatever its dates. A hub's commit or a bucket's checksums vouch for all of it at
no cost. Other weights are read: whole if they are small, and otherwise at places in every tensor.
"""

import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.sources import Folder
from podserve.common.checkpoint.tensor_list import Tensor, list_tensors
from podserve.common.checkpoint.tokenizer_files import vocabulary_file
from podserve.config.errors import SetupError

READ_WHOLE_UP_TO = 2**31  # bytes of a checkpoint
SAMPLE_BYTES, SAMPLE_EVERY = 2**12, 2**24
READ_BYTES = 2**22
READERS = 32
# A fine-tune that adds tokens may change only a few rows of these, which samples would miss.
EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight", "lm_head.weight")
# Saving a model again changes these, and nothing reads them.
INCIDENTAL_KEYS = {"transformers_version", "_name_or_path", "_from_model_config"}

# By the versions of their files, so that an engine which recovers does not read the samples again.
_large_digests: dict[object, str] = {}


@dataclass(frozen=True)
class Fingerprint:
    model: str = ""
    adapters: dict[str, str] = field(default_factory=dict)  # by name
    rope_length: int | None = None  # --max-model-len, if RoPE's frequencies follow it


def fingerprint(checkpoint: Checkpoint) -> Fingerprint:
    """A digest of all that decides which token ids follow which. A template or a sampling default does not."""
    source = checkpoint.source
    adapters = {adapter.name: adapter.digest().hex() for adapter in checkpoint.adapters}
    rope_length = checkpoint.pinned.max_model_len if _rope_follows_length(checkpoint.config) else None
    if source.commit:
        return Fingerprint(source.commit, adapters, rope_length)
    vocabulary_name = vocabulary_file(source)
    vocabulary = source.small_file(vocabulary_name) if vocabulary_name else None
    files = [] if checkpoint.pinned.load_format == "dummy" else checkpoint.weight_files()
    try:
        facts = [without_incidentals(checkpoint.config), digest_file(vocabulary), digest_weights(source, files)]
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename or source.locate('')}: {error.strerror}.") from None
    return Fingerprint(digest(facts), adapters, rope_length)


def _rope_follows_length(config: Mapping[str, Any]) -> bool:
    """As dynamic NTK and LongRoPE do, in any of the spellings and for any type of layer."""
    settings = json.dumps([config.get("rope_parameters"), config.get("rope_scaling")])
    return '"dynamic"' in settings or '"long_factor"' in settings


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_file(path: Path | None) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path and path.exists() else ""


def without_incidentals(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in INCIDENTAL_KEYS}


def digest_weights(source: Folder, files: list[str]) -> str:
    with ThreadPoolExecutor(READERS, "podserve-fingerprint") as threads:
        checksums = list(threads.map(source.checksum, files))
        if all(checksums):
            return digest(checksums)
        versions = tuple(zip(map(source.locate, files), threads.map(source.version, files), strict=True))
        if versions in _large_digests:
            return _large_digests[versions]
        listed = threads.map(functools.partial(_list_tensors, source), files)
        tensors = sorted(tensor for of_file in listed for tensor in of_file)  # by name, however they are sharded
        whole = sum(tensor.size for tensor in tensors) <= READ_WHOLE_UP_TO
        result = digest(list(threads.map(functools.partial(_digest_tensor, source, whole), tensors)))
    if not whole and any(version for _, version in versions):  # A web server gives none.
        _large_digests[versions] = result
    return result


def _list_tensors(source: Folder, file: str) -> list[Tensor]:
    """Empty for a file that is missing or damaged. The workers will say so, if they need it."""
    try:
        return list_tensors(source, file)
    except (FileNotFoundError, SafetensorError):
        return []


def _digest_tensor(source: Folder, whole: bool, tensor: Tensor) -> str:
    hashed = hashlib.sha256(repr((tensor.name, tensor.dtype, list(tensor.shape))).encode())
    for start, end in _ranges(tensor, whole):
        hashed.update(source.read(tensor.file, start, end))
    return hashed.hexdigest()


def _ranges(tensor: Tensor, whole: bool) -> Iterator[tuple[int, int]]:
    size, end = tensor.size, tensor.start + tensor.size
    is_matrix = len(tensor.shape) > 1
    samples = math.ceil(size / SAMPLE_EVERY)
    if len(tensor.shape) > 2:  # It may stack experts, of which a fine-tune trains only some.
        samples = max(samples, tensor.shape[0])
    if whole or not is_matrix or tensor.name.endswith(EMBEDDINGS) or size <= samples * SAMPLE_BYTES:
        for start in range(tensor.start, end, READ_BYTES):
            yield start, min(start + READ_BYTES, end)
        return
    for number in range(samples):
        middle = tensor.start + size * (2 * number + 1) // (2 * samples)
        yield middle - SAMPLE_BYTES // 2, middle + SAMPLE_BYTES // 2

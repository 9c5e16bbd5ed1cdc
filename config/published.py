"""What a checkpoint's `quantization_config` says. In the end each tensor's own type decides whether it is quantized."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from podserve.config.errors import SetupError
from podserve.config.names import plain_name
from podserve.config.schemes import FP4, FP8, Scheme

SUPPORTED = "fp8, compressed-tensors (FP8 and int8) and mxfp4"


@dataclass(frozen=True)
class Storage:
    scheme: Scheme
    height: int = 1  # The outputs that share a scale, unless each has its own or all have one.
    targets: tuple[str, ...] = ("*",)


@dataclass(frozen=True)
class Published:
    method: str
    storages: tuple[Storage, ...]
    ignored: tuple[str, ...]

    def storage(self, module: str) -> Storage | None:
        return next((storage for storage in self.storages if _matches(storage.targets, module)), None)

    def expected(self, module: str) -> Scheme | None:
        return None if _matches(self.ignored, module) or not (storage := self.storage(module)) else storage.scheme


@functools.cache
def _pattern(entries: tuple[str, ...]) -> re.Pattern[str]:
    """An entry is a regular expression after `re:`, or else whole words of a name: layers.1 is not layers.10."""
    words = (re.escape(plain_name(entry)).replace(r"\*", ".*") for entry in entries if not entry.startswith("re:"))
    expressions = [entry[3:] for entry in entries if entry.startswith("re:")]
    return re.compile("|".join([rf"(?:.*\.)?(?:{'|'.join(words) or '(?!)'})(?:\.|$)", *expressions]))


def _matches(entries: tuple[str, ...], module: str) -> bool:
    prefixes = ("model.", "language_model.model.", "model.language_model.", "backbone.")
    return any(_pattern(entries).match(module.replace("model.", prefix, 1)) for prefix in prefixes)


def refusal(method: str) -> SetupError:
    return SetupError(
        f"This checkpoint is quantized with {method}, which is not supported. Supported: {SUPPORTED}. Use such a "
        "copy, or a bfloat16 one with --quantization."
    )


def _block(sizes: Sequence[int]) -> tuple[int, int]:
    height, width = sizes
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"a block of {sizes}")
    return height, width


def _fp8(config: Mapping[str, Any]) -> Storage:
    if (kind := config.get("fmt", "e4m3")) not in ("e4m3", "e4m3fn", "float8_e4m3fn", None):
        raise refusal(f"fp8 in the format {kind}")
    height, width = _block(sizes) if (sizes := config.get("weight_block_size")) else (1, None)
    return Storage(Scheme(FP8, FP8, width), height)


def _compressed_type(numbers: Mapping[str, Any], what: str) -> str:
    kind, bits = numbers.get("type", "int"), numbers.get("num_bits", 8)
    if bits != 8 or kind not in ("int", "float"):
        raise refusal(f"compressed-tensors {kind}{bits} {what}")
    return FP8 if kind == "float" else "int8"


def _compressed(group: Mapping[str, Any]) -> Storage:
    weights, inputs = group["weights"], group.get("input_activations")
    types = _compressed_type(weights, "weights"), inputs and _compressed_type(inputs, "activations")
    if not weights.get("symmetric", True) or weights.get("actorder") in (True, "group", "dynamic"):
        raise refusal("compressed-tensors weights with zero points or reordered groups")
    height, width = 1, None
    if weights.get("strategy") == "block":
        height, width = _block(weights["block_structure"])
    elif (weights.get("group_size") or 0) > 0:
        height, width = _block([1, weights["group_size"]])
    # A target may be the name of a class, and then it is that of all the projections.
    targets = tuple("*" if target[:1].isupper() else target for target in group["targets"])
    return Storage(Scheme(*types, width), height, targets)


def _storages(method: str, config: Mapping[str, Any]) -> list[Storage]:
    match method:
        case "fp8":
            return [_fp8(config)]
        case "mxfp4":
            return [Storage(Scheme(FP4, tile=32, scales="bfloat16"), targets=("experts",))]
        case "compressed-tensors":
            if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
                raise refusal("compressed-tensors sparsity")
            if config.get("transform_config"):
                raise refusal("compressed-tensors transforms")
            if (config.get("kv_cache_scheme") or {}).get("type", "float") != "float":
                raise refusal("a compressed-tensors cache of integers")
            groups = [_compressed(group) for group in (config.get("config_groups") or {}).values() if group["weights"]]
            return sorted(groups, key=lambda storage: "*" in storage.targets)  # A name wins over a class.
    raise refusal(method)


def read_published(model_config: Mapping[str, Any]) -> Published | None:
    if not (config := model_config.get("quantization_config")):
        if model_config.get("quantization"):  # as MLX writes it
            raise refusal("a method (see quantization in config.json)")
        return None
    try:
        method = config.get("quant_method", "an unnamed method")
        lists = (config.get(key) or () for key in ("modules_to_not_convert", "ignored_layers", "ignore"))
        published = Published(method, tuple(_storages(method, config)), tuple(name for each in lists for name in each))
        for entries in (published.ignored, *(storage.targets for storage in published.storages)):
            _pattern(entries)
    except SetupError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise SetupError(f"The quantization_config in config.json cannot be read ({error!r}).") from None
    return published

"""What `podserve plan` says about quantization."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from podserve.config.chips import Generation
from podserve.config.cuts import Split
from podserve.config.model import ModelSpec
from podserve.config.quantization import quantize
from podserve.config.rules import PRESETS
from podserve.config.schemes import Scheme, Tiling
from podserve.config.settings import Settings

WORST_LAST = ("native", "emulated")


def describe_schemes(spec: ModelSpec, split: Split, generation: Generation) -> dict[str, Any]:
    matrices = spec.matrices(split)

    def label(schemes: Mapping[str, Scheme]) -> str:
        """By the groups into which the layout cuts the tiles, and by the worst matrix."""
        tilings = {(it, Tiling(matrices[path].inputs, matrices[path].shards, it.tile)) for path, it in schemes.items()}
        served = (replace(it, tile=tiling.group if tiling.tiles > 1 else None) for it, tiling in tilings)
        return max(map(generation.support, served), key=WORST_LAST.index)

    used = spec.schemes
    presets = {name: Settings(model=spec.model_type, quantization=name) for name, it in PRESETS.items() if it}
    return {
        "in_use": {
            str(it): label({path: it for path in used if used[path] == it}) for it in dict.fromkeys(used.values())
        },
        "presets": {name: label(quantize(spec, settings, None).schemes) for name, settings in presets.items()},
    }


def scheme_lines(schemes: dict[str, Any]) -> list[str]:
    labelled = {label: [name for name, its in schemes["presets"].items() if its == label] for label in WORST_LAST}
    presets = "; ".join(f"{label}: {', '.join(names)}" for label, names in labelled.items() if names)
    return [
        *(f"Quantized: {scheme} ({label})." for scheme, label in schemes["in_use"].items()),
        f"--quantization on this chip is {presets}. None is refused.",
    ]

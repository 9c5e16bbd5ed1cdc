"""What `podserve plan` says about quantization."""

from typing import Any

from ..config.model import ModelSpec
from ..config.rules import MIXED_EXPERTS, PRESETS
from ..config.tpu import Generation

WORST_LAST = ("native", "emulated")


def describe_schemes(spec: ModelSpec, generation: Generation) -> dict[str, Any]:
    presets = {name: [scheme] for name, scheme in PRESETS.items() if scheme}
    presets["deepseek-mixed"].append(MIXED_EXPERTS)
    return {
        "in_use": {str(scheme): generation.support(scheme) for scheme in spec.schemes.values()},
        "presets": {name: max(map(generation.support, each), key=WORST_LAST.index) for name, each in presets.items()},
    }


def scheme_lines(schemes: dict[str, Any]) -> list[str]:
    labelled = {label: [name for name, its in schemes["presets"].items() if its == label] for label in WORST_LAST}
    presets = "; ".join(f"{label}: {', '.join(names)}" for label, names in labelled.items() if names)
    return [
        *(f"Quantized: {scheme} ({label})." for scheme, label in schemes["in_use"].items()),
        f"--quantization on this chip is {presets}. None is refused. All save memory and reading.",
    ]

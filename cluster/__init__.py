"""podserve's Python interface: `LLM` and `SamplingParams` in one process, and `build_app` for Ray Serve."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from podserve.api.sampling_params import SamplingParams
    from podserve.cluster.offline.llm import LLM
    from podserve.cluster.serve.deployments import build_app

__all__ = ["LLM", "SamplingParams", "build_app"]

_MODULES = {
    "LLM": "podserve.cluster.offline.llm",
    "SamplingParams": "podserve.api.sampling_params",
    "build_app": "podserve.cluster.serve.deployments",
}


def __getattr__(name: str) -> Any:
    """Import on demand, so that `LLM` does not load Ray and the engine does not load JAX."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)

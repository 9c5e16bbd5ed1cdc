"""Runs workloads on one model and layout, and sets each against its roofline."""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from podserve.bench.load import Client, Workload, run_workload
from podserve.bench.rates import Rates
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.parallel import choose_layout, engine_roles
from podserve.config.settings import Settings
from podserve.worker.preflight import inspect_model


class Benchmark:
    def __init__(self, settings: Settings, workloads: Sequence[Workload]) -> None:
        """It refuses a wrong model or layout at once, which should not wait for the device's rates to be measured."""
        self._settings = settings
        self._workloads = workloads
        self._devices = _count_devices(settings)
        self._model = inspect_model(Checkpoint(settings))

    def total_rates(self, rates: Rates) -> Rates:
        """The rates of all the engines' devices together. A CPU's virtual devices are all the same cores."""
        return rates.times(1 if rates.device == "cpu" else self._devices)

    async def run(self, client: Client, rates: Rates) -> list[dict[str, Any]]:
        """The figures of each workload. `rates` are those of one device."""
        from podserve.bench.roofline import roofline_seconds  # It imports JAX, which other commands need not wait for.

        total_rates, weights_dtype = self.total_rates(rates), self._weights_dtype(rates)
        rooflines = [roofline_seconds(self._model, load, total_rates, weights_dtype) for load in self._workloads]
        gc.freeze()  # A full collection of what is now loaded would stall the clients, and count against the server.
        return [
            await run_workload(client, workload, self._model.network.vocab_size, roofline)
            for workload, roofline in zip(self._workloads, rooflines, strict=True)
        ]

    def _weights_dtype(self, rates: Rates) -> str:
        """A CPU does not widen what is stored in bfloat16."""
        config = self._model.config
        stored = config.get("dtype") or config.get("torch_dtype")
        if rates.device == "cpu" and self._settings.load_format != "dummy" and stored == "bfloat16":
            return "bfloat16"
        return rates.dtype


def read_rates(path: str, settings: Settings) -> Rates:
    """The rates in an earlier report."""
    try:
        rates = Rates(**json.loads(Path(path).read_bytes())["rates"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} is not a report of `podserve bench --json`: {error!r}") from None
    if settings.dtype not in ("auto", rates.dtype):
        raise SetupError(f"{path} was measured in {rates.dtype}, not {settings.dtype}.")
    return rates


def _count_devices(settings: Settings) -> int:
    devices = 0
    for role, engine_settings in engine_roles(settings).items():
        layout = choose_layout(engine_settings)
        engines = settings.prefill_engines if role == "prefill" else settings.engines
        devices += engines * layout.workers * layout.devices_per_host
    return devices

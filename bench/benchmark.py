"""Runs workloads on one model and layout, and sets each against its roofline."""

import gc
import json
import math
from pathlib import Path
from typing import Any

from podserve.bench.load import Client, Workload, run_workload, warm_up
from podserve.bench.rates import Rates
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.parallel import choose_layout, engine_roles
from podserve.config.settings import Settings
from podserve.worker.preflight import inspect_model


class Benchmark:
    def __init__(self, settings: Settings) -> None:
        """It refuses a wrong model or layout at once, which should not wait for the device's rates to be measured."""
        self._settings = settings
        self._devices = _count_devices(settings)
        self.model = inspect_model(Checkpoint(settings))

    def total_rates(self, rates: Rates) -> Rates:
        """The rates of all the engines' devices together. A CPU's virtual devices are all the same cores."""
        return rates.times(1 if rates.device == "cpu" else self._devices)

    async def run(self, client: Client, workload: Workload, rates: Rates) -> dict[str, Any]:
        """The workload's figures. `rates` are those of one device."""
        from podserve.bench import roofline  # It imports JAX, which other commands need not wait for.

        model = self.model
        gc.freeze()  # A full collection of what is now loaded would stall the clients, and count against the server.
        await warm_up(client, workload, model.network.vocab_size)
        before = await client.step_counts()
        figures = await run_workload(client, workload, model.network.vocab_size)
        after = await client.step_counts()

        steps, experts_read = after.steps - before.steps, math.inf
        if after.experts_read > before.experts_read:
            experts_read = figures["experts_read"] = after.experts_read - before.experts_read
            all_experts = roofline.experts_chosen(model, math.inf)
            figures["experts_read_share"] = experts_read / steps / all_experts
            figures["experts_random_share"] = roofline.experts_chosen(model, workload.users) / all_experts
        total_rates, weights_dtype = self.total_rates(rates), self._weights_dtype(rates)
        seconds = roofline.roofline_seconds(model, workload, total_rates, weights_dtype, experts_read)
        return figures | {"roofline_seconds": seconds, "roofline_share": seconds / figures["seconds"]}

    def _weights_dtype(self, rates: Rates) -> str:
        """A CPU does not widen what is stored in bfloat16."""
        config = self.model.config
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

"""Serves one shape after another with dummy weights, and runs each one's workloads through HTTP."""

import asyncio
import dataclasses
import json
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from podserve.bench.benchmark import Benchmark
from podserve.bench.clients import HttpClient, Statuses, http_client
from podserve.bench.model_folder import write_model_folder
from podserve.bench.profile.record import record_steps
from podserve.bench.profile.report import describe_trace
from podserve.bench.profile.trace import write_traces
from podserve.bench.rates import Rates
from podserve.bench.served import free_port, server_process
from podserve.bench.suite.precompile import precompile
from podserve.bench.suite.shapes import Shape
from podserve.config.errors import SetupError
from podserve.config.settings import Settings, parse_settings

GREEDY = {"temperature": 0}
# A deployment's settings may have these. The suite's servers are its own, and its report must hold no key.
IGNORED_SETTINGS = {"model", "host", "port", "route_prefix", "api_key"}


@dataclass
class ShapeResult:
    """It is filled in as the run goes, so that it keeps what came before a failure."""

    title: str
    settings: dict[str, Any]
    start_seconds: float | None = None
    compiled_at_start: int | None = None  # the programs that were not in the compile cache: 0 in a warm start
    kernels: list[str] = field(default_factory=list)
    workloads: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None


@dataclass
class Suite:
    rates: Rates
    settings: Mapping[str, Any]  # They override each shape's own.
    report_file: Path | None
    traces_folder: Path | None  # Without it, nothing is profiled.
    log: Callable[[str], None]
    results: dict[str, ShapeResult] = field(default_factory=dict)

    def precompile(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether all compiled."""
        self._save()  # Its rates serve a later run.
        self.log(f"Compiling {', '.join(shapes)}")
        with tempfile.TemporaryDirectory(prefix="podserve-") as root:
            servers = {}
            for index, (name, shape) in enumerate(shapes.items()):
                folder = Path(root, str(index))
                folder.mkdir()
                (folder / "config.json").write_text(json.dumps(shape.config))
                try:
                    servers[name] = self._parse(self._settings_of(shape) | {"model": str(folder)})
                except SetupError as error:
                    self.log(f"{name}: Not compiled: {error}")
            return precompile(servers, self.rates.device, self.log) and len(servers) == len(shapes)

    def run(self, name: str, shape: Shape) -> None:
        """A failure becomes part of the shape's result."""
        result = self.results[name] = ShapeResult(shape.title, self._settings_of(shape))
        self._began = time.monotonic()
        self._save()
        try:
            self._serve(name, shape)
        except KeyboardInterrupt:
            result.error = "The run was interrupted."
            raise
        except SetupError as error:
            result.error = str(error)
        except Exception as error:  # The other shapes are still worth knowing about.
            self.log(traceback.format_exc())
            result.error = repr(error)
        finally:
            self._save()
        self._log(name, result.error or "Done.")

    def _settings_of(self, shape: Shape) -> dict[str, Any]:
        values = {**shape.settings, **self.settings, "load_format": "dummy"}
        return {key: value for key, value in values.items() if key not in IGNORED_SETTINGS}

    def _parse(self, values: Mapping[str, Any]) -> Settings:
        settings = parse_settings(values)
        if settings.address:
            raise SetupError("The suite runs on this machine's devices. Remove address from its settings.")
        if settings.dtype not in ("auto", self.rates.dtype):
            raise SetupError(f"The rates are for {self.rates.dtype}. Give --config `dtype: {settings.dtype}`.")
        return settings

    def _serve(self, name: str, shape: Shape) -> None:
        result, port = self.results[name], free_port()
        with tempfile.TemporaryDirectory(prefix="podserve-") as folder, ThreadPoolExecutor(1) as thread:
            settings = self._parse(result.settings | {"model": folder, "port": port})
            write_model_folder(Path(folder), shape.config)
            settings_file = Path(folder, "settings.yaml")
            settings_file.write_text(json.dumps(result.settings))
            benchmark = thread.submit(Benchmark, settings)  # It takes seconds, which the server's start hides.
            with server_process(folder, port, ["--config", str(settings_file)], lambda line: self._log(name, line)):
                result.start_seconds = time.monotonic() - self._began
                asyncio.run(self._measure(name, shape, settings, benchmark.result()))

    async def _measure(self, name: str, shape: Shape, settings: Settings, benchmark: Benchmark) -> None:
        result, url = self.results[name], f"http://127.0.0.1:{settings.port}"
        async with http_client(url, settings.model_name, settings.key, GREEDY) as client:
            engines = await wait_until_ready(client, settings.engines + settings.prefill_engines)
            workers = [worker for engine in engines for worker in engine["workers"]]
            result.kernels = list(dict.fromkeys(kernel for worker in workers for kernel in worker["kernels"]))
            result.compiled_at_start = sum(worker["compiles_before_ready"] for worker in workers)
            self._log(name, f"The start compiled {result.compiled_at_start} programs.")
            for workload in shape.workloads:
                figures = await benchmark.run(client, workload, self.rates)
                result.workloads.append(figures)
                self._save()
                self._log(name, f"{workload}: {figures['roofline_share']:.1%} of the roofline")
            if self.traces_folder:  # Only now, since a profiler that has once been attached may slow the steps.
                await self._profile(name, shape, client, benchmark, self.traces_folder)

    async def _profile(self, name: str, shape: Shape, client: HttpClient, benchmark: Benchmark, folder: Path) -> None:
        traces = []
        for workload, figures in zip(shape.workloads, self.results[name].workloads, strict=True):
            self._log(name, f"Tracing {workload}")
            traces.append(await record_steps(client, benchmark, workload, figures, self.rates))
            write_traces(folder / f"{quote(name, safe='')}.json.gz", traces)
        for trace in traces:  # Once all are safe on disk.
            self._log(name, describe_trace(trace) + "\n")

    def _log(self, name: str, text: str) -> None:
        self.log(f"{name} at {time.monotonic() - self._began:.0f} s: {text}")

    def _save(self) -> None:
        if self.report_file:
            shapes = {name: dataclasses.asdict(result) for name, result in self.results.items()}
            partial = self.report_file.with_name(f"{self.report_file.name}.partial")
            partial.write_text(json.dumps({"rates": dataclasses.asdict(self.rates), "shapes": shapes}, indent=2))
            partial.replace(self.report_file)  # so that an interruption cannot leave half a report


async def wait_until_ready(client: HttpClient, count: int) -> Statuses:
    """One ready engine makes a server healthy, but the roofline is that of all."""

    def have_settled(engines: Statuses) -> bool:
        return sum(engine["state"] in ("ready", "waiting_for_capacity") for engine in engines) >= count

    engines = await client.wait_for_engines(have_settled)
    ready = sum(engine["state"] == "ready" for engine in engines)
    if ready < count:
        raise SetupError(f"This machine has room for {ready} of {count} engines. Ask for fewer.")
    return engines

"""What the engines say of themselves, for Prometheus. They are asked at each scrape."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client import Metric, generate_latest

from podserve.api.engine_client.dispatcher import Dispatcher
from podserve.api.engine_client.link import EngineLink
from podserve.protos.channels import Endpoint
from podserve.protos.engine_pb2 import EngineStatus

Labels = dict[str, str]
STATES = ("waiting_for_capacity", "starting", "ready", "draining", "stopped", "failed", "incompatible", "unreachable")
# By field of EngineStatus.
COUNTERS = {
    "preemptions": ("vllm:num_preemptions", "Times that a sequence gave up its blocks."),
    "steps": ("podserve:steps", "Forward passes."),
    "step_tokens": ("podserve:step_tokens", "Tokens that steps computed."),
    "padding_tokens": ("podserve:padding_tokens", "Tokens that only filled a step's bucket."),
    "prompt_tokens_computed": ("podserve:prompt_tokens_computed", "Prompt tokens that ran, again or not."),
    "kv_bytes_received": ("podserve:kv_received_bytes", "KV cache that came from prefill engines."),
    "failed_pulls": ("podserve:failed_pulls", "Prompts whose KV cache did not come."),
    "compiles_after_ready": ("podserve:compiles_after_ready", "Programs compiled while serving."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Drafts that steps verified."),
    "accepted_draft_tokens": ("vllm:spec_decode_num_accepted_tokens", "Drafts that were right."),
    "host_cache_hits": ("podserve:host_cache_hit_tokens", "Prompt tokens whose KV cache came back from host memory."),
    "failures": ("podserve:engine_failures", "Times that an engine's workers failed, or failed to start."),
}
# By field of WorkerInfo.
MEMORY = {
    "memory_bytes": "In use on a worker's devices when it became ready.",
    "memory_limit_bytes": "What a worker's devices have.",
    "weight_bytes": "Weights on a worker's devices.",
    "cache_bytes": "KV cache on a worker's devices.",
}


def _running(*engines: EngineStatus) -> int:
    return sum(rank.running for engine in engines for rank in engine.ranks)


def _kv_cache_usage(*engines: EngineStatus) -> float:
    ranks = [rank for engine in engines for rank in engine.ranks]
    if not ranks:
        return 1  # With no KV cache there is no room, and a gateway should look elsewhere.
    return sum(rank.blocks_in_use for rank in ranks) / sum(rank.blocks_total for rank in ranks)


class FleetMetrics:
    def __init__(self, dispatcher: Dispatcher, model: str) -> None:
        self._dispatcher, self._model = dispatcher, model
        self._engines: list[EngineStatus] = []
        self._links: set[EngineLink] = set()
        self._totals: Counter[str] = Counter()
        # By endpoint, since an engine whose stream broke may be found again.
        self._counted: dict[Endpoint | None, Counter[str]] = defaultdict(Counter)

    async def scrape(self) -> bytes:
        self._engines = await self._dispatcher.fleet.statuses()
        links = set(self._dispatcher.fleet.links)
        self._totals["disconnects"] += len(self._links - links)
        self._links = links
        for link in links:
            if link.status.state:
                self._count(link.status, self._counted[link.endpoint])
        return generate_latest(self._dispatcher.metrics.registry) + generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for field, (name, description) in COUNTERS.items():
            yield self._counter(name, description, self._totals[field])
        yield self._counter("podserve:engine_disconnects", "Engines that died or left.", self._totals["disconnects"])
        yield self._counter("podserve:requests_resumed", "Moves to another engine.", self._dispatcher.resumed)
        yield from self._deployment_gauges()
        yield from self._engine_gauges()

    def _count(self, status: EngineStatus, counted: Counter[str]) -> None:
        """A sum of the engines' counters would fall when one restarts or leaves, so only their growth is added."""
        restarted = status.failures > counted["failures"]
        for field in COUNTERS:
            now = getattr(status, field)
            was_reset = now < counted[field] or (restarted and field != "failures")
            self._totals[field] += now if was_reset else now - counted[field]
            counted[field] = now

    def _deployment_gauges(self) -> Iterator[Metric]:
        """One series each, since a gateway takes the deployment for one server."""
        engines = self._engines
        without_engine = sum(not state.link for state in self._dispatcher.request_states.values())
        waiting = without_engine + sum(engine.waiting for engine in engines)
        yield self._gauge("vllm:num_requests_running", "Sequences that hold a slot.", [({}, _running(*engines))])
        yield self._gauge("vllm:num_requests_waiting", "Sequences that wait for a slot or an engine.", [({}, waiting)])

        ready = [engine for engine in engines if engine.state == "ready" and engine.role != "prefill"]
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):  # Older gateways read the second.
            yield self._gauge(name, "The share of blocks that are held, from 0 to 1.", [({}, _kv_cache_usage(*ready))])
        if ready:
            blocks = sum(engine.capacity.dp_size * max(engine.capacity.blocks.values()) for engine in ready)
            shape = {"block_size": str(ready[0].capacity.block_size), "num_gpu_blocks": str(blocks)}
            yield self._gauge("vllm:cache_config_info", "The KV cache's shape.", [(shape, 1)])

        counts = Counter(engine.state for engine in engines)
        by_state = [({"state": state}, counts[state]) for state in STATES]
        yield self._gauge("podserve:engines", "Engines in each state.", by_state)

    def _engine_gauges(self) -> Iterator[Metric]:
        """An engine's label is its place in /status, so that those that come and go leave no trail of series."""
        engines, workers = [], []
        for index, engine in enumerate(self._engines):
            if not engine.ranks:
                continue
            labels = {"engine": str(index), "role": engine.role}
            engines.append((labels, engine))
            for worker in engine.workers:
                workers.append((labels | {"stage": str(worker.stage), "host": str(worker.host)}, worker))

        running = [(labels, _running(engine)) for labels, engine in engines]
        waiting = [(labels, engine.waiting) for labels, engine in engines]
        usage = [(labels, _kv_cache_usage(engine)) for labels, engine in engines]
        yield self._gauge("podserve:engine_running", "Sequences that hold a slot.", running)
        yield self._gauge("podserve:engine_waiting", "Sequences in the queue.", waiting)
        yield self._gauge("podserve:engine_cache_usage_ratio", "The share of blocks that are held.", usage)
        for field, description in MEMORY.items():
            series = [(labels, getattr(worker, field)) for labels, worker in workers]
            yield self._gauge(f"podserve:device_{field}", description, series)

    def _counter(self, name: str, description: str, value: int) -> Metric:
        metric = Metric(name, description, "counter")
        metric.add_sample(f"{name}_total", {"model_name": self._model}, value)
        return metric

    def _gauge(self, name: str, description: str, series: Iterable[tuple[Labels, float]]) -> Metric:
        metric = Metric(name, description, "gauge")
        for labels, value in series:
            metric.add_sample(name, {"model_name": self._model} | labels, value)
        return metric

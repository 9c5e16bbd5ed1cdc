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
    "kv_bytes_received": ("podserve:kv_received_bytes", "Cache that came from prefill engines."),
    "failed_pulls": ("podserve:failed_pulls", "Prompts whose cache did not come."),
    "compiles_after_ready": ("podserve:compiles_after_ready", "Programs compiled while serving."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Drafts that steps verified."),
    "accepted_draft_tokens": ("vllm:spec_decode_num_accepted_tokens", "Drafts that were right."),
    "host_cache_hits": ("podserve:host_cache_hit_tokens", "Prompt tokens whose cache came back from host memory."),
    "failures": ("podserve:engine_failures", "Times that an engine's workers failed, or failed to start."),
}
# By field of WorkerInfo.
MEMORY = {
    "memory_bytes": "In use on a worker's devices when it became ready.",
    "memory_limit_bytes": "What a worker's devices have.",
    "weight_bytes": "Weights on a worker's devices.",
    "cache_bytes": "Cache on a worker's devices.",
}


def _running(engines: Iterable[EngineStatus]) -> int:
    return sum(rank.running for engine in engines for rank in engine.ranks)


def _cache_usage(engines: Iterable[EngineStatus]) -> float:
    """With no cache there is no room, and a gateway should look elsewhere."""
    ranks = [rank for engine in engines for rank in engine.ranks]
    return sum(rank.blocks_in_use for rank in ranks) / sum(rank.blocks_total for rank in ranks) if ranks else 1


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
        for field, (name, meaning) in COUNTERS.items():
            yield self._counter(name, meaning, self._totals[field])
        yield self._counter("podserve:engine_disconnects", "Engines that died or left.", self._totals["disconnects"])
        yield self._counter("podserve:requests_resumed", "Moves to another engine.", self._dispatcher.resumed)
        yield from self._whole()
        yield from self._each_engine()

    def _count(self, status: EngineStatus, counted: Counter[str]) -> None:
        """A sum of the engines' counters would fall when one restarts or leaves, so only their growth is added."""
        restarted = status.failures > counted["failures"]
        for field in COUNTERS:
            now = getattr(status, field)
            before = 0 if now < counted[field] or (restarted and field != "failures") else counted[field]
            self._totals[field] += now - before
            counted[field] = now

    def _whole(self) -> Iterator[Metric]:
        """One series each, since a gateway takes the deployment for one server."""
        engines, dispatcher = self._engines, self._dispatcher
        waiting = sum(it.waiting for it in engines) + sum(
            not state.link for state in dispatcher.request_states.values()
        )
        yield self._gauge("vllm:num_requests_running", "Sequences that hold a slot.", [({}, _running(engines))])
        yield self._gauge("vllm:num_requests_waiting", "Sequences that wait for a slot or an engine.", [({}, waiting)])
        ready = [it for it in engines if it.state == "ready" and it.role != "prefill"]
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):  # Older gateways read the second.
            yield self._gauge(name, "The share of blocks that are held, from 0 to 1.", [({}, _cache_usage(ready))])
        if ready:
            blocks = sum(it.capacity.dp_size * max(it.capacity.blocks.values()) for it in ready)
            shape = {"block_size": str(ready[0].capacity.block_size), "num_gpu_blocks": str(blocks)}
            yield self._gauge("vllm:cache_config_info", "The cache's shape.", [(shape, 1)])
        states = [({"state": state}, sum(it.state == state for it in engines)) for state in STATES]
        yield self._gauge("podserve:engines", "Engines in each state.", states)

    def _each_engine(self) -> Iterator[Metric]:
        """An engine's label is its place in /status, so that those that come and go leave no trail of series."""
        engines = [({"engine": str(index), "role": it.role}, it) for index, it in enumerate(self._engines) if it.ranks]
        for name, meaning, value in (
            ("running", "Sequences that hold a slot.", lambda it: _running([it])),
            ("waiting", "Sequences in the queue.", lambda it: it.waiting),
            ("cache_usage_ratio", "The share of blocks that are held.", lambda it: _cache_usage([it])),
        ):
            yield self._gauge(f"podserve:engine_{name}", meaning, [(labels, value(it)) for labels, it in engines])
        workers = [
            (labels | {"stage": str(worker.stage), "host": str(worker.host)}, worker)
            for labels, engine in engines
            for worker in engine.workers
        ]
        for field, meaning in MEMORY.items():
            yield self._gauge(f"podserve:device_{field}", meaning, [(at, getattr(it, field)) for at, it in workers])

    def _counter(self, name: str, meaning: str, value: int) -> Metric:
        metric = Metric(name, meaning, "counter")
        metric.add_sample(f"{name}_total", {"model_name": self._model}, value)
        return metric

    def _gauge(self, name: str, meaning: str, series: Iterable[tuple[Labels, float]]) -> Metric:
        metric = Metric(name, meaning, "gauge")
        for labels, value in series:
            metric.add_sample(name, {"model_name": self._model} | labels, value)
        return metric

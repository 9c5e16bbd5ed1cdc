"""What the API server sees of each output, for Prometheus. A `vllm:` name has vLLM's description and buckets."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from podserve.config.settings import Settings
from podserve.protos.engine_pb2 import OutputDetails

TTFT_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
TPOT_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
LATENCY_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
LENGTH_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


class Metrics:
    def __init__(self, settings: Settings) -> None:
        self.registry = CollectorRegistry()  # The default one is shared with Ray.
        model = settings.model_name

        def counter(name: str, description: str) -> Counter:
            return Counter(name, description, ["model_name"], registry=self.registry).labels(model)

        def histogram(name: str, description: str, buckets: Sequence[float] = LATENCY_BUCKETS) -> Histogram:
            return Histogram(name, description, ["model_name"], registry=self.registry, buckets=buckets).labels(model)

        self.ttft = histogram("vllm:time_to_first_token_seconds", "Until the first token.", TTFT_BUCKETS)
        self.itl = histogram("vllm:inter_token_latency_seconds", "Between two tokens.", TPOT_BUCKETS)
        self.itl_under_older_name = histogram("vllm:time_per_output_token_seconds", "Its older name.", TPOT_BUCKETS)
        self.tpot = histogram("vllm:request_time_per_output_token_seconds", "An output's TPOT.", TPOT_BUCKETS)
        self.queue_time = histogram("vllm:request_queue_time_seconds", "In an engine, before the first step.")
        self.prefill_time = histogram("vllm:request_prefill_time_seconds", "Until the first token, less the queue.")
        self.decode_time = histogram("vllm:request_decode_time_seconds", "From the first token to the last.")
        self.inference_time = histogram("vllm:request_inference_time_seconds", "Until the last token, less the queue.")
        self.e2e_latency = histogram("vllm:e2e_request_latency_seconds", "Until the last token.")
        self.prompt_length = histogram("vllm:request_prompt_tokens", "The length of a prompt.", LENGTH_BUCKETS)
        self.output_length = histogram("vllm:request_generation_tokens", "The length of an output.", LENGTH_BUCKETS)
        self.prompt_tokens = counter("vllm:prompt_tokens", "Tokens of prompts, cached or not.")
        self.output_tokens = counter("vllm:generation_tokens", "Tokens of outputs.")
        self.cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self.cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.rejected = counter("podserve:requests_rejected", "Requests that got 429.")
        labels = ["model_name", "finished_reason"]
        ends = Counter("vllm:request_success", "Outputs that have ended.", labels, registry=self.registry)
        self.ends = {reason: ends.labels(model, reason) for reason in ("stop", "length", "abort", "error")}


class RequestStats:
    """Times one choice, through however many engines it goes."""

    def __init__(self, metrics: Metrics, prompt_length: int) -> None:
        self._metrics, self._prompt_length = metrics, prompt_length
        self._began = self._first = self._last = time.monotonic()
        self._tokens, self._queued, self._ended = 0, 0.0, False

    def add(self, details: OutputDetails) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._tokens:
            metrics.itl.observe(now - self._last)
            metrics.itl_under_older_name.observe(now - self._last)
        else:
            self._first, self._queued = now, details.queue_seconds
            metrics.ttft.observe(now - self._began)
            metrics.queue_time.observe(details.queue_seconds)
            metrics.prefill_time.observe(max(now - self._began - details.queue_seconds, 0))
            metrics.prompt_tokens.inc(self._prompt_length)
            metrics.cache_queries.inc(self._prompt_length)
            metrics.cache_hits.inc(details.cached_tokens)
        metrics.output_tokens.inc()
        self._tokens, self._last = self._tokens + 1, now

    def end(self, reason: str) -> None:
        """Only the first reason counts."""
        if self._ended:
            return
        metrics, self._ended = self._metrics, True
        metrics.ends[reason].inc()
        if reason in ("stop", "length"):  # Outputs that were cut short would flatter the times.
            metrics.e2e_latency.observe(self._last - self._began)
            metrics.inference_time.observe(max(self._last - self._began - self._queued, 0))
            metrics.decode_time.observe(self._last - self._first)
            metrics.prompt_length.observe(self._prompt_length)
            metrics.output_length.observe(self._tokens)
            if self._tokens > 1:
                metrics.tpot.observe((self._last - self._first) / (self._tokens - 1))

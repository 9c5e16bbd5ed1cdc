"""What the Api sees of each answer, for Prometheus. A `vllm:` name has vLLM's meaning and buckets."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from podserve.config.settings import Settings
from podserve.protos.engine_pb2 import OutputDetails

FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
LENGTHS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


class Metrics:
    def __init__(self, settings: Settings) -> None:
        self.registry, model = CollectorRegistry(), settings.model_name  # The default one is shared with Ray.

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, ["model_name"], registry=self.registry).labels(model)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = PER_REQUEST) -> Histogram:
            return Histogram(name, meaning, ["model_name"], registry=self.registry, buckets=buckets).labels(model)

        self.first_token = histogram("vllm:time_to_first_token_seconds", "Until the first token.", FIRST_TOKEN)
        self.token_gap = histogram("vllm:inter_token_latency_seconds", "Between two tokens.", PER_TOKEN)
        self.older_token_gap = histogram("vllm:time_per_output_token_seconds", "Its older name.", PER_TOKEN)
        self.mean_gap = histogram("vllm:request_time_per_output_token_seconds", "An answer's mean gap.", PER_TOKEN)
        self.queue = histogram("vllm:request_queue_time_seconds", "In an engine, before the first step.")
        self.prefill = histogram("vllm:request_prefill_time_seconds", "Until the first token, less the queue.")
        self.decode = histogram("vllm:request_decode_time_seconds", "From the first token to the last.")
        self.inference = histogram("vllm:request_inference_time_seconds", "Until the last token, less the queue.")
        self.whole = histogram("vllm:e2e_request_latency_seconds", "Until the last token.")
        self.prompt_length = histogram("vllm:request_prompt_tokens", "The length of a prompt.", LENGTHS)
        self.answer_length = histogram("vllm:request_generation_tokens", "The length of an answer.", LENGTHS)
        self.prompt_tokens = counter("vllm:prompt_tokens", "Tokens of prompts, cached or not.")
        self.answer_tokens = counter("vllm:generation_tokens", "Tokens of answers.")
        self.cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self.cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.rejected = counter("podserve:requests_rejected", "Requests that got 429.")
        labels = "model_name", "finished_reason"
        ends = Counter("vllm:request_success", "Answers that have ended.", labels, registry=self.registry)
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
            metrics.token_gap.observe(now - self._last)
            metrics.older_token_gap.observe(now - self._last)
        else:
            self._first, self._queued = now, details.queue_seconds
            metrics.first_token.observe(now - self._began)
            metrics.queue.observe(details.queue_seconds)
            metrics.prefill.observe(max(now - self._began - details.queue_seconds, 0))
            metrics.prompt_tokens.inc(self._prompt_length)
            metrics.cache_queries.inc(self._prompt_length)
            metrics.cache_hits.inc(details.cached_tokens)
        metrics.answer_tokens.inc()
        self._tokens, self._last = self._tokens + 1, now

    def end(self, reason: str) -> None:
        """Only the first reason counts."""
        if self._ended:
            return
        metrics, self._ended = self._metrics, True
        metrics.ends[reason].inc()
        if reason in ("stop", "length"):  # Answers that were cut short would flatter the times.
            metrics.whole.observe(self._last - self._began)
            metrics.inference.observe(max(self._last - self._began - self._queued, 0))
            metrics.decode.observe(self._last - self._first)
            metrics.prompt_length.observe(self._prompt_length)
            metrics.answer_length.observe(self._tokens)
            if self._tokens > 1:
                metrics.mean_gap.observe((self._last - self._first) / (self._tokens - 1))

"""Decode with a model of experts and dummy weights, against a roofline that counts only the experts that were read.

Unlike `podserve bench`, it leaves out the prefill: it takes the difference of two runs on cached prompts, which differ
only in their number of decode steps.
"""

import argparse
import json
import math

import numpy as np

from podserve.bench.measure.offline import cached_prompts, generation_seconds
from podserve.bench.rates import measure_rates
from podserve.bench.roofline import experts_chosen
from podserve.cluster import LLM
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.settings import parse_settings
from podserve.worker.distributed.stages import whole_model
from podserve.worker.loader.abstract_model import AbstractModel
from podserve.worker.preflight import inspect_model
from podserve.worker.sizing.roofline import Roofline

SHORT_STEPS = 24  # by which all prompts are done


class StepBytes:
    """What one decode step must read."""

    def __init__(self, model: AbstractModel, dtype: str, batch: int, contexts: np.ndarray) -> None:
        roofline = Roofline(model, whole_model(model), dtype=dtype)
        self.experts = experts_chosen(model, math.inf)
        self.one_expert = roofline.experts(math.inf).bytes / self.experts
        self.other_weights = (roofline.matmuls(0) + roofline.head(batch)).bytes
        self.kv_cache = batch * roofline.attention_of_tokens(contexts).bytes / len(contexts)

    def total(self, experts_read: float) -> float:
        return self.other_weights + experts_read * self.one_expert + self.kv_cache


def run(llm: LLM, prompts: np.ndarray, tokens: int) -> tuple[float, int]:
    """The seconds, and how many experts were read."""

    def experts_read() -> int:
        return llm._local.call(llm._local.link.fresh_status()).result().experts_read

    before = experts_read()
    return generation_seconds(llm, prompts, tokens), experts_read() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in (("--batch", 64), ("--context", 1024), ("--steps", 128), ("--repeats", 3)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--max-num-batched-tokens", type=int)
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--quantization")
    arguments = parser.parse_args()
    batch, context, steps = arguments.batch, arguments.context, arguments.steps
    values = {
        "model": arguments.model,
        "load_format": "dummy",
        "max_num_seqs": batch,
        "max_model_len": context + 1 + SHORT_STEPS + steps,
        "max_num_batched_tokens": arguments.max_num_batched_tokens,
        "gpu_memory_utilization": arguments.gpu_memory_utilization,
        "quantization": arguments.quantization,
    }
    settings = parse_settings(values)
    checkpoint = Checkpoint(settings)
    rates = measure_rates(settings)
    step_bytes = StepBytes(inspect_model(checkpoint), rates.dtype, batch, context + SHORT_STEPS + np.arange(steps))

    with LLM(**values) as llm:
        print("; ".join(llm._local.link.status.workers[0].kernels), flush=True)
        prompts = cached_prompts(llm, np.random.default_rng(0), batch, context, checkpoint.vocab_size)
        for _ in range(arguments.repeats):
            long_seconds, long_read = run(llm, prompts, SHORT_STEPS + steps)
            short_seconds, short_read = run(llm, prompts, SHORT_STEPS)
            seconds = (long_seconds - short_seconds) / steps
            experts_read = (long_read - short_read) / steps
            roofline_seconds = step_bytes.total(experts_read) / rates.copy_bytes_per_second
            report = {
                "device": rates.device,
                "copy_bytes_per_second": round(rates.copy_bytes_per_second),
                "step_ms": round(1000 * seconds, 2),
                "tokens_per_second": round(batch / seconds),
                "share_of_experts_read": round(experts_read / step_bytes.experts, 3),
                "roofline_share": round(roofline_seconds / seconds, 3),
            }
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()

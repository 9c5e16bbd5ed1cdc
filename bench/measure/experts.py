"""Decode with a model of experts and dummy weights, against a roofline that counts only the experts that were read.

`podserve bench` assumes that tokens choose experts at random. This takes the count that the device keeps. Two runs
on cached prompts differ only in their number of decode steps, so their difference leaves out the prefill.
"""

import argparse
import json
import math
import time

import numpy as np

from podserve.bench.rates import measure_rates
from podserve.cluster import LLM, SamplingParams
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.mlps import ExpertsSpec
from podserve.config.settings import parse_settings
from podserve.config.sizing import DTYPE_BYTES

SHORT = 24  # tokens, by which all prompts are done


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
        "quantization": arguments.quantization,
    }
    values |= {name: getattr(arguments, name) for name in ("max_num_batched_tokens", "gpu_memory_utilization")}
    values["max_model_len"] = context + 1 + SHORT + steps
    spec, rates = Checkpoint(parse_settings(values)).spec, measure_rates(parse_settings(values))

    size, sparse = DTYPE_BYTES[rates.dtype], [layer for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec)]
    mixtures = [layer.mlp for layer in sparse]
    an_expert = (sparse[0].read(spec.embed, math.inf, size) - sparse[0].read(spec.embed, 0, size)) / mixtures[0].count
    others = sum(layer.read(spec.embed, 0, size) for layer in spec.layers) + spec.head_parameters * size
    contexts = context + SHORT + np.arange(steps)
    cache = batch * sum(mixer.entry_bytes(1, size) * mixer.entries_used(contexts).mean() for mixer in spec.mixers())
    # One token past a block's end, so that a cached prompt leaves only a token to compute.
    prompts = np.random.default_rng(0).integers(spec.vocab_size, size=(batch, context + 1)).tolist()

    with LLM(**values) as llm:
        started = llm._local.pipeline.members[0].started
        print("; ".join(started.ready.workers[0].kernels), flush=True)

        def run(tokens: int) -> np.ndarray:
            before, began = int(started.runner.state.experts_read[0, 0]), time.perf_counter()
            llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
            return np.array([time.perf_counter() - began, int(started.runner.state.experts_read[0, 0]) - before])

        run(1)
        for _ in range(arguments.repeats):
            seconds, read = (run(SHORT + steps) - run(SHORT)) / steps
            least = (others + read * an_expert + cache) / rates.copy_bytes_per_second
            report = {
                "device": rates.device,
                "copy_bytes_per_second": round(rates.copy_bytes_per_second),
                "step_ms": round(1000 * seconds, 2),
                "tokens_per_second": round(batch / seconds),
                "share_of_experts_read": round(read / sum(mixture.count for mixture in mixtures), 3),
                "roofline_share": round(least / seconds, 3),
            }
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()

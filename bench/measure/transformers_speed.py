"""Time transformers on the workloads of `podserve bench`, in each of the ways that it offers.

It needs torch, and nothing of podserve's. Weights are random, as only their shape matters. The time covers
generation alone: no HTTP, no text, and no compilation.

    python -m podserve.bench.measure.transformers_speed MODEL --users 1 16 --input-len 128 --output-len 64
"""

import argparse
import itertools
import time
from typing import Any

import torch
import transformers

WAYS = ("generate", "compiled", "continuous")


def generate(model: Any, way: str, prompts: torch.Tensor, new_tokens: int, max_length: int) -> int:
    """Returns how many tokens came. `max_length` lets a short warm-up compile the same shapes."""
    config = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    if way == "continuous":
        results = model.generate_batch(prompts.tolist(), generation_config=config, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values())
    if way == "compiled":  # A static cache makes `generate` use torch.compile and CUDA graphs.
        config.cache_implementation, config.max_cache_len = "static", max_length
    output = model.generate(prompts, attention_mask=torch.ones_like(prompts), generation_config=config)
    return output[:, prompts.shape[1] :].cpu().numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--users", type=int, nargs="+", required=True, help="Several values make several workloads.")
    for flag in ("--input-len", "--output-len"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"))
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = arguments.dtype or ("float32" if device == "cpu" else "bfloat16")
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for way, users in itertools.product(arguments.ways, arguments.users):
        shape = users, arguments.input_len
        max_length = arguments.input_len + arguments.output_len
        # cuDNN builds a plan for each new length, which costs more than it saves unless shapes are static.
        torch.backends.cuda.enable_cudnn_sdp(way == "compiled")
        generate(model, way, torch.randint(config.vocab_size, shape, device=device), 4, max_length)
        prompts = torch.randint(config.vocab_size, shape, device=device)
        began = time.perf_counter()
        tokens = generate(model, way, prompts, arguments.output_len, max_length)
        seconds = time.perf_counter() - began
        print(f"{way}, {dtype}, {users} users: {tokens} tokens, {tokens / seconds:.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()

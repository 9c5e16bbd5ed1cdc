"""Compare podserve's log-probabilities in bfloat16 with transformers' in float32, at a benchmark model's full width.

The weights are random, and only a few layers are kept. transformers' own bfloat16 is the yardstick: the script fails if
podserve's mean error is half as large again. It needs torch, and is meant for a GPU.

    python -m podserve.bench.measure.transformers_accuracy FOLDER
"""

import argparse
import os
import shutil
import sys
import tempfile

import numpy as np
import torch
import transformers

from podserve.cluster import LLM, SamplingParams

LAYERS = 4
NEW_TOKENS = 32
ALLOWED_RATIO = 1.5
BATCHES = {  # the lengths of their prompts
    "one user": [1024],
    "3 users": [70, 1500, 9],
    "128 users": [8 * number + 1 for number in range(128)],
    "long prompts": [8192, 3000, 8000],
}


def score(model: torch.nn.Module, prompt: list[int], output: list[int]) -> np.ndarray:
    tokens = torch.tensor([prompt + output], device=model.device)
    with torch.no_grad():
        logits = model(tokens[:, :-1], logits_to_keep=len(output), use_cache=False).logits[0].float()
    return logits.log_softmax(1).gather(1, tokens[:, len(prompt) :].T)[:, 0].cpu().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    benchmark_model = parser.parse_args().folder
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each length.
    config = transformers.AutoConfig.from_pretrained(benchmark_model, num_hidden_layers=LAYERS)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    rng = np.random.default_rng(0)
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(shutil.copytree(benchmark_model, folder, dirs_exist_ok=True))
        with LLM(folder, dtype="bfloat16", num_blocks=2048, max_num_seqs=128) as llm:
            for name, lengths in BATCHES.items():
                prompts = [rng.integers(config.vocab_size, size=length).tolist() for length in lengths]
                params = SamplingParams(seed=0, top_p=0.9, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
                runs[name] = prompts, [result.outputs[0] for result in llm.generate(prompts, params)]

    def scores() -> dict[str, np.ndarray]:
        by_batch = {}
        for name, (prompts, outputs) in runs.items():
            pairs = zip(prompts, outputs, strict=True)
            by_batch[name] = np.concatenate([score(model, prompt, output.token_ids) for prompt, output in pairs])
        return by_batch

    in_bfloat16 = scores()
    model.float()
    in_float32 = scores()
    passed = True
    for name, (_, outputs) in runs.items():
        found = np.array([token.logprob for output in outputs for token in output.logprobs or ()])
        ours = abs(found - in_float32[name])
        theirs = abs(in_bfloat16[name] - in_float32[name])
        passed &= bool(ours.mean() <= ALLOWED_RATIO * theirs.mean())
        print(f"{name}: mean {ours.mean():.4f}, worst {ours.max():.4f}; ", end="")
        print(f"transformers in bfloat16: mean {theirs.mean():.4f}, worst {theirs.max():.4f}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

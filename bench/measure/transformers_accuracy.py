"""Compare podserve's log-probabilities in bfloat16 with transformers' in float32, at a benchmark model's full width.

The weights are random, and only a few layers of the text model are kept. transformers' own bfloat16 is the yardstick:
the script fails if podserve's mean error is half as large again. It needs torch, and is meant for a GPU.

    python -m podserve.bench.measure.transformers_accuracy FOLDER
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from podserve.cluster import LLM, SamplingParams
from podserve.worker.models.registry import model_class

LAYERS = 4
PER_LAYER_LISTS = ("layer_types", "layers_block_type", "mlp_layer_types", "no_rope_layers", "attn_type_list")
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
NEW_TOKENS = 32
ALLOWED_RATIO = 1.5
BATCHES = {  # the lengths of their prompts
    "one user": [1024],
    "3 users": [70, 1500, 9],
    "128 users": [8 * number + 1 for number in range(128)],
    "long prompts": [8192, 3000, 8000],
}


def cut_config(published: dict[str, Any], max_experts: int, context: int) -> transformers.PreTrainedConfig:
    """The text model, not quantized, with a few layers in which its kinds of layer take turns."""
    text = dict(published.get("text_config") or published)
    for key in ("architectures", "auto_map", "quantization_config"):
        text.pop(key, None)
    model_type = text.pop("model_type")
    # transformers does not know kimi_k2 or mimo, which are other names for families that it does.
    known = transformers.CONFIG_MAPPING
    config_class = known[model_type] if model_type in known else model_class(model_type).config_class
    whole = config_class.from_dict(dict(text))

    per_layer = {key: value for key, value in whole.to_dict().items() if key in PER_LAYER_LISTS and value}
    kinds = list(dict.fromkeys(zip(*per_layer.values(), strict=True)))
    for column, key in enumerate(per_layer):
        text[key] = [kinds[layer % len(kinds)][column] for layer in range(LAYERS)]
    limits = {"first_k_dense_replace": 1, "num_kv_shared_layers": LAYERS // 2, "ngram_vocab_size_base": 100_000}
    for key, limit in (limits | dict.fromkeys(EXPERT_COUNTS, max_experts)).items():
        if text.get(key):
            text[key] = min(text[key], limit)
    if text.get("ple_layer_ids"):
        text["ple_layer_ids"] = [1]
    text["tie_word_embeddings"] = False  # With random weights, a tied head would be all but sure of the last token.
    text |= {"num_hidden_layers": LAYERS, "max_position_embeddings": max(whole.max_position_embeddings, context)}
    return config_class.from_dict(text)


def score(model: torch.nn.Module, prompt: list[int], output: list[int]) -> np.ndarray:
    tokens = torch.tensor([prompt + output], device=model.device)
    with torch.no_grad():
        logits = model(tokens[:, :-1], logits_to_keep=len(output), use_cache=False).logits[0].float()
    return logits.log_softmax(1).gather(1, tokens[:, len(prompt) :].T)[:, 0].cpu().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--max-experts", type=int, default=128, help="Fewer, if the layers would not fit in float32.")
    parser.add_argument("--max-prompt-len", type=int, default=8192, help="Less, if transformers runs out of memory.")
    arguments = parser.parse_args()
    benchmark_model, context = arguments.folder, arguments.max_prompt_len + NEW_TOKENS
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each length.
    config = cut_config(json.loads(Path(benchmark_model, "config.json").read_text()), arguments.max_experts, context)
    # AutoModelForCausalLM does not list Mistral 4.
    causal_lm = getattr(transformers, re.sub("(Text)?Config$", "ForCausalLM", type(config).__name__))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = causal_lm._from_config(config, dtype=torch.bfloat16).eval()
    rng = np.random.default_rng(0)
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(shutil.copytree(benchmark_model, folder, dirs_exist_ok=True))
        with LLM(folder, dtype="bfloat16", max_model_len=context, num_blocks=2048, max_num_seqs=128) as llm:
            for name, lengths in BATCHES.items():
                sizes = [min(length, arguments.max_prompt_len) for length in lengths]
                prompts = [rng.integers(config.vocab_size, size=size).tolist() for size in sizes]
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

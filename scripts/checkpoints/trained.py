"""Makes the expected values of a trained model."""

from pathlib import Path

import torch
import transformers

from scripts.checkpoints.expected import continuation, expect, save_lines
from scripts.checkpoints.kinds import Trained

STORY = "A lighthouse keeper counted the ships that passed each night, and wrote their names in a book. " * 4
TEXTS = ["The capital of France is", "def fibonacci(n):", STORY + "One night", STORY + "In winter, the"]


def make(recipe: Trained, path: Path) -> None:
    # Other classes rebuild the tokenizer's pipeline.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(recipe.repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(recipe.repository, dtype=torch.float32)
    save_lines(path, [expect(model, prompt, continuation(model, prompt)) for prompt in map(tokenizer.encode, TEXTS)])

"""Makes an embedding model, and what sentence-transformers computes with it."""

import tempfile
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from scripts.checkpoints.dense import randomize
from scripts.checkpoints.expected import NOTICEABLE, save_lines
from scripts.checkpoints.kinds import COMMITTED, SHAPE, Embedder
from scripts.checkpoints.recipes.settings import PLAIN_ROPE

STORY = "A lighthouse keeper counted the ships that passed at night, "
TEXTS = ["Hi", "Where is the cat?", "def add(a, b):\n    return a + b", STORY + "then slept."]
TEXTS += [STORY + "and wrote all their names in a big green book."]


def write_model(folder: str) -> None:
    torch.manual_seed(0)
    settings = SHAPE | PLAIN_ROPE | {"num_hidden_layers": 4, "head_dim": 8, "tie_word_embeddings": False}
    model = transformers.Qwen3Model(transformers.Qwen3Config(**settings))
    randomize(model)
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(COMMITTED / "tokenizer", pad_token="</s>")
    tokenizer.chat_template = None  # Or sentence-transformers would embed each text as a user's message.
    tokenizer.save_pretrained(folder)


def make(recipe: Embedder, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as source:
        write_model(source)
        body = Transformer(source, model_kwargs={"dtype": torch.float32, "attn_implementation": "eager"})
        modules = [body, Pooling(SHAPE["hidden_size"], recipe.pooling)]
        if recipe.normalize:
            modules.append(Normalize())
        model = SentenceTransformer(modules=modules, device="cpu", **recipe.options)
        vectors = torch.stack([model.encode(text, convert_to_tensor=True) for text in TEXTS])
        if torch.pdist(vectors).min() < NOTICEABLE:
            raise SystemExit(f"{folder.name} embeds two texts alike.")
        model.bfloat16().save(str(folder), create_model_card=False)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    if not recipe.keeps_model:
        (folder / "config.json").unlink()
        (folder / "model.safetensors").unlink()
    rows = zip(TEXTS, vectors.double().round(decimals=6).tolist(), strict=True)
    save_lines(folder / "expected.jsonl", [{"text": text, "embedding": vector} for text, vector in rows])

"""Small tokenizers of each kind that checkpoints have, saved as they are published."""

import json

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

SIZE = 600
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]"]
# As in Qwen's and DeepSeek's files, these control tokens are not flagged as special.
UNFLAGGED = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<\uff5cUser\uff5c>"]
MARKERS = SPECIAL + UNFLAGGED
ORDINARY = ["<table>", "\t\t"]  # As in Gemma's, added tokens that are text.
TEXTS = ["Is the ferry late?", "Steps:\n\n1. Go", "\n\n\n\n user system assistant <> [] | _ /"]


def _trained(tokenizer, alphabet=(), reserved=()):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=list(alphabet), show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys([*reserved, *model["vocab"]]))}
    return vocabulary, list(map(tuple, model["merges"]))


def byte_level():
    """As SmolLM2's, which splits digits off first."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    tokenizer.model = models.BPE(*_trained(tokenizer, pre_tokenizers.ByteLevel.alphabet()))
    return tokenizer


def sentencepiece(legacy=False):
    """As Llama 2's and Mistral's. Its merges can make `<s>`, which is among the ordinary pieces."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "s>"]
    vocabulary, merges = _trained(tokenizer, reserved=reserved)
    merges = [("s", ">"), ("<", "s>"), *merges]
    tokenizer.model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def normalizing():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    return tokenizer


def word_pieces():
    pieces = ["[UNK]", "a", "b", "##a", "##b", "ab", "."]
    tokenizer = tokenizers.Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


KINDS = {
    "byte-level": byte_level,
    "sentencepiece": sentencepiece,
    "legacy-sentencepiece": lambda: sentencepiece(legacy=True),
    "normalizing": normalizing,
    "word-pieces": word_pieces,
}


def save(folder, kind, **config):
    """Returns the truth: what the tokenizers library reads from the file."""
    tokenizer = KINDS[kind]()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=kind == "normalizing") for text in UNFLAGGED + ORDINARY])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config}))
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

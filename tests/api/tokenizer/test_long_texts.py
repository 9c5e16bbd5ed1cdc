"""Long texts are tokenized in windows. The result must be that of doing it at once."""

import asyncio
import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from podserve.api import frontend
from podserve.api.memory_budget import MemoryBudget
from podserve.api.tokenizer import long_texts
from support.api.talkative import TRUTH

WORDS = ["the", " ferry", " is", "late", "語", "🦊", "ñ", "12345", "0", " ", "\n", "\n\n", "=", "<s>", "</s>", "a"]
GROUPS_OF_THREE = r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"


def draw_text(rng, words):
    return "".join(rng.choice(WORDS) * rng.choices([1, 3, 700], [300, 10, 1])[0] for _ in range(words))


def trained(kind):
    tokenizer = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "one word":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "unigram":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        split = pre_tokenizers.Split(
            Regex(r"\d{1,3}(?=(\d{3})*(?!\d))" if kind == "digits from the right" else GROUPS_OF_THREE), "isolated"
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    options = {"vocab_size": 120, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    trainer = trainers.UnigramTrainer(**options) if kind == "unigram" else trainers.BpeTrainer(**options)
    rng = random.Random(0)
    tokenizer.train_from_iterator([draw_text(rng, 20)[:60] for _ in range(200)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return tokenizer


@pytest.mark.parametrize("kind", ["byte level", "one word", "unigram", "digits from the right"])
def test_windows_give_the_ids_of_the_whole_text(monkeypatch, kind):
    monkeypatch.setattr(long_texts, "WINDOW", 1500)
    monkeypatch.setattr(long_texts, "OVERLAP", 200)
    monkeypatch.setattr(long_texts, "SHIFTS", 32)
    tokenizer, rng, lengths = trained(kind), random.Random(1), []

    def encode(text):
        lengths.append(len(text))
        return tokenizer.encode(text).ids

    async def in_windows(text):
        with MemoryBudget(2**30, 1).account() as account:
            return list(await long_texts.encode_text(account, tokenizer, encode, text))

    texts = [draw_text(rng, 1500) for _ in range(12)] + ["12345" * 1001, "a" * 5001, " " * 5000 + "\n", "a" * 1501]
    for text in texts:
        assert asyncio.run(in_windows(text)) == tokenizer.encode(text).ids
    # Where a long run's tokens depend on its far end, windows disagree, and the text must be read whole.
    read_whole = sum(length > 1500 for length in lengths)
    assert (read_whole == len(texts)) == (kind == "unigram")
    assert bool(read_whole) == (kind in ("unigram", "digits from the right"))


def test_the_tokenizer_never_gets_a_long_text_whole(scripted, monkeypatch):
    text, lengths, tokenizer = draw_text(random.Random(0), 20_000), [], scripted.frontend.tokenizer

    def encode(text, *arguments, original=tokenizer.encode):
        lengths.append(len(text))
        return original(text, *arguments)

    monkeypatch.setattr(tokenizer, "encode", encode)
    reply = scripted.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert max(lengths) <= 2**16 < len(text)
    assert reply["tokens"] == TRUTH.encode(text)
    assert reply["token_strs"] == TRUTH.convert_ids_to_tokens(reply["tokens"])
    assert scripted.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"] == "<s>" + text


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": " ferry" * 20}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "ok <|end|> " * 8}]}),
    ],
)
def test_a_prompt_in_windows_reaches_the_engine_unchanged(scripted, monkeypatch, route, body):
    body = body | {"max_tokens": 1, "return_token_ids": True}
    whole = scripted.http.post(route, json=body).json()["choices"]
    monkeypatch.setattr(frontend, "WINDOW", 60)
    monkeypatch.setattr(long_texts, "WINDOW", 60)
    monkeypatch.setattr(long_texts, "OVERLAP", 30)
    monkeypatch.setattr(long_texts, "SHIFTS", 8)
    assert scripted.http.post(route, json=body).json()["choices"] == whole

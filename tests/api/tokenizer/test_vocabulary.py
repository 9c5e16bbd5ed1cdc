"""Ids and text, against the tokenizers library's reading of `tokenizer.json`."""

import json
import random

import pytest

from podserve.api.tokenizer.detokenizer import Detokenizer
from podserve.api.tokenizer.vocabulary import Vocabulary
from support.api.vocabularies import KINDS, SIZE, TEXTS, save


def streamed(vocabulary, tokens, skip_special_tokens=True, begins_text=True):
    detokenizer = Detokenizer(vocabulary, skip_special_tokens, begins_text)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("kind", ["byte-level", "legacy-sentencepiece"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_the_file_decides_whatever_class_its_config_names(tmp_path, kind, model_type, named):
    truth = save(tmp_path, kind, tokenizer_class=named)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    vocabulary = Vocabulary(tmp_path, SIZE)
    assert vocabulary.end_token == truth.token_to_id("</s>")
    for text in [*TEXTS, "a</s>b <unk> <|endoftext|>"]:
        tokens = vocabulary.encode(text)
        assert tokens == truth.encode(text).ids
        assert streamed(vocabulary, tokens) == truth.decode(tokens)


def test_a_token_that_only_the_config_lists_is_added(tmp_path):
    last = save(tmp_path, "byte-level").get_vocab_size()
    save(tmp_path, "byte-level", added_tokens_decoder={last: {"content": "<|late|>", "special": True}})
    assert Vocabulary(tmp_path, SIZE).encode("<|late|>") == [last]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_streamed_text_is_the_librarys(tmp_path, kind, skip):
    truth, rng = save(tmp_path, kind), random.Random(0)
    vocabulary = Vocabulary(tmp_path, SIZE)
    for _ in range(300):
        pieces = rng.choices([*"aab.  \n語🦊", "<think>", "<|im_end|>"], k=10)
        tokens = truth.encode("".join(pieces)).ids
        tokens.insert(rng.randrange(len(tokens) + 1), SIZE - 1)  # Only the model has it.
        assert streamed(vocabulary, tokens, skip) == truth.decode(tokens, skip_special_tokens=skip)


def test_any_byte_level_tokens_stream_as_the_library_decodes_them(tmp_path):
    truth, rng = save(tmp_path, "byte-level"), random.Random(0)
    vocabulary = Vocabulary(tmp_path, SIZE)
    for _ in range(300):
        tokens = rng.choices(range(truth.get_vocab_size()), k=20)
        assert streamed(vocabulary, tokens) == truth.decode(tokens)


def test_stray_bytes_cost_no_other_text_and_are_not_held_for_ever(tmp_path):
    truth = save(tmp_path, "sentencepiece")
    vocabulary, stray = Vocabulary(tmp_path, SIZE), truth.token_to_id("<0xF0>")
    before, after = truth.encode("the 語").ids, truth.encode("ferry late", add_special_tokens=False).ids
    assert streamed(vocabulary, [*before, stray, *after]) == "the 語\ufffd ferry late"
    assert streamed(vocabulary, [*before, stray]) == "the 語\ufffd"
    detokenizer = Detokenizer(vocabulary, True, True)
    assert len("".join(map(detokenizer.push, [stray] * 200))) > 150


def test_text_that_goes_on_from_a_prompt_keeps_its_first_space(tmp_path):
    tokens = save(tmp_path, "sentencepiece").encode("a b").ids
    assert streamed(Vocabulary(tmp_path, SIZE), tokens, begins_text=False) == " a b"

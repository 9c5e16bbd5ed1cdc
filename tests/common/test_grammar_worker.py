"""Masks after drafts, judged by matchers that take each text from its start."""

import random
import zlib

import pytest
from llguidance import LLMatcher, LLTokenizer

from podserve.common.grammar.grammar_worker import CompiledGrammar
from support import DATA

END = 4
TOKENIZER = LLTokenizer((DATA / "tokenizer" / "tokenizer.json").read_text(), eos_token=[END])
GRAMMARS = {
    "regex": "start: /([a-c]{1,3}語?,)+/",
    "json": 'start: %json {"type": "array", "items": {"enum": ["one", "two", 3]}, "minItems": 5}',
    "max_tokens": 'start: (word ",")+\nword[max_tokens=3]: /[a-c]+/',
    "suffix": 'start: word+\nword[suffix=","]: /[a-c]*/',
}


def allowed_after(lark, tokens):
    matcher = LLMatcher(TOKENIZER, LLMatcher.grammar_from_lark(lark))
    for token in tokens:
        matcher.compute_bitmask()
        assert matcher.consume_token(token)
    return as_tokens(matcher.compute_bitmask())


def as_tokens(bits):
    number = int.from_bytes(bits, "little")
    return [token for token in range(number.bit_length()) if number >> token & 1]


@pytest.mark.parametrize("name", GRAMMARS)
def test_masks_end_at_a_forbidden_draft_and_drafts_leave_no_trace(name):
    lark, rng = GRAMMARS[name], random.Random(0)
    grammar = CompiledGrammar(TOKENIZER, [END], lark, on_token=lambda: None)
    lengths = set()
    for number in range(6):
        output, new_tokens = [], []
        while len(output) < 20 and END not in output:
            drafts, truth = [], [allowed_after(lark, output)]
            while len(drafts) < 3:
                drafts.append(rng.choice(truth[-1] if rng.random() < 0.8 else [-1, -7, END, 9, 2**31 - 1]))
                if drafts[-1] == END or drafts[-1] not in truth[-1]:
                    drafts.append(truth[-1][0])
                    break
                truth.append(allowed_after(lark, output + drafts))
            masks = grammar.answer(number, new_tokens, drafts)
            assert [as_tokens(zlib.decompress(mask)) for mask in masks] == truth
            lengths.add(len(masks))
            accepted = rng.randrange(len(masks))
            new_tokens = [*drafts[:accepted], rng.choice(truth[accepted])]
            output += new_tokens
    assert lengths == {1, 2, 3, 4}


def test_a_forbidden_token_is_an_error_of_its_matcher_alone():
    grammar = CompiledGrammar(TOKENIZER, [END], 'start: "ab"', on_token=lambda: None)
    a, b = TOKENIZER.tokenize_str("a"), TOKENIZER.tokenize_str("b")
    assert "doesn't satisfy the grammar" in grammar.answer(1, b, [])
    assert [as_tokens(zlib.decompress(mask)) for mask in grammar.answer(2, a, b)] == [b, [END]]

"""Makes a `tokenizers.Tokenizer` of a vocabulary in tiktoken's form: ranked byte strings, and a split pattern.

Both libraries then give the same ids. tiktoken merges the neighbours whose joined bytes have the lowest rank, which is
what a list of every such pair, in the order of those ranks, tells `tokenizers` to do.
"""

from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers


def split_by(pattern: str) -> pre_tokenizers.PreTokenizer:
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def from_ranked_tokens(tokens: Sequence[bytes | AddedToken], pattern: str) -> tokenizers.Tokenizer:
    """`tokens` are in the order of their ids."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet = bytes_to_unicode()
    ranks, added = {}, {}
    for token_id, token in enumerate(tokens):
        if isinstance(token, bytes):
            ranks[token.decode("latin-1").translate(alphabet)] = token_id
        else:
            added[token.content] = token_id
    vocabulary = ranks | added
    if len(vocabulary) < len(tokens):
        raise ValueError("two of its tokens have the same text.")
    if not ranks.keys() >= set(alphabet.values()):
        raise ValueError("it lacks a token for some bytes.")

    merges = []
    for piece in ranks:
        for middle in range(1, len(piece)):
            if piece[:middle] in ranks and piece[middle:] in ranks:
                merges.append((piece[:middle], piece[middle:]))
    # tiktoken takes a word that is a token as it is, even if no merges lead to it.
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split_by(pattern), decoders.ByteLevel()
    tokenizer.add_tokens([token for token in tokens if isinstance(token, AddedToken)])
    return tokenizer

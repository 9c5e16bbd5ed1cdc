"""Keeps control tokens for the chat template: a marker such as `<|im_start|>` that a client types stays text.

`escape` puts a separator inside each typed marker before the template sees it. So every whole marker in a rendered
prompt is the template's, and `encode` makes tokens of those alone.
"""

import itertools
import secrets
from collections.abc import Collection, Iterable
from typing import Any

import regex  # Unlike re, it can match the start of a marker, and release the GIL.
import tokenizers

# Digits pass unchanged through any filter of a template: tojson, upper, trim and the rest.
SEPARATOR = str(10**17 + secrets.randbelow(9 * 10**17))
# Gemma's vocabulary has such tokens as <table> and </h1>, and the model learned them as text.
HTML_TAG = regex.compile(r"</?([a-z]+|h[1-6])>")
# Some templates, such as Nemotron 3's, make an XML tag of a schema's key.
MAKES_TAGS = regex.compile(r"""</?(['"]\s*[~+]|\{\{)""")
LONG_TEXT = 2**14  # For a shorter one, getting the GIL back would take longer than the search.


def unescape(text: str) -> str:
    return text.replace(SEPARATOR, "")


def is_control_token(token: tokenizers.AddedToken, written_by_server: str) -> bool:
    """Not every one is flagged as special. Others show by their brackets, or in what is written around messages."""
    text = token.content
    if len(text) < 2 or text.isspace():
        return False
    if token.special:
        return True
    brackets = text[0] + text[-1]
    if text in written_by_server:
        return brackets in ("<>", "[]")
    return brackets == "<>" and not HTML_TAG.fullmatch(text)


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest that matches. As a tree, it takes no longer for a thousand texts than for ten."""
    branches = []
    for first, group in itertools.groupby(sorted(texts, reverse=True), key=lambda text: text[:1]):
        if first:
            branches.append(regex.escape(first) + _any_of(text[1:] for text in group))
        else:  # One of the texts ends here.
            branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, markers: Collection[str], template: str) -> None:
        self._backend = backend
        self._initials = {marker[0] for marker in markers}
        self._tag_openings = ("<", "</") if MAKES_TAGS.search(template) else ()
        self._pattern = regex.compile(_any_of(markers) if markers else "(?!)")
        self._longest = max(map(len, markers), default=0)
        self._ids = {backend.token_to_id(marker) for marker in markers}
        # Text that the vocabulary cannot spell rightly gives this one.
        self._ids.discard(backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>"))

        # The same tokenizer, but that its control tokens go by names that no client knows.
        secret = secrets.token_hex(16)
        self._aliases = {marker: f"\0{secret}{index}\0" for index, marker in enumerate(markers)}
        self._aliased = tokenizers.Tokenizer(backend.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self._aliased, part, getattr(backend, part))
        added = backend.get_added_tokens_decoder()
        renamed = {token_id: self._renamed(token) for token_id, token in added.items()}
        self._aliased.add_tokens(list(renamed.values()))
        self._real_ids = {self._aliased.token_to_id(token.content): token_id for token_id, token in renamed.items()}

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value in which no string, nor any key, holds a marker or can be joined into one."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def encode(self, prompt: str, add_special_tokens: bool) -> list[int]:
        """The ids of a rendered prompt."""
        is_long = len(prompt) > LONG_TEXT
        if SEPARATOR not in prompt:
            ids = self._encode(self._backend, prompt, add_special_tokens)
            # A normalizer can make a marker of other text, such as its full-width form.
            allowed = sum(1 for _ in self._pattern.finditer(prompt, concurrent=is_long))
            if add_special_tokens:
                allowed += self._backend.num_special_tokens_to_add(False)
            if sum(token in self._ids for token in ids) <= allowed:
                return ids
        ids = self._encode_with_aliases(prompt, is_long)
        return self._with_special_tokens(ids) if add_special_tokens else ids

    def _encode_with_aliases(self, prompt: str, is_long: bool) -> list[int]:
        text = unescape(self._pattern.sub(lambda found: self._aliases[found[0]], prompt, concurrent=is_long))
        ids = []
        for token in self._encode(self._aliased, text, add_special_tokens=False):
            if token in self._ids and token not in self._real_ids:
                ids += self._spelled_out(token)
            else:
                ids.append(self._real_ids.get(token, token))
        return ids

    def _escape_text(self, text: str) -> str:
        if not self._tag_openings and not any(initial in text for initial in self._initials):
            return text
        whole = self._pattern.finditer(text, overlapped=True, concurrent=len(text) > LONG_TEXT)
        separators = {found.end() - 1 for found in whole}  # the positions that get one
        # A template may trim this text, and write another straight after it.
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        for found in self._pattern.finditer(text, max(end - self._longest, 0), end, overlapped=True, partial=True):
            if found.partial and found[0] and not found[0][0].isalnum():
                separators.add(end)
        for opening in self._tag_openings:
            as_tag = opening + text[start : min(start + self._longest, end)] + ">"
            if tag := self._pattern.match(as_tag):
                separators.add(start + max(tag.end() - len(opening) - 1, 0))
        bounds = [0, *sorted(separators), len(text)]
        return SEPARATOR.join([text[left:right] for left, right in itertools.pairwise(bounds)])

    def _renamed(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if token.content not in self._aliases:
            return token
        alias = self._aliases[token.content]
        return tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

    def _spelled_out(self, token: int) -> list[int]:
        """SentencePiece vocabularies have their markers among the ordinary pieces too, where text can reach them."""
        characters = self._backend.id_to_token(token) or ""
        return [piece.id for character in characters for piece in self._backend.model.tokenize(character)]

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """With what the tokenizer adds around any text, such as BOS."""
        sample = self._backend.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return sample.ids[: own[0]] + ids + sample.ids[own[-1] + 1 :]

    @staticmethod
    def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

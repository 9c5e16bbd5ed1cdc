"""Closes reasoning that has gone on for too long."""

import math

from podserve.api.parsers.formats import Thinking
from podserve.api.tokenizer.vocabulary import Vocabulary


class ThinkingBudget:
    def __init__(self, vocabulary: Vocabulary, thinking: Thinking, is_open: bool, tokens: int) -> None:
        self._vocabulary, self._thinking, self._is_open = vocabulary, thinking, is_open
        self._closing = vocabulary.encode(thinking.closing, add_special_tokens=False)
        self._due: float = tokens

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        """The tokens to put after these, in an answer that may have `most`."""
        if not self._due <= len(tokens) < most - len(self._closing):
            return []
        text = self._vocabulary.decode(tokens)
        is_open = self._is_open or text.lstrip().startswith(self._thinking.opening)
        is_open = is_open and self._thinking.closing not in text
        if is_open and text.endswith("\ufffd"):  # A character is not yet whole.
            return []
        self._due = math.inf
        return self._closing if is_open else []

"""Closes reasoning that has gone on for too long."""

from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.tokenizer.vocabulary import Vocabulary


class ThinkingBudget:
    def __init__(self, vocabulary: Vocabulary, reasoning_format: ReasoningFormat, is_open: bool, budget: int) -> None:
        self._vocabulary = vocabulary
        self._format = reasoning_format
        self._opened_by_prompt = is_open
        self._budget = budget
        self._closing_tokens = vocabulary.encode(reasoning_format.closing, add_special_tokens=False)
        self._is_done = False

    def __call__(self, tokens: list[int], max_tokens: int) -> list[int]:
        """The tokens to force after these."""
        has_room = len(tokens) + len(self._closing_tokens) < max_tokens
        if self._is_done or len(tokens) < self._budget or not has_room:
            return []
        text = self._vocabulary.decode(tokens)
        was_opened = self._opened_by_prompt or text.lstrip().startswith(self._format.opening)
        is_open = was_opened and self._format.closing not in text
        if is_open and text.endswith("\ufffd"):  # A character is not yet whole.
            return []
        self._is_done = True
        return self._closing_tokens if is_open else []

"""Pieces of the regular expressions that all formats use."""

import functools
import re

import regex

# What a vocabulary may hold as one token, such as <tool_call> or [ARGS].
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
GAP = r"\s{0,32}"  # It is bounded, since text that may yet match is searched again at each token.
TOOL_NAME = r"[\w.:/-]{1,128}"


@functools.cache
def loosely(text: str) -> str:
    """A pattern for the text with any spacing."""
    words: list[str] = []
    for part in MARKER.split(text):
        words += part.split()
    return "".join(GAP + regex.escape(word) for word in words)


def split_at_markers(text: str) -> list[str]:
    """The markers and the texts between them, in order."""
    return [part for part in MARKER.split(text) if part]

"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from podserve.api.parsers.patterns import MARKER, split_at_markers

ANYTHING = "/(?s:.*)/"


def escape_regex(text: str) -> str:
    return re.escape(text).replace("/", r"\/")


class LarkBuilder:
    """Collects rules. Each method but `grammar` returns an expression, for the right side of another rule."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._definitions: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}  # Many tools share a rule, and the length has a limit.

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions])

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", body, options)

    def subgrammar(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def literal(self, text: str) -> str:
        """A marker in it is one token if the vocabulary has that, and is spelled otherwise."""
        pieces = []
        for part in split_at_markers(text):
            is_token = part in self._added_tokens
            pieces.append(f"<[{self._added_tokens[part]}]>" if is_token else json.dumps(part))
        return " ".join(pieces)

    def text_without(self, anywhere: Sequence[str], at_start: Sequence[str] = ()) -> str:
        """Any text, perhaps empty, in which these regular expressions find nothing."""
        barred = [f"(?s:.*)({'|'.join(anywhere)})"]
        barred += [rf"\s*{pattern}" for pattern in at_start]
        exclusions = "".join(f" & ~/{pattern}(?s:.*)/" for pattern in barred)
        return self._terminal("/(?s:.+)/" + exclusions) + "?"

    def text_then(self, free_text: str, literal: str) -> str:
        """What `text_without` gave, if anything, and then a literal.

        A literal that is spelled joins the text in one terminal, since the lexer never goes back.
        """
        if not free_text or literal in self._added_tokens:
            return f"{free_text} {self.literal(literal)}"
        return self._terminal(f"{free_text} {json.dumps(literal)}")

    def text_through(self, literal: str) -> str:
        """Any text, up to the end of a literal that begins with a marker."""
        _, marker, rest = MARKER.split(literal, maxsplit=1)
        if marker in self._added_tokens:
            return f"{self.text_without([escape_regex(marker)])} {self.literal(literal)}"
        through_marker = self.rule(f"{ANYTHING} {json.dumps(marker)}", options="[lazy]")
        return f"{through_marker} {self.literal(rest)}"

    def _terminal(self, body: str) -> str:
        return self._define("TEXT", body)  # Lark tells a terminal from a rule by the case of its name.

    def _define(self, prefix: str, body: str, options: str = "") -> str:
        key = prefix, body, options
        if key not in self._names:
            self._names[key] = f"{prefix}_{len(self._definitions)}"
            self._definitions.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

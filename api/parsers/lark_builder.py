"""Builds a grammar in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Hashable, Mapping, Sequence

from podserve.api.parsers.patterns import GAP, split_at_markers

ANYTHING = "/(?s:.*)/"
# llguidance sees at once that the negation of this is empty. With ANYTHING, it would try every length that is allowed.
ANY_BYTES = r"(~/[^\s\S]/)"
MAX_UNORDERED = 64  # A rule's parameter has one bit for each item that it has seen.


def escape_regex(text: str) -> str:
    return re.escape(text).replace("/", r"\/").replace("\n", "n")  # A line break is already after a backslash.


class LarkBuilder:
    """Collects rules. Each method but `grammar` returns an expression, for the right side of another rule."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._definitions: list[str] = []
        self._names: dict[Hashable, str] = {}  # Many tools share a rule, and the length has a limit.
        self.length = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions])

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", body, options)

    def terminal(self, body: str) -> str:
        return self._define("TEXT", body)  # Lark tells a terminal from a rule by the case of its name.

    def declare(self, key: Hashable, prefix: str = "rule") -> tuple[str, bool]:
        """The name of the rule for a key, and whether it is new. Then it must be given to `define`."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"{prefix}_{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> None:
        self._definitions.append(f"{name}: {body}")
        self.length += len(self._definitions[-1])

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
        return self.terminal("/(?s:.+)/" + exclusions) + "?"

    def text_then(self, text: str, literal: str) -> str:
        """Terminals such as `text_without` gives, if any, and then a literal.

        What is spelled of the literal joins the text in one terminal, since the lexer never goes back.
        """
        spelled = self._spelled_start(literal)
        if not (text and spelled):
            return f"{text} {self.literal(literal)}"
        return f"{self.terminal(f'{text} {json.dumps(spelled)}')} {self.literal(literal.removeprefix(spelled))}"

    def text_until(self, terminal_body: str, closer: str, barred: str) -> str:
        """A text in which the pattern `barred` finds nothing, and then a literal, whose first occurrence ends it.

        Only the text is intersected: with the closer inside too, llguidance runs out of fuel on many a pattern.
        """
        if self._spelled_start(closer) == closer:
            # If the closer's last character could begin it again, the lexer would read on past its end.
            barred += "|" + escape_regex(closer.removesuffix(closer[0]))
        barring = self.terminal(f"/(?s:.*)({barred})/ {ANY_BYTES}".replace(GAP, r"\s*"))
        return self.text_then(self.terminal(f"({terminal_body}) & ~{barring}"), closer)

    def in_any_order(self, required: list[str], optional: list[str], repeatable: list[str], separator: str) -> str:
        """Each of the first once, each of the second at most once, and then any number of the last.

        Beyond `MAX_UNORDERED` of the first two, the required keep their order and the optional may repeat.
        """
        unordered = [*required, *optional][:MAX_UNORDERED]
        repeatable = [*optional[max(MAX_UNORDERED - len(required), 0) :], *repeatable]
        repeats = ""
        if repeatable:
            item = self.rule(" | ".join(repeatable))
            repeats = self.rule(f"{item} ({separator} {item})*")
        if not unordered:
            return f"{repeats}?" if repeats else '""'

        name, is_new = self.declare((tuple(required), tuple(unordered), repeats, separator))
        if is_new:
            lead = self._unless_first(separator)
            branches = [
                f"{lead} {item} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(unordered)
            ]
            is_complete = f"is_ones([0:{min(len(required), MAX_UNORDERED)}])" if required else "true"
            ordered = " ".join(f"{separator} {item}" for item in required[MAX_UNORDERED:]) or '""'
            branches.append(f"{ordered} %if {is_complete}")
            if repeats:
                branches.append(f"{ordered} {lead} {repeats} %if {is_complete}")
            self.define(f"{name}::_", "\n  | ".join(branches))
        return self.rule(f"{name}::0x0")  # llguidance panics if a recursion enters the rule at a second place.

    def text_through(self, literal: str) -> str:
        """Any text, up to the end of a literal that begins with a marker, or has none."""
        marker = split_at_markers(literal)[0]
        rest = literal.removeprefix(marker)
        if marker in self._added_tokens:
            return f"{self.text_without([escape_regex(marker)])} {self.literal(literal)}"
        through_marker = self.rule(f"{ANYTHING} {json.dumps(marker)}", options="[lazy]")
        return f"{through_marker} {self.literal(rest)}"

    def _unless_first(self, separator: str) -> str:
        if not separator:
            return ""
        name, is_new = self.declare(("unless first", separator))
        if is_new:
            self.define(f"{name}::_", f'"" %if is_zeros(_)\n  | {separator} %if not(is_zeros(_))')
        return f"{name}::_"

    def _spelled_start(self, literal: str) -> str:
        """Up to the first marker that is a token."""
        return "".join(itertools.takewhile(lambda part: part not in self._added_tokens, split_at_markers(literal)))

    def _define(self, prefix: str, body: str, options: str = "") -> str:
        name, is_new = self.declare((prefix, body, options), prefix)
        if is_new:
            self.define(name + options, body)
        return name

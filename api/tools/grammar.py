"""The grammar of a whole chat answer: free reasoning, then calls or content."""

import json
import re
from collections.abc import Mapping, Sequence

from ..conversation import Definition
from ..grammars import JSON_OPTIONS
from .formats import CHANNELS, MARKER, Calls, Thinking
from .reader import Expected

ANYTHING = "/(?s:.*)/"
NO_ARGUMENTS = {"additionalProperties": False}


class Lark:
    """Collects rules. Each method returns the right side of one."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._rules: list[str] = []

    def whole(self, expected: Expected, answers: list[str]) -> str:
        start = f"({' | '.join(answers)})"
        if thinking := expected.thinking:
            thought = self._through(thinking.closing) + ("" if thinking is CHANNELS else r" /[ \n]{1,4}/?")
            start = f"{thought if expected.thinks_already else f'({self._text(thinking.opening)} {thought})?'} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def structured(self, thinking: Thinking | None, grammar: str) -> str:
        return f"{self._lead(thinking)} {self._rule(f'%lark {{\n{grammar}\n}}')}"

    def free(self, expected: Expected, calls: Calls) -> str:
        """Content in which no call begins."""
        if expected.thinking is CHANNELS:
            return f"{self._lead(CHANNELS)} {ANYTHING}"
        names = "|".join(map(_escaped, sorted(expected.names)))
        call = rf'"name"\s*:\s*"(({names})"|[^"]*"\s*,\s*"{calls.key}")'
        bare = rf" & ~/\s*\[?\s*\{{\s*{call}(?s:.*)/" if calls.bare else ""
        return self._without(calls.opener, bare)

    def calls(self, expected: Expected, functions: Sequence[Definition], forced: bool, parallel: bool) -> str:
        calls = expected.calls
        assert calls
        arguments = [self._rule(_arguments(function, forced)) for function in functions]

        def call(lead: str) -> str:
            # The lead and the name are one terminal, since the lexer never goes back.
            heads = (self._text(lead + calls.around(function.name)[0]) for function in functions)
            either = " | ".join(f"{head} {rule}" for head, rule in zip(heads, arguments, strict=True))
            return self._rule(f"({either}) {self._text(calls.around('')[1])}")

        unmarked = call(calls.first.removeprefix(calls.opener))
        may_speak = not (forced or expected.structured or expected.thinking is CHANNELS)
        opener = self._through(calls.opener) if may_speak and not calls.bare else self._text(calls.opener)
        first = f"({opener})?" if calls.bare and not expected.structured else opener
        more = f"{call(calls.later)}*" if parallel and calls.later else ""
        return f"{first} {unmarked} {more} {self._text(calls.last)}"

    def _lead(self, thinking: Thinking | None) -> str:
        return self._text(CHANNELS.answer) if thinking is CHANNELS else ""

    def _text(self, text: str) -> str:
        parts = filter(None, MARKER.split(text))
        return " ".join(f"<[{self._tokens[it]}]>" if it in self._tokens else json.dumps(it) for it in parts)

    def _through(self, text: str) -> str:
        """Anything, up to the end of this text, which begins with a marker."""
        _, marker, rest = MARKER.split(text, maxsplit=1)
        if marker in self._tokens:
            return f"{self._without(marker)} {self._text(text)}"
        return f"{self._rule(f'{ANYTHING} {json.dumps(marker)}', options='[lazy]')} {self._text(rest)}"

    def _without(self, marker: str, further: str = "") -> str:
        return self._rule(f"/(?s:.+)/ & ~/(?s:.*){_escaped(marker)}(?s:.*)/{further}", "TEXT") + "?"

    def _rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _escaped(text: str) -> str:
    return re.escape(text).replace("/", r"\/")


def _arguments(function: Definition, forced: bool) -> str:
    """Clients send schemas of all kinds. Only a strict one is refused for a keyword that cannot be enforced."""
    schema = (function.parameters or NO_ARGUMENTS) if forced or function.strict else {}
    options = JSON_OPTIONS | {"lenient": not function.strict}
    return "%json " + json.dumps(schema | {"type": "object", "x-guidance": options})

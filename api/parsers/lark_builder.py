"""The grammar of a whole chat answer: free reasoning, then calls or content."""

import json
import re
from collections.abc import Mapping, Sequence

from podserve.api.openai.conversation import Definition
from podserve.api.parsers.formats import CHANNELS, MARKER, Calls, Thinking
from podserve.api.parsers.output_parser import ParserConfig
from podserve.api.structured_output.json_schemas import json_rule

ANYTHING = "/(?s:.*)/"
NO_ARGUMENTS = {"additionalProperties": False}


class Lark:
    """Collects rules. Each method returns the right side of one."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._rules: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}  # Many tools share a rule, and the length has a limit.

    def whole(self, expected: ParserConfig, answers: list[str]) -> str:
        start = f"({' | '.join(answers)})"
        if thinking := expected.thinking:
            thought = self._through(thinking.closing) + ("" if thinking is CHANNELS else r" /[ \n]{1,4}/?")
            start = f"{thought if expected.thinks_already else f'({self._text(thinking.opening)} {thought})?'} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def structured(self, thinking: Thinking | None, grammar: str) -> str:
        return f"{self._lead(thinking)} {self._rule(f'%lark {{\n{grammar}\n}}')}"

    def free(self, expected: ParserConfig, calls: Calls) -> str:
        """Content in which no call begins."""
        if expected.thinking is CHANNELS:
            return f"{self._lead(CHANNELS)} {ANYTHING}"
        return self._prose(expected, calls)

    def calls(self, expected: ParserConfig, functions: Sequence[Definition], forced: bool, parallel: bool) -> str:
        calls = expected.calls
        assert calls
        arguments = [self._rule(_arguments(function, forced)) for function in functions]

        may_speak = not (forced or expected.structured or expected.thinking is CHANNELS)
        prose = self._prose(expected, calls) if may_speak else ""

        def call(lead: str, before: str = "") -> str:
            # The lead and the name are one terminal, since the lexer never goes back.
            heads = (self._after(before, lead + calls.around(function.name)[0]) for function in functions)
            either = " | ".join(f"{head} {rule}" for head, rule in zip(heads, arguments, strict=True))
            return self._rule(f"({either}) {self._text(calls.around('')[1])}")

        # A variant is allowed where only its opener differs.
        lead = calls.first.removeprefix(calls.opener)
        openers = [form.opener for form in calls.forms if form.first == form.opener + lead and not form.middle]
        opener = " | ".join(self._after(prose, opener) for opener in openers or [calls.opener])
        first = f"({opener}) {call(lead)}"
        if calls.bare and not expected.structured:
            first = f"({first} | {call(lead, prose if calls.pythonic else '')})"
        more = f"{call(calls.later)}*" if parallel and calls.later else ""
        return f"{first} {more} {self._text(calls.last)}"

    def _prose(self, expected: ParserConfig, calls: Calls) -> str:
        """A terminal for text, perhaps empty, in which the reader would find no call."""
        names = "|".join(map(_escaped, sorted(expected.names)))
        signs, starts = list(map(_escaped, calls.openers)), []
        if calls.bare:
            starts.append(rf'\[?\s*\{{\s*"name"\s*:\s*"(({names})"|[^"]*"\s*,\s*"{calls.key}")')
        if calls.pythonic:
            signs.append(rf'"name"\s*:\s*"({names})"\s*,\s*"(parameters|arguments)"\s*:')
            signs.append(rf"\[\s*({names})\(")
            starts.append(r"\[")  # A model that began a call in Python could not finish it, so it must choose JSON.
        barred = [f"(?s:.*)({'|'.join(signs)})", *(rf"\s*{start}" for start in starts)]
        return self._rule("/(?s:.+)/" + "".join(f" & ~/{pattern}(?s:.*)/" for pattern in barred), "TEXT") + "?"

    def _after(self, prose: str, text: str) -> str:
        if not prose or text in self._tokens:
            return f"{prose} {self._text(text)}"
        return self._rule(f"{prose} {json.dumps(text)}", "TEXT")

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

    def _without(self, marker: str) -> str:
        return self._rule(f"/(?s:.+)/ & ~/(?s:.*){_escaped(marker)}(?s:.*)/", "TEXT") + "?"

    def _rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        key = body, kind, options
        if key not in self._names:
            self._names[key] = f"{kind}_{len(self._rules)}"
            self._rules.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def _escaped(text: str) -> str:
    return re.escape(text).replace("/", r"\/")


def _arguments(function: Definition, enforced: bool) -> str:
    """Clients send schemas of all kinds. Only a strict one is refused for a keyword that cannot be enforced."""
    schema = (function.parameters or NO_ARGUMENTS) if enforced or function.strict else {}
    return json_rule(schema | {"type": "object"}, strict=bool(function.strict), lenient=not function.strict)

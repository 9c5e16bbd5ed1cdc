"""Splits an answer into reasoning, content and calls as it grows. Where the text was cut never changes the result.

The steps are generators, which yield when they need more text. No pattern matches both a text and a longer one.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
import regex  # Unlike re, it can tell that a text may yet match.

from podserve.api.parsers.formats import CHANNELS, MARKER, Calls, Thinking
from podserve.api.parsers.pythonic import arguments_as_json
from podserve.api.tokenizer.stop_strings import NO_STOPS, StopScanner

type Step[T] = Generator[None, None, T]
Sink = Callable[[str], object]

GAP = r"\s{0,32}"  # It is bounded, since text that may yet match is searched again at each token.
NAME = r"[\w.:/-]{1,128}"
STRING_FIELDS = rf'(?:{GAP},{GAP}"(?:id|type)"{GAP}:{GAP}"[\w-]{{0,64}}")*'
HEADER = r"(?:<\|start\|>\w{0,16})?((?: to=|<\|channel\|>).{0,256}?)<\|message\|>"
TYPE_FIELD = rf'(?:"type"{GAP}:{GAP}"function"{GAP},{GAP})?'
JSON_HEAD = rf'\{{{GAP}{TYPE_FIELD}"name"{GAP}:{GAP}"({NAME})"{GAP},{GAP}"(?:arguments|parameters)"{GAP}:'
PYTHON_HEAD = rf"{GAP}({NAME})\("
# Where a call with no opener may begin. A bracket right after a word is an index.
UNMARKED = rf"{GAP}(?:\[{GAP})?{JSON_HEAD}|{GAP}(?<!\w)\[{PYTHON_HEAD}"
JSON_LIST = Calls("", "", "[", ", ", last="]")

_compiled = functools.cache(functools.partial(regex.compile, flags=regex.DOTALL))


@functools.cache
def _loosely(text: str) -> str:
    """A pattern for the text with any spacing."""
    return "".join(GAP + regex.escape(word) for part in MARKER.split(text) for word in part.split())


def _drop(text: str) -> None:
    pass


@dataclass(frozen=True)
class ParserConfig:
    """What the answers to one request may hold."""

    thinking: Thinking | None = None
    thinks_already: bool = False  # The prompt has opened the reasoning.
    calls: Calls | None = None
    names: Collection[str] = ()
    structured: bool = False  # The content follows a grammar, so nothing within it is a call.

    @property
    def markers(self) -> list[str]:
        """The special tokens that the reader must see."""
        markers = [marker for part in (self.thinking, self.calls) if part for marker in part.markers]
        return markers + ["[CALL_ID]"] * bool(self.calls)


@dataclass
class Call:
    """A piece of a call. Only the first has the name."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass
class News:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class _StoppedError(Exception):
    """The content has reached a stop string."""


class OutputParser:
    def __init__(self, expected: ParserConfig, scanner: StopScanner | None = None) -> None:
        self._scanner = scanner or StopScanner(NO_STOPS, keep_stop=False)
        self.count = 0  # of calls
        self.called = False  # There are calls, and the last is not cut off.
        self.stop_end: int | None = None  # where in the text a stop string of the content ends
        self._expected, self._news = expected, News()
        self._text, self._at, self._ended = "", 0, False
        self._no_call_until = 0
        self._looking_ahead = False  # Calls are passed over, not reported.
        self._steps = self._channels() if expected.thinking is CHANNELS else self._answer()

    def read(self, text: str, ended: bool) -> News:
        """What is new, given all of the text so far."""
        self.follow(text, ended)
        news, self._news = self._news, News()
        return news

    def follow(self, text: str, ended: bool) -> None:
        """Read on, and keep what is new for the next `read`."""
        self._text, self._ended = text, ended
        with contextlib.suppress(_StoppedError):
            next(self._steps, None)
        if ended:
            self._news.content += self._scanner.flush()

    def _answer(self) -> Step[None]:
        expected, thinking, calls = self._expected, self._expected.thinking, self._expected.calls
        if thinking and ((yield from self._take(_loosely(thinking.opening))) or expected.thinks_already):
            yield from self._skip_space()
            yield from self._reasoning(thinking)
            yield from self._skip_space()
            if thinking.answer and (yield from self._take(_loosely(thinking.answer))):
                yield from self._copy(self._say, _loosely(thinking.answer_end))
        if calls and expected.structured:
            yield from self._marked_calls(calls)
        elif calls:
            yield from self._content_and_calls(calls)
        yield from self._copy(self._say)

    def _reasoning(self, thinking: Thinking) -> Step[None]:
        """Up to its closing marker, or to calls that end the answer. Any other call in it is only a draft."""
        calls, tried_until = self._expected.calls, 0
        ends = [thinking.closing, *(calls.openers if calls else ())]
        while found := (yield from self._copy(self._reason, "|".join(map(_loosely, ends)))):
            if not calls or found[0].endswith(thinking.closing):
                return
            if found.start() >= tried_until:
                self._at, self._looking_ahead = found.start(), True
                is_last = (yield from self._marked_calls(calls)) and self.called and (yield from self._take_last(GAP))
                tried_until, self._looking_ahead, self.called = self._at, False, False
                if is_last:
                    self._at, self._no_call_until = found.start(), 0
                    return
            self._reason(found[0])
            self._at = found.end()

    def _content_and_calls(self, calls: Calls) -> Step[None]:
        if calls.bare:
            yield from self._calls(calls, calls.first.removeprefix(calls.opener), self._expected.names)
        signs = list(map(_loosely, [*calls.openers, *calls.ignored]))
        if calls.pythonic:
            signs.append(UNMARKED)
        while sign := (yield from self._copy(self._say, "|".join(signs))):
            self._at = sign.start()
            if (yield from self._marked_calls(calls)):
                continue
            if calls.pythonic and (yield from self._unmarked_calls(calls)):
                continue
            if not sign[0].endswith(calls.ignored):
                self._say(sign[0])
            self._at = sign.end()

    def _channels(self) -> Step[None]:
        """GPT-OSS writes messages, each under a header that names a channel and perhaps a function."""
        while header := (yield from self._take(HEADER)):
            function = self._recipient(header[1])
            sink = self._reason if "<|channel|>analysis" in header[1] else self._say
            if function and self._expected.calls:
                self._begin(function)
                self.called = yield from self._object(sink := self._argue, ["<|end|>"])
            elif "to=" in header[1]:  # The request offered no such tool.
                sink(header[0])
            yield from self._copy(sink, r"<\|end\|>")
        # A header that is cut off says nothing, unless it names a function.
        if not (yield from self._take_last(r"(?:<\|start\|>\w{0,16})?(?:<\|channel\|>\w{0,16})?")):
            yield from self._copy(self._say)

    def _recipient(self, header: str) -> str | None:
        """The model may leave `functions.` out. Then only the name tells a function from a tool of its own."""
        for name in _compiled(rf"to=({NAME})").findall(header):
            if name.startswith("functions.") and name != "functions.":
                return name.removeprefix("functions.")
            if name in self._expected.names:
                return name
        return None

    def _marked_calls(self, calls: Calls) -> Step[bool]:
        for form in calls.forms:
            if (yield from self._calls(form, form.first)):
                return True
        return False

    def _unmarked_calls(self, calls: Calls) -> Step[bool]:
        """Whether anything was read. An opener may still come before them."""
        start = self._at
        yield from self._take(_loosely(calls.opener))
        if (yield from self._python_calls()):
            return True
        if (yield from self._calls(calls, "", self._expected.names)):
            return True
        if (yield from self._calls(JSON_LIST, JSON_LIST.first, self._expected.names)):
            return True
        self._at = start
        return False

    def _python_calls(self) -> Step[bool]:
        """A call cannot be sent until it is whole, and is content if its arguments are not literals."""
        start = self._at
        lead = r"\["
        while head := (yield from self._take(GAP + lead + PYTHON_HEAD)):
            if head[1] not in self._expected.names:
                self._at = head.start()
                break
            is_closed = yield from self._parentheses()
            arguments = arguments_as_json(self._text[head.end() : self._at - 1]) if is_closed else None
            if arguments is None:
                self._say(self._text[head.start() : self._at])
                return True
            self._begin(head[1])
            self._argue(arguments)
            self.called, lead = True, ","
        if self._at == start:
            return False
        yield from self._take(rf"{GAP}(?:,{GAP})?\]")
        yield from self._take_last(GAP)
        return True

    def _parentheses(self) -> Step[bool]:
        """Pass over Python up to the parenthesis that closes an open one, and say whether it came."""
        depth = 1
        while depth and (found := (yield from self._copy(_drop, "[()'\"]"))):
            if found[0] in "()":
                depth += 1 if found[0] == "(" else -1
                continue
            quote = found[0] * 3 if (yield from self._take(found[0] * 2)) else found[0]
            while (end := (yield from self._copy(_drop, rf"\\.|{quote}"))) and end[0] != quote:
                pass
        return not depth

    def _calls(self, calls: Calls, lead: str, names: Collection[str] | None = None) -> Step[bool]:
        """Read a run of calls, if one begins here. With no marker, only their `names` tell them from other JSON."""
        if not (yield from self._call(calls, lead, names)):
            return False
        while (yield from self._call(calls, calls.later, names)):
            pass
        for part in filter(None, MARKER.split(calls.last)):  # The model may leave a closing tag out.
            yield from self._take(_loosely(part))
        yield from self._take_last(GAP)
        return True

    def _call(self, calls: Calls, lead: str, names: Collection[str] | None) -> Step[bool]:
        start = self._at
        head = rf"({NAME})(?:\[CALL_ID\]\w{{0,64}})?{_loosely(calls.middle)}" if calls.middle else JSON_HEAD
        found = yield from self._take(_loosely(lead) + GAP + head + GAP + r"\{")
        if found and (names is None or found[1] in names):
            self._begin(found[1])
            self._at -= 1
            self.called = yield from self._object(self._argue, calls.markers)
            if not calls.middle:
                yield from self._take(STRING_FIELDS + GAP + r"\}")
        elif found or calls.middle or not (yield from self._unusual_call(calls, lead, names)):
            self._at = start
            return False
        yield from self._take(_loosely(calls.tail))
        return True

    def _unusual_call(self, calls: Calls, lead: str, names: Collection[str] | None) -> Step[bool]:
        """One whose name comes last, say. It cannot be sent until it is whole."""
        if self._at < self._no_call_until or not (yield from self._take(_loosely(lead + " {"))):
            return False
        self._at -= 1
        pieces: list[str] = []
        yield from self._object(pieces.append, calls.markers)
        self._no_call_until = self._at  # Or nested objects would be read again and again.
        try:
            call = pydantic_core.from_json("".join(pieces), allow_inf_nan=False)
        except ValueError:
            return False
        name, arguments = call.pop("name", None), call.pop("arguments" if "arguments" in call else "parameters", {})
        named = isinstance(name, str) and (_compiled(NAME).fullmatch(name) if names is None else name in names)
        if not named or call.keys() - {"id", "type"}:
            return False
        self._begin(name)
        self._argue(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        self.called = True
        return True

    def _object(self, sink: Sink, markers: list[str]) -> Step[bool]:
        """Copy a JSON object, and say whether it closed. A marker ends one that lacks a brace."""
        depth, quoted, outside = 0, False, "|".join(['["{}]', *map(regex.escape, markers)])
        while found := (yield from self._copy(sink, r'\\.|"' if quoted else outside)):
            if found[0] in markers:
                self._at = found.start()
                break
            sink(found[0])
            quoted ^= found[0] == '"'
            depth += (found[0] == "{") - (found[0] == "}")
            if not depth and not quoted:
                return True
        return False

    def _take(self, pattern: str) -> Step[Any]:
        """Pass over the pattern, if it comes next."""
        while (found := _compiled(pattern).match(self._text, self._at, partial=not self._ended)) and found.partial:
            yield
        self._at = found.end() if found else self._at
        return found

    def _take_last(self, pattern: str) -> Step[bool]:
        """Pass over the pattern, if the answer ends with it."""
        while (found := _compiled(pattern).fullmatch(self._text, self._at, partial=True)) and not self._ended:
            yield
        self._at = found.end() if found else self._at
        return bool(found)

    def _copy(self, sink: Sink, until: str | None = None) -> Step[Any]:
        """Give the sink all before the pattern, and pass over that."""
        while True:
            found = _compiled(until).search(self._text, self._at, partial=not self._ended) if until else None
            start, self._at = self._at, found.start() if found else len(self._text)
            sink(self._text[start : self._at])
            if found and not found.partial:
                self._at = found.end()
                return found
            if self._ended:
                return None
            yield

    def _skip_space(self) -> Step[None]:
        if (yield from self._copy(_drop, r"\S")):
            self._at -= 1

    def _reason(self, text: str) -> None:
        self._news.reasoning += text

    def _say(self, text: str) -> None:
        self._news.content += self._scanner.push(text)
        if self._scanner.matched:
            self.stop_end = self._at - self._scanner.overrun
            raise _StoppedError

    def _begin(self, name: str) -> None:
        if self._looking_ahead:
            return
        self._news.content += self._scanner.flush()
        self._news.calls.append(Call(self.count, name))
        self.count += 1

    def _argue(self, text: str) -> None:
        if text and not self._looking_ahead:
            self._news.calls = self._news.calls or [Call(self.count - 1)]
            self._news.calls[-1].arguments += text

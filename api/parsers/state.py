"""What a format parses with: a cursor in an output that still grows, and the delta that is made of it.

A parsing step is a generator, which yields when it needs more text. So a format is written as if it had the whole
output, and where the text was cut never changes the result.
In return, no pattern may match both a text and a longer one.
"""

import functools
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field

import regex  # Unlike re, it can tell that a text may yet match.

from podserve.api.http.schemas import Json
from podserve.api.structured_output.schema_reader import ArgumentTypes

type Step[T] = Generator[None, None, T]
type Match = regex.Match[str]
type Sink = Callable[[str], object]


@functools.cache
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)


def discard(text: str) -> None:
    """The sink for text that is no part of the response."""


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # all of the output so far
        self.position = 0  # A format may set it back, to parse the same text in another way.
        self.has_ended = False

    def take(self, pattern: str) -> Step[Match | None]:
        """Pass over the pattern, if it comes next."""
        while True:
            found = _compiled(pattern).match(self.text, self.position, partial=not self.has_ended)
            if not found:
                return None
            if not found.partial:
                self.position = found.end()
                return found
            yield

    def peek(self, pattern: str) -> Step[Match | None]:
        """Like `take`, but the position stays."""
        start = self.position
        found = yield from self.take(pattern)
        self.position = start
        return found

    def is_before(self, pattern: str) -> Step[bool]:
        """Whether the pattern comes next, or as much of it as the output still has."""
        if (yield from self.peek(pattern)):
            return True
        return self.has_ended and bool(_compiled(pattern).fullmatch(self.text, self.position, partial=True))

    def take_last(self, pattern: str) -> Step[bool]:
        """Pass over the pattern, if the output ends with it or with a part of it."""
        while found := _compiled(pattern).fullmatch(self.text, self.position, partial=True):
            if self.has_ended:
                self.position = found.end()
                return True
            yield
        return False

    def copy_until(self, pattern: str, sink: Sink) -> Step[Match | None]:
        """Give the sink all before the pattern, and pass over that. None if the output ends first."""
        while True:
            found = _compiled(pattern).search(self.text, self.position, partial=not self.has_ended)
            self._copy_to(found.start() if found else len(self.text), sink)
            if found and not found.partial:
                self.position = found.end()
                return found
            if self.has_ended:
                return None
            yield

    def copy_rest(self, sink: Sink) -> Step[None]:
        while True:
            self._copy_to(len(self.text), sink)
            if self.has_ended:
                return
            yield

    def skip_space(self) -> Step[None]:
        if found := (yield from self.copy_until(r"\S", discard)):
            self.position = found.start()

    def _copy_to(self, end: int, sink: Sink) -> None:
        start, self.position = self.position, end
        sink(self.text[start:end])


@dataclass
class ToolCallDelta:
    """A piece of a call. Only the first has the name."""

    index: int
    name: str | None = None
    arguments: str = ""  # of JSON text


@dataclass
class Delta:
    """What has been parsed, and is not yet in a response."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


class ParserState(Cursor):
    def __init__(self, tools: Mapping[str, Json], argument_types: Callable[[str], ArgumentTypes]) -> None:
        super().__init__()
        self.tools = tools  # the schema of each one's arguments, by its name
        self.argument_types = argument_types  # from a tool's name
        self.delta = Delta()
        self.call_count = 0
        self.last_call_is_whole = False  # A format sets it at the end of each call.
        self.is_looking_ahead = False  # Calls are then passed over, and not reported.
        self.no_call_before = 0  # Up to this position, a format has already looked for a call in vain.

    def add_reasoning(self, text: str) -> None:
        self.delta.reasoning += text

    def add_content(self, text: str) -> None:
        self.delta.content += text

    def begin_call(self, name: str) -> None:
        if not self.is_looking_ahead:
            self.delta.tool_calls.append(ToolCallDelta(self.call_count, name))
            self.call_count += 1

    def add_arguments(self, text: str) -> None:
        """More of the last call's arguments, as JSON."""
        if not text or self.is_looking_ahead:
            return
        if not self.delta.tool_calls:
            self.delta.tool_calls.append(ToolCallDelta(self.call_count - 1))
        self.delta.tool_calls[-1].arguments += text

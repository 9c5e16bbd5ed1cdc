"""Splits an output into reasoning, content and tool calls as it grows."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from podserve.api.http.schemas import Json
from podserve.api.parsers.reasoning_format import ReasoningFormat
from podserve.api.parsers.state import Delta, ParserState, Step
from podserve.api.parsers.tool_format import ToolFormat
from podserve.api.structured_output.schema_reader import ArgumentTypes
from podserve.api.tokenizer.stop_strings import NO_STOPS, StopScanner


@dataclass(frozen=True)
class ParserConfig:
    """What the outputs of one request may hold."""

    reasoning_format: ReasoningFormat | None = None
    is_reasoning_open: bool = False  # The prompt has opened it.
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Json] = field(default_factory=dict)  # the schema of each one's arguments, by its name
    is_structured: bool = False  # The content follows a grammar, so nothing within it is a call.
    earlier_calls: int = 0  # in the conversation

    @functools.cached_property
    def argument_types(self) -> Callable[[str], ArgumentTypes]:
        """A tool's schema is read when it is first called, and once for all choices."""
        tools = self.tools
        return functools.cache(lambda name: ArgumentTypes(tools.get(name, {})))

    @property
    def markers(self) -> list[str]:
        """The detokenizer must keep these even if they are special tokens."""
        markers = []
        if self.reasoning_format:
            markers += self.reasoning_format.markers
        if self.tool_format:
            markers += self.tool_format.markers
        return markers


class _StopStringError(Exception):
    """The content has reached a stop string, so nothing more is parsed."""


class OutputParser(ParserState):
    """Parses one choice. `scanner` has the stop strings that apply to the content alone."""

    def __init__(self, config: ParserConfig, scanner: StopScanner | None = None) -> None:
        super().__init__(config.tools, config.argument_types)
        self.stop_end: int | None = None  # where in the text a stop string of the content ends
        self._scanner = scanner or StopScanner(NO_STOPS, keep_stop=False)
        self._steps = self._parse(config)

    def feed(self, text: str, has_ended: bool) -> None:
        """Parse on, given all of the text so far."""
        self.text, self.has_ended = text, has_ended
        with contextlib.suppress(_StopStringError):
            next(self._steps, None)
        if has_ended:
            self._flush_content()

    def take_delta(self) -> Delta:
        delta, self.delta = self.delta, Delta()
        return delta

    def add_content(self, text: str) -> None:
        super().add_content(self._scanner.push(text))
        if self._scanner.matched:
            self.stop_end = self.position - self._scanner.overrun
            raise _StopStringError

    def begin_call(self, name: str) -> None:
        if not self.is_looking_ahead:
            self._flush_content()
        super().begin_call(name)

    def _flush_content(self) -> None:
        """Release what was held back as the possible start of a stop string."""
        super().add_content(self._scanner.flush())

    def _parse(self, config: ParserConfig) -> Step[None]:
        if config.reasoning_format:
            yield from config.reasoning_format.parse(self, config.is_reasoning_open, config.tool_format)
        if config.tool_format and config.is_structured:
            yield from config.tool_format.parse_calls(self)
        elif config.tool_format:
            yield from config.tool_format.parse_content(self)
        yield from self.copy_rest(self.add_content)

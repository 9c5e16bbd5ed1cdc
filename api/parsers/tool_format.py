"""The interface of a tool format: one way in which models write their tool calls."""

import abc
import uuid
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from typing import Any

from podserve.api.http.schemas import Json
from podserve.api.parsers.lark_builder import LarkBuilder, escape_regex
from podserve.api.parsers.patterns import loosely
from podserve.api.parsers.state import ParserState, Step


@dataclass(frozen=True)
class ToolSchema:
    name: str
    schema: Json  # what a grammar must enforce of the arguments, which may be only that they are an object
    is_strict: bool  # A keyword that cannot be enforced is then an error. Otherwise it is passed over.


@dataclass(frozen=True)
class CallRules:
    """Which calls a grammar must allow."""

    tools: Sequence[ToolSchema]
    is_parallel: bool  # Several calls may follow each other.
    text_before: str  # an expression for the content that may come first; empty if none may
    needs_opener: bool  # The content follows a grammar, so nothing else would tell a call from it.


class ToolFormat(abc.ABC):
    """One instance serves all requests, so whatever belongs to one output lives in the `ParserState`."""

    template_signs: Sequence[str]  # A chat template that holds any of these is of this format.
    openers: Sequence[str]  # the texts with which a run of calls may begin
    markers: Sequence[str]  # all of its markers, which the detokenizer keeps even if they are special tokens
    end_markers: Sequence[str] = ()  # those that end an output
    has_parallel_calls = True
    reasoning_parser: str | None = None  # the name of a reasoning format that always comes with it

    # Detection

    def __init__(self, template: str, vocabulary: Container[str]) -> None:  # noqa: B027
        """A format with several dialects chooses one here. If a flag named it, the template may show none."""

    @classmethod
    def detect(cls, template: str) -> bool:
        """Only the template counts, since vocabularies hold markers that a model never learned."""
        return any(sign in template for sign in cls.template_signs)

    # Parsing

    @abc.abstractmethod
    def parse_calls(self, state: ParserState) -> Step[bool]:
        """Parse the calls that begin here with an opener. If none does, leave the position as it was and say so.

        Report each with `begin_call` and `add_arguments`, and then set `last_call_is_whole`. A format whose values
        carry no types finds them in `state.argument_types`.
        """

    def parse_content(self, state: ParserState) -> Step[None]:
        """Parse the rest of the output as content, with calls anywhere in it."""
        starts = "|".join(self._start_patterns())
        while start := (yield from state.copy_until(starts, state.add_content)):
            state.position = start.start()
            if not (yield from self._parse_within_content(state)):
                state.add_content(start[0])
                state.position = start.end()

    def _start_patterns(self) -> list[str]:
        """Where `_parse_within_content` is tried."""
        return [loosely(opener) for opener in self.openers]

    def _parse_within_content(self, state: ParserState) -> Step[bool]:
        return self.parse_calls(state)

    def new_call_id(self, name: str, number: int) -> str:
        """`number` counts the calls of the whole conversation, from 0."""
        return f"call_{uuid.uuid4().hex[:24]}"

    # Grammar

    @abc.abstractmethod
    def calls_grammar(self, lark: LarkBuilder, rules: CallRules) -> str:
        """An expression for one call or more, which `parse_calls` can parse."""

    def content_grammar(self, lark: LarkBuilder, tool_names: Collection[str]) -> str:
        """An expression for text, perhaps empty, in which `parse_content` would find no call."""
        return lark.text_without([escape_regex(opener) for opener in self.openers])

    # History

    @abc.abstractmethod
    def write_calls(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Names and arguments as the model would write them, for a template that drops earlier calls."""

    def adapt_template(self, template: str) -> str:
        """Mend a chat template of this format that is in common use, and cannot be rendered as it is."""
        return template

    def adapt_tool(self, function: Json) -> None:  # noqa: B027
        """Change a tool's definition to what this format's templates can render."""

    def list_tools(self, system: Json, tools: list[Json]) -> None:  # noqa: B027
        """Put the tools in the system message, which may be empty, for a template that ignores `tools`."""

    def template_variables(self, tools: list[Json]) -> Json:
        """What this format's templates read of the tools, besides `tools`."""
        return {}

    def adapt_call_id(self, call_id: str, name: str, number: int) -> str:
        """An id that this format's templates accept, for the call of this name and number, and for its result."""
        return call_id

    result_role = "user"  # for a template that does not know the role "tool"

    # Some templates drop or misplace the text beside calls. It then gets a turn of its own, unless a format
    # names the marker that begins the calls in a prompt. `preamble` is then put before that marker.
    preamble_anchor: str | None = None

    def preamble(self, content: str, is_in_last_turn: bool) -> str:
        """The content as the model wrote it before its calls, or nothing to leave it to the template.

        The last turn is all that follows the last message of the assistant without calls.
        """
        return content

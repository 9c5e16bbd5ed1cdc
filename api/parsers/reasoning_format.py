"""The interface of a reasoning format. By default, reasoning lies between two markers at the start of an output."""

from collections.abc import Callable, Container, Sequence

from podserve.api.http.schemas import Json
from podserve.api.parsers.lark_builder import LarkBuilder
from podserve.api.parsers.patterns import GAP, MARKER, loosely
from podserve.api.parsers.state import ParserState, Step
from podserve.api.parsers.tool_format import ToolFormat


class ReasoningFormat:
    """One instance serves all requests, so whatever belongs to one output lives in the `ParserState`."""

    signs: Sequence[str]  # A chat template, or else a vocabulary, that holds any of these is of this format.
    opening: str
    closing: str
    # If content needs a header, it is a message apart, and a grammar allows an output either that or calls.
    content_header = ""

    @property
    def markers(self) -> list[str]:
        """The detokenizer keeps these even if they are special tokens."""
        return MARKER.findall(self.opening + self.closing + self.content_header)

    # Detection

    def __init__(self, template: str) -> None:
        """A format with several dialects chooses one here."""

    @classmethod
    def detect(cls, template_or_vocabulary: Container[str]) -> bool:
        return any(sign in template_or_vocabulary for sign in cls.signs)

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_closed_by(self, prompt: str) -> bool:
        """That is how a template turns reasoning off."""
        return prompt.rstrip().endswith(self.closing)

    def is_open_in(self, content: str) -> bool:
        """Whether reasoning is open in a last message that the model continues."""
        return self.opening in content and self.closing not in content

    # Parsing

    def parse(self, state: ParserState, is_open: bool, tool_format: ToolFormat | None) -> Step[bool]:
        """Parse the reasoning that an output begins with, and say whether it had any."""
        has_opening = yield from state.take(loosely(self.opening))
        if not (has_opening or is_open):
            return False
        yield from state.skip_space()
        yield from self._parse_to_its_end(state, tool_format)
        yield from state.skip_space()
        return True

    def _parse_to_its_end(self, state: ParserState, tool_format: ToolFormat | None) -> Step[None]:
        """Up to the closing marker, or to calls that end the output. Any other call in it is only a draft."""
        openers = tool_format.openers if tool_format else ()
        ends = "|".join(loosely(text) for text in (self.closing, *openers))
        looked_until = 0
        while end := (yield from state.copy_until(ends, state.add_reasoning)):
            if not tool_format or end[0].endswith(self.closing):
                return
            if end.start() >= looked_until:
                state.position = end.start()
                if (yield from _only_calls_follow(state, tool_format)):
                    state.position, state.no_call_before = end.start(), 0
                    return
                looked_until = state.position
            state.add_reasoning(end[0])
            state.position = end.end()

    # Grammar

    def grammar(self, lark: LarkBuilder, is_open: bool) -> str:
        """An expression for free reasoning, which the model may skip unless the prompt has opened it."""
        rest = self._rest_grammar(lark)
        return rest if is_open else f"({lark.literal(self.opening)} {rest})?"

    def _rest_grammar(self, lark: LarkBuilder) -> str:
        return lark.text_through(self.closing) + r" /[ \n]{1,4}/?"

    # History

    def adapt_message(self, message: Json) -> None:
        """Put a message's `reasoning_content` where this format's templates read it, if that is elsewhere."""

    def restore_markers(self, content: str, escape: Callable[[str], str], is_open: bool, is_continued: bool) -> str:
        """An output may come back raw, with its reasoning at the start. Templates find that by its two markers.

        `content` has been escaped, like all that a client sends. `is_open` says that the template opens the reasoning.
        """
        escaped_opening, escaped_closing = escape(self.opening), escape(self.closing)
        has_opening = content.lstrip().startswith(escaped_opening)
        if has_opening and (is_continued or escaped_closing in content):
            content = content.replace(escaped_opening, self.opening, 1)
        if has_opening or is_open:
            content = content.replace(escaped_closing, self.closing, 1)
        return content


def _only_calls_follow(state: ParserState, tool_format: ToolFormat) -> Step[bool]:
    """Whether the rest of the output is whole calls. It moves the position, and reports nothing."""
    state.is_looking_ahead = True
    has_calls = yield from tool_format.parse_calls(state)
    ends_output = False
    if has_calls and state.last_call_is_whole:
        ends_output = yield from state.take_last(GAP)
    state.is_looking_ahead = state.last_call_is_whole = False
    return ends_output

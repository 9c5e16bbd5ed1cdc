"""Finds stop strings in a completion as it grows."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from podserve.api.parsers.patterns import MARKER
from podserve.api.sampling_params import SharedParams
from podserve.api.tokenizer.vocabulary import Vocabulary


class Automaton:
    """Follows all stop strings at once (Shift-And), so a character costs the same however much text has nearly matched.

    A state is an integer. Bit `position * len(stops) + index` says that the text ends with `stops[index]` up to that
    position.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        codes = np.full((max(map(len, stops), default=0), len(stops)), -1, np.int32)
        self._first_bits = (1 << len(stops)) - 1
        self._last_bits = 0
        for index, stop in enumerate(stops):
            codes[: len(stop), index] = np.frombuffer(stop.encode("utf-32-le", "surrogatepass"), "<i4")
            self._last_bits |= 1 << ((len(stop) - 1) * len(stops) + index)

        @functools.lru_cache(maxsize=128)
        def bits_of(character: str) -> int:
            """Those of the places at which a stop string has this character."""
            return int.from_bytes(np.packbits(codes == ord(character), bitorder="little").tobytes(), "little")

        self._bits_of = bits_of

    def step(self, state: int, character: str) -> int:
        advanced = (state << len(self.stops)) | self._first_bits
        return advanced & self._bits_of(character)

    def match(self, state: int) -> str | None:
        """The longest stop string that the text ends with."""
        complete = state & self._last_bits
        return self.stops[(complete.bit_length() - 1) % len(self.stops)] if complete else None

    def pending(self, state: int) -> int:
        """How many characters at the end of the text may begin a stop string."""
        incomplete = state & ~self._last_bits
        return (incomplete.bit_length() + len(self.stops) - 1) // len(self.stops)


class StopScanner:
    """Passes text on up to the first stop string to be complete, and holds back what may turn out to begin one."""

    def __init__(self, automaton: Automaton, keep_stop: bool) -> None:
        self.matched: str | None = None
        self.may_stop = True
        self.automaton, self._keep_stop = automaton, keep_stop
        self.overrun = 0  # the characters that were pushed after the match
        self._state = 0
        self._held: list[str] = []  # one entry for each character, empty if that is hidden

    def push(self, text: str, hidden: bool = False) -> str:
        """Hidden text counts towards a match, but is not passed on."""
        if self.matched:
            return ""
        if not self.automaton.stops:
            return "" if hidden else text
        for scanned, character in enumerate(text, 1):
            self._held.append("" if hidden else character)
            self._state = self.automaton.step(self._state, character)
            stop = self.automaton.match(self._state) if self.may_stop else None
            if stop:
                self.matched, self.overrun = stop, len(text) - scanned
                del self._held[-len(stop) :]
                return self.flush() + (stop if self._keep_stop else "")
        settled = len(self._held) - self.automaton.pending(self._state)
        released = "".join(self._held[:settled])
        del self._held[:settled]
        return released

    def flush(self) -> str:
        """Release what is held. No match begins before this point."""
        released = "".join(self._held)
        self._state, self._held = 0, []
        return released


class StopStrings:
    """The stop strings of a request, which its choices share.

    One that holds a special token, or one of the `markers` of reasoning and calls, is looked for in all that the model
    writes. Any other is looked for in the content.
    """

    def __init__(self, params: SharedParams, vocabulary: Vocabulary, markers: Collection[str] = ()) -> None:
        self.special_tokens: dict[int, str] = {}  # those that a stop string holds
        anywhere, in_content = [], []
        for stop in params.stop:
            parts = {stop, *MARKER.findall(stop)}
            added = {vocabulary.added_tokens[part]: part for part in parts if part in vocabulary.added_tokens}
            special = {token: part for token, part in added.items() if token in vocabulary.special_tokens}
            self.special_tokens |= special
            if special or not parts.isdisjoint(markers):
                anywhere.append(stop)
            else:
                in_content.append(stop)
        self.anywhere, self.in_content = Automaton(anywhere), Automaton(in_content)


NO_STOPS = Automaton(())

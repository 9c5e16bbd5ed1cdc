"""What one step produced, written straight into the messages that carry it to the Api."""

from collections.abc import Callable, Iterator

from ..protos.engine_pb2 import FromEngine, Output
from .sequence import Sequence


class News:
    def __init__(self) -> None:
        self.messages: dict[object, FromEngine] = {}  # for each owner of a sequence
        self.ended: list[tuple[Sequence, Output]] = []  # the outputs that are a sequence's last
        self._sequences: list[Sequence] = []  # one for each output
        self._adders: dict[object, Callable[[], Output]] = {}  # To reach one through its message takes as long again.

    def __iter__(self) -> Iterator[tuple[Sequence, Output]]:
        """Every output with its sequence, in the order in which they were added."""
        outputs = {owner: iter(message.outputs.outputs) for owner, message in self.messages.items()}
        return ((sequence, next(outputs[sequence.owner])) for sequence in self._sequences)

    def add(self, sequence: Sequence) -> Output:
        """The output for a sequence's next position, for the caller to fill in."""
        if (add := self._adders.get(sequence.owner)) is None:
            message = self.messages[sequence.owner] = FromEngine()
            add = self._adders[sequence.owner] = message.outputs.outputs.add
        self._sequences.append(sequence)
        output = add()
        output.id, output.attempt = sequence.id, sequence.attempt
        output.position = len(sequence.tokens) - sequence.prompt_length
        return output

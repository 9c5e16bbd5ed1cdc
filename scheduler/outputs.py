"""What one step produced, written straight into the messages that carry it to the Api."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from podserve.protos.engine_pb2 import FromEngine, Output, Outputs
from podserve.scheduler.sequence import Sequence

_OUTPUT_TAG = Outputs.DESCRIPTOR.fields_by_name["outputs"].number << 3 | 2
_FIELD_TAGS = [[Output.DESCRIPTOR.fields_by_name[name].number << 3] for name in ("id", "attempt", "position", "token")]


def _encode(fields: np.ndarray) -> np.ndarray:
    """A row of bytes for each output, as on the wire. Parsing those is many times quicker than setting fields."""
    numbers = fields.astype(np.uint64)
    shifts = np.arange(0, int(numbers.max(initial=1)).bit_length(), 7, dtype=np.uint64)  # Varints are padded alike.
    wire = np.empty((2 + len(numbers) * (1 + len(shifts)), numbers.shape[1]), np.uint8)
    wire[0], wire[1] = _OUTPUT_TAG, len(wire) - 2
    body = wire[2:].reshape(len(numbers), 1 + len(shifts), numbers.shape[1])
    body[:, 0], body[:, 1:] = _FIELD_TAGS, numbers[:, None] >> shifts[:, None]
    body[:, 1:-1] |= 0x80
    return wire.T


class News:
    def __init__(self) -> None:
        self.messages: dict[object, FromEngine] = defaultdict(FromEngine)  # for each owner of a sequence
        self.ended: list[tuple[Sequence, Output]] = []  # the outputs that are a sequence's last
        self._sequences: list[Sequence] = []  # one for each output
        self._plain: Iterator[Sequence] = iter(())  # those of the first outputs, which are listed only if need be

    def __iter__(self) -> Iterator[tuple[Sequence, Output]]:
        """Every output with its sequence, in the order in which they were added."""
        self._sequences[:0] = self._plain
        outputs = {owner: iter(message.outputs.outputs) for owner, message in self.messages.items()}
        return ((sequence, next(outputs[sequence.owner])) for sequence in self._sequences)

    def add(self, sequence: Sequence) -> Output:
        """The output for a sequence's next position, for the caller to fill in."""
        self._sequences.append(sequence)
        output = self.messages[sequence.owner].outputs.outputs.add()
        output.id, output.attempt = sequence.id, sequence.attempt
        output.position = len(sequence.tokens) - sequence.prompt_length
        return output

    def add_plain(self, sequences: Iterator[Sequence], owners: np.ndarray, fields: np.ndarray) -> None:
        """Begin with outputs that have only an id, an attempt, a position and a token: the rows of `fields`."""
        self._plain, wire = sequences, _encode(fields)
        for owner in set(owners.tolist()):
            self.messages[owner].outputs.MergeFromString(wire[owners == owner].tobytes())

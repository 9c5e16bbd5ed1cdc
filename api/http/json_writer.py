"""JSON for a response of any size.

`json.dumps` would hold the GIL throughout, and need all of it in memory several times.
So a response gives its long arrays as iterators, whose items are made only as they are written.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

BATCH_ITEMS, BATCH_CHARACTERS = 128, 2**15  # for one call of the encoder
PIECE_CHARACTERS = 2**17  # A response holds one at a time, like its socket, so the budget need not count it.

BODY_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=list)
# Some clients would split an event at U+2028.
EVENT_ENCODER = json.JSONEncoder(separators=(",", ":"), default=list)


@dataclass
class LazyText:
    """One string, which only `fragments` can write."""

    pieces: Iterable[str]


def fragments(value: Any, encoder: json.JSONEncoder = BODY_ENCODER) -> Iterator[str]:
    """Joined, they are `encoder.encode(value)`."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            separator = "," if index else ""
            yield f"{separator}{encoder.encode(key)}:"
            yield from fragments(item, encoder)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from fragments(item, encoder)
        yield "]"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, items in enumerate(itertools.batched(value, BATCH_ITEMS)):
            separator = "," if index else ""
            yield separator + encoder.encode(items)[1:-1]
        yield "]"
    elif isinstance(value, LazyText):
        yield '"'
        yield from (encoder.encode(piece)[1:-1] for piece in value.pieces)
        yield '"'
    elif isinstance(value, str) and len(value) > BATCH_CHARACTERS:
        pieces = (value[start : start + BATCH_CHARACTERS] for start in range(0, len(value), BATCH_CHARACTERS))
        yield from fragments(LazyText(pieces), encoder)
    else:
        yield encoder.encode(value)


def next_piece(texts: Iterable[str]) -> tuple[bytes, bool]:
    """As much as is worth sending at once, and whether more may follow."""
    taken, length = [], 0
    for text in texts:
        taken.append(text)
        length += len(text)
        if length >= PIECE_CHARACTERS:
            break
    return "".join(taken).encode(), length >= PIECE_CHARACTERS


def materialize(value: Any) -> Any:
    """With lists in place of its iterators."""
    if isinstance(value, dict):
        return {key: materialize(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(materialize, value))
    return list(value) if isinstance(value, Iterator) else value

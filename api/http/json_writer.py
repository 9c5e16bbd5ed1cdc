"""JSON for a reply of any size. `json.dumps` would hold the GIL throughout, and need all of it in memory several times.

A reply gives its long arrays as iterators, whose items are made only as they are written.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

ITEMS, CHARACTERS = 128, 2**15  # for one call of the encoder
PIECE_CHARACTERS = 2**17  # A reply holds one at a time, as its socket does, so the budget need not count it.

BODY = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=list)
# Some clients would split an event at U+2028.
EVENT = json.JSONEncoder(separators=(",", ":"), default=list)


@dataclass
class LazyText:
    """One string, which only `fragments` can write."""

    pieces: Iterable[str]


def fragments(value: Any, encoder: json.JSONEncoder = BODY) -> Iterator[str]:
    """Joined, they are `encoder.encode(value)`."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{encoder.encode(key)}:"
            yield from fragments(item, encoder)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from fragments(item, encoder)
        yield "]"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, items in enumerate(itertools.batched(value, ITEMS)):
            yield ("," if index else "") + encoder.encode(items)[1:-1]
        yield "]"
    elif isinstance(value, LazyText):
        yield '"'
        yield from (encoder.encode(piece)[1:-1] for piece in value.pieces)
        yield '"'
    elif isinstance(value, str) and len(value) > CHARACTERS:
        pieces = (value[start : start + CHARACTERS] for start in range(0, len(value), CHARACTERS))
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

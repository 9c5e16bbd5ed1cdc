"""Turns the arguments of a call in Python's syntax, such as `city='Oslo', days=2`, into JSON."""

import json
import re
import sys

TOKEN = re.compile(
    r"""(?P<quote>'{3}|"{3}|'|")(?P<string>(?:\\.|[^\\])*?)(?P=quote)"""
    r"|(?P<keyword>[^\W\d][\w-]*+)\s*+="
    r"|[\w.+-]+|\S",
    re.DOTALL,
)
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "\n": ""}
IN_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) > 1 and int(code[1:], 16) <= sys.maxunicode:
        return chr(int(code[1:], 16))
    return ESCAPED.get(code, escape[0])


def arguments_as_json(source: str) -> str | None:
    """None unless they are literals with keywords. Unlike Python, it takes `true`, and a line break in any string."""
    pieces = ["{"]
    for token in TOKEN.finditer(source + " }"):
        if token["quote"]:
            piece = json.dumps(ESCAPE.sub(_unescape, token["string"]))
        elif token["keyword"]:
            piece = json.dumps(token["keyword"]) + ":"
        else:
            piece = IN_JSON.get(token[0], token[0])
        if piece in ("]", "}") and pieces[-1] == ",":
            pieces.pop()
        pieces.append(piece)
    try:
        text = json.dumps(json.loads(" ".join(pieces)), ensure_ascii=False, allow_nan=False)
        text.encode()  # An escape may have given half of a surrogate pair.
    except (ValueError, RecursionError):
        return None
    return text

"""What a schema demands of a string, as a Lark terminal for its bare characters."""

import json
import re

from podserve.api.http.schemas import Json
from podserve.api.structured_output.json_schemas import PATTERN_PIECE

ANY_TEXT = "(?s:.*)"

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _hex_groups(least: int, most: int) -> str:
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return groups if least or not most else f"({groups})?"


_SHORT_IPV6 = "|".join(f"{_hex_groups(before, before)}::{_hex_groups(0, 7 - before)}" for before in range(8))
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_hex_groups(8, 8)}|{_SHORT_IPV6}",
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
# A slash would end the pattern in Lark. In a schema, the two classes hold only ASCII.
RESPELLED = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_regex(pattern: str) -> str:
    return "/" + re.sub(r"(?s)\\.|[/\n\r]", lambda found: RESPELLED.get(found[0], found[0]), pattern) + "/"


def string_terminal(schema: Json) -> str:
    """The right side of a terminal."""
    demands = []
    if "enum" in schema:
        demands.append(f"({' | '.join(map(lark_string, schema['enum']))})")
    if schema.get("pattern"):
        demands.append(lark_regex(_as_full_match(schema["pattern"])))
    if schema.get("format") in FORMAT_PATTERNS:
        demands.append(lark_regex(FORMAT_PATTERNS[schema["format"]]))
    if "minLength" in schema or "maxLength" in schema:
        demands.append(f"/(?s:.{{{max(schema.get('minLength', 0), 0):d},{schema.get('maxLength', '')}}})/")
    return " & ".join(demands) or lark_regex(ANY_TEXT)


def _as_full_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in PATTERN_PIECE.findall(pattern):
        if piece == "|" and depth == 0:
            branches.append([])
            continue
        if piece.startswith("("):
            depth += 1
        elif piece == ")":
            depth -= 1
        branches[-1].append(piece)
    # llguidance takes an anchor only at the edge of a pattern, so nothing is put beside one.
    return "|".join(
        f"{'' if '^' in pieces else ANY_TEXT}({''.join(pieces)}){'' if '$' in pieces else ANY_TEXT}"
        for pieces in branches
    )

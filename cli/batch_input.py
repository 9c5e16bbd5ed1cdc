"""The lines of `--input`: the bodies of requests, plain or wrapped as in OpenAI's batch files."""

import codecs
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ..api.errors import RequestError, from_validation
from ..api.parsing import parse_json
from ..config.errors import SetupError

UNDECODABLE = "\udcff"  # No valid text has it, so bad bytes spoil only their own line.
codecs.register_error("podserve.mark", lambda error: (UNDECODABLE, error.end))


class Envelope(BaseModel):
    model_config = ConfigDict(extra="forbid")

    custom_id: str
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions"]
    body: dict[str, Any]


@dataclass
class Line:
    wrapped: bool | None = None  # None if it cannot be read at all
    custom_id: str | None = None
    chat: bool = False
    body: dict[str, Any] | None = None
    error: RequestError | None = None  # instead of a body


def read_lines(path: Path) -> dict[int, str]:
    """Those that are not blank, by number. They are read once, since the file may be a pipe, or edited meanwhile."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot open {path}: {error.strerror}.") from None
    lines = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), "podserve.mark")
    # Files that were joined have a byte order mark at each seam.
    return {number: text for number, line in enumerate(lines, 1) if (text := line.lstrip("\ufeff").strip())}


def parse_line(text: str) -> Line:
    if UNDECODABLE in text:
        return Line(error=RequestError("This is not valid UTF-8 or UTF-16. Save the file as UTF-8."))
    try:
        value = parse_json(text)
    except RequestError as error:
        return Line(error=RequestError(str(error).replace("at line 1 column", "at column")))
    if not isinstance(value, dict):
        return Line(error=RequestError("Each line must be one JSON object, with a prompt or messages."))
    if not value.keys() & Envelope.model_fields:
        return Line(False, chat=value.get("messages") is not None, body=value)
    try:
        envelope = Envelope.model_validate(value)
    except ValidationError as error:
        custom_id = value.get("custom_id")
        return Line(True, custom_id if isinstance(custom_id, str) else None, error=from_validation(error))
    return Line(True, envelope.custom_id, envelope.url == "/v1/chat/completions", envelope.body)

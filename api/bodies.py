"""How the body of a request is read: null means absent, and an unknown parameter is refused."""

from typing import Any, ClassVar, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..config.errors import suggest
from ..config.limits import MAX_JSON_DEPTH, MAX_JSON_PARTS, MAX_JSON_VALUES
from .errors import RequestError, from_validation

Json = dict[str, Any]


def _count_values(text: bytes) -> None:
    """The parser holds the GIL, and 16 MiB of `[],` would cost it a second and 400 MB. So count without it."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = unescaped.count(b'"') // 2
    if parts <= MAX_JSON_PARTS:
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        parts += outside_strings.count(b"[") + outside_strings.count(b"{")
        if parts <= MAX_JSON_PARTS and outside_strings.count(b",") < MAX_JSON_VALUES:
            return
    most = f"{MAX_JSON_VALUES} values at most, and {MAX_JSON_PARTS} of them may be strings, arrays or objects"
    raise RequestError(f"The JSON may hold {most}.", status=413)


def parse_json(text: str | bytes | bytearray) -> Any:
    text = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(text) > MAX_JSON_PARTS:
        _count_values(bytes(text))
    try:
        # NaN is let through, so that the schema can name its field.
        value = pydantic_core.from_json(text, allow_inf_nan=True)
    except ValueError as error:
        raise RequestError(f"This is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return value
    raise RequestError(f"The JSON may be nested {MAX_JSON_DEPTH} deep at most.")


def without_nulls(given: Any) -> Any:
    return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # labels and hints that cannot change an answer

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise RequestError("The body must be a JSON object.")
        given = {key: value for key, value in without_nulls(body).items() if key not in cls.IGNORED}
        if (unknown := next((key[:100] for key in given if key not in cls.model_fields), None)) is not None:
            raise RequestError(f"This parameter is not supported.{suggest(unknown, cls.model_fields)}", unknown)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise from_validation(error) from None


class Part(BaseModel):
    """An object within a request. Clients send back whatever fields a reply had, so extras are dropped."""

    model_config = ConfigDict(extra="ignore")

    _nulls = model_validator(mode="before")(without_nulls)


class Setting(Part):
    """Unlike a message, it is never a reply sent back, so what is unknown in it is refused."""

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, given: Any) -> Any:
        """Pydantic would list them all, and hold the GIL meanwhile."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in given.items() if isinstance(given, dict) else ():
            if value is not None and key not in (*known, "cache_control"):
                raise ValueError(f"{key[:100]} is not supported here. Supported: {', '.join(known)}")
        return given

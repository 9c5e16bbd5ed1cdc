"""How the body of a request is read: null means absent, and an unknown parameter is refused."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ..config.errors import suggest
from .errors import RequestError, from_validation


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # labels and hints that cannot change an answer

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise RequestError("The body must be a JSON object.")
        given = {key: value for key, value in body.items() if value is not None and key not in cls.IGNORED}
        if (unknown := next((key[:100] for key in given if key not in cls.model_fields), None)) is not None:
            raise RequestError(f"This parameter is not supported.{suggest(unknown, cls.model_fields)}", unknown)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise from_validation(error) from None

"""How the body of a request is read: null means absent, and an unknown parameter is refused."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from podserve.api.errors import RequestError, from_validation
from podserve.config.errors import suggest

Json = dict[str, Any]

MAX_QUOTED_KEY = 100  # characters, in an error


def without_nulls(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    return {key: value for key, value in given.items() if value is not None}


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # labels and hints that cannot change an output

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise RequestError("The body must be a JSON object.")
        given = {key: value for key, value in without_nulls(body).items() if key not in cls.IGNORED}
        for key in given:
            if key not in cls.model_fields:
                param = key[:MAX_QUOTED_KEY]
                raise RequestError(f"This parameter is not supported.{suggest(param, cls.model_fields)}", param)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise from_validation(error) from None


class LenientModel(BaseModel):
    """An object within a request. Clients send back whatever fields a response had, so extras are dropped."""

    model_config = ConfigDict(extra="ignore")

    _nulls = model_validator(mode="before")(without_nulls)


class StrictModel(LenientModel):
    """Unlike a message, it is never a response sent back, so what is unknown in it is refused."""

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, given: Any) -> Any:
        """Pydantic would list them all, and hold the GIL meanwhile."""
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in given.items():
            if value is not None and key not in (*known, "cache_control"):
                raise ValueError(f"{key[:MAX_QUOTED_KEY]} is not supported here. Supported: {', '.join(known)}")
        return given

"""A request's failure, in OpenAI's shape."""

import logging
import traceback
from typing import Any

from pydantic import ValidationError

log = logging.getLogger(__name__)

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class RequestError(ValueError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.reason, self.param, self.status, self.code = message, param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def from_validation(error: ValidationError) -> RequestError:
    """The first problem, with its place as a client would write it: `messages[0].role`."""
    problem = error.errors(include_input=False)[0]
    path = ""
    for part in problem["loc"]:
        if isinstance(part, int):
            path += f"[{part}]"
        elif part != "[key]":
            path += f".{part}"
    param = path.removeprefix(".") or None
    return RequestError(problem["msg"].removeprefix("Value error, ").rstrip(".") + ".", param)


def from_exception(error: Exception) -> RequestError:
    """A fault of ours is logged by its type and place only, since an exception's text may quote a prompt."""
    if isinstance(error, RequestError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed.\n%s%s", frames, type(error).__qualname__)
    return RequestError("The server failed; its log says where.", status=500)

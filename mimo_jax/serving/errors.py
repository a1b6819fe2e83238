"""Errors in the format of OpenAI's API."""

from typing import Any

from mimo_jax.errors import UserError
from mimo_jax.serving.media import Damaged

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """An HTTP error. `param` names the parameter at fault, and `code` is a machine-readable cause."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"{param}: {problem}", param, code)


def invalid_messages(error: UserError) -> ApiError:
    if isinstance(error, Damaged):
        return ApiError(400, str(error), error.origin, "invalid_media")
    return invalid("messages", str(error))

"""Errors, in the formats of OpenAI's APIs and of Anthropic's."""

from typing import Any

from mimo_jax.errors import UserError
from mimo_jax.serving.media import Damaged

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
    529: "overloaded_error",
}


class ApiError(Exception):
    """An HTTP error. `param` names the parameter at fault, and `code` is a machine-readable cause."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_status(self) -> int:
        return 529 if self.code in ("queue_full", "too_many_connections") else self.status

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.anthropic_status, "invalid_request_error")
        # This format has no code, so agents know by these words that they must shorten their history.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{self}"}}


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"{param}: {problem}", param, code)


def unsupported(param: str, problem: str) -> ApiError:
    return invalid(param, problem, "unsupported_parameter")


def invalid_messages(error: UserError) -> ApiError:
    if isinstance(error, Damaged):
        return ApiError(400, str(error), error.origin, "invalid_media")
    return invalid("messages", str(error))

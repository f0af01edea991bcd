"""Errors as RFC 9457 problem documents. Only this module maps exceptions to status codes."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import structlog
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from service import errors
from tmdiag.base.errors import InputError, LimitError, SequenceError, TmdiagError
from tmdiag.base.schema import JsonModel

MEDIA_TYPE = "application/problem+json"
_STATUS_BY_ERROR: dict[type[errors.ApiError], int] = {
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.BusyError: 429,
    errors.CrashError: 500,
    errors.ProcessLostError: 503,
    errors.StoppingError: 503,
    errors.DiskFullError: 507,
}
_RETRY_SECONDS = "2"

log = structlog.get_logger(__name__)


class Problem(JsonModel):
    """An error, as an RFC 9457 problem document."""

    type: str = "about:blank"
    """Always `about:blank`: the status gives the kind of problem."""
    title: str
    """The name of the status."""
    status: int
    """The HTTP status."""
    detail: str
    """The cause and its location, as human-readable text."""
    field: str | None = None
    """The field or parameter at fault, such as `samples.bits`."""
    row: int | None = None
    """The row at fault, from 0."""
    column: int | str | None = None
    """The column at fault: a number from 0, or a table's column name."""
    line: int | None = None
    """The line of the file at fault, from 1."""
    expected_seq: int | None = None
    """The sequence number that a stream's next batch must have."""
    request_id: str | None = None
    """The request's id in the service's log."""


def create_problem(status: int, detail: str, **fields: Any) -> Problem:
    request_id = structlog.contextvars.get_contextvars().get("request_id")
    # A lone surrogate in the client's text cannot be encoded as JSON.
    detail = detail.encode(errors="backslashreplace").decode()
    title = HTTPStatus(status).phrase
    return Problem(title=title, status=status, detail=detail, request_id=request_id, **fields)


def describe_error(error: BaseException) -> Problem:
    """Convert an exception to a problem. An unexpected one is logged, and its details hidden."""
    match error:
        case InputError():
            location = {"row": error.row, "column": error.column, "line": error.line}
            status = 413 if isinstance(error, LimitError) else 422
            return create_problem(status, str(error), field=error.field or None, **location)
        case SequenceError():
            return create_problem(409, str(error), field="seq", expected_seq=error.expected)
        case RequestValidationError():
            detail = error.errors()[0]
            return describe_error(InputError(".".join(map(str, detail["loc"][1:])), detail["msg"]))
        case HTTPException():
            return create_problem(error.status_code, error.detail)
        case ClientDisconnect():
            return create_problem(400, "the client closed the connection")
        case errors.ApiError():
            return create_problem(_STATUS_BY_ERROR[type(error)], str(error))
        case MemoryError():
            return create_problem(503, "the service ran out of memory for this request")
    log.error("unexpected error", exc_info=error)
    return create_problem(500, "an internal error: the service's log has the details")


def build_problem_response(document: Problem, headers: Mapping[str, str] | None = None) -> Response:
    retry_header = {"Retry-After": _RETRY_SECONDS} if document.status in (429, 503) else {}
    content = document.model_dump_json(exclude_none=True)
    return Response(content, document.status, {**retry_header, **(headers or {})}, MEDIA_TYPE)


async def _handle_error(_: Request, error: Exception) -> Response:
    return build_problem_response(describe_error(error), getattr(error, "headers", None))


EXCEPTION_HANDLERS: dict[Any, Any] = dict.fromkeys(
    (TmdiagError, HTTPException, RequestValidationError, ClientDisconnect), _handle_error
)


def describe_statuses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` of a route that can fail with these `statuses`."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {code: {"description": HTTPStatus(code).phrase, "content": content} for code in statuses}

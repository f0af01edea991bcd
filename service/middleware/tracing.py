"""Giving each request an id, a log line, metrics, and a response even if its handler raises."""

import re
import time
import uuid
from http import HTTPMethod

import structlog
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service import monitoring, problems
from service.middleware.access import is_refresh

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_PROBE_PATHS = ("/healthz", "/readyz", "/metrics")
_SECURITY_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "SAMEORIGIN"}

log = structlog.get_logger(__name__)


class TracingMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        client_id = Headers(scope=scope).get("x-request-id", "")
        request_id = client_id if _VALID_REQUEST_ID.fullmatch(client_id) else uuid.uuid4().hex
        status, start_time = 0, time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = {"X-Request-ID": request_id, **_SECURITY_HEADERS}
                MutableHeaders(scope=message).update(headers)
            await send(message)

        with structlog.contextvars.bound_contextvars(request_id=request_id):
            try:
                await self._app(scope, receive, send_with_id)
            except Exception as error:
                response = problems.build_problem_response(problems.describe_error(error))
                if not status:
                    await response(scope, receive, send_with_id)
            _record_request(scope, status, time.perf_counter() - start_time)


def _record_request(scope: Scope, status: int, seconds: float) -> None:
    # Label cardinality is bounded, since each new value takes memory permanently.
    route = getattr(scope.get("route"), "path", "other")
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
    monitoring.REQUESTS.labels(method, route, status).inc()
    monitoring.REQUEST_SECONDS.labels(route).observe(seconds)
    emit = log.debug if route in _PROBE_PATHS or is_refresh(Request(scope)) else log.info
    emit("request", method=method, path=scope["path"], status=status, seconds=round(seconds, 4))

"""Rendering the site's pages, also for a browser that opens a URL of the API or gets an error."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, PackageLoader
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service import problems
from service.middleware.access import is_refresh
from service.requests.parameters import format_value, normalize_key
from service.web import form, plots
from tmdiag.render.html import page

PageRenderer = Callable[..., HTMLResponse]
"""It takes the template's variables as keywords, and can be pickled for a child process."""

_TEMPLATES = page.TEMPLATES.overlay(
    loader=ChoiceLoader([PackageLoader("service.web"), page.LOADER]), cache_size=100
)
_TEMPLATES.globals = _TEMPLATES.globals | {"form": form, "site_plots": plots}
_TEMPLATES.filters = _TEMPLATES.filters | {"quote": partial(quote, safe=""), "text": format_value}
# A refresh gets the page without its form, so the Back button must not reuse that response.
_HEADERS = {"Cache-Control": "private, no-cache", "Vary": "Accept, X-Requested-With"}
_PATH_WITH_PAGE = re.compile(r"/v1(/(?:jobs|streams|projects)(?:/[^/]+)?)(?:/timeline)?")
_PROJECT_PATH = re.compile(r"/v1/projects/[^/]+")
_BODY_HEADERS = (b"content-type", b"content-length")


def render_page(request: Request, template: str, /, **context: Any) -> HTMLResponse:
    return create_page_renderer(request, template)(**context)


def create_page_renderer(request: Request, template: str) -> PageRenderer:
    """Bind `template` to the request. `root` is relative, so a proxy may add any path prefix."""
    depth = request.scope["raw_path"].count(b"/") - 1
    return partial(_render, template, root="../" * depth or "./", is_refresh=is_refresh(request))


def _render(template: str, /, **context: Any) -> HTMLResponse:
    return HTMLResponse(_TEMPLATES.get_template(template).render(context), headers=_HEADERS)


class BrowserMiddleware:
    """Rewrites an API path to its page's, and renders problem responses as HTML."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = Request(scope)
            if _is_page_request(request) and (match := _PATH_WITH_PAGE.fullmatch(scope["path"])):
                scope = {**scope, "path": match[1]}
            if _is_browser(request):
                send = _render_problems(request, send)
        await self._app(scope, receive, send)


def _is_browser(request: Request) -> bool:
    """Browsers accept XHTML when they navigate. API clients that request HTML don't."""
    return "application/xhtml+xml" in request.headers.get("accept", "")


def _is_page_request(request: Request) -> bool:
    query = {normalize_key(key): text for key, text in request.query_params.items()}
    if request.method != "GET" or "failon" in query:
        return False
    if _PROJECT_PATH.fullmatch(request.scope["path"]):  # the page is its only HTML representation
        accepts_html = request.headers.get("accept", "").startswith("text/html")
        return query.get("format", "html" if accepts_html else "").lower() == "html"
    return _is_browser(request) and "format" not in query


def _render_problems(request: Request, send: Send) -> Send:
    """Wrap `send` to replace a problem+json body with the error page."""
    start: Message | None = None

    async def send_as_html(message: Message) -> None:
        nonlocal start
        if message["type"] == "http.response.start":
            if Headers(raw=message["headers"]).get("content-type") == problems.MEDIA_TYPE:
                start = message
                return
        elif start:  # a problem's body is a single message
            html = render_page(request, "problem.html", problem=json.loads(message["body"]))
            headers = [header for header in start["headers"] if header[0] not in _BODY_HEADERS]
            await send({**start, "headers": headers + html.raw_headers})
            message = {**message, "body": html.body}
        await send(message)

    return send_as_html

"""Access control: local clients and key holders are allowed, and cross-site requests never."""

import base64
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from service.problems import build_problem_response, create_problem
from service.settings import Settings, is_loopback

DOCS_FILES_PATH = "/docs/files"
_PUBLIC_PATHS = ("/healthz", "/readyz", "/docs", "/openapi.json", "/site.js")
_PROXY_HEADER_PREFIXES = ("forwarded", "x-forwarded-", "x-real-ip", "via")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, key: str | None) -> None:
        self._app, self._key = app, key
        self._allowed_hosts = settings.allowed_hosts
        self._trust_local = settings.api_key is None and is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check_access(Request(scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send)

    def _check_access(self, request: Request) -> Response | None:
        """Return a 401 or 403 response, or None if the request is allowed."""
        host = request.headers.get("host", "localhost")
        hostname = _parse_hostname(f"//{host}")
        # With DNS rebinding a page can reach loopback under its own name, but has no key.
        is_known_host = is_loopback(hostname) or hostname in self._allowed_hosts
        if (self._key is None or self._trust_local) and not is_known_host:
            detail = f"the Host {host!r} is not this service's; add it to TMDIAG_ALLOWED_HOSTS"
            return build_problem_response(create_problem(403, detail))
        if self._is_cross_site(request, host):
            detail = "the request's Origin is another site, whose pages may not use this service"
            return build_problem_response(create_problem(403, detail))
        path = request.scope["path"]
        if self._key is None or path in _PUBLIC_PATHS or path.startswith(f"{DOCS_FILES_PATH}/"):
            return None
        if self._trust_local and is_loopback(hostname) and not _is_proxied(request):
            return None
        if secrets.compare_digest(_parse_api_key(request), self._key.encode()):
            return None
        # For Basic authentication, a browser prompts for the key and then always sends it.
        # A page's own refresh must not make it prompt, or it would do so every second.
        can_prompt = "text/html" in request.headers.get("accept", "") and not is_refresh(request)
        scheme = "Basic" if can_prompt else "Bearer"
        detail = "send the API key as 'Authorization: Bearer KEY'; `tmdiag key` prints it"
        headers = {"WWW-Authenticate": f'{scheme} realm="tmdiag"'}
        return build_problem_response(create_problem(401, detail), headers)

    def _is_cross_site(self, request: Request, host: str) -> bool:
        headers = request.headers
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        if site == "same-origin":  # set by the browser, so valid even if a proxy changed the Host
            return False
        if origin is not None:
            is_same_host = origin.lower().partition("://")[2] == host.lower()
            return not (is_same_host or _parse_hostname(origin) in self._allowed_hosts)
        # Images, scripts and frames carry no Origin. Top-level navigation is allowed.
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site in ("cross-site", "same-site") and not is_link


def is_refresh(request: Request) -> bool:
    """Return whether the request is the automatic refresh of an open page."""
    return request.headers.get("x-requested-with") == "refresh"


def _is_proxied(request: Request) -> bool:
    return any(name.startswith(_PROXY_HEADER_PREFIXES) for name in request.headers)


def _parse_hostname(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _parse_api_key(request: Request) -> bytes:
    """Return the Bearer token or the Basic password, or empty bytes."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""

"""Running the app on uvicorn until a signal stops it."""

import signal
import socket
from typing import override

import structlog
import uvicorn

from service import monitoring
from service.app import create_app, open_context
from service.routes.context import ServiceContext
from service.settings import Settings, SetupError
from service.workers import bootstrap

_SHUTDOWN_TIMEOUT_SECONDS = 5
# Longer than clients keep idle connections, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 120

log = structlog.get_logger(__name__)


class _UvicornServer(uvicorn.Server):
    def __init__(self, context: ServiceContext) -> None:
        config = uvicorn.Config(
            create_app(context),
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        self._context = context

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._context.stopping.set()
        await super().shutdown(sockets)


def run_server(settings: Settings) -> None:
    monitoring.configure_logging(settings.log_level)
    bootstrap.set_gil_switch_interval()
    with _open_listener(settings) as listener, open_context(settings) as context:
        server = _UvicornServer(context)
        # uvicorn raises the signal again when it is done, which must not cut the clean-up short.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, server.handle_exit)
        host = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        log.info("listening", url=url, data_dir=str(settings.data_dir))
        server.run([listener])
        is_compiling = context.pool.is_compiling
    log.info("stopped")
    if is_compiling:
        bootstrap.exit_immediately()


def _open_listener(settings: Settings) -> socket.socket:
    """Bind the socket. Do this first, so that a port in use is reported before anything starts."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise SetupError(f"can't listen on {settings.host}:{settings.port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

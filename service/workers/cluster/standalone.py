"""Running a scheduler or workers as a separate command, until a signal stops them."""

import asyncio
import os
import signal
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog

from service import monitoring
from service.settings import Settings, SetupError, create_secret_file
from service.workers import bootstrap
from service.workers.cluster import security
from service.workers.cluster.nodes import ClusterScheduler
from service.workers.cluster.supervisor import WorkerConfig, WorkerSupervisor
from tmdiag.base.limits import detect_usable_memory

_WORKERS_MEMORY_FRACTION = 0.9

log = structlog.get_logger(__name__)


def run_scheduler(settings: Settings, port: int) -> None:
    if settings.cluster_key_file is None:
        raise SetupError(
            "set TMDIAG_CLUSTER_KEY_FILE to the cluster's key; a missing file is created"
        )
    create_secret_file(settings.cluster_key_file, security.generate_cluster_key)
    tls = security.load_security(settings)

    async def serve() -> None:
        async with ClusterScheduler(settings.host, port, tls) as scheduler:
            log.info("listening", url=scheduler.address)
            await scheduler.finished()

    _run_until_signal(serve(), settings.log_level)


def run_workers(settings: Settings, ready_file: Path | None = None) -> None:
    """`ready_file` exists, and is touched continually, while any worker has a scheduler."""
    if ready_file:
        ready_file.touch()  # raises if the path is not writable
        ready_file.unlink()
    if settings.scheduler is None:
        raise SetupError("name the scheduler, as an argument or in TMDIAG_SCHEDULER")
    security.check_cluster_security(settings)
    worker_count = settings.workers or 1
    memory_share = int(_WORKERS_MEMORY_FRACTION * detect_usable_memory() / worker_count)
    tls, memory_limit = security.load_security(settings), settings.max_worker_memory or memory_share
    config = WorkerConfig(settings.scheduler, tls, memory_limit, settings.log_level, ready_file)
    bootstrap.wait_for_fork_server()  # on the supervisor's threads, no signal could interrupt this
    _run_until_signal(WorkerSupervisor(config).run(worker_count), settings.log_level)


def _run_until_signal(main: Coroutine[Any, Any, None], log_level: str) -> None:
    monitoring.configure_logging(log_level)
    # A script's `&` starts a process with SIGINT ignored, and SIGTERM would be lost with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with suppress(KeyboardInterrupt):
        asyncio.run(main)

"""Worker processes, which are replaced when they exit, freeze or exceed their memory limit.

`tmdiag serve` and `tmdiag worker` both use this. Dask's nanny is unsuitable: it detects no frozen
worker, and it closes permanently when its worker loses a connection.
"""

import asyncio
import multiprocessing
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import distributed
import psutil
import structlog
from distributed.comm.addressing import get_address_host, unparse_host_port
from distributed.utils import get_ip

from service import monitoring
from service.workers import bootstrap
from service.workers.cluster.nodes import ClusterWorker

_HEARTBEAT_SECONDS = 0.25
_JOIN_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.1
# Timeouts are counted in polls, so that they exclude any time for which this process was suspended.
_FREEZE_TIMEOUT_POLLS, _HEARTBEAT_TIMEOUT_POLLS, _TTL_RENEWAL_POLLS = 100, 3000, 20
_RENEWAL_TIMEOUT_SECONDS = 2
_RESTART_DELAY_SECONDS = 1.0

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class WorkerConfig:
    scheduler_address: str
    security: distributed.Security
    memory_limit: int
    """Bytes of private memory, above which the worker is restarted."""
    log_level: str
    ready_file: Path | None = None


def _run_worker(config: WorkerConfig, supervisor: Connection) -> None:
    """Run until the scheduler or the supervisor is lost, and then exit the process.

    Each heartbeat is the worker's address, or None until it has joined the scheduler.
    """
    threading.Thread(target=_exit_with_supervisor, args=(config, supervisor), daemon=True).start()
    monitoring.configure_logging(config.log_level)
    bootstrap.set_niceness(10)
    bootstrap.set_gil_switch_interval()
    asyncio.run(_serve(config, supervisor))


async def _serve(config: WorkerConfig, supervisor: Connection) -> None:
    try:
        worker = ClusterWorker(
            config.scheduler_address,
            # Listen only on the interface that reaches the scheduler. The default is all of them.
            host=unparse_host_port(get_ip(get_address_host(config.scheduler_address))),
            nthreads=1,
            security=config.security,
            memory_limit=config.memory_limit,
            death_timeout=_JOIN_TIMEOUT_SECONDS,
        )
        startup = asyncio.ensure_future(worker)
        while not (await asyncio.wait([startup], timeout=_HEARTBEAT_SECONDS))[0]:
            _send_heartbeat(supervisor, None)
        startup.result()
        while worker.status is distributed.Status.running:
            _send_heartbeat(supervisor, worker.address)
            await asyncio.sleep(_HEARTBEAT_SECONDS)
        log.warning("no connection to the scheduler", worker=worker.address)
    except Exception as error:
        log.warning("no connection to the scheduler", reason=repr(error.__cause__ or error))
    finally:
        os._exit(1)  # an orderly shutdown would wait for the running tasks


def _send_heartbeat(supervisor: Connection, address: str | None) -> None:
    with suppress(OSError):  # `_exit_with_supervisor` handles it
        supervisor.send(address)


def _exit_with_supervisor(config: WorkerConfig, supervisor: Connection) -> None:
    """The supervisor sends nothing, so the pipe becomes readable only when it has exited."""
    try:
        supervisor.poll(None)
        if config.ready_file:
            config.ready_file.unlink(missing_ok=True)
    finally:
        os._exit(0)


class WorkerSupervisor:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._joined_addresses: set[str] = set()

    async def run(self, worker_count: int) -> None:
        """Keep `worker_count` workers running. Cancelling this kills them."""
        self._update_ready_file()
        async with asyncio.TaskGroup() as group:
            for _ in range(worker_count):
                group.create_task(self._keep_worker_running())

    async def _keep_worker_running(self) -> NoReturn:
        while True:
            try:
                has_joined = await self._run_process()
            except Exception:
                log.exception("a worker could not be started")
                has_joined = False
            if not has_joined:
                await asyncio.sleep(_RESTART_DELAY_SECONDS)

    async def _run_process(self) -> bool:
        """Run one process until it must be replaced. Return whether it joined the scheduler."""
        context: Any = multiprocessing.get_context(bootstrap.START_METHOD)
        connection, child_end = context.Pipe()
        process = context.Process(target=_run_worker, args=(self._config, child_end), daemon=True)
        with connection:
            with child_end:
                await asyncio.to_thread(process.start)  # the first start waits for the kernels
            monitor = _ProcessMonitor(self._config, connection)
            try:
                usage = psutil.Process(process.pid)
                while not (fault := await monitor.poll(usage)):
                    if monitor.address and monitor.address not in self._joined_addresses:
                        log.info("joined the scheduler", worker=monitor.address)
                        self._joined_addresses.add(monitor.address)
                    self._update_ready_file()
            except EOFError, OSError, psutil.NoSuchProcess:
                fault = "it exited"
            finally:
                process.kill()
                self._joined_addresses.discard(monitor.address or "")
                self._update_ready_file()
        log.warning("restarting a worker", worker=monitor.address, pid=process.pid, reason=fault)
        return monitor.address is not None

    def _update_ready_file(self) -> None:
        """Touch the file while a worker is joined. Its mtime reveals a killed supervisor."""
        if path := self._config.ready_file:
            with suppress(OSError):  # the health check then fails, and the workers continue
                if self._joined_addresses:
                    path.touch()
                else:
                    path.unlink(missing_ok=True)


class _ProcessMonitor:
    """A worker is frozen if it neither sends heartbeats nor uses CPU time.

    One that only sends none is in a library call that holds the GIL, and gets a longer timeout.
    """

    def __init__(self, config: WorkerConfig, connection: Connection) -> None:
        self.address: str | None = None
        self._config, self._connection = config, connection
        self._cpu_seconds = 0.0
        self._polls_since_heartbeat = self._polls_since_activity = 0

    async def poll(self, process: psutil.Process) -> str | None:
        """Wait one interval, and return the worker's fault, if any. Raise EOFError if it exited."""
        await asyncio.sleep(_POLL_SECONDS)
        self._polls_since_heartbeat += 1
        self._polls_since_activity += 1
        while self._connection.poll():
            self.address = self._connection.recv()
            self._polls_since_heartbeat = self._polls_since_activity = 0
        memory, cpu_seconds = bootstrap.measure_usage(process)
        if cpu_seconds > self._cpu_seconds:
            self._cpu_seconds, self._polls_since_activity = cpu_seconds, 0
        if memory > (limit := self._config.memory_limit):
            return f"it uses {memory:,} bytes, and TMDIAG_MAX_WORKER_MEMORY is {limit:,}"
        if self._polls_since_activity >= _FREEZE_TIMEOUT_POLLS:
            return f"it was frozen for {_FREEZE_TIMEOUT_POLLS * _POLL_SECONDS:.0f} s"
        if self._polls_since_heartbeat >= _HEARTBEAT_TIMEOUT_POLLS:
            return f"it sent no heartbeat for {_HEARTBEAT_TIMEOUT_POLLS * _POLL_SECONDS:.0f} s"
        if self.address and (self._polls_since_heartbeat + 1) % _TTL_RENEWAL_POLLS == 0:
            await self._renew_ttl()
        return None

    async def _renew_ttl(self) -> None:
        arguments = self._config.security.get_connection_args("worker")
        # The scheduler may be unreachable, or be Dask's own, which lacks this handler.
        with suppress(Exception):
            async with (
                asyncio.timeout(_RENEWAL_TIMEOUT_SECONDS),
                distributed.rpc(self._config.scheduler_address, connection_args=arguments) as rpc,
            ):
                await rpc.renew_worker_ttl(address=self.address)

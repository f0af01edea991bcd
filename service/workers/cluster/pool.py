"""The connection to a Dask cluster, maintained across restarts of its workers and scheduler."""

import asyncio
import gc
import threading
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, Literal

import structlog
from distributed import Client, Security

from service.monitoring import TASK_RETRIES
from service.settings import Settings
from service.workers import process_pool
from service.workers.cluster import nodes, security
from service.workers.cluster.dispatcher import TaskDispatcher, WorkerHandle
from service.workers.cluster.supervisor import WorkerConfig, WorkerSupervisor
from tmdiag.streams.config import StreamConfig
from tmdiag.streams.schemas import CreateStreamRequest
from tmdiag.streams.stream import Stream

_POLL_SECONDS = 0.2
_CONNECT_TIMEOUT_SECONDS, _RPC_TIMEOUT_SECONDS = 3, 30
_RECONNECT_SECONDS = 0.5
_WARM_UP_RETRY_SECONDS = 10.0
_MIN_WORKER_MEMORY_BYTES = 2**30

log = structlog.get_logger(__name__)


class WorkerPool:
    """One thread's event loop runs the client, the dispatcher and any embedded cluster."""

    def __init__(self, settings: Settings) -> None:
        if settings.scheduler:
            security.check_cluster_security(settings)
        self._settings = settings
        self._loop = asyncio.new_event_loop()
        self.dispatcher = TaskDispatcher(self._loop)
        self._closing, self._kernels_loaded = asyncio.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="pool", daemon=True)
        self._thread.start()
        threading.Thread(target=self._load_kernels, daemon=True).start()

    @property
    def ready_worker_count(self) -> int:
        return len(self.dispatcher.workers)

    @property
    def is_ready(self) -> bool:
        return not self.is_compiling and self.ready_worker_count > 0

    @property
    def is_compiling(self) -> bool:
        """Whether kernels are still being compiled or loaded, which can't be interrupted."""
        return not self._kernels_loaded.is_set()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        if not self.is_compiling:
            self._thread.join()

    def _load_kernels(self) -> None:
        """Load the kernels that the children compiled, as light streams run in this process."""
        process_pool.start_spare_children()
        request = CreateStreamRequest.from_fields({"machine": {"nBits": 2, "nClasses": 2}})
        Stream.open(StreamConfig.from_request(request)).warm_up_kernels()
        gc.freeze()  # a collection that visited all the libraries' objects would stall replies
        self._kernels_loaded.set()

    def _run_loop(self) -> None:
        asyncio.run(self._maintain_connection(), loop_factory=lambda: self._loop)

    async def _maintain_connection(self) -> None:
        while not self._closing.is_set():
            try:
                async with self._open_cluster() as (address, tls), _connect(address, tls) as client:
                    async with asyncio.timeout(_RPC_TIMEOUT_SECONDS):
                        await client.register_plugin(nodes.PlacementPlugin())
                    client.subscribe_topic(nodes.RETRY_TOPIC, lambda _: TASK_RETRIES.inc())
                    log.info("connected to the scheduler", scheduler=address)
                    await self._track_workers(client)
            except Exception as error:
                log.warning("no connection to the scheduler", reason=repr(error))
                await asyncio.sleep(_RECONNECT_SECONDS)

    @asynccontextmanager
    async def _open_cluster(self) -> AsyncIterator[tuple[str, Security]]:
        """Without `TMDIAG_SCHEDULER`, run a cluster on loopback, with a key that only it knows."""
        settings = self._settings
        if settings.scheduler:
            yield settings.scheduler, security.load_security(settings)
            return
        tls = security.create_mutual_tls(security.generate_cluster_key())
        default_limit = max(2 * settings.max_memory, _MIN_WORKER_MEMORY_BYTES)
        memory_limit = settings.max_worker_memory or default_limit
        async with nodes.ClusterScheduler("127.0.0.1", 0, tls) as scheduler:
            config = WorkerConfig(scheduler.address, tls, memory_limit, settings.log_level)
            supervisor = WorkerSupervisor(config)
            supervision = asyncio.create_task(supervisor.run(settings.local_worker_count))
            try:
                yield scheduler.address, tls
            finally:
                supervision.cancel()
                await asyncio.wait([supervision])

    async def _track_workers(self, client: Client) -> None:
        """Keep the dispatcher's workers equal to the scheduler's, until the pool closes."""
        stream: Any = client.scheduler_comm
        stream.interval = 0  # disables batching, which would delay each task by 10 ms
        handles: dict[str, tuple[WorkerHandle, asyncio.Task[None]]] = {}

        def remove_worker(address: str, state: Literal["dead", "disconnected"]) -> None:
            worker, warm_up_task = handles.pop(address)
            warm_up_task.cancel()
            self.dispatcher.remove_worker(worker, state)

        try:
            while not (self._closing.is_set() or stream.closed()):
                core_counts = await asyncio.wait_for(client.nthreads(), _RPC_TIMEOUT_SECONDS)
                if stream.closed() or client.scheduler_comm is not stream:
                    break
                for address in handles.keys() - core_counts.keys():
                    log.warning("a worker went away", worker=address, remaining=len(core_counts))
                    remove_worker(address, "dead")
                for address in core_counts.keys() - handles.keys():
                    worker = WorkerHandle(client, address, core_counts[address])
                    handles[address] = worker, asyncio.create_task(self._warm_up_worker(worker))
                await asyncio.sleep(_POLL_SECONDS)
            if not self._closing.is_set():
                raise ConnectionError("the scheduler went away")
        finally:
            for address in list(handles):
                remove_worker(address, "disconnected")

    async def _warm_up_worker(self, worker: WorkerHandle) -> None:
        """Load the worker's kernels, retrying on failure, and then add it to the dispatcher."""
        while True:
            key = "tmdiag-warm-up", uuid.uuid4().hex
            try:
                await worker.client.submit(
                    nodes.warm_up_worker, version("tmdiag"), key=key, workers=[worker.address]
                )
                break
            except Exception:
                log.exception("a worker can't run tmdiag", worker=worker.address)
                await asyncio.sleep(_WARM_UP_RETRY_SECONDS)
        self.dispatcher.add_worker(worker)
        log.info("a worker is ready", worker=worker.address)


def _connect(address: str, tls: Security) -> Client:
    options = {"timeout": _CONNECT_TIMEOUT_SECONDS, "set_as_default": False, "asynchronous": True}
    return Client(address, security=tls, **options)

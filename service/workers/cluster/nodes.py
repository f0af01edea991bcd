"""The code that runs on Dask's nodes: the scheduler, the worker, task placement and the tasks."""

import os
import time
import uuid
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, cast, override

import dask.config
import dask.utils
import distributed
import structlog
from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState
from tornado.ioloop import PeriodicCallback

from service.workers.cluster import preemption
from service.workers.process_pool import PickledValue
from tmdiag.base.errors import CancelledError
from tmdiag.diagnosis import pipeline

RETRY_TOPIC = "tmdiag-retries"
"""The scheduler logs one event to this topic for each task that it retries."""
# The scheduler keeps statistics for each key prefix, so all tasks share one.
_TASK_PREFIX = "tmdiag-task"
_CONFIG = {
    "distributed.worker.profile.enabled": False,
    # The supervisor enforces the memory limit. Spilling would write users' data to disk.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.low-level-log-length": 100,
    "distributed.admin.tick.interval": "500ms",
    "distributed.diagnostics.computations.max-history": 0,
    "distributed.scheduler.dashboard.status.task-stream-length": 100,
    "distributed.scheduler.dashboard.tasks.task-stream-length": 100,
}
_WORKER_TTL_SECONDS, _TTL_CHECK_SECONDS = 20, 1
_CANCEL_CHECK_SECONDS = 0.4
_CACHE_CLEAR_SECONDS = 5

log = structlog.get_logger(__name__)


class _MinimalNode(distributed.node.ServerNode):
    """A node with bounded memory use: it keeps no history of jobs, and has no HTTP server."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        dask.config.set(_CONFIG)
        # We use no extension, and the one for spans keeps a permanent record of every job.
        super().__init__(*args, extensions={}, **kwargs)  # type: ignore[call-arg, no-untyped-call]
        # Dask would cache the last 100,000 keys, although none of ours recurs.
        callback = PeriodicCallback(dask.utils.key_split.cache_clear, 1000 * _CACHE_CLEAR_SECONDS)
        self.periodic_callbacks["clear-key-cache"] = callback

    @override
    def start_http_server(self, *_: Any, **__: Any) -> None:
        """Stop Dask's HTTP server, which has no authentication and starts without a dashboard."""
        super().start_http_server([], "127.0.0.1:0")  # type: ignore[no-untyped-call]
        self.http_server.stop()


class ClusterScheduler(_MinimalNode, distributed.Scheduler):
    """Retries a task once, and removes a worker whose host or network has stopped answering."""

    def __init__(self, host: str, port: int, security: distributed.Security) -> None:
        super().__init__(
            host=host,
            port=port,
            protocol="tls",
            security=security,
            dashboard=False,
            allowed_failures=1,
            worker_ttl=_WORKER_TTL_SECONDS,
        )
        self.periodic_callbacks["worker-ttl"].callback_time = 1000 * _TTL_CHECK_SECONDS
        self.handlers["renew_worker_ttl"] = self.renew_worker_ttl

    def renew_worker_ttl(self, address: str) -> None:
        """A supervisor calls this while its worker holds the GIL and so sends no heartbeat."""
        if worker := self.workers.get(address):
            worker.last_seen = time.time()


class ClusterWorker(_MinimalNode, distributed.Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cancelled_tasks: set[object] = set()
        callback = PeriodicCallback(self._exit_if_stuck, 1000 * _CANCEL_CHECK_SECONDS)
        self.periodic_callbacks["cancelled"] = callback

    def _exit_if_stuck(self) -> None:
        """Exit if a cancelled task outlasts two checks, as in an uninterruptible library call.

        The supervisor replaces the worker. While another job has a task here, that would cost more
        than the stuck task does.
        """
        running = dict(preemption.running_tasks)
        are_all_cancelled = all(is_cancelled() for is_cancelled in running.values())
        cancelled: set[object] = set(running) if are_all_cancelled else set()
        if self._cancelled_tasks & cancelled and self.status is distributed.Status.running:
            log.info("ending a worker that is stuck in a cancelled task", worker=self.address)
            os._exit(1)
        self._cancelled_tasks = cancelled


def create_task_key(job_id: str) -> tuple[str, str, str]:
    return _TASK_PREFIX, job_id, uuid.uuid4().hex


class PlacementPlugin(distributed.SchedulerPlugin):
    """Minimizes a worker's tasks of the same job per core, then all of its tasks per core.

    Dask's default objective, occupancy, excludes seceded tasks, and all of ours secede. It would
    put two tasks of a job on one core while another is idle. Other clients' tasks keep the default.
    """

    name = "tmdiag-placement"
    idempotent = True

    @override
    async def start(self, scheduler: distributed.Scheduler) -> None:
        self._scheduler, self._default_objective = scheduler, scheduler.worker_objective
        scheduler.worker_objective = self._compute_objective  # type: ignore[method-assign]

    def _compute_objective(self, ts: TaskState, ws: WorkerState) -> tuple[float, ...]:
        if (job_id := _parse_job_id(ts.key)) is None:
            return self._default_objective(ts, ws)
        same_job_count = sum(_parse_job_id(task.key) == job_id for task in ws.processing)
        return same_job_count / ws.nthreads, len(ws.processing) / ws.nthreads

    @override
    def transition(self, key: object, start: str, finish: str, *_: object, **__: object) -> None:
        is_assigned = finish == "processing" and _parse_job_id(key)
        if is_assigned and self._scheduler.tasks[key].suspicious:  # type: ignore[index]
            self._scheduler.log_event(RETRY_TOPIC, 1)


def _parse_job_id(key: object) -> str | None:
    match key:
        case (prefix, str(job_id), _) if prefix == _TASK_PREFIX:
            return job_id
    return None


@dataclass(frozen=True)
class TaskRequest:
    """A call of `function(study, ...)`, for any worker that has a replica of the study."""

    call: PickledValue
    study_keys: dict[str, Key]
    """The key of each replica, by worker address. As a dependency, Dask would copy it between
    workers beyond the job's memory budget."""
    job_id: str
    estimated_seconds: float
    elapsed_seconds: float
    """Both are of the whole job, and give its priority."""


def warm_up_worker(expected_version: str) -> None:
    """Load the kernels. Raise if the tmdiag version differs, since results might differ too."""
    if version("tmdiag") != expected_version:
        raise RuntimeError(f"worker has tmdiag {version('tmdiag')}, expected {expected_version}")
    pipeline.warm_up()


def run_task(request: TaskRequest) -> PickledValue | str | None:
    """Return the call's result, or the worker's address if its replica is no longer usable.

    Return None if Dask has retried the task on a worker whose cores the job already fills.
    """
    distributed.secede()  # so that Dask starts other jobs' tasks beside this one
    worker = distributed.get_worker()
    state = worker.state.tasks[worker.get_current_task()]
    address = worker.contact_address or worker.address
    study = cast(PickledValue | None, worker.data.get(request.study_keys[address]))
    if study is None:
        return address
    function, args, kwargs = request.call.value

    def is_cancelled() -> bool:
        return state.state == "cancelled" or worker.status.name.startswith("clos")

    start_time = time.monotonic() - request.elapsed_seconds
    priority = preemption.JobPriority(request.estimated_seconds, start_time, request.job_id)
    try:
        with preemption.run_preemptibly(priority, worker.state.nthreads, is_cancelled):
            return PickledValue.from_value(function(study.value, *args, **kwargs))
    except preemption.NoFreeCoreError:
        return None
    except CancelledError:  # which Dask would log as a failure
        return address

"""Submitting jobs' tasks to Dask, which places them and retries them when a worker dies.

The dispatcher does what Dask can't. It replicates a job's study to as many workers as the job has
memory for, and keeps one task in flight for each of their cores. It submits a task again when the
scheduler is lost or none of those workers can take it, and isolates tasks that crash workers.
"""

import asyncio
import itertools
import math
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, override

import distributed

from service import monitoring
from service.errors import CrashError
from service.workers import process_pool
from service.workers.cluster.nodes import TaskRequest, create_task_key, run_task
from service.workers.process_pool import ParentChannel, PickledValue
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Progress

# A worker's death counts against all of its tasks. Those with this many crashes run one at a time.
_ISOLATION_CRASH_COUNT = 2
# A task fails after this many crashes with no other job beside it, or after this many of any kind.
_MAX_EXCLUSIVE_CRASHES, _MAX_CRASHES = 4, 10
# After a lost attempt, the pool learns within this time whether a worker died.
_RETRY_DELAY_SECONDS = 1.0

type OnProgress = Callable[[Progress], None]
type Pipeline[R] = Callable[[Study, Executor, OnProgress], R]
type _Replica = distributed.Future[PickledValue]


@dataclass(eq=False)
class WorkerHandle:
    """A worker, as one connection to the scheduler knows it."""

    client: distributed.Client
    address: str
    core_count: int
    state: Literal["connected", "dead", "disconnected"] = "connected"
    """`disconnected` if the connection to the scheduler was lost, and not the worker."""


@dataclass(eq=False)
class JobPayload:
    """A job's study and cost. The fields after `max_workers` belong to the dispatcher's loop."""

    study: PickledValue
    estimated_seconds: float
    max_workers: float = math.inf
    """How many workers the job has memory for."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    start_time: float = field(default_factory=time.monotonic)
    replicas: dict[WorkerHandle, _Replica | None] = field(default_factory=dict)
    """None during the transfer. Dask frees a replica when its future is garbage-collected."""
    transfer_crash_count: int = 0
    unfinished_count: int = 0
    started_count: int = 0
    """Unfinished tasks that have left the queue, among them those that wait for a retry."""
    queue_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Starts the job's tasks in the order of their submission."""
    is_released: bool = False

    @property
    def ready_replicas(self) -> dict[WorkerHandle, _Replica]:
        return {worker: replica for worker, replica in self.replicas.items() if replica}

    @property
    def core_count(self) -> int:
        return sum(worker.core_count for worker in self.ready_replicas)


@dataclass(eq=False)
class _Attempt:
    """One submission of a task, which Dask may place on any of `workers`."""

    job: JobPayload
    workers: list[WorkerHandle]
    is_exclusive: bool = True
    """Whether no other job has had an attempt on those workers meanwhile."""
    has_crashed: bool = False


class TaskDispatcher:
    """`submit` and `release_job` are thread-safe. Call the other methods on `loop`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.workers: list[WorkerHandle] = []
        """The workers that have loaded their kernels."""
        self._loop = loop
        self._jobs: set[JobPayload] = set()
        self._attempts: set[_Attempt] = set()
        self._transfers: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._isolation_lock = asyncio.Lock()

    def submit(self, job: JobPayload, call: PickledValue) -> Future[PickledValue]:
        """Run `call`, a pickled `(function, args, kwargs)`. It can be cancelled while it runs."""
        return asyncio.run_coroutine_threadsafe(self._run_task(job, call), self._loop)

    def release_job(self, job: JobPayload) -> None:
        """Free the replicas of the job's study. Cancel its tasks first."""

        def release() -> None:
            job.is_released = True
            job.replicas.clear()
            self._jobs.discard(job)

        self._loop.call_soon_threadsafe(release)

    def add_worker(self, worker: WorkerHandle) -> None:
        self.workers.append(worker)
        self._notify()

    def remove_worker(self, worker: WorkerHandle, state: Literal["dead", "disconnected"]) -> None:
        worker.state = state
        self.workers = [other for other in self.workers if other is not worker]
        for job in self._jobs:
            job.replicas.pop(worker, None)
        self._notify()

    async def _run_task(self, job: JobPayload, call: PickledValue) -> PickledValue:
        """Queue the task until one of the job's cores is free, and then run it."""
        job.unfinished_count += 1
        try:
            self._replicate_study(job)
            async with job.queue_lock:
                await self._wait_for_replicas(job, lambda: job.started_count < job.core_count)
                job.started_count += 1
            try:
                return await self._run_with_retries(job, call)
            finally:
                job.started_count -= 1
                self._notify()
        finally:
            job.unfinished_count -= 1

    async def _run_with_retries(self, job: JobPayload, call: PickledValue) -> PickledValue:
        """Resubmit lost attempts. Raise CrashError if the task keeps crashing workers."""

        def has_free_core() -> bool:
            return sum(attempt.job is job for attempt in self._attempts) < job.core_count

        crash_count = exclusive_crash_count = 0
        while True:
            is_isolated = crash_count >= _ISOLATION_CRASH_COUNT
            async with self._isolation_lock if is_isolated else nullcontext():
                await self._wait_for_replicas(job, has_free_core)
                with self._track_attempt(job) as attempt:
                    if result := await self._run_attempt(attempt, call):
                        return result
            crash_count += attempt.has_crashed
            exclusive_crash_count += attempt.has_crashed and attempt.is_exclusive
            if exclusive_crash_count >= _MAX_EXCLUSIVE_CRASHES or crash_count >= _MAX_CRASHES:
                raise _create_crash_error(crash_count)
            monitoring.TASK_RETRIES.inc()

    @contextmanager
    def _track_attempt(self, job: JobPayload) -> Iterator[_Attempt]:
        attempt = _Attempt(job, list(job.ready_replicas))
        for other in self._attempts:
            if other.job is not job and not set(other.workers).isdisjoint(attempt.workers):
                other.is_exclusive = attempt.is_exclusive = False
        self._attempts.add(attempt)
        try:
            yield attempt
        finally:
            self._attempts.remove(attempt)
            self._notify()

    async def _run_attempt(self, attempt: _Attempt, call: PickledValue) -> PickledValue | None:
        """Return None if the task must be submitted again. Raise what the call raised."""
        job, workers = attempt.job, attempt.workers
        study_keys = {worker.address: study.key for worker, study in job.ready_replicas.items()}
        elapsed_seconds = time.monotonic() - job.start_time
        request = TaskRequest(call, study_keys, job.id, job.estimated_seconds, elapsed_seconds)
        future = result = None
        try:
            future = workers[0].client.submit(
                run_task, request, key=create_task_key(job.id), workers=list(study_keys)
            )
            result = await self._wait_for_result(future, workers)
        except distributed.KilledWorker:  # the scheduler has used up its own retries
            attempt.has_crashed = True
            return None
        except Exception:
            if future and future.status == "error":
                raise
        finally:
            if future:
                future.release()
        if isinstance(result, PickledValue):
            return result
        for worker in workers:
            if worker.address == result:
                job.replicas.pop(worker, None)
        if all(worker.state == "connected" for worker in workers):
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
        attempt.has_crashed = any(worker.state == "dead" for worker in workers)
        return None

    async def _wait_for_result(
        self, future: distributed.Future[Any], workers: list[WorkerHandle]
    ) -> PickledValue | str | None:
        """Return None once all `workers` are lost: Dask would wait for them indefinitely."""
        result = asyncio.ensure_future(future)
        result.add_done_callback(lambda _: self._notify())
        try:
            while not result.done() and any(worker.state == "connected" for worker in workers):
                await self._changed.wait()
            return result.result() if result.done() else None
        finally:
            if not (result.cancel() or result.cancelled()):
                result.exception()  # or asyncio logs it as never retrieved

    async def _wait_for_replicas(self, job: JobPayload, condition: Callable[[], bool]) -> None:
        while not condition():
            if job.transfer_crash_count >= _MAX_EXCLUSIVE_CRASHES:
                raise _create_crash_error(job.transfer_crash_count)
            self._replicate_study(job)
            await self._changed.wait()

    def _replicate_study(self, job: JobPayload) -> None:
        """Start transfers to the least loaded workers, until each unfinished task has a core."""
        if job.is_released:
            return
        self._jobs.add(job)
        while (
            len(job.replicas) < job.max_workers
            and sum(worker.core_count for worker in job.replicas) < job.unfinished_count
            and (candidates := [worker for worker in self.workers if worker not in job.replicas])
        ):
            worker = min(candidates, key=self._count_jobs)
            job.replicas[worker] = None
            self._transfers.add(transfer := asyncio.create_task(self._transfer_study(job, worker)))
            transfer.add_done_callback(self._transfers.discard)

    def _count_jobs(self, worker: WorkerHandle) -> int:
        return sum(worker in job.replicas for job in self._jobs)

    async def _transfer_study(self, job: JobPayload, worker: WorkerHandle) -> None:
        """Copy the study to `worker`. Never cancel it: a replica without a future would leak."""
        data = {("tmdiag-study", uuid.uuid4().hex): job.study}
        try:
            futures = await worker.client.scatter(data, [worker.address], direct=False, timeout=1)
        except Exception:
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
            job.replicas.pop(worker, None)
            job.transfer_crash_count += worker.state == "dead"
        else:
            job.transfer_crash_count = 0
            if worker in job.replicas:
                (job.replicas[worker],) = futures.values()
        self._notify()

    def _notify(self) -> None:
        """Wake every coroutine that waits for a change."""
        self._changed.set()
        self._changed.clear()


def _create_crash_error(crash_count: int) -> CrashError:
    return CrashError(
        f"at least {crash_count} workers in a row died while they ran one part of this job; "
        "it may need more memory than they have (TMDIAG_MAX_WORKER_MEMORY)"
    )


# Unique within a child process, so that one job's late result is never mistaken for another's.
_task_numbers = itertools.count()


def run_on_cluster[R](
    pipeline: Pipeline[R], job: JobPayload, dispatcher: TaskDispatcher, on_progress: OnProgress
) -> R:
    """Run the module-level function `pipeline` in a child process, and its tasks on the workers.

    This process relays tasks and results as pickled bytes, and never deserializes them.
    """
    tasks: dict[int, Future[PickledValue]] = {}

    def forward_result(number: int, result: Future[PickledValue]) -> None:
        del tasks[number]
        if not result.cancelled():
            with suppress(RuntimeError):  # the pipeline has ended, and `sender` with it
                sender.submit(child.send, (number, result.exception() or result.result()))

    def on_message(message: Any) -> None:
        match message:
            case Progress():
                on_progress(message)
            case (number, PickledValue() as call):
                tasks[number] = task = dispatcher.submit(job, call)
                task.add_done_callback(partial(forward_result, number))
            case (number, None) if cancelled_task := tasks.get(number):
                cancelled_task.cancel()

    # Results arrive on the dispatcher's event loop, which a write to a busy child must not block.
    with ThreadPoolExecutor(1, "task-results") as sender, process_pool.acquire_child() as child:
        try:
            return child.call(partial(_run_pipeline, pipeline, job.study), on_message)
        finally:
            for task in list(tasks.values()):
                task.cancel()
            dispatcher.release_job(job)


def _run_pipeline[R](pipeline: Pipeline[R], study: PickledValue) -> R:
    return pipeline(study.value, _RelayExecutor(study.value), ParentChannel.send)


class _RelayExecutor(Executor):
    """Sends calls to the parent process. A call's first argument must be the study."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._futures: dict[int, Future[Any]] = {}
        ParentChannel.on_message = self._resolve

    @override
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if args[0] is not self._study:
            raise ValueError("the first argument must be the executor's study")
        number = next(_task_numbers)
        self._futures[number] = future = Future[Any]()
        future.add_done_callback(lambda f: f.cancelled() and ParentChannel.send((number, None)))
        ParentChannel.send((number, PickledValue.from_value((fn, args[1:], kwargs))))
        return future

    def _resolve(self, message: tuple[int, PickledValue | BaseException]) -> None:
        number, outcome = message
        if future := self._futures.pop(number, None):
            with suppress(InvalidStateError):  # it was cancelled meanwhile
                if isinstance(outcome, PickledValue):
                    future.set_result(outcome.value)
                else:
                    future.set_exception(outcome)

"""The admission policy: how much work may wait or run at once, and under which resource limits.

A `Quota` rejects work when it is exhausted, and a `Lane` queues it. Work of unknown cost first runs
in a light lane. If it exceeds that lane's limits, it is aborted and rerun in a heavy lane, so light
work never waits for heavy work. Jobs have cost estimates, so `JobScheduler` picks their lane.
"""

import asyncio
import contextvars
import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import anyio
from starlette.requests import ClientDisconnect

from service.errors import BusyError, StoppingError
from service.settings import Settings
from service.workers.process_pool import (
    NO_RESOURCE_LIMITS,
    ResourceLimitError,
    ResourceLimits,
    limit_resources,
)
from tmdiag.base.cancellation import cancel_when, raise_if_cancelled
from tmdiag.base.errors import CancelledError
from tmdiag.base.limits import LimitedQuantity, Limits

WorkCategory = Literal["parsing", "inspection", "rendering", "streaming", "stream_loading"]
AsyncPredicate = Callable[[], Awaitable[bool]]

_LIGHT_SLOTS, _LARGE_RESPONSE_SLOTS, _HEAVY_STREAM_LANES = 4, 2, 2
_LIGHT_INPUT_BYTES, _LIGHT_MEMORY_BYTES, _LIGHT_CPU_SECONDS = 4 * 2**20, 2**27, 2.0
_LIGHT_STREAM_LIMITS = {"bytes": 2**18, "memory": 2**25, "work": 0.1}
_MIN_UPLOAD_QUOTA_BYTES = _MIN_LIGHT_JOB_MEMORY_BYTES = 2**28
_MAX_BACKLOG = 256
_POLL_SECONDS = 0.5


class Quota:
    """A shared amount. A reservation that exceeds `capacity` raises `BusyError(message)`."""

    def __init__(self, capacity: float, message: str) -> None:
        self._capacity, self._message = capacity, message
        self._total, self._lock = 0, threading.Lock()

    @contextmanager
    def reserve(
        self, initial_amount: int = 0, count_other_usage: Callable[[], int] = lambda: 0
    ) -> Iterator[Callable[[int], None]]:
        """Hold a reservation for the block, and yield a function that extends it."""
        reserved_amount = 0

        def extend_reservation(amount: int) -> None:
            nonlocal reserved_amount
            with self._lock:
                if self._total + count_other_usage() + amount > self._capacity:
                    raise BusyError(self._message)
                self._total += amount
                reserved_amount += amount

        extend_reservation(initial_amount)
        try:
            yield extend_reservation
        finally:
            with self._lock:
                self._total -= reserved_amount


class Lane:
    """A FIFO queue of blocking calls, run on `slots` threads. `limits` apply to their children."""

    def __init__(
        self, slots: int, limits: ResourceLimits = NO_RESOURCE_LIMITS, max_backlog: float = math.inf
    ) -> None:
        self._threads, self._limits = ThreadPoolExecutor(slots, "lane"), limits
        self._quota = Quota(slots + max_backlog, f"{max_backlog} requests are already waiting")
        self._is_closed = False

    def submit[R](self, work: Callable[[], R], is_cancelled: Callable[[], bool]) -> Future[R]:
        """Enqueue `work` without waiting for it. It is also cancelled when the lane closes."""

        def run_with_limits() -> R:
            with cancel_when(lambda: self._is_closed or is_cancelled()):
                raise_if_cancelled()
                with limit_resources(self._limits):
                    return work()

        return self._threads.submit(contextvars.copy_context().run, run_with_limits)

    async def run[R](self, work: Callable[[], R], should_cancel: AsyncPredicate | None = None) -> R:
        """Return `work()`, or raise `CancelledError` soon after `should_cancel()` turns true."""
        is_cancelled = False
        with self._quota.reserve(1):
            future = asyncio.wrap_future(self.submit(work, lambda: is_cancelled))
            try:
                while should_cancel and (await asyncio.wait([future], timeout=_POLL_SECONDS))[1]:
                    is_cancelled = is_cancelled or await should_cancel()
                return await future
            finally:
                is_cancelled = True
                future.cancel()

    def close(self, *, wait: bool) -> None:
        self._is_closed = True
        self._threads.shutdown(wait, cancel_futures=True)


class JobLane(NamedTuple):
    """How many jobs may run at once, and the bytes that their estimates may total."""

    slots: int
    memory: float


class LightStreamLimits(Limits):
    """Limits for stream work in the server's own process, which cannot be killed.

    `ResourceLimitError` is raised before any step whose estimate is too high for a light lane.
    """

    def check(self, quantity: LimitedQuantity, value: float, field_name: str) -> None:
        super().check(quantity, value, field_name)
        if value > _LIGHT_STREAM_LIMITS.get(quantity, value):
            raise ResourceLimitError

    def check_json(self, text: bytes) -> None:
        self.check("bytes", len(text), "body")
        super().check_json(text)


class AdmissionPolicy:
    """All quotas and lanes. Each category has its own, so no report waits for an inspection."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.stopping = settings, asyncio.Event()
        self.limits, self.stream_limits = settings.limits, settings.stream_limits
        self.body_quota = _create_upload_quota(self.limits)
        self.batch_quota = _create_upload_quota(self.stream_limits)
        self.response_slots = anyio.Semaphore(_LARGE_RESPONSE_SLOTS)

        memory, max_queued = settings.max_memory, settings.max_queued_jobs
        message = f"the queue is full: {max_queued} jobs (TMDIAG_MAX_QUEUED_JOBS)"
        self.job_quota = Quota(settings.max_running_jobs + max_queued, message)
        self.main_job_lane = JobLane(settings.max_running_jobs, memory)
        self.light_job_lane = JobLane(_LIGHT_SLOTS, max(memory / 8, _MIN_LIGHT_JOB_MEMORY_BYTES))

        def create_lanes(max_backlog: float) -> list[Lane]:
            light_limits = ResourceLimits(min(_LIGHT_MEMORY_BYTES, memory), _LIGHT_CPU_SECONDS)
            heavy_lane = Lane(1, ResourceLimits(memory), max_backlog)
            return [Lane(_LIGHT_SLOTS, light_limits, max_backlog), heavy_lane]

        # In case an estimate is wrong: the memory limit once for the stream, and once for parsing.
        batch_limits = ResourceLimits(2 * self.stream_limits.maximums["memory"])
        self.heavy_stream_lanes = [Lane(1, batch_limits) for _ in range(_HEAVY_STREAM_LANES)]
        # Light batches share one thread, and exports another: more would only contend for the GIL.
        self.export_lane = Lane(1)
        self._lanes: dict[WorkCategory, list[Lane]] = {
            "parsing": create_lanes(_MAX_BACKLOG),
            "inspection": create_lanes(_MAX_BACKLOG),
            "rendering": create_lanes(math.inf),  # after a 429, a client might repost its job
            "streaming": [Lane(1), *self.heavy_stream_lanes],
            "stream_loading": [Lane(2), *self.heavy_stream_lanes],  # it may replay many batches
        }
        """The light lane of each category, followed by its heavy lanes."""

    async def run[R](
        self,
        category: WorkCategory,
        input_bytes: int,
        work: Callable[[], R],
        is_disconnected: AsyncPredicate | None = None,
    ) -> R:
        """Run a request's `work`, and cancel it on shutdown or when the client disconnects.

        It may run twice, so it must do its costly part in a child before it has any side effect.
        """

        async def should_cancel() -> bool:
            return self.stopping.is_set() or bool(is_disconnected and await is_disconnected())

        light_work = work if input_bytes <= _LIGHT_INPUT_BYTES else None
        try:
            return await self.run_light_or_heavy(category, light_work, work, 0, should_cancel)
        except CancelledError:
            if not self.stopping.is_set():
                raise ClientDisconnect from None
            raise StoppingError("the service is stopping, and did not accept the request") from None

    async def run_light_or_heavy[R](
        self,
        category: WorkCategory,
        light_work: Callable[[], R] | None,
        heavy_work: Callable[[], R],
        heavy_lane_index: int,
        should_cancel: AsyncPredicate | None = None,
    ) -> R:
        """Return `light_work()`, or `heavy_work()` if the former is None or exceeds its limits."""
        light_lane, *heavy_lanes = self._lanes[category]
        if light_work:
            with suppress(ResourceLimitError):
                return await light_lane.run(light_work, should_cancel)
        try:
            return await heavy_lanes[heavy_lane_index].run(heavy_work, should_cancel)
        except ResourceLimitError:
            limits = self.stream_limits if _is_stream_work(category) else self.limits
            field_name = "report" if category == "rendering" else "body"
            raise limits.build_error("memory", field_name) from None

    def close(self) -> None:
        """Cancel all work, and wait for that of streams, whose store is closed next.

        Other work may be blocked on a child that compiles the kernels, which takes minutes.
        """
        for category, lanes in self._lanes.items():
            for lane in lanes:
                lane.close(wait=_is_stream_work(category))
        self.export_lane.close(wait=True)


def _is_stream_work(category: WorkCategory) -> bool:
    return category in ("streaming", "stream_loading")


def _create_upload_quota(limits: Limits) -> Quota:
    """Return a quota of buffered bytes that holds four bodies of the maximum size."""
    capacity = max(4 * limits.maximums["bytes"], _MIN_UPLOAD_QUOTA_BYTES)
    return Quota(capacity, "too many large bodies are being received at once")

"""Deciding which jobs run concurrently, from their estimated time and memory."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from service.workers.admission import AdmissionPolicy
from service.workers.cluster.preemption import JobPriority
from tmdiag.diagnosis.cost import JobCost


@dataclass
class _Allocation:
    is_light: bool
    memory: float
    priority: JobPriority


class JobStart(NamedTuple):
    job_id: str
    estimated_seconds: float
    max_workers: float
    """The number of workers that the job has memory for."""


class JobScheduler:
    """Starts jobs in FIFO order, as the slots and memory of the main lane allow.

    A job whose estimate is at most half of every running job's starts early, in the light lane.
    Until it moves to the main lane, a job with at most half of its estimate can preempt it.
    """

    def __init__(self, admission: AdmissionPolicy) -> None:
        self._main_lane, self._light_lane = admission.main_job_lane, admission.light_job_lane
        settings = admission.settings
        self._local_worker_count = None if settings.scheduler else settings.local_worker_count
        self._costs: dict[str, JobCost] = {}
        """Of the waiting and running jobs, in order of arrival."""
        self._running: dict[str, _Allocation] = {}

    def add(self, job_id: str, cost: JobCost) -> None:
        self._costs[job_id] = cost

    def requeue(self, job_id: str) -> None:
        """Release a stopped job's allocation. It keeps its position in the queue."""
        self._running.pop(job_id, None)

    def remove(self, job_id: str) -> None:
        self._costs.pop(job_id, None)
        self.requeue(job_id)

    def admit(self) -> Iterator[JobStart]:
        """Allocate and yield each job that can start now."""
        for job_id, cost in list(self._costs.items()):
            if (allocation := self._running.get(job_id)) and not allocation.is_light:
                continue
            # A job that was accepted under a higher memory limit runs alone.
            memory = allocation.memory if allocation else cost.estimate_memory()
            if self._running.keys() - {job_id} and memory > self._count_free_bytes(is_light=False):
                break
            if allocation:
                allocation.is_light = False
            else:
                yield self._allocate(job_id, is_light=False)
        while light_id := self._find_light_job():
            if self._costs[light_id].estimate_memory() > self._count_free_bytes(is_light=True):
                break
            yield self._allocate(light_id, is_light=True)

    def find_job_to_preempt(self) -> str | None:
        """After `admit`, return the light lane's longest job if it blocks a much shorter one."""
        # Only estimates count, or two jobs that overrun theirs would preempt each other forever.
        light_ids = [job_id for job_id, allocation in self._running.items() if allocation.is_light]
        longest_id = max(light_ids, key=self._get_seconds, default=None)
        if longest_id and (waiting_id := self._find_light_job()):
            is_much_shorter = 2 * self._get_seconds(waiting_id) <= self._get_seconds(longest_id)
            return longest_id if is_much_shorter else None
        return None

    def _get_seconds(self, job_id: str) -> float:
        return self._costs[job_id].seconds

    def _find_light_job(self) -> str | None:
        """Return the shortest waiting job that qualifies for the light lane."""
        durations = (allocation.priority.effective_seconds for allocation in self._running.values())
        max_seconds = min(durations, default=0) / 2
        job_ids = (
            job_id
            for job_id, cost in self._costs.items()
            if job_id not in self._running
            and cost.seconds <= max_seconds
            and cost.estimate_memory() <= self._light_lane.memory
        )
        return min(job_ids, key=self._get_seconds, default=None)

    def _count_free_bytes(self, is_light: bool) -> float:
        """Return a lane's unallocated memory, or 0 if it has no free slot."""
        lane = self._light_lane if is_light else self._main_lane
        sizes = [job.memory for job in self._running.values() if job.is_light == is_light]
        return lane.memory - sum(sizes) if len(sizes) < lane.slots else 0

    def _allocate(self, job_id: str, is_light: bool) -> JobStart:
        """Reserve memory for as many local workers as fit, or for one of a remote cluster."""
        cost, free_bytes = self._costs[job_id], self._count_free_bytes(is_light)
        counts = range(1, 1 + (self._local_worker_count or 1))
        worker_count = max((n for n in counts if cost.estimate_memory(n) <= free_bytes), default=1)
        priority = JobPriority(cost.seconds, time.monotonic())
        self._running[job_id] = _Allocation(is_light, cost.estimate_memory(worker_count), priority)
        max_workers = worker_count if self._local_worker_count else math.inf
        return JobStart(job_id, cost.seconds, max_workers)

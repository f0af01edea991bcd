"""Cooperative preemption: at its checkpoints, a task pauses for the tasks of cheaper jobs.

Pausing does not change a task's result.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tmdiag.base.cancellation import cancel_when

# A preempted task still runs for a tenth of the time, which prevents starvation.
_TIME_SLICE_SECONDS, _PAUSE_SECONDS = 0.03, 0.3


class NoFreeCoreError(Exception):
    """The job has a task on each core, which is all that its memory estimate allows."""


@dataclass(eq=False)
class JobPriority:
    """A job's scheduling priority. The lower `effective_seconds` runs first."""

    estimated_seconds: float
    start_time: float
    job_id: str = ""

    @property
    def effective_seconds(self) -> float:
        """The larger of the estimated and the elapsed seconds."""
        return max(self.estimated_seconds, time.monotonic() - self.start_time)


running_tasks: dict[JobPriority, Callable[[], bool]] = {}
"""This process's tasks, each with a function that says whether it was cancelled."""
_task_ended = threading.Condition()


@contextmanager
def run_preemptibly(
    priority: JobPriority, core_count: int, is_cancelled: Callable[[], bool]
) -> Iterator[None]:
    """Run a task that pauses at checkpoints while cheaper jobs' tasks fill `core_count` cores."""
    slice_end = 0.0

    def can_run() -> bool:
        seconds = priority.effective_seconds
        others = (other for other in running_tasks if other.job_id != priority.job_id)
        return sum(other.effective_seconds < seconds for other in others) < core_count

    def on_checkpoint() -> bool:
        nonlocal slice_end
        if len(running_tasks) > core_count and time.monotonic() > slice_end and not is_cancelled():
            with _task_ended:
                _task_ended.wait_for(can_run, _PAUSE_SECONDS)
            slice_end = time.monotonic() + _TIME_SLICE_SECONDS
        return is_cancelled()

    with _task_ended:
        siblings = (other for other in running_tasks if other.job_id == priority.job_id)
        if sum(not running_tasks[other]() for other in siblings) >= core_count:
            raise NoFreeCoreError
        running_tasks[priority] = is_cancelled
    try:
        with cancel_when(on_checkpoint):
            yield
    finally:
        with _task_ended:
            del running_tasks[priority]
            _task_ended.notify_all()

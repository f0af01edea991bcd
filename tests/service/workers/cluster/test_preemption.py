"""Cooperative preemption between the tasks of one worker."""

import threading
import time

import pytest

from service.workers.cluster import preemption
from service.workers.cluster.preemption import JobPriority, NoFreeCoreError, run_preemptibly
from tmdiag.base.cancellation import raise_if_cancelled


def test_a_long_task_pauses_at_its_checkpoint_until_a_short_one_has_ended(monkeypatch):
    monkeypatch.setattr(preemption, "_PAUSE_SECONDS", 60)
    steps = []

    def run_long_task():
        with run_preemptibly(JobPriority(1000, time.monotonic(), "long"), 1, bool):
            raise_if_cancelled()
            steps.append("long")

    with run_preemptibly(JobPriority(100, time.monotonic(), "short"), 1, bool):
        thread = threading.Thread(target=run_long_task)
        thread.start()
        thread.join(0.1)
        raise_if_cancelled()
        steps.append("short")
    thread.join()
    assert steps == ["short", "long"]


def test_a_task_is_refused_only_while_uncancelled_tasks_of_its_job_fill_the_cores():
    def start_task(job_id, is_cancelled=bool):
        return run_preemptibly(JobPriority(1, time.monotonic(), job_id), 1, is_cancelled)

    with start_task("job", lambda: True), start_task("job"), start_task("another job"):
        with pytest.raises(NoFreeCoreError):
            start_task("job").__enter__()
        assert len(preemption.running_tasks) == 3

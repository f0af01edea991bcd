"""Which jobs the scheduler starts, on how many workers, and which it preempts."""

import math

from service.jobs.scheduler import JobScheduler
from service.settings import Settings
from service.workers.admission import AdmissionPolicy
from tmdiag.diagnosis.cost import JobCost

GIB = 2**30


def create_scheduler(**settings):
    defaults = {"max_memory": "8GiB", "workers": 4}
    return JobScheduler(AdmissionPolicy(Settings(**defaults | settings)))


def admit_jobs(scheduler, **jobs):
    """Add jobs as (seconds, GiB per worker), and return the worker count of each that starts."""
    for job_id, (seconds, memory) in jobs.items():
        scheduler.add(job_id, JobCost(seconds, 0, int(memory * GIB)))
    return {start.job_id: start.max_workers for start in scheduler.admit()}


def test_jobs_start_in_order_on_as_many_workers_as_memory_allows():
    scheduler = create_scheduler()
    started = admit_jobs(scheduler, a=(100, 3), b=(100, 2), c=(100, 5), d=(100, 0.1))
    assert started == {"a": 2, "b": 1}
    scheduler.remove("b")
    assert admit_jobs(scheduler) == {}
    scheduler.remove("a")
    assert admit_jobs(scheduler) == {"c": 1, "d": 4}


def test_only_a_job_with_low_time_and_memory_starts_early():
    scheduler = create_scheduler(max_running_jobs=1)
    assert admit_jobs(scheduler, long=(100, 2), equal=(90, 0.1), large=(1, 2)) == {"long": 4}
    assert admit_jobs(scheduler, medium=(20, 0.1)) == {"medium": 4}
    assert admit_jobs(scheduler, second=(20, 0.1), light=(1, 0.1)) == {"light": 4}


def test_light_job_preempts_an_early_job_which_keeps_its_queue_position():
    scheduler = create_scheduler(max_running_jobs=1)
    assert admit_jobs(scheduler, long=(1000, 1)) == {"long": 4}
    assert admit_jobs(scheduler, medium=(100, 0.9), later=(600, 1)) == {"medium": 1}
    assert admit_jobs(scheduler, similar=(60, 0.2)) == {}
    assert scheduler.find_job_to_preempt() is None
    assert admit_jobs(scheduler, light=(1, 0.2)) == {}
    assert scheduler.find_job_to_preempt() == "medium"
    scheduler.requeue("medium")
    assert admit_jobs(scheduler) == {"light": 4}
    assert scheduler.find_job_to_preempt() is None
    for job_id in ("light", "similar", "long"):
        scheduler.remove(job_id)
    assert admit_jobs(scheduler) == {"medium": 4}


def test_job_promoted_to_the_main_lane_is_not_preempted():
    scheduler = create_scheduler(max_running_jobs=1)
    assert admit_jobs(scheduler, long=(1000, 1), medium=(100, 0.9)) == {"long": 4, "medium": 1}
    scheduler.remove("long")
    assert admit_jobs(scheduler, light=(1, 0.2)) == {"light": 4}
    assert scheduler.find_job_to_preempt() is None


def test_job_over_a_lowered_memory_limit_runs_alone():
    assert admit_jobs(create_scheduler(), huge=(100, 20), next=(100, 1)) == {"huge": 1}


def test_remote_cluster_has_no_worker_limit():
    scheduler = create_scheduler(scheduler="tls://scheduler:8786")
    assert admit_jobs(scheduler, a=(100, 5), b=(100, 5)) == {"a": math.inf}

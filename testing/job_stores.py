"""Filling a job store without computing anything."""

from datetime import UTC, datetime

from service.jobs.schemas import JobResult, JobSummary
from service.requests.bodies import RequestBody
from tmdiag.data.request import JobMetadata


def store_job(store, report, **metadata):
    """Store a job that finished with `report`, or a queued one if it is None. Return its id."""
    job = JobSummary.create_queued("diagnose", JobMetadata(**metadata))
    store.add(job, RequestBody(b"{}", ""), None)
    if report:
        result, timestamps = JobResult.from_report(report), {"finished_at": datetime.now(UTC)}
        store.finish(job.model_copy(update=result.summary | timestamps), result)
    return job.id

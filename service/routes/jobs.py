"""The routes that list, follow, cancel and delete jobs."""

import math
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from service.errors import ConflictError
from service.jobs.schemas import Job, JobList, JobStatus, JobSummary
from service.problems import describe_statuses
from service.routes import responses
from service.routes.context import Service
from service.routes.negotiation import JOB_RESPONSES, REPORT_RESPONSES, GetResponseOptions
from service.routes.responses import PreferredTimeout, serialize_job, wait_for_job
from tmdiag.models.schemas import ModelFile
from tmdiag.reports.schemas import Report

router = APIRouter(tags=["jobs"])

PageCursor = Annotated[int | None, Query(ge=1, le=10**15, description="A page's `next`.")]
PageSize = Annotated[int, Query(ge=1, le=1000, description="The maximum number of results.")]
JobId = Annotated[str, Path(alias="id", description="The job's id.")]
_EVENT_INTERVAL_SECONDS = 0.2
_ERRORS = describe_statuses(404, 409, 413, 503)


def _find_job(service: Service, job_id: JobId) -> JobSummary:
    return service.find_job(job_id)


StoredJob = Annotated[JobSummary, Depends(_find_job)]


@router.get("/v1/jobs")
def list_jobs(
    service: Service,
    status: Annotated[JobStatus | None, Query(description="Only jobs with this status.")] = None,
    before: PageCursor = None,
    limit: PageSize = 100,
) -> JobList:
    """List the jobs, newest first and without their reports."""
    return service.jobs.list_jobs(status, before, limit)


@router.get("/v1/jobs/{id}", response_model=Job, responses=JOB_RESPONSES | _ERRORS)
async def get_job(
    service: Service, job: StoredJob, options: GetResponseOptions, timeout: PreferredTimeout
) -> Response:
    """Return the job's current state. With a gate or a format other than JSON, wait for its end."""
    job = await wait_for_job(service, job, math.inf if options.needs_report else timeout or 0)
    if options.needs_report and job.status != "done":
        return responses.build_error_response(job)
    return await responses.render_jobs(service, [job], options.render_job)


@router.get("/v1/jobs/{id}/report", response_model=Report, responses=REPORT_RESPONSES | _ERRORS)
async def get_report(service: Service, job: StoredJob, options: GetResponseOptions) -> Response:
    """Wait for the job, and return only its report."""
    return await responses.respond_with_report(service, await wait_for_job(service, job), options)


@router.get("/v1/jobs/{id}/model", response_model=ModelFile, responses=_ERRORS)
async def get_model(service: Service, job: StoredJob) -> Response:
    """Wait for a job of the kind `tune`, and return the file that `tmdiag.load_model` reads."""
    if job.kind != "tune":
        raise ConflictError(f"job {job.id} makes no model; POST {job.url}/rerun?route=tune for one")
    return await responses.respond_with_model(service, await wait_for_job(service, job))


@router.get(
    "/v1/jobs/{id}/events", response_class=EventSourceResponse, responses=describe_statuses(404)
)
async def follow_job(service: Service, job: StoredJob) -> AsyncIterator[ServerSentEvent]:
    """Send an event for each change of the job. Its name is the status, and its data the job."""
    last_sent = None
    while not service.stopping.is_set():
        if job != last_sent:
            yield ServerSentEvent(event=job.status, raw_data=await serialize_job(service, job))
        if job.is_finished:
            return
        last_sent, job = job, await wait_for_job(service, job, _EVENT_INTERVAL_SECONDS)


@router.post(
    "/v1/jobs/{id}/cancel", response_model=Job, responses=describe_statuses(404, 413, 503, 507)
)
async def cancel_job(service: Service, job: StoredJob) -> Response:
    """Stop the job and keep its record. A finished job is unchanged."""
    job = await run_in_threadpool(service.jobs.cancel, job.id)
    return Response(await serialize_job(service, job), media_type="application/json")


@router.delete("/v1/jobs/{id}", status_code=204, responses=describe_statuses(404, 507))
def delete_job(service: Service, job: StoredJob) -> None:
    """Stop the job, and delete it with its body and its report."""
    service.jobs.delete(job.id)

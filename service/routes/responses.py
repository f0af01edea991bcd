"""Submitting jobs for routes, waiting for them, and responding with their results."""

import asyncio
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool

from service import problems
from service.errors import ConflictError, StoppingError
from service.jobs.schemas import NO_ORIGIN, Job, JobOrigin, JobSummary, SerializedJob
from service.middleware.backpressure import acquire_response_slot
from service.requests.bodies import RequestBody, receive_body
from service.requests.studies import JobKind
from service.routes import negotiation
from service.routes.context import Service, ServiceContext
from service.routes.negotiation import ResponseOptions
from service.workers.process_pool import run_in_child

_MAX_INLINE_BYTES = 2**18  # a few milliseconds of work, which need not wait for a child to start
_WAIT_PREFERENCE = re.compile(r'\bwait\s*=\s*"?(\d{1,9})\b', re.IGNORECASE)

IdempotencyKey = Annotated[
    str, Header(max_length=255, description="A retry with the same key gets the same resource.")
]
_PreferHeader = Annotated[
    list[str] | None, Header(description="`respond-async` not to wait, or `wait=N` for N seconds.")
]


async def _parse_preferred_timeout(prefer: _PreferHeader = None) -> float | None:
    """Return the seconds that the `Prefer` headers ask to wait, or None if they do not say."""
    preferences = ",".join(prefer or ())
    if match := _WAIT_PREFERENCE.search(preferences):
        return int(match[1])
    return 0 if "respond-async" in preferences.lower() else None


PreferredTimeout = Annotated[float | None, Depends(_parse_preferred_timeout)]


@dataclass(frozen=True)
class JobSubmitter:
    """Submits the job of one POST request, and builds its response.

    Call `submit` in a function that returns before `respond`, so the body is freed while it waits.
    """

    request: Request
    service: ServiceContext
    options: ResponseOptions
    timeout: float | None
    idempotency_key: str

    def receive_body(self, *route_parameters: str) -> AbstractAsyncContextManager[RequestBody]:
        """Receive the body, with its query except for response options and `route_parameters`."""
        query = negotiation.list_other_parameters(self.request, *route_parameters)
        admission = self.service.admission
        return receive_body(self.request, admission.limits, admission.body_quota, query)

    async def submit_upload(self, kind: JobKind) -> JobSummary:
        """Submit the request's own body as a job."""
        async with self.receive_body() as body:
            return await self.submit(kind, len(body.content), lambda: body)

    async def submit(
        self,
        kind: JobKind,
        body_bytes: int,
        build_body: Callable[[], RequestBody],
        origin: JobOrigin = NO_ORIGIN,
    ) -> JobSummary:
        """Submit a job. `build_body` runs after admission, so a waiting request holds no body."""
        jobs, key, validate = self.service.jobs, self.idempotency_key, self.options.validate_study
        return await self.service.admission.run(
            "parsing", body_bytes, lambda: jobs.submit(kind, build_body(), key, validate, origin)
        )

    async def respond(self, job: JobSummary) -> Response:
        """Respond with the job's result, or with 202 if the client's timeout expires first."""
        service, options = self.service, self.options
        headers = {"Location": options.build_location(job)}
        # `curl --fail` treats 202 as a success, so a gate overrides `Prefer`.
        if timeout := math.inf if options.gate or self.timeout is None else self.timeout:
            job = await wait_for_job(service, job, timeout)
            if job.is_finished or timeout == math.inf:
                if job.kind == "tune" and not options.needs_report:
                    return await respond_with_model(service, job)
                return await respond_with_report(service, job, options)
        else:
            headers["Preference-Applied"] = "respond-async"
        return Response(await serialize_job(service, job), 202, headers, "application/json")


async def _create_submitter(
    request: Request,
    service: Service,
    options: negotiation.PostResponseOptions,
    timeout: PreferredTimeout,
    idempotency_key: IdempotencyKey = "",
) -> JobSubmitter:
    return JobSubmitter(request, service, options, timeout, idempotency_key)


Submitter = Annotated[JobSubmitter, Depends(_create_submitter)]


async def wait_for_job(
    service: ServiceContext, job: JobSummary, timeout: float = math.inf
) -> JobSummary:
    """Return the job's state once it finishes, `timeout` seconds pass or the service stops."""
    run = service.jobs.get_run(job.id)
    if run is None:
        return job if job.is_finished else await run_in_threadpool(service.jobs.get, job.id)
    loop = asyncio.get_running_loop()
    wakeup = asyncio.ensure_future(service.stopping.wait())
    try:
        with run.on_finish(lambda: loop.call_soon_threadsafe(wakeup.cancel)):
            await asyncio.wait([wakeup], timeout=None if timeout == math.inf else timeout)
    finally:
        wakeup.cancel()
    return run.job


async def process_reports[R](
    service: ServiceContext,
    jobs: Sequence[JobSummary],
    process: Callable[[list[SerializedJob]], R],
    *,
    posted_bytes: int = 0,
    is_response: bool = True,
) -> R:
    """Call the picklable `process` on the serialized `jobs`, in a child unless they are small.

    `posted_bytes` is the size of any posted reports that `process` holds.
    """

    def load_jobs() -> list[SerializedJob]:
        return [service.jobs.load_serialized(job) for job in jobs]

    total_bytes = posted_bytes + await run_in_threadpool(service.jobs.count_report_bytes, jobs)
    if total_bytes <= _MAX_INLINE_BYTES and not posted_bytes:
        return await run_in_threadpool(lambda: process(load_jobs()))
    if is_response:
        await acquire_response_slot(total_bytes)
    # The reports are loaded after admission, so that a waiting request holds none.
    return await service.admission.run(
        "rendering", total_bytes, lambda: run_in_child(process, load_jobs())
    )


async def render_jobs[R](
    service: ServiceContext, jobs: Sequence[JobSummary], render: Callable[..., R]
) -> R:
    """Call the picklable `render` with each of `jobs` as a `Job` argument that has its report."""
    return await process_reports(service, jobs, partial(_deserialize_and_render, render))


def _deserialize_and_render[R](render: Callable[..., R], jobs: list[SerializedJob]) -> R:
    return render(*(job.deserialize() for job in jobs))


async def serialize_job(service: ServiceContext, job: JobSummary) -> str:
    return await render_jobs(service, [job], Job.model_dump_json)


async def respond_with_report(
    service: ServiceContext, job: JobSummary, options: ResponseOptions
) -> Response:
    if job.status != "done":
        return build_error_response(job)
    return await render_jobs(service, [job], options.render_job_report)


async def respond_with_model(service: ServiceContext, job: JobSummary) -> Response:
    if job.status != "done":
        return build_error_response(job)
    content = await run_in_threadpool(service.jobs.load_model, job.id)
    return Response(content, headers={"Location": job.url}, media_type="application/json")


def build_error_response(job: JobSummary) -> Response:
    """Return the problem for a job that failed, was cancelled or was interrupted by a shutdown."""
    problem = job.error or problems.describe_error(
        ConflictError(f"job {job.id} was cancelled")
        if job.status == "cancelled"
        else StoppingError(f"the service is stopping; {job.url} will finish after its next start")
    )
    return problems.build_problem_response(problem, {"Location": job.url})

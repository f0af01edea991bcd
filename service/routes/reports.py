"""The routes that create a report or a model, rerun a stored job, or compare two reports."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import SkipValidation

from service.errors import ConflictError
from service.jobs.schemas import Job, JobOrigin, JobSummary, SerializedJob
from service.problems import describe_statuses
from service.requests import bodies
from service.requests.bodies import FORM_MEDIA_TYPE, FormPart, RequestBody
from service.requests.studies import JobKind, parse_study, run_inspection
from service.routes import examples, negotiation, openapi, responses
from service.routes.context import Service
from service.routes.jobs import StoredJob
from service.routes.negotiation import ComparisonFailOn, FormatName, ResponseOptions, Tolerance
from service.routes.responses import JobSubmitter, Submitter, process_reports
from service.workers.process_pool import PickledValue, run_in_child
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import Limits
from tmdiag.base.schema import JsonModel
from tmdiag.gate import COMPARISON_TERMS
from tmdiag.io.text import parse_json
from tmdiag.models.schemas import ModelFile
from tmdiag.reports.comparison import DEFAULT_TOLERANCE, Comparison, compare
from tmdiag.reports.schemas import Report
from tmdiag.saved import parse_report, read_report

router = APIRouter(tags=["reports"])
rerun_router = APIRouter(tags=["jobs"])

_SIDES = ("before", "after")
_JobIdOrReport = str | PickledValue
FixName = Literal["fix", "weightedFix", "bestFix"]
SUBMISSION_RESPONSES: dict[int | str, dict[str, Any]] = {
    **negotiation.REPORT_RESPONSES,
    202: {"model": Job, "description": "The job is stored. `Location` is its URL."},
    **describe_statuses(408, 409, 413, 415, 429, 503, 507),
}


def _describe_route(kind: JobKind, model: object = Report) -> dict[str, Any]:
    """Return the OpenAPI arguments of the route that submits a job of this `kind`."""
    body = openapi.describe_request_body(kind)
    return {"response_model": model, "responses": SUBMISSION_RESPONSES, "openapi_extra": body}


@router.post("/v1/diagnose", **_describe_route("diagnose"))
async def diagnose(submitter: Submitter) -> Response:
    """Measure everything, with retraining, and report whether the model or the data is at fault."""
    return await submitter.respond(await submitter.submit_upload("diagnose"))


@router.post("/v1/inspect", **_describe_route("inspect"))
async def inspect(submitter: Submitter) -> Response:
    """Measure an exported machine without retraining. Samples are optional.

    It is stored as a job only with a `Prefer` or `Idempotency-Key` header, or `?project=`.
    """
    request = submitter.request
    has_project = bool(request.query_params.get("project"))
    if has_project or submitter.idempotency_key or submitter.timeout is not None:
        return await submitter.respond(await submitter.submit_upload("inspect"))
    work = partial(_inspect_and_render, submitter.options)
    query = negotiation.list_other_parameters(request)
    return await submitter.service.process_body(request, "inspection", work, query)


def _inspect_and_render(options: ResponseOptions, body: RequestBody, limits: Limits) -> Response:
    study, _, _ = parse_study(body, "inspect", limits, options.validate_study)
    return options.render_report(run_inspection(study))


@router.post("/v1/tune", **_describe_route("tune", ModelFile | Report))
async def tune(submitter: Submitter) -> Response:
    """Search for the best machine, and return it as a model that takes raw rows.

    With a gate or a format other than JSON, the response is the search's report instead.
    """
    return await submitter.respond(await submitter.submit_upload("tune"))


@rerun_router.post(
    "/v1/jobs/{id}/rerun",
    response_model=Report | ModelFile,
    responses=SUBMISSION_RESPONSES | describe_statuses(404),
    openapi_extra={"parameters": openapi.SETTING_PARAMETERS},
)
async def rerun_job(
    job: StoredJob,
    submitter: Submitter,
    fix: Annotated[FixName | None, Query(description="Apply this fix of its report.")] = None,
    route: Annotated[JobKind, Query(description="The kind of the new job.")] = "diagnose",
) -> Response:
    """Create a job from the same files. Parameters replace the job's, and empty ones unset them.

    A form may replace files too. The new job has no project unless the request sets one.
    """
    return await submitter.respond(await _submit_rerun(submitter, job, fix, route))


async def _submit_rerun(
    submitter: JobSubmitter, job: JobSummary, fix_name: FixName | None, kind: JobKind
) -> JobSummary:
    service, fix = submitter.service, None
    if fix_name:
        extract_fix = partial(_extract_fix, fix_name)
        fix = await process_reports(service, [job], extract_fix, is_response=False)
    async with submitter.receive_body("fix", "route") as changes:

        def build_body() -> RequestBody:
            stored_body = service.store.load_body(job.id)
            return run_in_child(bodies.build_rerun_body, stored_body, changes, fix, job.name)

        stored_bytes = await run_in_threadpool(service.store.count_body_bytes, job.id)
        origin = JobOrigin(stream=job.stream, parent=job.id)
        return await submitter.submit(kind, stored_bytes + len(changes.content), build_body, origin)


def _extract_fix(name: FixName, jobs: list[SerializedJob]) -> dict[str, Any]:
    """Return the fix `name` from the only job's report, as JSON fields."""
    job = jobs[0].deserialize()
    diagnosis = job.report.diagnosis if job.report else None
    fix: dict[str, Any] | None = diagnosis.model_dump(mode="json")[name] if diagnosis else None
    if diagnosis is None or fix is None:
        raise ConflictError(f"job {job.id} has no {name}")
    # The rerun has no predictions, without which it might infer another regime.
    return fix | {"options": {"regime": diagnosis.regime} | fix["options"]}


class ReportPair(JsonModel):
    """Two reports to compare."""

    before: SkipValidation[str | dict[str, Any]]
    """The old one: a report, a finished job, or a job's id."""
    after: SkipValidation[str | dict[str, Any]]
    """The new one, in any of the same forms."""


_FORM_FILES = {side: {"type": "string", "format": "binary"} for side in _SIDES}
_COMPARISON_BODY = openapi.describe_json_body(ReportPair, examples.EXAMPLE_REPORT_PAIR)
_COMPARISON_BODY["requestBody"]["content"][FORM_MEDIA_TYPE.decode()] = {
    "schema": {"type": "object", "required": list(_SIDES), "properties": _FORM_FILES}
}


async def _parse_comparison_options(
    request: Request, fail_on: ComparisonFailOn = None, format: FormatName = None
) -> ResponseOptions:
    negotiation.reject_other_parameters(request, "tolerance")
    return negotiation.parse_response_options(request, COMPARISON_TERMS)


@router.post(
    "/v1/compare",
    response_model=Comparison,
    responses=negotiation.describe_responses("Comparison", "The comparison.")
    | describe_statuses(404, 409, 413, 415, 429, 503),
    openapi_extra=_COMPARISON_BODY,
)
async def compare_reports(
    request: Request,
    service: Service,
    options: Annotated[ResponseOptions, Depends(_parse_comparison_options)],
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> Response:
    """List significant improvements and regressions. This waits for a job that still runs."""
    sides = await service.process_body(request, "parsing", _parse_sides)
    jobs = []
    for job_id in (side for side in sides if isinstance(side, str)):
        job = await run_in_threadpool(service.find_job, job_id)
        job = await responses.wait_for_job(service, job)
        if job.status != "done":
            return responses.build_error_response(job)
        jobs.append(job)
    posted_bytes = sum(len(side.data) for side in sides if isinstance(side, PickledValue))
    render = partial(_render_comparison, sides, tolerance, options)
    return await process_reports(service, jobs, render, posted_bytes=posted_bytes)


def _render_comparison(
    sides: list[_JobIdOrReport],
    tolerance: float,
    options: ResponseOptions,
    jobs: list[SerializedJob],
) -> Response:
    """Compare the two `sides`. `jobs` holds, in order, those that are given as job ids."""
    stored_reports: Any = (job.deserialize().report for job in jobs)
    before, after = (next(stored_reports) if isinstance(s, str) else s.value for s in sides)
    return options.render_report(compare(before, after, tolerance))


def _parse_sides(body: RequestBody, limits: Limits) -> list[_JobIdOrReport]:
    """Return `before` and `after` from a JSON body or a form."""
    if (parts := bodies.parse_form(body)) is None:
        with locate_errors():
            values = dict(ReportPair.model_validate(parse_json(body.content, limits)))
    elif sorted(part.name for part in parts) == sorted(_SIDES):
        values = {part.name: part for part in parts}
    else:
        raise InputError("", "the form must have the parts `before` and `after`, and no other")
    return [_parse_side(name, values[name], limits) for name in _SIDES]


def _parse_side(name: str, value: Any, limits: Limits) -> _JobIdOrReport:
    """Return the job id or the pickled report that a JSON value or a form part holds."""
    with locate_errors(name):
        if not isinstance(value, FormPart):
            return value if isinstance(value, str) else PickledValue.from_value(parse_report(value))
        if value.content.isalnum() and not value.is_file:
            return value.content.decode()
        return PickledValue.from_value(read_report(value.content, limits))

"""The routes under /v1/projects."""

import time
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from service import problems
from service.jobs.schemas import SerializedJob
from service.projects.baselines import Baselines, RevisionOutcome, RevisionPair
from service.projects.history import Project, ProjectHistory, ProjectList
from service.routes import negotiation, responses
from service.routes.context import Service, ServiceContext
from service.routes.jobs import PageCursor
from service.routes.negotiation import ComparisonFailOn, FormatName, ResponseOptions, Tolerance
from service.routes.responses import PreferredTimeout, process_reports
from service.workers.process_pool import run_in_child
from tmdiag.base.errors import InputError
from tmdiag.gate import COMPARISON_TERMS
from tmdiag.reports.comparison import DEFAULT_TOLERANCE
from tmdiag.reports.revisions import RevisionComparison

router = APIRouter(tags=["projects"])

ProjectName = Annotated[str, Path(description="The project's name.")]
RevisionName = Annotated[str, Path(description="The revision's name.")]
_ACCEPT_PATH = "/v1/projects/{project}/revisions/{revision:path}/accept"
_DEFAULT_LIMIT, _SINGLE_CASE_LIMIT = 10, 200


def _create_baselines(service: ServiceContext) -> Baselines:
    return Baselines(service.store, service.jobs, run_in_child)


def _load_project(
    service: Service,
    project: ProjectName,
    case: Annotated[str | None, Query(description="Only this case.")] = None,
    before: PageCursor = None,
    limit: Annotated[
        int | None, Query(ge=1, le=1000, description="Revisions per page: 10, or 200 with `case`.")
    ] = None,
) -> Project:
    limit = limit or (_SINGLE_CASE_LIMIT if case else _DEFAULT_LIMIT)
    return ProjectHistory(service.store).load_project(project, limit, before, case or None)


StoredProject = Annotated[Project, Depends(_load_project)]


async def pair_revisions(
    service: ServiceContext, project: str, revision: str, against: str | None
) -> RevisionPair:
    """Pair a revision with its baseline, under admission control as it may load reports."""
    work = partial(_create_baselines(service).pair_revisions, project, revision, against)
    return await service.admission.run("rendering", 0, work)


async def _parse_options(
    request: Request, fail_on: ComparisonFailOn = None, format: FormatName = None
) -> ResponseOptions:
    negotiation.reject_other_parameters(request, "against", "tolerance")
    return negotiation.parse_response_options(request, COMPARISON_TERMS)


@router.get("/v1/projects")
def list_projects(service: Service) -> ProjectList:
    """List the projects. A diagnosis with `?project=` creates one."""
    return ProjectHistory(service.store).list_projects()


@router.get("/v1/projects/{project}", responses=problems.describe_statuses(404))
async def get_project(request: Request, project: StoredProject) -> Project:
    """Each case's results over the latest revisions, and where its findings first appeared.

    For `Accept: text/html` it is a page.
    """
    negotiation.reject_other_parameters(request, "case", "before", "limit")
    if negotiation.parse_response_options(request, COMPARISON_TERMS).needs_report:
        raise InputError("", "a project is JSON or a page; its revisions have gates and formats")
    return project


@router.get(
    "/v1/projects/{project}/revisions/{revision:path}",
    response_model=RevisionComparison,
    responses=negotiation.describe_responses("RevisionComparison", "What changed in each case.")
    | problems.describe_statuses(404),
)
async def judge_revision(
    service: Service,
    project: ProjectName,
    revision: RevisionName,
    options: Annotated[ResponseOptions, Depends(_parse_options)],
    timeout: PreferredTimeout,
    against: Annotated[
        str | None, Query(min_length=1, description="Default: the last passed or accepted one.")
    ] = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> Response:
    """Compare all cases of a revision with a baseline. A missing or unfinished case fails.

    With `Prefer: wait=N`, jobs that still run are waited for. With `failOn` and without `against`,
    the outcome is stored, and decides whether the revision becomes a baseline.
    """
    if timeout:
        deadline = time.monotonic() + timeout
        list_job_ids = ProjectHistory(service.store).list_pending_job_ids
        for job_id in await run_in_threadpool(list_job_ids, project, revision, against):
            if run := service.jobs.get_run(job_id):
                await responses.wait_for_job(service, run.job, max(0, deadline - time.monotonic()))
    pair = await pair_revisions(service, project, revision, against)
    render = partial(_render_verdict, pair, tolerance, options)
    response, outcome = await process_reports(service, pair.jobs, render)
    if outcome and against is None:
        await run_in_threadpool(_create_baselines(service).record_outcome, pair, outcome)
    return response


@router.post(_ACCEPT_PATH, status_code=204, responses=problems.describe_statuses(404, 507))
def accept_revision(service: Service, project: ProjectName, revision: RevisionName) -> None:
    """Make the revision a baseline for later ones, whatever its verdict."""
    _create_baselines(service).set_accepted(project, revision, True)


@router.delete(_ACCEPT_PATH, status_code=204, responses=problems.describe_statuses(404, 507))
def revoke_acceptance(service: Service, project: ProjectName, revision: RevisionName) -> None:
    """Undo an acceptance. The revision then remains a baseline only if it passed."""
    _create_baselines(service).set_accepted(project, revision, False)


def _render_verdict(
    pair: RevisionPair, tolerance: float, options: ResponseOptions, records: list[SerializedJob]
) -> tuple[Response, RevisionOutcome | None]:
    comparison = pair.compare(tolerance, records)
    return options.render_report(comparison), pair.compute_gate_outcome(comparison, options.gate)

"""The routes of the site: the home page, and the pages of jobs, projects and streams."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from markupsafe import Markup

from service.errors import ConflictError, NotFoundError
from service.jobs.schemas import Job, JobList, SerializedJob
from service.middleware.access import is_refresh
from service.projects.baselines import RevisionPair
from service.projects.history import CaseResult, ProjectHistory
from service.projects.routes import StoredProject, pair_revisions
from service.requests.bodies import RequestBody, parse_submission
from service.routes.context import Service
from service.routes.jobs import PageCursor, StoredJob
from service.routes.responses import process_reports, render_jobs
from service.streams.routes import StoredStream, get_stream_manager
from service.web import form
from service.web.rendering import PageRenderer, create_page_renderer, render_page
from service.workers.process_pool import run_in_child
from tmdiag.base.errors import InputError
from tmdiag.base.limits import Limits
from tmdiag.render.html.page import build_report_context
from tmdiag.render.view import format_score
from tmdiag.reports.comparison import DEFAULT_TOLERANCE, compare

router = APIRouter(include_in_schema=False)

_PAGE_SIZE, _PREVIEW_SIZE = 50, 10
_SCRIPTS = ("idiomorph.min.js", "live.js", "forms.js")


@router.get("/")
def show_home(request: Request, service: Service) -> Response:
    projects = ProjectHistory(service.store).list_projects().projects[:_PREVIEW_SIZE]
    streams = get_stream_manager(request).store.list_streams(limit=_PREVIEW_SIZE)
    jobs = service.jobs.list_jobs(None, None, 2 * _PREVIEW_SIZE)
    return render_page(request, "home.html", projects=projects, streams=streams, jobs=jobs)


@router.get("/site.js")
async def serve_scripts() -> Response:
    headers = {"Cache-Control": "no-cache"}
    return Response(_concatenate_scripts(), media_type="text/javascript", headers=headers)


@cache
def _concatenate_scripts() -> bytes:
    return b";\n".join((files("service.web") / "scripts" / name).read_bytes() for name in _SCRIPTS)


@router.post("/columns")
async def list_columns(request: Request, service: Service) -> list[str]:
    """Return the column names of a form's file, which its fields offer as suggestions."""
    return await service.process_body(request, "parsing", _read_column_names)


def _read_column_names(body: RequestBody, limits: Limits) -> list[str]:
    return parse_submission(body).read_column_names(limits)


@router.get("/jobs")
def show_jobs(request: Request, service: Service, before: PageCursor = None) -> Response:
    return render_page(request, "jobs.html", jobs=service.jobs.list_jobs(None, before, _PAGE_SIZE))


@router.get("/jobs/{id}")
async def show_job(request: Request, service: Service, job: StoredJob) -> Response:
    """Render a job's report, its comparison with its parent job, and the form to rerun it."""
    render = create_page_renderer(request, "job.html")
    if not is_refresh(request):  # a refresh omits the form, and so needs no request body

        def read_request() -> dict[str, Any]:
            return run_in_child(_build_form_context, service.store.load_body(job.id))

        size = await run_in_threadpool(service.store.count_body_bytes, job.id)
        render = partial(render, **await service.admission.run("rendering", size, read_request))
    jobs = [job]
    with suppress(NotFoundError):  # the parent may have been deleted
        jobs += [await run_in_threadpool(service.jobs.get, job.parent)] if job.parent else []
    return await render_jobs(service, jobs, partial(_render_job, render))


def _build_form_context(body: RequestBody) -> dict[str, Any]:
    """Return the settings and file names of a job's request, to prefill the rerun form."""
    submission = parse_submission(body)
    file_names = {role: submission.file_names.get(role) or "as sent" for role in submission.files}
    return {"settings": form.to_field_values(submission.parameters), "files": file_names}


def _render_job(render: PageRenderer, job: Job, parent: Job | None = None) -> Response:
    context: dict[str, Any] = {"job": job, "parent": parent, "comparison": None}
    if job.report:
        context |= build_report_context(job.report)
        if parent and parent.report and not job.tuned:
            context["comparison"] = compare(parent.report, job.report)
    return render(**context)


@router.get("/compare")
async def show_comparison(
    request: Request, service: Service, job: Annotated[list[str], Query(default_factory=list)]
) -> Response:
    """Compare the reports of the two job ids in `job`, from the older to the newer."""
    if len(job) != 2:
        raise InputError("", f"Tick two reports in the list to compare them, not {len(job)}.")
    jobs = [await run_in_threadpool(service.find_job, job_id) for job_id in job]
    jobs.sort(key=lambda summary: summary.created_at)
    render = create_page_renderer(request, "compare.html")
    return await render_jobs(service, jobs, partial(_render_comparison, render))


def _render_comparison(render: PageRenderer, before: Job, after: Job) -> Response:
    if before.report is None or after.report is None:
        raise ConflictError("One of these jobs has no report.")
    return render(before=before, after=after, comparison=compare(before.report, after.report))


@router.get("/projects")
def show_projects(request: Request, service: Service) -> Response:
    projects = ProjectHistory(service.store).list_projects().projects
    return render_page(request, "projects.html", projects=projects)


@router.get("/projects/{project}")
def show_project(request: Request, project: StoredProject, case: str = "") -> Response:
    template = "case.html" if case and project.cases else "project.html"
    return render_page(request, template, project=project, render_cells=_render_cells)


def _render_cells(results: Sequence[CaseResult], revisions: Sequence[str], root: str) -> Markup:
    """Render a case's `<td>` for each revision. Jinja takes a third longer; no text is a user's."""
    cells = {}
    for result in results:
        outcome, score = result.cause or result.status, result.score
        text = format_score(score.value, score.metric) if score else result.status
        link = f'<a href="{root}jobs/{result.job}" title="{outcome}">{text}</a>'
        cells[result.revision] = f'<td class="{outcome}">{link}</td>'
    return Markup("".join(cells.get(name, "<td></td>") for name in revisions))


@router.get("/projects/{project}/compare")
async def show_revision(
    request: Request, service: Service, project: str, revision: str, against: str = ""
) -> Response:
    """Compare two revisions. Their names are in the query, where proxies keep their slashes."""
    pair = await pair_revisions(service, project, revision, against or None)
    render = create_page_renderer(request, "verdict.html")
    return await process_reports(service, pair.jobs, partial(_render_revision, render, pair))


def _render_revision(
    render: PageRenderer, pair: RevisionPair, jobs: list[SerializedJob]
) -> Response:
    return render(revision=pair.compare(DEFAULT_TOLERANCE, jobs), is_accepted=pair.is_accepted)


@router.get("/streams")
def show_streams(request: Request, before: PageCursor = None) -> Response:
    streams = get_stream_manager(request).store.list_streams(before=before, limit=_PAGE_SIZE)
    return render_page(request, "streams.html", streams=streams)


@router.get("/streams/{id}")
async def show_stream(
    request: Request,
    service: Service,
    stream: StoredStream,
    if_none_match: Annotated[str, Header()] = "",
) -> Response:
    """Render a stream's timeline. If it is unchanged, a refresh gets 304 without loading it."""
    summaries = await run_in_threadpool(service.store.list_stream_jobs, stream.id, _PREVIEW_SIZE)
    jobs = JobList(jobs=summaries)
    etag = f'"{stream.status}-{stream.next_seq}-{zlib.crc32(jobs.model_dump_json().encode())}"'
    if is_refresh(request) and etag in if_none_match:
        return Response(None, 304, {"ETag": etag})
    timeline = await get_stream_manager(request).compute_timeline(stream.id)
    context = {"stream": stream, "timeline": timeline, "jobs": jobs}
    response = await run_in_threadpool(render_page, request, "stream.html", **context)
    response.headers["ETag"] = etag
    return response

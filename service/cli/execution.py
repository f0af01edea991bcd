"""Running jobs in this process or, given a `server` URL, on a service."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import typer
from pydantic import ValidationError
from rich import progress
from rich.console import Console

from service.cli.exit_codes import exit_on_error
from service.cli.file_io import STDIN, find_case_files, load_submission
from service.jobs.schemas import JobResult, JobSummary
from service.jobs.store import JobStore
from service.projects.baselines import Baselines
from service.requests.bodies import build_form_files, encode_submission
from service.requests.parameters import normalize_key
from service.requests.studies import JobKind, create_study
from service.requests.submission import Submission
from service.settings import load_settings
from tmdiag import api
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.client import Client, ServiceError
from tmdiag.data.request import JobMetadata
from tmdiag.evaluation.task_runner import Progress
from tmdiag.gate import NO_GATE, Gate
from tmdiag.models import tuning
from tmdiag.models.tuned_model import TunedModel, load_model
from tmdiag.render.view import escape_unprintable
from tmdiag.reports.comparison import DEFAULT_TOLERANCE, check_tolerance
from tmdiag.reports.revisions import RevisionComparison
from tmdiag.reports.schemas import Report


def compute_report(kind: JobKind, submission: Submission, gate: Gate, server: str | None) -> Report:
    """Run a job, and store it if it has a project. A `gate` that could never fail is rejected."""
    if server is not None:
        content = _run_remote_job(server, kind, submission, gate)
        try:
            return Report.model_validate_json(content)
        except ValidationError:
            raise ServiceError("the service has another version of tmdiag") from None
    with _show_progress(submission) as on_progress:
        request = submission.to_request()
        job = JobSummary.create_queued(kind, request)
        study = create_study(request, kind)
        gate.check_applicable(study)
        if request.has_unnamed_case:
            with _open_local_store() as store:
                store.check_unnamed_case(job, encode_submission(submission))
        report = api.run_study(study, on_progress=on_progress)
    if job.project:
        result, end_time = JobResult.from_report(report), {"finished_at": datetime.now(UTC)}
        with _open_local_store() as store:
            store.add(job, encode_submission(submission), None)
            store.finish(job.model_copy(update=result.summary | end_time), result)
    return report


def tune_model(submission: Submission, server: str | None) -> TunedModel:
    if server is not None:
        return load_model(_run_remote_job(server, "tune", submission, NO_GATE))
    with _show_progress(submission) as on_progress:
        study = create_study(submission.to_request(), "tune")
        return api.run_in_process(tuning.tune_model, study, on_progress=on_progress)


def _run_remote_job(server: str, kind: JobKind, submission: Submission, gate: Gate) -> bytes:
    with _show_progress(submission) as on_progress, _create_client(server) as client:
        files = build_form_files(submission.files, submission.file_names)
        return client.run_job(kind, files, submission.parameters, gate.terms, on_progress)


def _open_local_store() -> closing[JobStore]:
    """Open the job store of `tmdiag serve`, so that its pages show local jobs too."""
    data_directory = load_settings().data_dir
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return closing(JobStore(data_directory / "jobs.sqlite"))


def _create_client(server: str) -> Client:
    url = server if "://" in server else f"http://{server}"
    with suppress(httpx.InvalidURL):
        if (parsed := httpx.URL(url)).host and parsed.scheme in ("http", "https"):
            return Client(url)
    raise InputError("--server", f"{server!r} is not a URL such as http://127.0.0.1:8000")


@contextmanager
def _show_progress(submission: Submission) -> Iterator[Callable[[Progress], None]]:
    """Show a progress bar if standard error is a terminal. Yield the callback that updates it."""
    name = escape_unprintable(submission.file_names.get("file", ""))
    console = Console(stderr=True)
    with progress.Progress(
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[name]} {task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_interactive,
    ) as bar:
        task = bar.add_task("reading", total=None, name=name)
        yield lambda state: bar.update(
            task, description=state.stage, completed=state.done, total=state.total or None
        )


def evaluate_revision(
    names: Mapping[str, str],
    parameters: list[tuple[str, str]],
    against: str | None,
    tolerance: float | None,
    gate: Gate,
    server: str | None,
) -> RevisionComparison:
    """Diagnose each file in the directory `names["file"]`, and compare with the baseline."""
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    check_tolerance(tolerance)
    if STDIN in names.values():
        raise InputError("", "stdin can't be read once for each file of a directory")
    settings = [pair for pair in parameters if not _is_metadata(pair[0])]
    metadata = {normalize_key(key): text for key, text in parameters if _is_metadata(key)}
    project, revision = _resolve_revision(names["file"], metadata)
    for case, path in find_case_files(names["file"]).items():
        files = {**names, "file": path}
        case_metadata = [("project", project), ("case", case), ("revision", revision)]
        with exit_on_error(files):
            submission = load_submission(files, settings + case_metadata)
            diagnosis = compute_report("diagnose", submission, NO_GATE, server).diagnosis
        cause = diagnosis.cause if diagnosis else "done"
        typer.echo(f"{escape_unprintable(case)}: {cause}", err=True)
    if server is not None:
        with _create_client(server) as client:
            query = {"against": against, "tolerance": tolerance, "failOn": list(gate.terms)}
            return client.revision(project, revision, raises=False, **query)
    with _open_local_store() as store:
        baselines = Baselines(store)
        pair = baselines.pair_revisions(project, revision, against)
        comparison = pair.compare(tolerance, list(map(store.load_serialized, pair.jobs)))
        if against is None and (outcome := pair.compute_gate_outcome(comparison, gate)):
            baselines.record_outcome(pair, outcome)
        return comparison


def set_accepted(project: str, revision: str, is_accepted: bool, server: str | None) -> None:
    """Accept a revision as a baseline, or revoke its acceptance."""
    if server is not None:
        with _create_client(server) as client:
            client.accept(project, revision, revoke=not is_accepted)
    else:
        with _open_local_store() as store:
            Baselines(store).set_accepted(project, revision, is_accepted)


def _is_metadata(key: str) -> bool:
    return normalize_key(key) in JobMetadata.model_fields


def _resolve_revision(directory: str, fields: dict[str, str]) -> tuple[str, str]:
    """Return the project and the revision, once for all cases, as the date may change meanwhile."""
    if "case" in fields:
        raise InputError("case", "can't be given for a directory, as each file is a case")
    with locate_errors():
        metadata = JobMetadata.model_validate({"project": Path(directory).resolve().name} | fields)
    metadata = metadata.with_defaults(datetime.now(UTC).date())
    if not metadata.project or not metadata.revision:
        raise InputError("project", "is empty")
    return metadata.project, metadata.revision

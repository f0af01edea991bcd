"""Building a study from a request. The server does this in a child, as its cost is unknown."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from service.requests.bodies import RequestBody, parse_submission
from service.workers.process_pool import PickledValue
from tmdiag.base.errors import InputError
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.data.request import JobMetadata, Request
from tmdiag.diagnosis import pipeline
from tmdiag.diagnosis.cost import JobCost, estimate_job_cost
from tmdiag.evaluation.preparation import prepare_study
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import CancellableThreadPool
from tmdiag.models.tuning import configure_for_tuning
from tmdiag.reports.schemas import Report

JobKind = Literal["diagnose", "inspect", "tune"]
StudyValidator = Callable[[Study], None]
"""A picklable function that may reject a study before any work, by raising `InputError`."""


class PreparedStudy(NamedTuple):
    """A parsed body. Only `study` is large, and the server never unpickles it."""

    study: PickledValue
    cost: JobCost
    metadata: JobMetadata


def create_study(request: Request, kind: JobKind, limits: Limits = UNLIMITED) -> Study:
    if kind == "tune" and request.project:
        raise InputError("project", "is for diagnoses; a tuned model cannot belong to one")
    study = prepare_study(request, retrains=kind != "inspect", limits=limits)
    return configure_for_tuning(study) if kind == "tune" else study


def parse_study(
    body: RequestBody, kind: JobKind, limits: Limits, validate: StudyValidator | None = None
) -> tuple[Study, JobCost, JobMetadata]:
    """Parse `body` into a study, and check it against `limits` and `validate`."""
    request = parse_submission(body).to_request(limits)
    study = create_study(request, kind, limits)
    cost = estimate_job_cost(study)
    cost.check_limits(limits)
    if validate:
        validate(study)
    return study, cost, request.extract_metadata()


def prepare_job(
    body: RequestBody, kind: JobKind, limits: Limits, validate: StudyValidator | None = None
) -> PreparedStudy:
    """Call `parse_study`, and pickle the study for the server."""
    study, cost, metadata = parse_study(body, kind, limits, validate)
    return PreparedStudy(PickledValue.from_value(study), cost, metadata)


def run_inspection(study: Study) -> Report:
    """Generate the report on threads, so that it never waits for the cluster's workers."""
    with CancellableThreadPool() as executor:
        return pipeline.generate_report(study, executor)

"""Jobs as the API shows them, and their results as the server holds them."""

import json
import uuid
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self

from service.problems import Problem
from service.requests.studies import JobKind
from tmdiag.base.schema import JsonModel
from tmdiag.data.request import JobMetadata
from tmdiag.evaluation.task_runner import Progress
from tmdiag.models.schemas import ModelCard
from tmdiag.render import view
from tmdiag.reports.schemas import Report

JobStatus = Literal["queued", "running", "done", "failed", "cancelled"]


class JobOrigin(JsonModel):
    """The source of a job's rows, if they were not posted."""

    stream: str | None = None
    """The id of the stream that it diagnoses."""
    parent: str | None = None
    """The id of the job that it reruns with other settings."""


NO_ORIGIN = JobOrigin()


class JobScore(JsonModel):
    """The machine's score, as the report has it."""

    metric: str
    """The name of the metric."""
    value: float
    """The score."""
    interval: tuple[float, float] | None
    """Its 95% interval."""


class JobSummary(JobMetadata, JobOrigin):
    """A job without its report."""

    id: str
    """The id in `/v1/jobs/{id}`. Its first eight characters are enough."""
    kind: JobKind
    """The route that it was posted to."""
    status: JobStatus
    """`done`, `failed` and `cancelled` are final."""
    created_at: datetime
    """When it was accepted."""
    started_at: datetime | None = None
    """When it started to run."""
    finished_at: datetime | None = None
    """When it reached its final status."""
    progress: Progress | None = None
    """Its progress, while it runs."""
    health_line: str | None = None
    """The report's health line."""
    cause: str | None = None
    """The cause that the report's diagnosis names."""
    score: JobScore | None = None
    """The machine's score in the report, or that of the tuned model."""
    error: Problem | None = None
    """Why it failed."""

    @classmethod
    def create_queued(
        cls, kind: JobKind, metadata: JobMetadata, origin: JobOrigin = NO_ORIGIN
    ) -> Self:
        now = datetime.now(UTC)
        fields = dict(metadata.with_defaults(now.date())) | dict(origin)
        return cls(id=uuid.uuid4().hex, kind=kind, status="queued", created_at=now, **fields)

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def url(self) -> str:
        return f"/v1/jobs/{self.id}"


class Job(JobSummary):
    """A request for a report, and its outcome."""

    report: Report | None = None
    """The report, once the job is `done`."""
    tuned: ModelCard | None = None
    """The model that a job of the kind `tune` made. Its file is at `/v1/jobs/{id}/model`."""


class JobList(JsonModel):
    """A page of jobs, newest first."""

    jobs: list[JobSummary]
    """The jobs."""
    next: int | None = None
    """Pass this as `before` for the next page. Null on the last one."""


class JobResult(NamedTuple):
    """The output of a finished job, serialized."""

    summary: dict[str, Any]
    """Fields of its `JobSummary`."""
    report: bytes
    findings: list[tuple[str, str]]
    """The id and the severity of each."""
    card: bytes | None = None
    model: bytes | None = None
    """A tuned model's file."""

    @classmethod
    def from_report(cls, report: Report) -> Self:
        rows = (row for row in view.list_scores(report) if row.name == "Machine")
        metric = view.get_metric_title(report)
        scores = (JobScore(metric=metric, value=row.value, interval=row.interval) for row in rows)
        summary = {
            "status": "done",
            "health_line": report.health_line,
            "cause": report.diagnosis.cause if report.diagnosis else None,
            "score": next(scores, None),
        }
        findings: list[tuple[str, str]] = [(item.id, item.severity) for item in report.findings]
        return cls(summary, report.model_dump_json().encode(), findings)


class SerializedJob(NamedTuple):
    """A job with its report and model card as JSON, which is too large to parse in the server."""

    job: JobSummary
    report: bytes | None = None
    card: bytes | None = None

    def deserialize(self) -> Job:
        """Parse the report and the card, which takes many times their size in memory."""
        report, card = (json.loads(text or b"null") for text in (self.report, self.card))
        return Job(**dict(self.job), report=report, tuned=card)

"""Executing one job, from the queue to its stored result. Reports are built in a child."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import structlog

from service import monitoring, problems
from service.errors import CrashError, DiskFullError, ProcessLostError
from service.jobs.scheduler import JobStart
from service.jobs.schemas import JobResult, JobScore, JobSummary
from service.jobs.store import JobStore
from service.requests.studies import PreparedStudy, prepare_job, run_inspection
from service.workers.cluster.dispatcher import JobPayload, TaskDispatcher, run_on_cluster
from service.workers.process_pool import PickledValue, run_in_child
from tmdiag.base.cancellation import cancel_when, raise_if_cancelled
from tmdiag.base.limits import UNLIMITED
from tmdiag.diagnosis import pipeline
from tmdiag.evaluation.metrics import TITLES
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Progress
from tmdiag.models import tuning
from tmdiag.models.tuned_model import build_model_card

_OnProgress = Callable[[Progress], None]

# This is high because a crash of the service counts against every running job.
_MAX_CRASHED_RUNS = 10
_MAX_LOST_CHILDREN = 4
_RETRY_SECONDS = 2.0
_reparse_lock = threading.Lock()  # parsing a large body takes many times its size in memory

log = structlog.get_logger(__name__)


def run_inspect_job(study: PickledValue) -> JobResult:
    return JobResult.from_report(run_inspection(study.value))


def run_diagnose_job(study: Study, executor: Executor, on_progress: _OnProgress) -> JobResult:
    return JobResult.from_report(pipeline.generate_report(study, executor, on_progress))


def run_tune_job(study: Study, executor: Executor, on_progress: _OnProgress) -> JobResult:
    """Tune a model, and return the search's report with the model's own score, card and file."""
    model = tuning.tune_model(study, executor, on_progress)
    assert model.report
    result, card = JobResult.from_report(model.report), build_model_card(model)
    score = JobScore(metric=TITLES[card.metric], value=card.accuracy, interval=card.interval)
    summary, card_json = result.summary | {"score": score}, card.model_dump_json().encode()
    return result._replace(summary=summary, card=card_json, model=model.to_json())


class JobRun:
    """The in-memory state of a job, until its final state is stored."""

    def __init__(self, job: JobSummary, store: JobStore, study: PickledValue | None = None) -> None:
        self.job, self._store = job, store
        self.study = study
        """If None, the stored body is parsed when the run starts."""
        self.result: JobResult | None = None
        self.is_stored, self._is_preempted = True, False
        self._listeners: set[Callable[[], object]] = set()
        self._log_context = structlog.contextvars.get_contextvars() | {"job": job.id}
        self._interrupted, self._lock = threading.Event(), threading.Lock()

    def recover(self) -> PreparedStudy | None:
        """Parse the body of a job from an earlier start. On an error, fail it and return None."""
        with self._fail_on_error():
            prepared = self._retry_on_process_loss(self._parse_stored_body)
            self.study = prepared.study
            return prepared
        return None

    def execute(self, dispatcher: TaskDispatcher, start: JobStart) -> None:
        """Run the job until it finishes or is stopped. Call `save` afterwards."""
        with self._fail_on_error():
            self._update(status="running", started_at=datetime.now(UTC))
            with suppress(DiskFullError):
                if self._store.mark_running(self.job) >= _MAX_CRASHED_RUNS:
                    raise CrashError(
                        f"the service died {_MAX_CRASHED_RUNS} times while it ran this job, "
                        "which may need more memory than is available"
                    )
            self.result = self._retry_on_process_loss(lambda: self._compute(dispatcher, start))
            self._finish(**self.result.summary)

    def save(self) -> None:
        """Mark a stopped job as queued, or retry storing a finished one until the disk has room."""
        if not self.job.is_finished:
            with suppress(DiskFullError):
                self._store.mark_queued(self.job.id)
            self._update(status="queued", started_at=None, progress=None)
            self._is_preempted = False
        elif not self.is_stored:
            while not self._interrupted.wait(_RETRY_SECONDS):
                if self._try_to_store(self.job):
                    return

    def cancel(self) -> None:
        with self._lock:
            if not self.job.is_finished:
                final_job = self._build_final_job(status="cancelled")
                self._store.finish(final_job)  # first, so that the job continues if this fails
                self._publish_final_job(final_job)
                self.interrupt()

    def preempt(self) -> None:
        """Stop a running job, which restarts from the beginning when it is admitted again."""
        self._is_preempted = self.job.status == "running"

    def interrupt(self) -> None:
        """Stop the job. Unless it is cancelled, it runs again at the service's next start."""
        self.study = None
        self._interrupted.set()

    @contextmanager
    def on_finish(self, listener: Callable[[], object]) -> Iterator[None]:
        """Within the block, call `listener` from any thread once the job has finished."""
        self._listeners.add(listener)
        try:
            if self.job.is_finished:
                listener()
            yield
        finally:
            self._listeners.discard(listener)

    @contextmanager
    def _fail_on_error(self) -> Iterator[None]:
        """Cancel the block when the run is stopped. Any other error in it fails the job."""
        with structlog.contextvars.bound_contextvars(**self._log_context):
            try:
                with cancel_when(self._is_stopped):
                    yield
            except Exception as error:
                if not self._is_stopped():
                    self._finish(status="failed", error=problems.describe_error(error))

    def _is_stopped(self) -> bool:
        return self._is_preempted or self._interrupted.is_set()

    def _retry_on_process_loss[R](self, work: Callable[[], R]) -> R:
        """Retry `work` after a delay, in which a signal that killed its child can stop the run."""
        for _ in range(_MAX_LOST_CHILDREN - 1):
            with suppress(ProcessLostError):
                return work()
            self._interrupted.wait(_RETRY_SECONDS)
            raise_if_cancelled()
        return work()

    def _compute(self, dispatcher: TaskDispatcher, start: JobStart) -> JobResult:
        """Run the job's pipeline: an inspection in a child, and any other on the cluster."""
        study, self.study = self.study or self._parse_stored_body().study, None
        if self.job.kind == "inspect":
            return run_in_child(run_inspect_job, study)
        run_job = run_tune_job if self.job.kind == "tune" else run_diagnose_job
        payload = JobPayload(study, start.estimated_seconds, start.max_workers)
        return run_on_cluster(run_job, payload, dispatcher, lambda new: self._update(progress=new))

    def _parse_stored_body(self) -> PreparedStudy:
        """Parse the body without limits, which it passed on acceptance but may be lower now."""
        with _reparse_lock:
            raise_if_cancelled()
            body = self._store.load_body(self.job.id)
            return run_in_child(prepare_job, body, self.job.kind, UNLIMITED)

    def _update(self, **changes: Any) -> None:
        with self._lock:
            if not self.job.is_finished:
                self.job = self.job.model_copy(update=changes)

    def _build_final_job(self, **fields: Any) -> JobSummary:
        fields |= {"finished_at": datetime.now(UTC), "progress": None}
        return self.job.model_copy(update=fields)

    def _finish(self, **fields: Any) -> None:
        """Store and publish the job's final state, unless it already has one."""
        with self._lock:
            if not self.job.is_finished:
                final_job = self._build_final_job(**fields)
                self.is_stored = self._try_to_store(final_job)
                self._publish_final_job(final_job)

    def _publish_final_job(self, job: JobSummary) -> None:
        self.job = job
        seconds = (datetime.now(UTC) - job.created_at).total_seconds()
        monitoring.JOB_SECONDS.labels(job.kind, job.status).observe(seconds)
        log.info("job finished", job=job.id, status=job.status, seconds=round(seconds, 3))
        for listener in list(self._listeners):
            listener()

    def _try_to_store(self, job: JobSummary) -> bool:
        try:
            self._store.finish(job, self.result)
        except (DiskFullError, sqlite3.Error) as error:
            log.error("the job's outcome waits in memory", job=job.id, reason=str(error))
            return False
        return True

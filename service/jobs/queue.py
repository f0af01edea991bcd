"""Accepting jobs, starting those that the scheduler admits, and looking up their state."""

import threading
from collections.abc import Sequence

import structlog

from service.jobs.execution import JobRun
from service.jobs.scheduler import JobScheduler, JobStart
from service.jobs.schemas import JobList, JobOrigin, JobResult, JobStatus, JobSummary, SerializedJob
from service.jobs.store import Idempotency, JobStore
from service.requests.bodies import RequestBody
from service.requests.studies import JobKind, PreparedStudy, StudyValidator, prepare_job
from service.workers.admission import AdmissionPolicy
from service.workers.cluster.pool import WorkerPool
from service.workers.process_pool import run_in_child
from tmdiag.base.errors import InputError

# A waiting job drops a larger study from memory, and parses its body again when it starts.
_MAX_CACHED_STUDY_BYTES = 2**20
_RESCHEDULE_SECONDS = 0.25

log = structlog.get_logger(__name__)


class JobQueue:
    """All methods except `count` and `get_run` block, so call them off the event loop."""

    def __init__(self, store: JobStore, pool: WorkerPool, admission: AdmissionPolicy) -> None:
        self._store, self._pool, self._admission = store, pool, admission
        self._scheduler, self._scheduler_lock = JobScheduler(admission), threading.RLock()
        self._submit_lock, self._closing = threading.Lock(), threading.Event()
        self._threads: set[threading.Thread] = set()
        queued_fields = {"status": "queued", "started_at": None}
        jobs = [job.model_copy(update=queued_fields) for job in store.list_unfinished()]
        runs = [JobRun(job, store) for job in jobs]
        self._runs = {run.job.id: run for run in runs}
        threading.Thread(target=self._recover_jobs, args=[runs], daemon=True).start()
        threading.Thread(target=self._schedule_periodically, daemon=True).start()

    def submit(
        self, kind: JobKind, body: RequestBody, key: str, check: StudyValidator, origin: JobOrigin
    ) -> JobSummary:
        """Parse, store and enqueue a job, or return the one that the idempotency `key` created."""
        idempotency = Idempotency(key, body.compute_fingerprint(kind)) if key else None
        if existing_job := self._find_duplicate(idempotency):
            return existing_job
        # The slot is reserved first, so that a full queue rejects the body before it is parsed.
        with self._admission.job_quota.reserve(1, lambda: self.count("queued", "running")):
            prepared = run_in_child(prepare_job, body, kind, self._admission.limits, check)
            job = JobSummary.create_queued(kind, prepared.metadata, origin)
            with self._submit_lock:
                if existing_job := self._find_duplicate(idempotency):
                    return existing_job
                if prepared.metadata.has_unnamed_case:
                    self._store.check_unnamed_case(job, body)
                self._store.add(job, body, idempotency)
                log.info("job accepted", job=job.id, kind=kind, bytes=len(body.content))
                self._runs[job.id] = run = JobRun(job, self._store, prepared.study)
                self._enqueue(run, prepared)
        return job

    def get(self, job_id: str) -> JobSummary:
        return run.job if (run := self.get_run(job_id)) else self._store.get(job_id)

    def get_run(self, job_id: str) -> JobRun | None:
        """Return the job's in-memory run, or None once its final state is stored."""
        return self._runs.get(job_id)

    def count(self, *statuses: JobStatus) -> int:
        return sum(run.job.status in statuses for run in list(self._runs.values()))

    def list_jobs(
        self, status: JobStatus | None = None, before: int | None = None, limit: int = 50
    ) -> JobList:
        """Return a page of stored jobs, with the in-memory state of those that are active."""
        page = self._store.list_jobs(status, before, limit)
        jobs = [run.job if (run := self.get_run(job.id)) else job for job in page.jobs]
        return JobList(jobs=[job for job in jobs if status in (None, job.status)], next=page.next)

    def load_serialized(self, job: JobSummary) -> SerializedJob:
        if job.status == "done" and (result := self._get_unstored_result(job.id)):
            return SerializedJob(job, result.report, result.card)
        return self._store.load_serialized(job)

    def count_report_bytes(self, jobs: Sequence[JobSummary]) -> int:
        done_ids = [job.id for job in jobs if job.status == "done"]
        results = {job_id: self._get_unstored_result(job_id) for job_id in done_ids}
        stored_ids = [job_id for job_id, result in results.items() if not result]
        unstored_bytes = sum(len(result.report) for result in results.values() if result)
        return self._store.count_report_bytes(stored_ids) + unstored_bytes

    def load_model(self, job_id: str) -> bytes:
        result = self._get_unstored_result(job_id)
        return (result and result.model) or self._store.load_model(job_id)

    def cancel(self, job_id: str) -> JobSummary:
        """Cancel the job unless it has finished, and return its state."""
        if run := self.get_run(job_id):
            run.cancel()
            if run.job.status == "cancelled":
                self._discard_run(job_id)
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        self.cancel(job_id)
        self._store.delete(job_id)
        if run := self.get_run(job_id):
            run.interrupt()
            self._discard_run(job_id)

    def close(self) -> None:
        with self._scheduler_lock:
            self._closing.set()
        for run in list(self._runs.values()):
            run.interrupt()
        for thread in list(self._threads):
            thread.join()

    def _get_unstored_result(self, job_id: str) -> JobResult | None:
        """Return the result that a run holds in memory, as it does while the disk is full."""
        return run.result if (run := self.get_run(job_id)) else None

    def _find_duplicate(self, idempotency: Idempotency | None) -> JobSummary | None:
        """Return the job with this idempotency key. Raise if its request was different."""
        if not (idempotency and (existing := self._store.find_by_idempotency_key(idempotency.key))):
            return None
        job_id, fingerprint = existing
        if fingerprint != idempotency.fingerprint:
            raise InputError("Idempotency-Key", f"was used for another request, in job {job_id}")
        return self.get(job_id)

    def _recover_jobs(self, runs: list[JobRun]) -> None:
        """Enqueue the unfinished jobs of an earlier start. Their costs come from their bodies."""
        for run in runs:
            if prepared := run.recover():
                self._enqueue(run, prepared)
            elif run.is_stored and run.job.is_finished:
                self._discard_run(run.job.id)

    def _enqueue(self, run: JobRun, prepared: PreparedStudy) -> None:
        with self._scheduler_lock:
            if self.get_run(run.job.id):  # unless it was cancelled meanwhile
                self._scheduler.add(run.job.id, prepared.cost)
            is_waiting = run.job.id not in self._start_admitted_jobs()
            if is_waiting and len(prepared.study.data) > _MAX_CACHED_STUDY_BYTES:
                run.study = None

    def _schedule_periodically(self) -> None:
        """Reschedule on a timer, since a job that overruns its estimate lets others start early."""
        while not self._closing.wait(_RESCHEDULE_SECONDS):
            self._start_admitted_jobs()

    def _start_admitted_jobs(self) -> list[str]:
        """Start a thread for each admitted job, preempt if needed, and return the started ids."""
        started_ids = []
        with self._scheduler_lock:
            for start in () if self._closing.is_set() else self._scheduler.admit():
                started_ids.append(start.job_id)
                run = self._runs[start.job_id]
                thread = threading.Thread(target=self._execute_run, args=(run, start))
                self._threads.add(thread)
                thread.start()
            if job_id := self._scheduler.find_job_to_preempt():
                self._runs[job_id].preempt()
        return started_ids

    def _execute_run(self, run: JobRun, start: JobStart) -> None:
        """Execute and save a run, then discard it, or requeue it if it was stopped."""
        was_stopped = False
        try:
            run.execute(self._pool.dispatcher, start)
            if run.job.is_finished:  # free its slot first: `save` blocks while the disk is full
                with self._scheduler_lock:
                    self._scheduler.remove(run.job.id)
                self._start_admitted_jobs()
            run.save()
            was_stopped = not run.job.is_finished
        finally:
            if was_stopped:
                with self._scheduler_lock:
                    self._scheduler.requeue(run.job.id)
                self._start_admitted_jobs()
            else:
                self._discard_run(run.job.id)
            self._threads.discard(threading.current_thread())

    def _discard_run(self, job_id: str) -> None:
        with self._scheduler_lock:
            self._runs.pop(job_id, None)
            self._scheduler.remove(job_id)

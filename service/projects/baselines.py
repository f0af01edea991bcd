"""Selecting a revision's baseline, and protecting baselines from retention.

The default baseline is the last earlier revision that passed or was accepted. A revision's outcome
is stored when a gate evaluates it, or else computed on demand, as by `failOn=regression`.
"""

import hashlib
import operator
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Literal, NamedTuple

from service.errors import DiskFullError
from service.jobs.queue import JobQueue
from service.jobs.schemas import JobSummary, SerializedJob
from service.jobs.store import JobStore
from service.projects.history import MAX_REVISION_NUMBER, ProjectHistory
from service.storage.database import format_timestamp
from tmdiag.base.errors import InputError
from tmdiag.gate import REGRESSION, Gate
from tmdiag.reports.comparison import DEFAULT_TOLERANCE
from tmdiag.reports.revisions import CaseJob, RevisionComparison, compare_revisions

type RevisionOutcome = Literal["passed", "regressed", "failed"]
"""`failed` if a revision failed its gate, and `regressed` if it failed the default one."""

_REGRESSION_GATE = Gate((REGRESSION,))


class RevisionPair(NamedTuple):
    """A revision and its baseline, `against`."""

    project: str
    revision: str
    against: str | None
    jobs: list[JobSummary]
    """The effective job of each case, in both revisions."""
    is_first: bool
    """Whether `revision` is its project's first."""
    is_accepted: bool

    def compare(self, tolerance: float, records: Sequence[SerializedJob]) -> RevisionComparison:
        """Compare the revisions case by case. `records` are `self.jobs` with their reports."""
        before, after = (_LazyCaseJobs(records, name) for name in (self.against, self.revision))
        names = {"project": self.project, "revision": self.revision}
        return compare_revisions(before, after, tolerance, **names, against=self.against)

    def compute_default_outcome(self, records: Sequence[SerializedJob]) -> RevisionOutcome:
        """Evaluate the gate `regression` at the default tolerance."""
        comparison = self.compare(DEFAULT_TOLERANCE, records)
        return "regressed" if self._has_failures(comparison, _REGRESSION_GATE) else "passed"

    def compute_gate_outcome(
        self, comparison: RevisionComparison, gate: Gate
    ) -> RevisionOutcome | None:
        """Evaluate `gate`. Return None if it passes but does not test for a regression."""
        if self._has_failures(comparison, gate):
            return "failed"
        return "passed" if REGRESSION in gate.terms else None

    def _has_failures(self, comparison: RevisionComparison, gate: Gate) -> bool:
        """A first revision is `incomparable`, which must not keep it from being a baseline."""
        failures = gate.failures(comparison)
        return any(not self.is_first or failure.on != "regression" for failure in failures)


class _LazyCaseJobs(Mapping[str, CaseJob]):
    """A revision's jobs by case. Each is deserialized on access, to bound the memory use."""

    def __init__(self, records: Sequence[SerializedJob], revision: str | None) -> None:
        selection = (record for record in records if record.job.revision == revision)
        self._records = {str(record.job.case): record for record in selection}

    def __getitem__(self, case: str) -> CaseJob:
        job = self._records[case].deserialize()
        return CaseJob(job.id, job.status, job.report)

    def __contains__(self, case: object) -> bool:
        return case in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)


_LIVE_REVISIONS = """
    SELECT number, name, used_at >= :cutoff AS is_used, EXISTS (
        SELECT 1 FROM jobs WHERE project = :project AND revision = revisions.name
        AND (finished_at IS NULL OR finished_at >= :cutoff)
    ) AS has_recent_job FROM revisions WHERE project = :project AND (is_used OR has_recent_job)
"""
# These become effective again if the newer job is cancelled.
_JOBS_BEING_REPLACED = """
    SELECT old.id FROM jobs new JOIN jobs old USING (project, revision, "case")
    WHERE new.finished_at IS NULL
"""


class Baselines:
    """Its methods block, so don't call them on the event loop."""

    def __init__(
        self,
        store: JobStore,
        jobs: JobQueue | None = None,
        execute: Callable[[Callable[[], RevisionOutcome]], RevisionOutcome] = operator.call,
    ) -> None:
        """A service passes its queue, and an `execute` that runs comparisons in a child process."""
        self._store, self._history = store, ProjectHistory(store)
        self._jobs, self._execute = jobs or store, execute

    def pair_revisions(
        self, project: str, revision: str, against: str | None = None
    ) -> RevisionPair:
        """Pair the jobs of `revision` with those of `against`, or else of its default baseline."""
        number = self._history.get_revision(project, revision)["number"]
        if against is None:
            return self._create_pair(project, revision, self._find_baseline(project, number))
        if against == revision:
            raise InputError("against", "is the revision itself, so nothing could ever fail")
        number = self._history.get_revision(project, against)["number"]
        now = format_timestamp(datetime.now(UTC))
        with suppress(DiskFullError), self._store.database.transaction() as sql:
            sql.execute("UPDATE revisions SET used_at = ? WHERE number = ?", (now, number))
        return self._create_pair(project, revision, against)

    def record_outcome(self, pair: RevisionPair, outcome: RevisionOutcome) -> None:
        """Store the outcome against the default baseline. `failed` stays until the jobs change."""
        if not all(job.is_finished for job in pair.jobs):
            return
        digest = _hash_ids(job.id for job in pair.jobs if job.revision == pair.revision)
        with suppress(DiskFullError), self._store.database.transaction() as sql:
            sql.execute(
                "UPDATE revisions SET outcome = ?1, judged_jobs = ?2 WHERE project = ?3"
                " AND name = ?4 AND (outcome, judged_jobs) IS NOT ('failed', ?2)",
                (outcome, digest, pair.project, pair.revision),
            )

    def set_accepted(self, project: str, revision: str, is_accepted: bool) -> None:
        number = self._history.get_revision(project, revision)["number"]
        now = format_timestamp(datetime.now(UTC)) if is_accepted else None
        with self._store.database.transaction() as sql:
            sql.execute("UPDATE revisions SET accepted_at = ? WHERE number = ?", (now, number))
            if not is_accepted:  # later revisions may have passed only against this one
                sql.execute(
                    "UPDATE revisions SET outcome = NULL"
                    " WHERE project = ? AND number > ? AND outcome = 'passed'",
                    (project, number),
                )

    def delete_expired_jobs(self, cutoff: datetime) -> None:
        """Delete the jobs that finished before `cutoff`, except those that a verdict needs.

        A revision expires whole, since a case that its baseline lacks would count as new.
        """
        list_jobs, query = self._history.list_effective_jobs, self._store.database.query
        timestamp = format_timestamp(cutoff)
        retained_ids = [row["id"] for row in query(_JOBS_BEING_REPLACED)]
        sql = "SELECT DISTINCT project FROM jobs WHERE finished_at < ? AND project IS NOT NULL"
        for (project,) in query(sql, (timestamp,)):
            live_rows = query(_LIVE_REVISIONS, {"project": project, "cutoff": timestamp})
            numbers = [row["number"] for row in live_rows if row["has_recent_job"]]
            numbers.append(MAX_REVISION_NUMBER)  # stands for the next revision
            baselines = {self._find_baseline(project, number) for number in numbers}
            if any(_has_unfinished(list_jobs(project, name)) for name in baselines):
                # Until those jobs finish, any revision may become the baseline.
                revisions = self._history.iterate_revisions(project, MAX_REVISION_NUMBER)
                baselines = {row["name"] for row in revisions}
            for name in baselines | {row["name"] for row in live_rows}:
                retained_ids += [job["id"] for job in list_jobs(project, name)]
        self._store.delete_finished_before(cutoff, retained_ids)

    def _find_baseline(self, project: str, number: int) -> str | None:
        """Return the default baseline of revision `number`, and store the outcomes that it needs.

        A revision that is still running may yet pass, so it is returned, and fails any gate.
        """
        baseline, unevaluated = None, []
        for row in self._history.iterate_revisions(project, before=number):
            jobs = self._history.list_effective_jobs(project, row["name"])
            if _has_unfinished(jobs):
                return str(row["name"])
            is_current = row["judged_jobs"] == _hash_ids(job["id"] for job in jobs)
            outcome = row["outcome"] if is_current else None
            if row["accepted_at"] or outcome == "passed":
                baseline = row["name"]
                break
            if outcome is None:
                unevaluated.append(row["name"])
        for revision in reversed(unevaluated):
            pair = self._create_pair(project, revision, baseline)
            records = [self._jobs.load_serialized(job) for job in pair.jobs]
            outcome = self._execute(partial(pair.compute_default_outcome, records))
            self.record_outcome(pair, outcome)
            baseline = revision if outcome == "passed" else baseline
        return baseline

    def _create_pair(self, project: str, revision: str, against: str | None) -> RevisionPair:
        list_jobs = partial(self._history.list_effective_jobs, project)
        jobs = [self._jobs.get(job["id"]) for job in list_jobs(against) + list_jobs(revision)]
        row = self._history.get_revision(project, revision)
        is_first, is_accepted = bool(row["is_first"]), bool(row["accepted_at"])
        return RevisionPair(project, revision, against, jobs, is_first, is_accepted)


def _has_unfinished(jobs: list[sqlite3.Row]) -> bool:
    return any(job["status"] in ("queued", "running") for job in jobs)


def _hash_ids(job_ids: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(sorted(job_ids)).encode()).hexdigest()

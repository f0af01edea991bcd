"""Jobs in SQLite, each with the body that was posted."""

import json
import re
import sqlite3
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from service.errors import ConflictError, NotFoundError
from service.jobs.schemas import JobList, JobResult, JobStatus, JobSummary, SerializedJob
from service.requests.bodies import RequestBody
from service.storage.database import Database, format_timestamp
from tmdiag.base.errors import InputError

MIGRATIONS = (
    """
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        kind TEXT NOT NULL,
        status TEXT NOT NULL,
        created_at TEXT NOT NULL,
        started_at TEXT,
        finished_at TEXT,
        health_line TEXT,
        cause TEXT,
        error TEXT,
        unfinished_runs INTEGER NOT NULL DEFAULT 0,
        idempotency_key TEXT UNIQUE,
        fingerprint TEXT
    );
    CREATE INDEX jobs_by_status ON jobs (status, number);
    CREATE INDEX jobs_by_finish ON jobs (finished_at);
    CREATE TABLE bodies (
        job TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
        content_type TEXT NOT NULL,
        query TEXT NOT NULL,
        content BLOB NOT NULL
    );
    CREATE TABLE reports (
        job TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
        report TEXT NOT NULL
    )
    """,
    # Scores and finding ids are denormalized, so that a project's page reads no report.
    """
    ALTER TABLE jobs ADD COLUMN name TEXT;
    ALTER TABLE jobs ADD COLUMN project TEXT;
    ALTER TABLE jobs ADD COLUMN "case" TEXT;
    ALTER TABLE jobs ADD COLUMN revision TEXT;
    ALTER TABLE jobs ADD COLUMN stream TEXT;
    ALTER TABLE jobs ADD COLUMN parent TEXT;
    ALTER TABLE jobs ADD COLUMN metric TEXT;
    ALTER TABLE jobs ADD COLUMN score REAL;
    ALTER TABLE jobs ADD COLUMN low REAL;
    ALTER TABLE jobs ADD COLUMN high REAL;
    CREATE INDEX jobs_by_revision ON jobs (project, revision, "case", number);
    CREATE INDEX jobs_by_stream ON jobs (stream, number);
    CREATE TABLE revisions (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        project TEXT NOT NULL,
        name TEXT NOT NULL,
        created_at TEXT NOT NULL,
        UNIQUE (project, name)
    );
    CREATE INDEX revisions_in_order ON revisions (project, number);
    CREATE TRIGGER revisions_end_with_their_last_job AFTER DELETE ON jobs BEGIN
        DELETE FROM revisions WHERE project = old.project AND name = old.revision AND NOT EXISTS
            (SELECT 1 FROM jobs WHERE project = old.project AND revision = old.revision);
    END;
    CREATE TABLE findings (
        job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
        id TEXT NOT NULL,
        severity TEXT NOT NULL,
        project TEXT NOT NULL,
        "case" TEXT NOT NULL,
        revision_number INTEGER NOT NULL,
        UNIQUE (job, id)
    );
    CREATE INDEX findings_in_order ON findings (project, "case", id, revision_number);
    CREATE TABLE models (
        job TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
        card TEXT NOT NULL,
        model BLOB NOT NULL
    )
    """,
    # service/projects/baselines.py uses these. `judged_jobs` is a hash of the jobs of `outcome`.
    """
    ALTER TABLE revisions ADD COLUMN is_first INTEGER NOT NULL DEFAULT 0;
    UPDATE revisions SET is_first = number IN (SELECT min(number) FROM revisions GROUP BY project);
    ALTER TABLE revisions ADD COLUMN accepted_at TEXT;
    ALTER TABLE revisions ADD COLUMN outcome TEXT;
    ALTER TABLE revisions ADD COLUMN judged_jobs TEXT;
    ALTER TABLE revisions ADD COLUMN used_at TEXT
    """,
)
_INITIAL_COLUMNS = ("id", "kind", "name", "project", "case", "revision", "stream", "parent")
_ID_PREFIX = re.compile(r"[0-9a-f]{8,31}")


class Idempotency(NamedTuple):
    key: str
    fingerprint: str
    """Distinguishes a retry from a different request with the same key."""


class JobStore:
    def __init__(self, path: Path) -> None:
        self.database = Database(path, MIGRATIONS)

    def close(self) -> None:
        self.database.close()

    def add(self, job: JobSummary, body: RequestBody, idempotency: Idempotency | None) -> None:
        key, fingerprint = idempotency or (None, None)
        row = {name: getattr(job, name) for name in _INITIAL_COLUMNS} | {
            "status": job.status,
            "created_at": format_timestamp(job.created_at),
            "idempotency_key": key,
            "fingerprint": fingerprint,
        }
        columns = ", ".join(f'"{name}"' for name in row)
        with self.database.transaction(new_bytes=len(body.content)) as sql:
            sql.execute(f"INSERT INTO jobs ({columns}) VALUES (:{', :'.join(row)})", row)
            if job.project:
                sql.execute(
                    "INSERT OR IGNORE INTO revisions (project, name, created_at, is_first)"
                    " VALUES (:project, :revision, :created_at,"
                    " NOT EXISTS (SELECT 1 FROM revisions WHERE project = :project))",
                    row,
                )
            cursor = sql.execute(
                "INSERT INTO bodies VALUES (?, ?, ?, zeroblob(?))",
                (job.id, body.content_type, json.dumps(body.query), len(body.content)),
            )
            # Unlike a bound value, a blob is written without a copy and without the GIL.
            with sql.blobopen("bodies", "content", cursor.lastrowid or 0) as blob:
                blob.write(body.content)

    def check_unnamed_case(self, job: JobSummary, body: RequestBody) -> None:
        """Reject a job without a case name if it would replace one with a different body.

        They may be two cases of the revision, and the newer would hide a regression of the older.
        """
        sql = (
            'SELECT id, kind FROM jobs WHERE (project, revision, "case") = (?, ?, ?)'
            " AND status NOT IN ('cancelled', 'failed') ORDER BY number DESC LIMIT 1"
        )
        for other_id, kind in self.database.query(sql, (job.project, job.revision, job.case)):
            other_fingerprint = self.load_body(other_id).compute_fingerprint(kind)
            if other_fingerprint != body.compute_fingerprint(job.kind):
                raise InputError(
                    "case",
                    f"is needed, as revision {job.revision!r} already has job {other_id[:8]} "
                    f"without one. Name this case, or set `case` to {job.case} to replace that job",
                )

    def mark_running(self, job: JobSummary) -> int:
        """Record the start of a run. Return how many earlier runs ended in a service crash."""
        with self.database.transaction() as sql:
            where = "WHERE id = ? AND finished_at IS NULL"
            row = sql.execute(f"SELECT unfinished_runs FROM jobs {where}", (job.id,)).fetchone()
            sql.execute(
                "UPDATE jobs SET status = 'running', started_at = ?,"
                f" unfinished_runs = unfinished_runs + 1 {where}",
                (job.started_at and format_timestamp(job.started_at), job.id),
            )
        return int(row[0]) if row else 0

    def mark_queued(self, job_id: str) -> None:
        """Undo `mark_running`, for a run that was preempted or interrupted by a shutdown."""
        update = "UPDATE jobs SET status = 'queued', unfinished_runs = unfinished_runs - 1"
        self.database.execute(f"{update} WHERE id = ? AND status = 'running'", job_id)

    def finish(self, job: JobSummary, result: JobResult | None = None) -> None:
        """Store the job's final state and its `result`, unless it already has a final state."""
        low, high = (job.score and job.score.interval) or (None, None)
        row = {
            "status": job.status,
            "finished_at": job.finished_at and format_timestamp(job.finished_at),
            "health_line": job.health_line,
            "cause": job.cause,
            "error": job.error and job.error.model_dump_json(),
            "metric": job.score and job.score.metric,
            "score": job.score and job.score.value,
            "low": low,
            "high": high,
        }
        with self.database.transaction() as sql:
            cursor = sql.execute(
                f"UPDATE jobs SET ({', '.join(row)}) = (:{', :'.join(row)})"
                " WHERE id = :id AND finished_at IS NULL",
                row | {"id": job.id},
            )
            if job.project and job.status != "cancelled":  # acceptance covers no later result
                sql.execute(
                    "UPDATE revisions SET accepted_at = NULL"
                    " WHERE project = ? AND name = ? AND accepted_at < ?",
                    (job.project, job.revision, format_timestamp(job.created_at)),
                )
            if not (cursor.rowcount and result):
                return
            sql.execute("INSERT INTO reports VALUES (?, CAST(? AS TEXT))", (job.id, result.report))
            sql.executemany(
                "INSERT OR IGNORE INTO findings SELECT ?, ?, ?, project, ?, number"
                " FROM revisions WHERE project = ? AND name = ?",
                ((job.id, *pair, job.case, job.project, job.revision) for pair in result.findings),
            )
            if result.card:
                model_row = (job.id, result.card, result.model)
                sql.execute("INSERT INTO models VALUES (?, CAST(? AS TEXT), ?)", model_row)

    def resolve_id(self, prefix: str) -> str:
        """Return the job id that starts with `prefix`, or `prefix` itself if none does."""
        if not _ID_PREFIX.fullmatch(prefix):
            return prefix
        sql = "SELECT id FROM jobs WHERE id >= ? AND id < ? LIMIT 2"
        rows = self.database.query(sql, (prefix, f"{prefix}g"))
        if len(rows) > 1:
            raise ConflictError(f"the ids of several jobs begin with {prefix}; give more of it")
        return str(rows[0]["id"]) if rows else prefix

    def get(self, job_id: str) -> JobSummary:
        return _parse_job(self._query_row("SELECT * FROM jobs WHERE id = ?", job_id))

    def load_serialized(self, job: JobSummary) -> SerializedJob:
        if job.status != "done":
            return SerializedJob(job)
        tables = "reports LEFT JOIN models USING (job)"
        sql = f"SELECT CAST(report AS BLOB), CAST(card AS BLOB) FROM {tables} WHERE job = ?"
        return SerializedJob(job, *self._query_row(sql, job.id))

    def count_report_bytes(self, job_ids: Sequence[str]) -> int:
        tables = "json_each(?) JOIN reports ON job = value"
        sql = f"SELECT total(length(CAST(report AS BLOB))) FROM {tables}"
        return int(self.database.query(sql, (json.dumps(job_ids),))[0][0])

    def count_body_bytes(self, job_id: str) -> int:
        return int(self._query_row("SELECT length(content) FROM bodies WHERE job = ?", job_id)[0])

    def load_model(self, job_id: str) -> bytes:
        return bytes(self._query_row("SELECT model FROM models WHERE job = ?", job_id)["model"])

    def load_body(self, job_id: str) -> RequestBody:
        row = self._query_row("SELECT * FROM bodies WHERE job = ?", job_id)
        query = tuple((name, value) for name, value in json.loads(row["query"]))
        return RequestBody(row["content"], row["content_type"], query)

    def find_by_idempotency_key(self, key: str) -> tuple[str, str] | None:
        """Return the id and fingerprint of the job with this key."""
        sql = "SELECT id, fingerprint FROM jobs WHERE idempotency_key = ?"
        return next(map(tuple, self.database.query(sql, (key,))), None)

    def list_unfinished(self) -> list[JobSummary]:
        rows = self.database.query("SELECT * FROM jobs WHERE finished_at IS NULL ORDER BY number")
        return [_parse_job(row) for row in rows]

    def list_stream_jobs(self, stream_id: str, limit: int) -> list[JobSummary]:
        sql = "SELECT * FROM jobs WHERE stream = ? ORDER BY number DESC LIMIT ?"
        return [_parse_job(row) for row in self.database.query(sql, (stream_id, limit))]

    def list_jobs(self, status: JobStatus | None, before: int | None, limit: int) -> JobList:
        rows = self.database.query(
            "SELECT * FROM jobs WHERE number < :before AND (:status IS NULL OR status = :status)"
            " ORDER BY number DESC LIMIT :limit + 1",
            {"status": status, "before": before or 2**63 - 1, "limit": limit},
        )
        jobs = [_parse_job(row) for row in rows[:limit]]
        return JobList(jobs=jobs, next=rows[limit - 1]["number"] if rows[limit:] else None)

    def delete(self, job_id: str) -> None:
        self._query_row("SELECT id FROM jobs WHERE id = ?", job_id)
        self.database.delete_rows("jobs", "id = ?", job_id)

    def delete_finished_before(self, cutoff: datetime, kept_ids: Sequence[str] = ()) -> None:
        condition = "finished_at < ? AND id NOT IN (SELECT value FROM json_each(?))"
        self.database.delete_rows("jobs", condition, format_timestamp(cutoff), json.dumps(kept_ids))

    def _query_row(self, sql: str, job_id: str) -> sqlite3.Row:
        for row in self.database.query(sql, (job_id,)):
            return row
        raise NotFoundError(f"there is no job {job_id!r}")


def _parse_job(row: sqlite3.Row) -> JobSummary:
    fields = {name: row[name] for name in JobSummary.model_fields if name != "progress"}
    fields |= {"error": json.loads(row["error"] or "null"), "score": read_score(row)}
    return JobSummary(**fields)


def read_score(row: sqlite3.Row) -> dict[str, Any] | None:
    """Return the fields of a `JobScore` from a row of `jobs`, or None if it has no score."""
    interval = None if row["low"] is None else (row["low"], row["high"])
    score = {"metric": row["metric"], "value": row["score"], "interval": interval}
    return score if row["metric"] else None

"""Projects' response models, and the queries that fill them without loading any report."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from service.errors import NotFoundError
from service.jobs.schemas import JobScore, JobStatus
from service.jobs.store import JobStore, read_score
from tmdiag.base.schema import JsonModel

MAX_REVISION_NUMBER = 2**63 - 1
_PAGE_SIZE = 20
_REVISIONS = "SELECT * FROM revisions WHERE project = ? AND number < ? ORDER BY number DESC LIMIT ?"
# A case's effective job in a revision is the newest that wasn't cancelled, or else the newest.
_JOB_RANK = "number + ((status != 'cancelled') << 62)"
# With max(), SQLite takes a group's other columns from the row with the maximum.
_EFFECTIVE_JOBS = f"""
    SELECT "case", id, status, cause, metric, score, low, high, max({_JOB_RANK}) FROM jobs
    WHERE project = :project AND revision = :revision AND (:case IS NULL OR "case" = :case)
    GROUP BY "case"
"""
_FINDINGS_WITH_FIRST_JOB = f"""
    SELECT last."case", last.id, last.severity, first.revision, first.id AS job
    FROM json_each(?) JOIN findings last ON last.job = value JOIN jobs first ON first.id = (
        SELECT job FROM findings past JOIN jobs owner ON owner.id = past.job
        WHERE (past.project, past."case", past.id) = (last.project, last."case", last.id)
        AND owner.id = (
            SELECT id FROM jobs
            WHERE (project, revision, "case") = (owner.project, owner.revision, owner."case")
            ORDER BY {_JOB_RANK} DESC LIMIT 1
        )
        ORDER BY revision_number LIMIT 1
    ) ORDER BY last.rowid
"""


class Revision(JsonModel):
    """A version of a project."""

    revision: str
    """Its name."""
    created_at: datetime
    """When its first job was accepted, which gives the revisions their order."""
    accepted: bool = False
    """Whether it was accepted as a baseline, whatever its verdict."""


class CaseResult(JsonModel):
    """A case in one revision. Of several jobs, the newest that wasn't cancelled counts."""

    revision: str
    """The revision's name."""
    job: str
    """The job's id."""
    status: JobStatus
    """The job's status."""
    cause: str | None
    """The cause that its report names."""
    score: JobScore | None
    """The machine's score."""


class CaseFinding(JsonModel):
    """A finding that a case has."""

    id: str
    """The finding's id."""
    severity: str
    """Its severity in the case's last report."""
    first_revision: str
    """The earliest revision in which the case had it."""
    first_job: str
    """The id of the case's job in that revision."""


class Case(JsonModel):
    """A test case that every revision runs, such as an opponent."""

    case: str
    """Its name."""
    history: list[CaseResult]
    """A result for each listed revision that has the case, oldest first."""
    findings: list[CaseFinding]
    """The findings of the last result in `history` whose status is `done`."""


class Project(JsonModel):
    """A project's cases, over its latest revisions."""

    project: str
    """Its name."""
    revisions: list[Revision]
    """Oldest first."""
    cases: list[Case]
    """The cases that occur in those revisions, by name."""
    next: int | None = None
    """Pass this as `before` for the revisions before these. Null if there are none."""


class ProjectSummary(JsonModel):
    """A project without its cases."""

    project: str
    """Its name."""
    revisions: int
    """The number of its revisions."""
    latest: Revision
    """Its newest revision."""


class ProjectList(JsonModel):
    """All projects."""

    projects: list[ProjectSummary]
    """Sorted by their newest revision, descending."""


class ProjectHistory:
    """Its methods block, so don't call them on the event loop."""

    def __init__(self, store: JobStore) -> None:
        self._query = store.database.query

    def list_projects(self) -> ProjectList:
        rows = self._query(
            "SELECT project, name, created_at, accepted_at, count(*) AS count, max(number) AS last"
            " FROM revisions GROUP BY project ORDER BY last DESC"
        )
        projects = [
            ProjectSummary(project=row["project"], revisions=row["count"], latest=_to_revision(row))
            for row in rows
        ]
        return ProjectList(projects=projects)

    def load_project(
        self, project: str, limit: int, before: int | None = None, case: str | None = None
    ) -> Project:
        """Return all cases, or only `case`, over the last `limit` revisions before `before`."""
        newest_first = self._list_revisions(project, limit + 1, before)
        revisions = newest_first[:limit][::-1]
        histories = defaultdict(list)
        for name in (revision["name"] for revision in revisions):
            for job in self.list_effective_jobs(project, name, case):
                result = {"revision": name, "job": job["id"], "status": job["status"]}
                result |= {"cause": job["cause"], "score": read_score(job)}
                histories[job["case"]].append(result)
        findings = self._load_findings(histories)
        cases = [
            Case.model_validate({"case": name, "history": history, "findings": findings[name]})
            for name, history in sorted(histories.items())
        ]
        cursor = revisions[0]["number"] if newest_first[limit:] else None
        page = list(map(_to_revision, revisions))
        return Project(project=project, revisions=page, cases=cases, next=cursor)

    def iterate_revisions(self, project: str, before: int) -> Iterator[sqlite3.Row]:
        """Yield the revisions whose number is below `before`, newest first."""
        while rows := self._list_revisions(project, _PAGE_SIZE, before):
            yield from rows
            before = rows[-1]["number"]

    def list_pending_job_ids(self, project: str, revision: str, against: str | None) -> list[str]:
        """List unfinished jobs of `revision`, and of `against` or else of all earlier revisions."""
        number = self.get_revision(project, revision)["number"]
        rows = self._query(
            "SELECT id FROM jobs JOIN revisions r ON (r.project, r.name) = (jobs.project, revision)"
            " WHERE finished_at IS NULL AND r.project = :project"
            " AND (r.name IN (:revision, :against) OR :against IS NULL AND r.number < :number)",
            {"project": project, "revision": revision, "against": against, "number": number},
        )
        return [row["id"] for row in rows]

    def _list_revisions(self, project: str, limit: int, before: int | None) -> list[sqlite3.Row]:
        """Return a page of revisions, newest first. Raise NotFoundError for an unknown project."""
        rows = self._query(_REVISIONS, (project, before or MAX_REVISION_NUMBER, limit))
        if not rows and not self._query(_REVISIONS, (project, MAX_REVISION_NUMBER, 1)):
            raise NotFoundError(f"there is no project {project!r}")
        return rows

    def get_revision(self, project: str, revision: str) -> sqlite3.Row:
        sql = "SELECT * FROM revisions WHERE project = ? AND name = ?"
        if rows := self._query(sql, (project, revision)):
            return rows[0]
        latest = self._list_revisions(project, 1, None)[0]["name"]
        raise NotFoundError(f"{project!r} has no revision {revision!r}; its latest is {latest!r}")

    def list_effective_jobs(
        self, project: str, revision: str | None, case: str | None = None
    ) -> list[sqlite3.Row]:
        """Return the job that counts for each case of `revision`. None has no jobs."""
        values = {"project": project, "revision": revision, "case": case}
        return self._query(_EFFECTIVE_JOBS, values) if revision else []

    def _load_findings(self, histories: dict[str, list[dict[str, Any]]]) -> dict[str, list[Any]]:
        """Return the findings of each case's last completed job, with their first occurrence."""
        last_job_ids = {
            case: result["job"]
            for case, results in histories.items()
            for result in results
            if result["status"] == "done"
        }
        findings = defaultdict(list)
        for row in self._query(_FINDINGS_WITH_FIRST_JOB, (json.dumps([*last_job_ids.values()]),)):
            first = {"first_revision": row["revision"], "first_job": row["job"]}
            findings[row["case"]].append({"id": row["id"], "severity": row["severity"]} | first)
        return findings


def _to_revision(row: sqlite3.Row) -> Revision:
    is_accepted = bool(row["accepted_at"])
    return Revision(revision=row["name"], created_at=row["created_at"], accepted=is_accepted)

"""The stored format, its migrations, retention, and a full disk."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from service.errors import DiskFullError
from service.jobs.schemas import JobSummary
from service.jobs.store import JobStore
from service.requests.bodies import RequestBody
from service.settings import SetupError
from service.storage.database import Database
from service.storage.retention import run_retention
from testing.servers import wait_until

FIRST_MIGRATION = "CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept')"
SECOND_MIGRATION = "ALTER TABLE notes ADD COLUMN rank DEFAULT 1"


@pytest.fixture
def store(tmp_path):
    with closing(JobStore(tmp_path / "jobs.sqlite")) as job_store:
        yield job_store


def add_job(store, job_id, days_ago=None, content=b"{}"):
    now = datetime.now(UTC)
    job = JobSummary(id=job_id, kind="diagnose", status="queued", created_at=now - timedelta(100))
    store.add(job, RequestBody(content, "text/csv", (("label", "y"),)), None)
    if days_ago is not None:
        final_fields = {"status": "cancelled", "finished_at": now - timedelta(days_ago)}
        store.finish(job.model_copy(update=final_fields))


def list_job_ids(store):
    return {job.id for job in store.list_jobs(None, None, 10).jobs}


def test_older_format_is_migrated_and_newer_format_is_rejected(tmp_path):
    path = tmp_path / "file"
    Database(path, [FIRST_MIGRATION]).close()
    with closing(Database(path, [FIRST_MIGRATION, SECOND_MIGRATION])) as database:
        assert [tuple(row) for row in database.query("SELECT * FROM notes")] == [("kept", 1)]
    with pytest.raises(SetupError, match="format version 2"):
        Database(path, [FIRST_MIGRATION])


def test_failed_migration_is_rolled_back(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(SetupError):
        Database(
            path, [FIRST_MIGRATION, f"{SECOND_MIGRATION}; DELETE FROM notes; SELECT * FROM missing"]
        )
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchall() == [(1,)]
        assert connection.execute("SELECT * FROM notes").fetchall() == [("kept",)]


def test_body_round_trips(store):
    add_job(store, "job", content=bytes(range(256)))
    assert store.load_body("job") == RequestBody(bytes(range(256)), "text/csv", (("label", "y"),))


def test_retention_deletes_only_jobs_finished_before_the_cutoff(store):
    add_job(store, "old", days_ago=2)
    add_job(store, "recent", days_ago=0.5)
    add_job(store, "unfinished")
    store.delete_finished_before(datetime.now(UTC) - timedelta(1))
    assert list_job_ids(store) == {"recent", "unfinished"}
    with run_retention(store.delete_finished_before, days=1e-6):
        wait_until(lambda: list_job_ids(store) == {"unfinished"})


def test_deletion_frees_disk_space_and_leaves_no_copy(store, tmp_path):
    add_job(store, "first", content=b"private" * 2**20)
    add_job(store, "second", content=b"x" * 2**20)
    store.delete("first")
    file_bytes = b"".join(
        path.read_bytes() for path in tmp_path.iterdir() if "spare" not in path.name
    )
    assert len(file_bytes) < 2 * 2**20
    assert b"private" not in file_bytes
    assert store.load_body("second").content == b"x" * 2**20


def test_nearly_full_disk_rejects_new_jobs_but_allows_deletion(store, monkeypatch):
    add_job(store, "old")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(DiskFullError):
        add_job(store, "new")
    store.delete("old")
    assert not list_job_ids(store)


def test_spare_file_shrinks_at_startup_on_a_full_disk(store, tmp_path, monkeypatch):
    initial_size = (tmp_path / "jobs.sqlite-spare").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    JobStore(tmp_path / "jobs.sqlite").close()
    assert (tmp_path / "jobs.sqlite-spare").stat().st_size == initial_size - 2**20


def test_database_files_are_readable_only_by_their_owner(tmp_path):
    (tmp_path / "old").touch(0o644)
    with (
        closing(Database(tmp_path / "old", [FIRST_MIGRATION])),
        closing(Database(tmp_path / "new", [FIRST_MIGRATION])),
    ):
        modes = [p.stat().st_mode & 0o777 for p in tmp_path.iterdir() if "spare" not in p.name]
    assert modes == [0o600] * 6

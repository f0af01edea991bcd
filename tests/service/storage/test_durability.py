"""Backups, long external reads, group commit, and the retention of streams."""

import asyncio
import os
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

from service.settings import Settings
from service.storage import database as database_module
from service.storage.database import Database, GroupCommit
from service.streams.manager import StreamManager
from service.streams.store import StreamStore
from service.workers.admission import AdmissionPolicy
from testing import workloads
from testing.servers import ServerProcess, wait_until
from tmdiag.client import Client

MACHINE = {"nBits": 2, "nClasses": 2, "nClauses": 4}
CREATE_REQUEST = b'{"machine": {"nBits": 2, "nClasses": 2}}'
BATCH = b'{"seq": 0, "samples": {"bits": ["01"], "labels": [1]}}'


@pytest.mark.integration
def test_a_backup_during_stream_writes_is_private_and_restorable(server, tmp_path):
    job_url, output_directory = (
        server.submit_job(workloads.make_quick_request()),
        tmp_path / "restored" / "data",
    )
    report = server.fetch_report(job_url)
    command = [*server.program, "backup", output_directory]
    with Client(server.url) as client:
        stream = client.open_stream(MACHINE)
        stream.send(["01"], [1])
        with subprocess.Popen(command, env=server.env, cwd=tmp_path) as backup:
            while backup.poll() is None:
                stream.send(["01"], [1])
    assert backup.returncode == 0
    paths = [output_directory, *output_directory.iterdir()]
    assert {path.name for path in paths} == {"data", "jobs.sqlite", "streams.sqlite", "api-key"}
    assert not any(path.stat().st_mode & 0o077 for path in paths)
    second_run = subprocess.run(command, env=server.env, capture_output=True, text=True)
    assert (second_run.returncode, "exists" in second_run.stderr) == (2, True)

    with ServerProcess(output_directory.parent, wait_until_ready=False) as restored:
        assert restored.fetch_report(job_url) == report
        assert (
            1 <= restored.http.get(f"/v1/streams/{stream.id}").json()["nextSeq"] <= stream.next_seq
        )


def test_a_long_external_read_blocks_no_write_and_space_is_freed_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr(database_module, "_SHRINK_RETRY_SECONDS", 0.1)
    path = tmp_path / "store.sqlite"
    script = "CREATE TABLE notes (text); INSERT INTO notes VALUES (zeroblob(8000000))"

    def delete_and_write():
        for statement in ("DELETE FROM notes", "INSERT INTO notes VALUES ('new')"):
            with database.transaction() as sql:
                sql.execute(statement)
            database.shrink()

    with closing(Database(path, [script])) as database, ThreadPoolExecutor(1) as executor:
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM notes").fetchall()
            executor.submit(delete_and_write).result(30)  # under SQLite's busy timeout of 60 s
        wait_until(lambda: path.stat().st_size + os.path.getsize(f"{path}-wal") < 10**6, 60)


def test_writers_share_a_flush_but_never_one_that_had_already_started():
    started, release, flushes = threading.Event(), threading.Event(), []

    def flush():
        started.set()
        release.wait(60)
        flushes.append("flush")

    async def write(commits):
        await commits.wait_until_durable()
        return len(flushes)

    async def write_concurrently():
        with closing(GroupCommit(flush)) as commits:
            first = asyncio.create_task(write(commits))
            await asyncio.to_thread(started.wait)
            later = asyncio.gather(*(write(commits) for _ in range(5)))
            await asyncio.sleep(0)
            release.set()
            await first
            return await later

    assert asyncio.run(write_concurrently()) == [2] * 5


@pytest.fixture
def manager(tmp_path):
    with closing(
        StreamManager(tmp_path / "streams.sqlite", AdmissionPolicy(Settings()))
    ) as stream_manager:
        yield stream_manager


def test_a_batch_is_in_the_flushed_log_before_it_is_acknowledged(manager, tmp_path, monkeypatch):
    flushed_logs = []
    monkeypatch.setattr(os, "fsync", lambda file: flushed_logs.append(os.pread(file, 10**7, 0)))

    async def post_batch():
        stream = await manager.open_stream(CREATE_REQUEST, "", {})
        assert CREATE_REQUEST in flushed_logs[-1]
        await manager.post_batch(stream.id, BATCH)

    asyncio.run(post_batch())
    assert flushed_logs[-1] == (tmp_path / "streams.sqlite-wal").read_bytes()
    assert BATCH in flushed_logs[-1]


def test_retention_counts_a_read_as_a_use_also_after_a_restart(tmp_path):
    async def open_streams():
        return [(await manager.open_stream(CREATE_REQUEST, "", {})).id for _ in range(3)]

    with closing(
        StreamManager(tmp_path / "streams.sqlite", AdmissionPolicy(Settings()))
    ) as manager:
        _idle, read_before_restart, read_after_restart = asyncio.run(open_streams())
    cutoff = datetime.now(UTC)
    with closing(StreamStore(tmp_path / "streams.sqlite")) as store:
        store.get_info(read_before_restart)
    with closing(StreamStore(tmp_path / "streams.sqlite")) as store:
        store.get_info(read_after_restart)
        store.delete_idle_since(cutoff)
        assert [stream.id for stream in store.list_streams().streams] == [
            read_after_restart,
            read_before_restart,
        ]
        store.delete_idle_since(datetime.now(UTC))
        assert store.count() == 0

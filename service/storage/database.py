"""Versioned SQLite files, whose commits survive a crash or a power failure, and their backup."""

import asyncio
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from service.errors import DiskFullError
from service.settings import API_KEY_FILE, SetupError

# New work is rejected below this much free disk space, so that results and deletions still fit.
_RESERVE_BYTES = 16 * 2**20
# Crash recovery and deletions need disk space, and other processes may fill the disk. A spare file
# reserves that space, and is truncated one step at a time.
_SPARE_BYTES, _SPARE_STEP_BYTES = 4 * 2**20, 2**20
_BUSY_TIMEOUT_MS = 60_000
# A checkpoint holds the write lock while it waits for readers, so it waits only for short reads.
_CHECKPOINT_TIMEOUT_MS, _SHRINK_RETRY_SECONDS = 20, 5.0
_MIN_SQLITE_VERSION = (3, 34)
_DISK_FULL = "the disk that holds TMDIAG_DATA_DIR is full: free some space, or delete old jobs"


class Database:
    """Thread-safe. Its methods block, so don't call them on the event loop.

    `migrations` are SQL scripts, and the format version is the number that have been applied.
    To change the format, append one. Never edit one that has been released.

    Without `sync_on_commit`, a commit doesn't wait for the disk. It survives a crash of the
    process at once, and a power failure after the next call of `flush`.
    """

    def __init__(
        self, path: Path, migrations: Sequence[str], *, sync_on_commit: bool = True
    ) -> None:
        self._path = path
        self._write_lock, self._read_lock = threading.Lock(), threading.Lock()
        self._shrink_timer: threading.Timer | None = None
        self._is_closed = False
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise SetupError(f"this Python has SQLite {sqlite3.sqlite_version}; tmdiag needs 3.34")
        _restrict_permissions(path)
        self._resize_spare_file()
        try:
            with ExitStack() as on_failure:
                self._writer = on_failure.enter_context(closing(_connect(path)))
                self._migrate(migrations)
                if not sync_on_commit:
                    self._writer.execute("PRAGMA synchronous = NORMAL")
                self._reader = _connect(path)  # separate, so that no read waits for a write
                on_failure.pop_all()
        except sqlite3.Error as error:
            raise SetupError(f"{path} can't be opened: {error}") from None

    def query(self, sql: str, values: Sequence[Any] | Mapping[str, Any] = ()) -> list[sqlite3.Row]:
        with self._read_lock:
            return self._reader.execute(sql, values).fetchall()

    @contextmanager
    def transaction(self, new_bytes: int = 0) -> Iterator[sqlite3.Connection]:
        """Commit the block atomically. Raise DiskFullError unless `new_bytes` of new work fit."""
        if not new_bytes:
            self._resize_spare_file()
        # Data is written twice: to the log, and from there to the file.
        elif shutil.disk_usage(self._path).free < 2 * new_bytes + _RESERVE_BYTES:
            raise DiskFullError(_DISK_FULL)
        try:
            with self._write_lock, self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                yield self._writer
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise DiskFullError(_DISK_FULL) from None
            if error.sqlite_errorcode == sqlite3.SQLITE_IOERR_WRITE:  # such as over a disk quota
                raise DiskFullError(f"a write failed; most likely {_DISK_FULL}") from None
            raise

    def execute(self, statement: str, *values: object) -> int:
        """Commit one statement, and return the number of rows that it changed."""
        with self.transaction() as sql:
            return sql.execute(statement, values).rowcount

    def delete_rows(self, table: str, condition: str, *values: str) -> None:
        """Delete the rows that match the SQL `condition`, and shrink the file."""
        if self.execute(f"DELETE FROM {table} WHERE {condition}", *values):
            self.shrink()

    def flush(self) -> None:
        """Make every commit so far durable, also those of other processes. No write waits for it.

        A commit is either in the write-ahead log, or was flushed by the checkpoint that moved it.
        """
        # SQLite holds no lock on this file, which closing a descriptor would drop.
        _sync_path(f"{self._path}-wal")

    def shrink(self) -> None:
        """Return deleted rows' pages to the file system, in steps that need little disk space.

        While a long read, such as a backup, needs those rows, it is retried in the background.
        """
        with suppress(sqlite3.OperationalError):  # on a full disk, SQLite reuses the pages later
            while self._shrink_one_step():
                pass

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._is_closed = True
            if self._shrink_timer:
                self._shrink_timer.cancel()
            self._reader.close()
            self._writer.close()

    def _resize_spare_file(self) -> None:
        """Release one step of the spare file if the disk is full, or refill it if it is not."""
        spare, free = Path(f"{self._path}-spare"), shutil.disk_usage(self._path).free
        with suppress(OSError), spare.open("ab") as file:
            if free < _SPARE_STEP_BYTES:
                file.truncate(max(0, file.tell() - _SPARE_STEP_BYTES))
            elif free > _RESERVE_BYTES + _SPARE_BYTES:
                file.write(os.urandom(max(0, _SPARE_BYTES - file.tell())))  # incompressible

    def _shrink_one_step(self) -> bool:
        """Free up to 1,024 pages. Return whether another step can free more."""
        with self._write_lock:
            if self._is_closed:
                return False
            page_count = self._count_free_pages()
            if self._try_checkpoint():
                self._writer.executescript("PRAGMA incremental_vacuum(1024)")
                if self._try_checkpoint():
                    return 0 < self._count_free_pages() < page_count
            if self._shrink_timer:
                self._shrink_timer.cancel()
            self._shrink_timer = threading.Timer(_SHRINK_RETRY_SECONDS, self.shrink)
            self._shrink_timer.daemon = True
            self._shrink_timer.start()
            return False

    def _try_checkpoint(self) -> bool:
        """Empty the write-ahead log. Return False if a reader still needs it."""
        self._writer.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MS}")
        try:
            is_busy, _, _ = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        finally:
            self._writer.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
        return not is_busy

    def _count_free_pages(self) -> int:
        return int(self._writer.execute("PRAGMA freelist_count").fetchone()[0])

    def _migrate(self, migrations: Sequence[str]) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            raise SetupError(
                f"{self._path} has format version {version}, from a later release of tmdiag; "
                f"this one reads up to version {len(migrations)}"
            )
        for number, script in enumerate(migrations[version:], version + 1):
            with self._writer:
                self._writer.executescript(f"BEGIN; {script}; PRAGMA user_version = {number};")


class GroupCommit:
    """Concurrent writers share one call of `flush`, which makes all earlier commits durable."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._executor = ThreadPoolExecutor(1, "group-commit")
        self._lock = asyncio.Lock()
        self._next_flush: asyncio.Task[None] | None = None

    async def wait_until_durable(self) -> None:
        """Wait for a flush that starts after this call. One that is running may miss the commit."""
        self._next_flush = self._next_flush or asyncio.create_task(self._run_flush())
        await asyncio.shield(self._next_flush)

    def close(self) -> None:
        self._executor.shutdown()

    async def _run_flush(self) -> None:
        async with self._lock:
            self._next_flush = None
            await asyncio.wrap_future(self._executor.submit(self._flush))


def format_timestamp(timestamp: datetime) -> str:
    """Format a UTC time at a fixed width, so that text order is chronological order."""
    return timestamp.isoformat(timespec="microseconds")


def _restrict_permissions(path: Path) -> None:
    """Set mode 0600. SQLite creates its -wal and -shm files with the main file's mode."""
    if not path.exists():  # closing any descriptor of the file would drop this process's locks
        path.touch(0o600)
    for suffix in ("", "-wal", "-shm"):
        with suppress(OSError):  # it is missing, or the file system has no modes
            Path(f"{path}{suffix}").chmod(0o600)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(
        path, timeout=_BUSY_TIMEOUT_MS / 1000, isolation_level=None, check_same_thread=False
    )
    connection.row_factory = sqlite3.Row
    try:
        connection.executescript("""
            PRAGMA auto_vacuum = INCREMENTAL;
            PRAGMA journal_mode = WAL;
            PRAGMA journal_size_limit = 8388608;
            PRAGMA synchronous = FULL;
            PRAGMA secure_delete = FAST;
            PRAGMA foreign_keys = ON;
        """)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def create_backup(data_directory: Path, output_directory: Path) -> None:
    """Atomically write an owner-only copy of `data_directory`, which may be in use."""
    databases = sorted(data_directory.glob("*.sqlite"))
    if not databases:
        raise SetupError(f"{data_directory} holds no jobs or streams; check TMDIAG_DATA_DIR")
    output_directory = output_directory.resolve()
    if output_directory.exists():
        raise SetupError(f"{output_directory} exists; name a new directory for the backup")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=output_directory.parent) as parent:
        staging = Path(parent, "data")
        staging.mkdir(0o700)
        for database in databases:
            _copy_database(database, staging / database.name)
        if (key_file := data_directory / API_KEY_FILE).exists():
            shutil.copyfile(key_file, staging / API_KEY_FILE)
        for path in staging.iterdir():
            path.chmod(0o600)
            _sync_path(path)
        _sync_path(staging)
        staging.rename(output_directory)
    _sync_path(output_directory.parent)


def _copy_database(source: Path, target: Path) -> None:
    """`VACUUM INTO` reads one snapshot. SQLite's backup API would restart after each write."""
    try:
        with closing(sqlite3.connect(source, timeout=60)) as connection:
            connection.execute("VACUUM INTO ?", (str(target),))
    except sqlite3.Error as error:
        raise SetupError(f"{source} can't be copied: {error}") from None


def _sync_path(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Streams in SQLite. Each batch is one transaction.

A stream's state is its last checkpoint plus the journal of the bodies posted since.
"""

import json
import sqlite3
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from service.errors import DiskFullError, NotFoundError
from service.storage.database import Database, format_timestamp
from tmdiag.data.request import JobMetadata
from tmdiag.streams.alerts import MAX_RECENT_ALERTS
from tmdiag.streams.schemas import Alert, BatchReceipt, StreamInfo, StreamList, StreamStatus

_STREAM_COLUMN = "stream INTEGER NOT NULL REFERENCES streams (number) ON DELETE CASCADE"
MIGRATIONS = (
    f"""
    CREATE TABLE streams (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        name TEXT,
        status TEXT NOT NULL DEFAULT 'open',
        created_at TEXT NOT NULL,
        updated_at TEXT NOT NULL,
        standing TEXT NOT NULL,
        idempotency_key TEXT UNIQUE,
        fingerprint BLOB NOT NULL
    );
    CREATE TABLE openings ({_STREAM_COLUMN} PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE checkpoints ({_STREAM_COLUMN} PRIMARY KEY, state BLOB NOT NULL);
    CREATE TABLE journal (
        {_STREAM_COLUMN}, seq INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (stream, seq)
    );
    CREATE TABLE batches (
        {_STREAM_COLUMN},
        seq INTEGER NOT NULL,
        fingerprint BLOB NOT NULL,
        samples_seen INTEGER NOT NULL,
        zipped_receipt BLOB NOT NULL,
        records BLOB NOT NULL,
        PRIMARY KEY (stream, seq)
    );
    CREATE TABLE alerts (
        {_STREAM_COLUMN}, number INTEGER NOT NULL, alert TEXT NOT NULL, PRIMARY KEY (stream, number)
    )
    """,
    """
    ALTER TABLE streams ADD COLUMN project TEXT;
    ALTER TABLE streams ADD COLUMN "case" TEXT;
    ALTER TABLE streams ADD COLUMN revision TEXT
    """,
    "ALTER TABLE streams ADD COLUMN read_at TEXT NOT NULL DEFAULT ''",
)
_STREAM_NUMBER = "(SELECT number FROM streams WHERE id = ?)"
_BATCHES_PER_READ = 200


class AcceptedBatch(NamedTuple):
    body: bytes
    fingerprint: bytes
    records: bytes
    receipt: BatchReceipt


class StreamStore:
    """All methods block, so call them off the event loop."""

    def __init__(self, path: Path) -> None:
        self._database = Database(path, MIGRATIONS, sync_on_commit=False)
        self._read_ids: set[str] = set()
        """Streams read since the last retention sweep, buffered so no read waits for a write."""

    def flush(self) -> None:
        """Make all earlier writes durable."""
        self._database.flush()

    def close(self) -> None:
        with suppress(DiskFullError):
            self._store_read_times()
        self._database.close()

    def count(self) -> int:
        return int(self._database.query("SELECT count(*) FROM streams")[0][0])

    def add(
        self, metadata: JobMetadata, body: bytes, status: StreamStatus, key: str, digest: bytes
    ) -> str:
        """Insert a stream with its creation `body`, idempotency `key` and hash. Return its id."""
        stream_id, now = uuid.uuid4().hex, _format_now()
        names = metadata.name, metadata.project, metadata.case, metadata.revision
        with self._database.transaction(new_bytes=len(body)) as sql:
            cursor = sql.execute(
                "INSERT INTO streams (id, created_at, updated_at, standing, idempotency_key,"
                ' fingerprint, name, project, "case", revision) VALUES (?,?,?,?,?,?,?,?,?,?)',
                (stream_id, now, now, status.model_dump_json(), key or None, digest, *names),
            )
            sql.execute("INSERT INTO openings VALUES (?, ?)", (cursor.lastrowid, body))
        return stream_id

    def find_by_idempotency_key(self, key: str) -> tuple[str, bytes] | None:
        """Return the id and fingerprint of the stream with this key."""
        sql = "SELECT id, fingerprint FROM streams WHERE idempotency_key = ?"
        return next(map(tuple, self._database.query(sql, (key,))), None)

    def append_batch(self, stream_id: str, batch: AcceptedBatch, checkpoint: bytes | None) -> str:
        """Store a batch, and either journal it or store `checkpoint`. Return its receipt's JSON."""
        receipt, receipt_json = batch.receipt, batch.receipt.model_dump_json()
        compressed = zlib.compress(receipt_json.encode(), 1, wbits=10)
        batch_row = receipt.seq, batch.fingerprint, receipt.samples_seen, compressed, batch.records
        with self._database.transaction(new_bytes=len(checkpoint or batch.body)) as sql:
            cursor = sql.execute("SELECT number FROM streams WHERE id = ?", (stream_id,))
            (number,) = _require_row(cursor.fetchall(), stream_id)
            update = "UPDATE streams SET standing = ?, updated_at = ? WHERE number = ?"
            sql.execute(update, (receipt_json, _format_now(), number))
            sql.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", (number, *batch_row))
            for alert in receipt.alerts:
                alert_row = number, alert.number, alert.model_dump_json()
                sql.execute("INSERT INTO alerts VALUES (?, ?, ?)", alert_row)
            if checkpoint:
                sql.execute("REPLACE INTO checkpoints VALUES (?, ?)", (number, checkpoint))
                sql.execute("DELETE FROM journal WHERE stream = ?", (number,))
            else:
                journal_row = number, receipt.seq, batch.body
                sql.execute("INSERT INTO journal VALUES (?, ?, ?)", journal_row)
        return receipt_json

    def find_receipt(self, stream_id: str, seq: int, fingerprint: bytes) -> bytes | None:
        """Return the receipt's JSON of the stored batch with this `seq` and `fingerprint`."""
        rows = self._database.query(
            "SELECT zipped_receipt FROM batches"
            f" WHERE stream = {_STREAM_NUMBER} AND seq = ? AND fingerprint = ?",
            (stream_id, seq, fingerprint),
        )
        return zlib.decompress(rows[0][0]) if rows else None

    def load(self, stream_id: str) -> tuple[bytes, bytes | None, list[bytes]]:
        """Return the stream's creation body, its checkpoint, and the bodies in its journal."""
        tables = "openings LEFT JOIN checkpoints USING (stream)"
        row = self._query_row(f"SELECT * FROM {tables} WHERE stream = {_STREAM_NUMBER}", stream_id)
        sql = "SELECT body FROM journal WHERE stream = ? ORDER BY seq"
        journal = [body for (body,) in self._database.query(sql, (row["stream"],))]
        return row["body"], row["state"], journal

    def iter_records(self, stream_id: str, first_sample: int, batch_count: int) -> Iterator[bytes]:
        """Yield the records of the first `batch_count` batches in reverse, to `first_sample`."""
        for stop_seq in range(batch_count, 0, -_BATCHES_PER_READ):
            rows = self._database.query(
                "SELECT samples_seen, records FROM batches"
                f" WHERE stream = {_STREAM_NUMBER} AND seq >= ? AND seq < ? ORDER BY seq DESC",
                (stream_id, stop_seq - _BATCHES_PER_READ, stop_seq),
            )
            _require_row(rows, stream_id)
            self._read_ids.add(stream_id)
            for samples_seen, records in rows:
                if samples_seen <= first_sample:
                    return
                yield records

    def is_open(self, stream_id: str) -> bool:
        """Return whether the stream accepts batches. Raise `NotFoundError` if it does not exist."""
        row = self._query_row("SELECT status FROM streams WHERE id = ?", stream_id)
        return bool(row["status"] == "open")

    def get_info(self, stream_id: str) -> StreamInfo:
        """Return the stream's status. Every reading route calls this, which defers retention."""
        row = self._query_row("SELECT * FROM streams WHERE id = ?", stream_id)
        self._read_ids.add(stream_id)
        return self._build_info(row, MAX_RECENT_ALERTS)

    def list_alerts(self, stream_id: str, start: int, stop: int) -> list[Alert]:
        rows = self._database.query(
            f"SELECT alert FROM alerts WHERE stream = {_STREAM_NUMBER}"
            " AND number >= ? AND number < ? ORDER BY number",
            (stream_id, start, stop),
        )
        return [Alert.model_validate_json(alert) for (alert,) in rows]

    def list_streams(
        self,
        name: str | None = None,
        status: str | None = None,
        before: int | None = None,
        limit: int = 100,
    ) -> StreamList:
        rows = self._database.query(
            "SELECT * FROM streams WHERE number < :before AND (:name IS NULL OR name = :name)"
            " AND (:status IS NULL OR status = :status) ORDER BY number DESC LIMIT :limit + 1",
            {"name": name, "status": status, "before": before or 2**63 - 1, "limit": limit},
        )
        streams = [self._build_info(row, 1) for row in rows[:limit]]
        return StreamList(streams=streams, next=rows[limit - 1]["number"] if rows[limit:] else None)

    def mark_closed(self, stream_id: str) -> None:
        update = "UPDATE streams SET status = 'closed', updated_at = ? WHERE id = ?"
        self._database.execute(f"{update} AND status = 'open'", _format_now(), stream_id)

    def delete(self, stream_id: str) -> None:
        self.is_open(stream_id)  # raises if it does not exist
        self._database.delete_rows("streams", "id = ?", stream_id)

    def delete_idle_since(self, cutoff: datetime) -> None:
        self._store_read_times()
        condition = "max(updated_at, read_at) < ?"
        self._database.delete_rows("streams", condition, format_timestamp(cutoff))

    def _store_read_times(self) -> None:
        if stream_ids := self._read_ids.copy():
            with self._database.transaction() as sql:
                values = [(_format_now(), stream_id) for stream_id in stream_ids]
                sql.executemany("UPDATE streams SET read_at = ? WHERE id = ?", values)
            self._read_ids -= stream_ids

    def _query_row(self, sql: str, stream_id: str) -> sqlite3.Row:
        return _require_row(self._database.query(sql, (stream_id,)), stream_id)

    def _build_info(self, row: sqlite3.Row, max_alerts: int) -> StreamInfo:
        """Combine a row of `streams` with its latest receipt, which is in the column `standing`."""
        status = json.loads(row["standing"])
        status.pop("seq", None)
        count = status["alertCount"]
        status["alerts"] = self.list_alerts(row["id"], count - max_alerts, count) if count else []
        columns = "id", "status", "created_at", "updated_at", *JobMetadata.model_fields
        return StreamInfo.model_validate({name: row[name] for name in columns} | status)


def _require_row(rows: list[sqlite3.Row], stream_id: str) -> sqlite3.Row:
    """Return the first of a stream's `rows`, or raise `NotFoundError` if there is none."""
    if not rows:
        raise NotFoundError(f"there is no stream {stream_id!r}")
    return rows[0]


def _format_now() -> str:
    return format_timestamp(datetime.now(UTC))

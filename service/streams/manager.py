"""Running stream operations: light ones in the server's process, and heavy ones in a child."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from fastapi.concurrency import run_in_threadpool

from service.errors import ConflictError
from service.storage.database import GroupCommit
from service.streams.store import AcceptedBatch, StreamStore
from service.workers import process_pool
from service.workers.admission import AdmissionPolicy, LightStreamLimits
from tmdiag.base.arrays import Array
from tmdiag.base.errors import InputError, LimitError
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.data.request import JobMetadata
from tmdiag.streams.batches import ParsedBatch, parse_batch
from tmdiag.streams.config import StreamConfig
from tmdiag.streams.export import ExportSelection, StreamExport
from tmdiag.streams.schemas import (
    BatchRequest,
    CreateStreamRequest,
    StreamInfo,
    StreamStatus,
    StreamTimeline,
    update_metadata,
)
from tmdiag.streams.stream import Stream

# A checkpoint is due when the journal reaches any of these, which bounds a stream's load time.
_JOURNAL_BATCHES, _JOURNAL_BYTES, _JOURNAL_SECONDS = 200, 4 * 2**20, 1.0

_child_processor: StreamProcessor | None = None


@dataclass
class _CachedStream:
    stream: Stream
    journal_fill: float = 0.0
    """The journal's size as a fraction of its maximum. At 1, a checkpoint replaces it."""

    def record_batch(self, body: bytes, batch: ParsedBatch) -> None:
        """Add the batch's share of the journal's count, replay time or bytes: the largest."""
        seconds = self.stream.config.cost.estimate_seconds(len(batch.records))
        shares = 1 / _JOURNAL_BATCHES, seconds / _JOURNAL_SECONDS, len(body) / _JOURNAL_BYTES
        self.journal_fill += max(shares)


class StreamProcessor:
    """Blocking operations on an LRU cache of streams. A stream allows one call at a time.

    New input is checked against `limits` before anything changes. Stored input passed them when it
    arrived, and must survive their lowering, so it is checked only against `load_limits`.
    """

    def __init__(
        self, store: StreamStore, limits: Limits, load_limits: Limits, cache_bytes: int
    ) -> None:
        self._store, self._limits, self._load_limits = store, limits, load_limits
        self._cache: LRUCache[str, _CachedStream] = LRUCache(
            cache_bytes, lambda entry: min(entry.stream.config.cost.resident_bytes, cache_bytes)
        )
        self._lock = threading.Lock()

    def validate_creation(
        self, body: bytes, query: dict[str, str]
    ) -> tuple[JobMetadata, StreamStatus]:
        """Check a `CreateStreamRequest` body, and return the stream's metadata and first status."""
        self._limits.check_json(body)
        request = CreateStreamRequest.from_json(body)
        metadata = update_metadata(request, query)
        stream = Stream.open(StreamConfig.from_request(request, self._limits))
        stream.warm_up_kernels()
        return metadata, stream.build_status()

    def post_batch(self, stream_id: str, body: bytes, keep_cached: bool = True) -> str | bytes:
        """Apply and store a batch, and return its receipt as JSON. A retry gets the stored receipt.

        Unless `keep_cached`, checkpoint and evict the stream, so that another process can load it.
        """
        try:
            return self._apply_batch(stream_id, body, force_checkpoint=not keep_cached)
        finally:
            if not keep_cached:
                self.evict(stream_id)

    def build_timeline(self, stream_id: str) -> StreamTimeline:
        return self.load(stream_id).stream.build_timeline()

    def create_export(self, stream_id: str, selection: ExportSelection) -> StreamExport:
        return StreamExport.from_stream(self.load(stream_id).stream, selection)

    def is_cached(self, stream_id: str) -> bool:
        with self._lock:
            return self._cache.get(stream_id) is not None  # `get` also marks it as recently used

    def evict(self, stream_id: str) -> None:
        with self._lock:
            self._cache.pop(stream_id, None)

    def load(self, stream_id: str) -> _CachedStream:
        """Return the cached stream. On a miss, restore its checkpoint and replay its journal."""
        with self._lock:
            if entry := self._cache.get(stream_id):
                return entry
        (creation_body, state, journal), limits = self._store.load(stream_id), self._load_limits
        limits.check_json(creation_body)
        config = StreamConfig.from_request(CreateStreamRequest.from_json(creation_body), limits)
        stream = Stream.restore(config, state) if state else Stream.open(config)
        stream.warm_up_kernels()
        entry = _CachedStream(stream)
        for body in journal:
            limits.check_json(body)
            batch = parse_batch(BatchRequest.from_json(body), config, limits)
            stream.apply_batch(stream.validate_batch(batch))
            entry.record_batch(body, batch)
        with self._lock:
            self._cache[stream_id] = entry
        return entry

    def _apply_batch(self, stream_id: str, body: bytes, force_checkpoint: bool) -> str | bytes:
        is_open, entry = self._store.is_open(stream_id), self.load(stream_id)
        self._limits.check_json(body)
        stream, request = entry.stream, BatchRequest.from_json(body)
        if request.seq < stream.state.next_seq:
            with suppress(InputError):  # an invalid batch is not a retry of an accepted one
                digest = parse_batch(request, stream.config, self._limits).compute_fingerprint()
                if stored_receipt := self._store.find_receipt(stream_id, request.seq, digest):
                    return stored_receipt
        if not is_open:
            raise ConflictError(f"stream {stream_id} is closed, and accepts no more batches")
        stream.require_next_seq(request.seq)
        batch = parse_batch(request, stream.config, self._limits)
        validated_batch = stream.validate_batch(batch, self._limits)
        try:
            receipt = stream.accept_batch(validated_batch)
            row = AcceptedBatch(body, batch.compute_fingerprint(), batch.records.tobytes(), receipt)
            entry.record_batch(body, batch)
            checkpoint = None
            if entry.journal_fill >= 1 or force_checkpoint:
                checkpoint, entry.journal_fill = stream.save(), 0.0
            return self._store.append_batch(stream_id, row, checkpoint)
        except BaseException:
            self.evict(stream_id)  # it is ahead of the store, which is authoritative
            raise


def _call_child_processor[R](
    config: tuple[Path, Limits, int], method: Callable[..., R], args: tuple[Any, ...]
) -> R:
    """Call `method` on this child process's `StreamProcessor`, which the first call creates."""
    global _child_processor
    if _child_processor is None:
        path, limits, cache_bytes = config
        _child_processor = StreamProcessor(StreamStore(path), limits, UNLIMITED, cache_bytes)
    return method(_child_processor, *args)


class StreamManager:
    """Serializes each stream's operations. A write is durable before it is acknowledged.

    Each heavy lane has one child, which caches its streams, so a stream always uses the same lane.
    """

    def __init__(self, path: Path, admission: AdmissionPolicy) -> None:
        self.store, self.admission = StreamStore(path), admission
        self._commits = GroupCommit(self.store.flush)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._create_lock = threading.Lock()
        limits, lane_count = admission.stream_limits, len(admission.heavy_stream_lanes)
        cache_bytes = int(limits.maximums["memory"]) // 2
        light_limits = LightStreamLimits(limits.maximums, limits.setting_names)
        self._processor = StreamProcessor(
            self.store, light_limits, LightStreamLimits(), cache_bytes
        )
        self._child_config = path, limits, cache_bytes // lane_count
        self._children: dict[int, process_pool.ChildProcess] = {}
        self._heavy_ids: set[str] = set()
        """Streams that are too heavy to load in the server's process."""

    def close(self) -> None:
        """Stop the children and close the store. Close `admission` first."""
        for child in self._children.values():
            child.terminate()
        self._commits.close()
        self.store.close()

    async def open_stream(self, body: bytes, key: str, query: dict[str, str]) -> StreamInfo:
        """Create a stream with the metadata in `query`, or return the one of idempotency `key`."""
        lane_index, validate = self._select_lane(body[:1000]), StreamProcessor.validate_creation
        metadata, status = await self.admission.run_light_or_heavy(
            "stream_loading",
            partial(validate, self._processor, body, query),
            partial(self._call_child, lane_index, validate, body, query),
            lane_index,
        )

        def add_stream() -> StreamInfo:
            fingerprint = hashlib.sha256(body + urlencode(query).encode()).digest()
            with self._create_lock:
                if existing := self.store.find_by_idempotency_key(key):
                    stream_id, stored_fingerprint = existing
                    if stored_fingerprint != fingerprint:
                        message = f"was used for another stream, {stream_id}"
                        raise InputError("Idempotency-Key", message)
                else:
                    self.admission.stream_limits.check("streams", self.store.count() + 1, "")
                    stream_id = self.store.add(metadata, body, status, key, fingerprint)
            return self.store.get_info(stream_id)

        info = await run_in_threadpool(add_stream)
        await self._commits.wait_until_durable()
        return info

    async def post_batch(self, stream_id: str, body: bytes) -> str | bytes:
        """Apply a batch, and return its receipt as JSON once it is durable."""

        def post_in_child(lane_index: int) -> str | bytes:
            post, keep_cached = StreamProcessor.post_batch, stream_id in self._heavy_ids
            return self._call_child(lane_index, post, stream_id, body, keep_cached)

        post_in_server = partial(self._processor.post_batch, stream_id, body)
        receipt = await self._run_exclusively(stream_id, post_in_server, post_in_child)
        await self._commits.wait_until_durable()
        return receipt

    async def compute_timeline(self, stream_id: str) -> StreamTimeline:
        return await self._read_stream(StreamProcessor.build_timeline, stream_id)

    async def create_export(self, stream_id: str, selection: ExportSelection) -> StreamExport:
        """Snapshot the stream without its records, which can be read while batches continue."""
        export = await self._read_stream(StreamProcessor.create_export, stream_id, selection)
        cell_count = export.n_samples * export.config.initial_machine.n_bits
        try:
            self.admission.limits.check("rows", export.n_samples, "samples")
            self.admission.limits.check("cells", cell_count, "samples")
        except LimitError as error:
            raise LimitError(error.field, f"{error.problem}; choose fewer with ?last=N") from None
        return export

    def load_records(self, stream_id: str, export: StreamExport) -> Array:
        """Read the export's samples as a structured array of shape (n_samples,). This blocks."""
        chunks = list(self.store.iter_records(stream_id, export.first_sample, export.n_batches))
        self.store.is_open(stream_id)  # raises if the stream was deleted meanwhile
        records = np.frombuffer(b"".join(reversed(chunks)), export.config.record_dtype)
        return records[len(records) - export.n_samples :]

    async def iter_in_export_lane(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        while chunk := await self.admission.export_lane.run(lambda: next(chunks, b"")):
            yield chunk

    async def close_stream(self, stream_id: str) -> StreamInfo:
        async with self._get_lock(stream_id):
            await run_in_threadpool(self.store.mark_closed, stream_id)
            await self._commits.wait_until_durable()
            return await run_in_threadpool(self.store.get_info, stream_id)

    async def delete_stream(self, stream_id: str) -> None:
        async with self._get_lock(stream_id):
            await run_in_threadpool(self.store.delete, stream_id)
            self._processor.evict(stream_id)
            self._heavy_ids.discard(stream_id)
            if (lane_index := self._select_lane(stream_id)) in self._children:
                evict = partial(self._call_child, lane_index, StreamProcessor.evict, stream_id)
                self.admission.heavy_stream_lanes[lane_index].submit(evict, lambda: False)
        await self._commits.wait_until_durable()

    async def _read_stream[R](self, method: Callable[..., R], stream_id: str, *args: object) -> R:
        """Call a read-only `method` of the `StreamProcessor` that can load the stream."""

        def read_in_child(lane_index: int) -> R:
            # A stored stream stays readable even if the memory limit has been lowered.
            with process_pool.limit_resources(process_pool.NO_RESOURCE_LIMITS):
                return self._call_child(lane_index, method, stream_id, *args)

        read_in_server = partial(method, self._processor, stream_id, *args)
        return await self._run_exclusively(stream_id, read_in_server, read_in_child)

    async def _run_exclusively[R](
        self, stream_id: str, server_work: Callable[[], R], child_work: Callable[[int], R]
    ) -> R:
        """Lock the stream and run `server_work`, or `child_work(lane_index)` if it is heavy."""

        def run_in_server() -> R:
            try:
                self._processor.load(stream_id)
            except process_pool.ResourceLimitError:
                self._heavy_ids.add(stream_id)
                raise
            try:
                return server_work()
            except process_pool.ResourceLimitError:
                self._processor.evict(stream_id)  # the child is about to change it
                raise

        lane_index = self._select_lane(stream_id)
        async with self._get_lock(stream_id):
            return await self.admission.run_light_or_heavy(
                "streaming" if self._processor.is_cached(stream_id) else "stream_loading",
                None if stream_id in self._heavy_ids else run_in_server,
                partial(child_work, lane_index),
                lane_index,
            )

    def _call_child[R](self, lane_index: int, method: Callable[..., R], *args: Any) -> R:
        """Call a `StreamProcessor` method in a heavy lane's child, replacing a lost child first."""
        if not ((child := self._children.get(lane_index)) and child.is_alive):
            child = self._children[lane_index] = process_pool.take_child()
        return child.call(partial(_call_child_processor, self._child_config, method, args))

    def _select_lane(self, key: str | bytes) -> int:
        return hash(key) % len(self.admission.heavy_stream_lanes)

    def _get_lock(self, stream_id: str) -> asyncio.Lock:
        return self._locks.setdefault(stream_id, asyncio.Lock())

"""The pool of resource-limited child processes, for work whose cost is unknown or high.

A child has its own GIL, is killed when a call exceeds its limits, and returns its memory on exit.
It is reused unless it has grown, so the overhead of most calls is well under a millisecond.
"""

import io
import math
import multiprocessing
import os
import pickle
import queue
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any, Literal, NamedTuple, cast

import psutil

from service.errors import ProcessLostError
from service.workers import bootstrap
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.base.errors import TmdiagError

_POLL_SECONDS = 0.02
_MAX_IDLE_GROWTH_BYTES = 64 * 2**20
# Forked children share their memory. Spawned ones do not, and start slowly.
_SPARE_COUNT, _MAX_IDLE_COUNT = (4, 16) if bootstrap.START_METHOD == "forkserver" else (1, 3)


class ResourceLimits(NamedTuple):
    """The bytes and CPU seconds that one call may add to a child's usage."""

    memory: float = math.inf
    cpu_seconds: float = math.inf


class ResourceLimitError(Exception):
    """A call was aborted because it exceeded, or would exceed, its resource limits."""


NO_RESOURCE_LIMITS = ResourceLimits()
_current_limits = ContextVar("resource_limits", default=NO_RESOURCE_LIMITS)
_idle_children: list[ChildProcess] = []


@contextmanager
def limit_resources(limits: ResourceLimits) -> Iterator[None]:
    """Apply `limits` to each child call that this thread makes within the block."""
    with _current_limits.set(limits):
        yield


def run_in_child[*Args, R](function: Callable[[*Args], R], *args: *Args) -> R:
    """Return `function(*args)`, computed in a pooled child. Both must be picklable."""
    with acquire_child() as child:
        return child.call(partial(function, *args))


@contextmanager
def acquire_child() -> Iterator[ChildProcess]:
    """Lease a child for the block, then return it to the pool, or terminate it if it has grown."""
    child = take_child()
    try:
        yield child
    finally:
        is_reusable = child.is_alive and child.memory_growth < _MAX_IDLE_GROWTH_BYTES
        if is_reusable and len(_idle_children) < _MAX_IDLE_COUNT:
            _idle_children.append(child)
        else:
            child.terminate()


def take_child() -> ChildProcess:
    """Remove a live child from the pool, or start one. The caller must terminate it."""
    with suppress(IndexError):
        while not (child := _idle_children.pop()).is_alive:
            child.terminate()
        return child
    return ChildProcess()


def start_spare_children() -> None:
    """Prefill the pool. This blocks until the kernels are compiled."""
    _idle_children.extend([ChildProcess() for _ in range(_SPARE_COUNT)])


class ChildProcess:
    """A process that runs one call at a time. Cancelling the calling thread terminates it."""

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        self._reader = io.BufferedReader(_PollingReader(self._socket, self._enforce_limits))
        self._writer, self._write_lock = self._socket.makefile("wb"), threading.Lock()
        self._max_usage, self._next_check_time = NO_RESOURCE_LIMITS, 0.0
        context: Any = multiprocessing.get_context(bootstrap.START_METHOD)
        self._process = context.Process(target=_serve_calls, args=(child_socket,), daemon=True)
        with child_socket:
            self._process.start()
        with self._terminate_on_error():
            self._monitor = psutil.Process(self._process.pid)
            pickle.load(self._reader)  # the child's readiness message
            self._initial_memory = self._measure_usage()[0]

    @property
    def is_alive(self) -> bool:
        return self._socket.fileno() >= 0 and bool(self._process.is_alive())

    @property
    def memory_growth(self) -> float:
        return self._measure_usage()[0] - self._initial_memory

    def call[R](self, function: Callable[[], R], on_message: Callable[[Any], None] = print) -> R:
        """Run `function` in the child. `on_message` gets what it passes to `ParentChannel.send`."""
        with self._terminate_on_error():
            usage_and_limits = zip(self._measure_usage(), _current_limits.get(), strict=True)
            self._max_usage = ResourceLimits(*map(sum, usage_and_limits))
            self._write("call", function)
            while (response := pickle.load(self._reader))[0] == "message":
                on_message(response[1])
        if response[0] == "error":
            raise response[1]
        return cast(R, response[1])

    def send(self, message: object) -> None:
        """Pass `message` to the child's `ParentChannel.on_message`. This is thread-safe."""
        with suppress(OSError, ValueError):  # the child has exited, which `call` reports
            self._write("message", message)

    def terminate(self) -> None:
        self._process.kill()
        with self._write_lock, suppress(OSError):
            self._writer.close()
        self._socket.close()

    def _write(self, kind: Literal["call", "message"], payload: object) -> None:
        # Pickled directly to the socket, a large body is sent without a copy and without the GIL.
        with self._write_lock:
            pickle.dump((kind, payload), self._writer, protocol=5)
            self._writer.flush()

    def _enforce_limits(self) -> None:
        """Raise if the calling thread is cancelled, or the child has exceeded its limits."""
        raise_if_cancelled()
        if time.monotonic() >= self._next_check_time:
            self._next_check_time = time.monotonic() + _POLL_SECONDS / 2
            memory, cpu_seconds = self._measure_usage()
            if memory > self._max_usage.memory or cpu_seconds > self._max_usage.cpu_seconds:
                raise ResourceLimitError

    def _measure_usage(self) -> tuple[int, float]:
        """Return the child's resident bytes and CPU seconds, or zeros if it has exited."""
        with suppress(psutil.NoSuchProcess):
            return bootstrap.measure_usage(self._monitor)
        return 0, 0

    @contextmanager
    def _terminate_on_error(self) -> Iterator[None]:
        """Kill the child if the block raises. A broken connection becomes `ProcessLostError`."""
        try:
            yield
        except BaseException as error:
            self.terminate()
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError | psutil.Error):
                raise ProcessLostError("the child process for this work exited") from error
            raise


class ParentChannel:
    """The connection to the server, for a function that runs in a child."""

    on_message: Callable[[Any], None] | None = None
    """Called on the listener thread. It is reset when the function returns."""
    _socket: socket.socket
    _lock = threading.Lock()

    @classmethod
    def send(cls, message: object, kind: Literal["message", "value", "error"] = "message") -> None:
        data = pickle.dumps((kind, message), protocol=5)
        with cls._lock, suppress(ConnectionError):  # the listener thread then exits this process
            cls._socket.sendall(data)


class _PollingReader(io.RawIOBase):
    """A socket reader that calls `on_poll` at least every `_POLL_SECONDS` while it blocks."""

    def __init__(self, connection: socket.socket, on_poll: Callable[[], None]) -> None:
        self._connection, self._on_poll = connection, on_poll

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            self._on_poll()
            if wait([self._connection], _POLL_SECONDS):
                return self._connection.recv_into(buffer)


def _serve_calls(connection: socket.socket) -> None:
    """Run a child's main loop: execute each received call, and send back its value or error."""
    ParentChannel._socket = connection
    calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
    threading.Thread(target=_listen_to_parent, args=(connection, calls), daemon=True).start()
    import_module("service.workers.preload")
    bootstrap.set_niceness(5)
    ParentChannel.send(None, "value")
    while True:
        try:
            ParentChannel.send(calls.get()(), "value")
        except (TmdiagError, MemoryError) as error:
            ParentChannel.send(error, "error")
        except Exception:  # sent as text, since not every exception can be unpickled
            ParentChannel.send(RuntimeError(traceback.format_exc()), "error")
        ParentChannel.on_message = None


def _listen_to_parent(connection: socket.socket, calls: queue.SimpleQueue[Any]) -> None:
    """Dispatch the server's calls and messages. Exit when the socket closes, as on its death."""
    try:
        reader = connection.makefile("rb")
        while True:
            kind, payload = pickle.load(reader)
            if kind == "call":
                calls.put(payload)
            elif on_message := ParentChannel.on_message:
                on_message(payload)
            del payload
    finally:
        os._exit(0)


class PickledValue:
    """A value as opaque bytes, which the server and Dask forward without unpickling.

    Dask's own serialization would give numba read-only and unaligned arrays, for which it
    recompiles every kernel. It would also make the scheduler unpickle our objects.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def from_value(cls, value: object) -> PickledValue:
        return cls(pickle.dumps(value, protocol=5))

    @cached_property
    def value(self) -> Any:
        return pickle.loads(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledValue, (self.data,)

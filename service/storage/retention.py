"""Periodic deletion of finished jobs and idle streams, if a retention period is set."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import structlog

from service.errors import DiskFullError
from tmdiag.base.cancellation import cancel_when
from tmdiag.base.errors import CancelledError

_MAX_INTERVAL_SECONDS = 60

log = structlog.get_logger(__name__)


@contextmanager
def run_retention(delete_before: Callable[[datetime], None], days: float | None) -> Iterator[None]:
    """During the block, periodically call `delete_before` with the time `days` ago, if set."""
    closing = threading.Event()

    def sweep(age: timedelta) -> None:
        while not closing.wait(min(_MAX_INTERVAL_SECONDS, max(age.total_seconds() / 10, 0.1))):
            try:
                with suppress(DiskFullError, CancelledError), cancel_when(closing.is_set):
                    delete_before(datetime.now(UTC) - age)
            except Exception:
                log.exception("a retention sweep failed")

    if days is None:
        yield
        return
    thread = threading.Thread(target=sweep, args=(timedelta(days),), name="retention")
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join()

"""Cooperative cancellation. Long computations call `raise_if_cancelled` several times a second."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tmdiag.base.errors import CancelledError

_is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


@contextmanager
def cancel_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Within the block, make `raise_if_cancelled` raise on this thread once `is_cancelled()`."""
    with _is_cancelled.set(is_cancelled):
        yield


def raise_if_cancelled() -> None:
    if _is_cancelled.get()():
        raise CancelledError

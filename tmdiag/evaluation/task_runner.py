"""Runs a study's tasks on an executor, by default a cancellable thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from functools import cache
from threading import Event
from typing import Any, Concatenate

from tmdiag.base.cancellation import cancel_when, raise_if_cancelled
from tmdiag.base.limits import count_usable_cores
from tmdiag.base.schema import JsonModel
from tmdiag.evaluation.study import Study

type StudyTask[**P, R] = Callable[Concatenate[Study, P], R]

_BATCH_SECONDS = 0.1  # a task costs a cluster about 7 ms of CPU, so small ones are batched
_POLL_SECONDS = 0.1


class CancellableThreadPool(ThreadPoolExecutor):
    """One thread per core. `shutdown` also cancels running tasks, so that Ctrl-C exits quickly."""

    def __init__(self) -> None:
        super().__init__(count_usable_cores())
        self._shutdown_event = Event()

    def submit[**P, R](self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return super().submit(cancel_when(self._shutdown_event.is_set)(fn), *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._shutdown_event.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


class Progress(JsonModel):
    """The progress of a report."""

    stage: str
    """The stage whose tasks are being awaited."""
    done: int
    """Number of finished tasks."""
    total: int
    """Number of tasks submitted so far. It grows, because results determine further tasks."""


class Deferred[R]:
    """A pending result. Calling it blocks until the result is available, and caches it."""

    def __init__(self, resolve: Callable[[], R]) -> None:
        self._resolve = cache(resolve)

    def __call__(self) -> R:
        return self._resolve()

    def map[T](self, function: Callable[[R], T]) -> Deferred[T]:
        return Deferred(lambda: function(self()))


class TaskRunner:
    """Submits each task as `function(study, ...)`, with a module-level function and one `Study`
    object, so that a remote executor transfers the study once. Tasks must not submit tasks.
    """

    def __init__(
        self, study: Study, executor: Executor, on_progress: Callable[[Progress], None] | None
    ) -> None:
        self.study, self._executor, self._on_progress = study, executor, on_progress
        self._futures: list[Future[Any]] = []

    def submit[**P, R](
        self, stage: str, task: StudyTask[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> Deferred[R]:
        future = self._executor.submit(task, self.study, *args, **kwargs)
        self._futures.append(future)
        return Deferred(lambda: self._wait_for_result(stage, future))

    def map[T, R](
        self, stage: str, task: StudyTask[[T], R], items: Sequence[T], cost: Callable[[T], float]
    ) -> Deferred[list[R]]:
        """Submit `task(study, item)` for each item, batched by `cost(item)` in nominal seconds."""
        batches: list[list[T]] = []
        batch_seconds = _BATCH_SECONDS
        for item in items:
            if batch_seconds >= _BATCH_SECONDS:
                batches.append([])
                batch_seconds = 0
            batches[-1].append(item)
            batch_seconds += cost(item)
        parts = [self.submit(stage, _run_batch, task, batch) for batch in batches]
        return Deferred(lambda: [result for part in parts for result in part()])

    def cancel_all(self) -> None:
        for future in self._futures:
            future.cancel()

    def _wait_for_result[R](self, stage: str, future: Future[R]) -> R:
        """Poll `future`, reporting progress and checking for cancellation between polls."""
        while not future.done():
            raise_if_cancelled()
            if self._on_progress:
                n_done = sum(other.done() for other in self._futures)
                self._on_progress(Progress(stage=stage, done=n_done, total=len(self._futures)))
            wait([future], _POLL_SECONDS)
        return future.result()


def _run_batch[T, R](study: Study, task: StudyTask[[T], R], items: list[T]) -> list[R]:
    return [task(study, item) for item in items]

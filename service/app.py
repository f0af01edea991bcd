"""The application factory, and the lifetime of the service's long-lived objects."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager
from importlib.metadata import version
from typing import Any

import filelock
from fastapi import Depends, FastAPI
from fastapi.middleware import Middleware
from fastapi_offline import FastAPIOffline

from service import problems
from service.jobs.queue import JobQueue
from service.jobs.store import JobStore
from service.middleware.access import DOCS_FILES_PATH, AccessMiddleware
from service.middleware.backpressure import BackpressureMiddleware
from service.middleware.tracing import TracingMiddleware
from service.projects import routes as projects
from service.projects.baselines import Baselines
from service.routes import health, jobs, negotiation, openapi, reports
from service.routes.context import ServiceContext
from service.settings import Settings, SetupError, load_api_key
from service.storage.retention import run_retention
from service.streams import routes as streams
from service.streams.manager import StreamManager
from service.web import routes as web
from service.web.rendering import BrowserMiddleware
from service.workers.admission import AdmissionPolicy
from service.workers.cluster.pool import WorkerPool
from service.workers.process_pool import run_in_child


@contextmanager
def open_context(settings: Settings) -> Iterator[ServiceContext]:
    """Open the job store, start the workers, and recover the unfinished jobs."""
    admission = AdmissionPolicy(settings)
    with (
        _lock_data_directory(settings),
        closing(JobStore(settings.data_dir / "jobs.sqlite")) as store,
        closing(WorkerPool(settings)) as pool,
        closing(JobQueue(store, pool, admission)) as queue,
    ):
        yield ServiceContext(settings, pool, store, queue, admission, admission.stopping)


def create_app(context: ServiceContext) -> FastAPI:
    settings, admission = context.settings, context.admission

    @asynccontextmanager
    async def create_request_state(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        baselines = Baselines(context.store, context.jobs, run_in_child)
        with (
            closing(StreamManager(settings.data_dir / "streams.sqlite", admission)) as manager,
            closing(admission),
            run_retention(baselines.delete_expired_jobs, settings.retention_days),
            run_retention(manager.store.delete_idle_since, settings.retention_days),
        ):
            yield {"context": context, "streams": manager}

    app = FastAPIOffline(
        title="tmdiag",
        summary="Diagnostics for Tsetlin Machines: is it the machine, or the data?",
        version=version("tmdiag"),
        lifespan=create_request_state,
        middleware=[
            Middleware(BackpressureMiddleware, admission.response_slots),
            Middleware(BrowserMiddleware),
            Middleware(TracingMiddleware),
            Middleware(AccessMiddleware, settings, load_api_key(settings)),
        ],
        dependencies=[Depends(negotiation.reject_unused_gate)],
        exception_handlers=problems.EXCEPTION_HANDLERS,
        responses=problems.describe_statuses(401, 403, 422, 500),
        generate_unique_id_function=lambda route: route.name,
        redoc_url=None,
        static_url=DOCS_FILES_PATH,
        swagger_ui_parameters={"validatorUrl": None},
    )
    routers = reports.router, jobs.router, reports.rerun_router
    for router in (*routers, projects.router, streams.router, health.router, web.router):
        app.include_router(router)
    openapi.extend_openapi(app)
    return app


def _lock_data_directory(settings: Settings) -> AbstractContextManager[object]:
    """Lock the directory, since two services on one store would run each other's jobs."""
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        return filelock.FileLock(settings.data_dir / "lock").acquire(timeout=2)
    except filelock.Timeout:
        raise SetupError(
            f"another service is using {settings.data_dir}; give this one its own TMDIAG_DATA_DIR"
        ) from None

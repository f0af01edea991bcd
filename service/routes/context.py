"""The service's long-lived objects, as a dependency of routes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Depends, Request

from service.jobs.queue import JobQueue
from service.jobs.schemas import JobSummary
from service.jobs.store import JobStore
from service.requests.bodies import QueryPairs, RequestBody, receive_body
from service.settings import Settings
from service.workers.admission import AdmissionPolicy, WorkCategory
from service.workers.cluster.pool import WorkerPool
from service.workers.process_pool import run_in_child
from tmdiag.base.limits import Limits


@dataclass(frozen=True)
class ServiceContext:
    settings: Settings
    pool: WorkerPool
    store: JobStore
    jobs: JobQueue
    admission: AdmissionPolicy
    stopping: asyncio.Event
    """Set when a shutdown begins. Any handler that keeps a request open must then return."""

    def find_job(self, id_prefix: str) -> JobSummary:
        return self.jobs.get(self.store.resolve_id(id_prefix))

    async def process_body[R](
        self,
        request: Request,
        category: WorkCategory,
        function: Callable[[RequestBody, Limits], R],
        query: QueryPairs = (),
    ) -> R:
        """Receive the body, and return `function(body, limits)`, computed in a child."""
        admission = self.admission
        async with receive_body(request, admission.limits, admission.body_quota, query) as body:
            work = partial(run_in_child, function, body, admission.limits)
            return await admission.run(category, len(body.content), work, request.is_disconnected)


async def _get_context(request: Request) -> ServiceContext:
    context: ServiceContext = request.state.context
    return context


Service = Annotated[ServiceContext, Depends(_get_context)]

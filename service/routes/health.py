"""The routes for liveness, readiness and metrics. `name` keeps each OpenAPI operation id."""

from typing import Literal

import prometheus_client
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse

from service import monitoring, problems
from service.routes.context import Service
from tmdiag.base.schema import JsonModel

router = APIRouter(tags=["health"])


class Health(JsonModel):
    """The service is alive."""

    status: Literal["ok"] = "ok"
    """Always `ok`."""


class Readiness(Health):
    """The service can compute."""

    workers: int
    """Workers that have their kernels loaded."""


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", name="alive")
async def check_liveness() -> Health:
    """Check that the service responds. It needs no key."""
    return Health()


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", name="ready", responses=problems.describe_statuses(503))
async def check_readiness(service: Service) -> Readiness:
    """Check that a worker is ready. It needs no key. Jobs posted earlier wait for one."""
    if not service.pool.is_ready:
        raise HTTPException(503, "no worker is ready yet")
    return Readiness(workers=service.pool.ready_worker_count)


@router.get("/metrics", name="prometheus_metrics", response_class=PlainTextResponse)
async def export_metrics(service: Service) -> Response:
    """Return the metrics in Prometheus's text format."""
    monitoring.WORKERS.set(service.pool.ready_worker_count)
    for status in ("queued", "running"):
        monitoring.JOBS.labels(status).set(service.jobs.count(status))
    content = prometheus_client.generate_latest()
    return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

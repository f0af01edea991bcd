"""Structured logging to standard error, and the Prometheus metrics of `/metrics`."""

import logging

import structlog
from prometheus_client import Counter, Gauge, Histogram

# Importing Dask gives each of these its own handler.
_DASK_LOGGERS = ("distributed", "distributed.client", "distributed.gc", "tornado.application")


def configure_logging(level: str) -> None:
    """Log as JSON lines, libraries included. Call this after importing Dask, which undoes it."""
    processors: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, *processors, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    renderer = structlog.processors.JSONRenderer()
    handler.setFormatter(formatter(processor=renderer, foreign_pre_chain=processors))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("service").setLevel(level)

    for name in _DASK_LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
        logger.setLevel(logging.INFO if level == "DEBUG" else logging.ERROR)


_BUCKETS = (0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300, 1800)  # in seconds

REQUESTS = Counter("tmdiag_http_requests", "Requests answered.", ["method", "route", "status"])
REQUEST_SECONDS = Histogram(
    "tmdiag_http_request_seconds", "Time to answer a request.", ["route"], buckets=_BUCKETS
)
JOB_SECONDS = Histogram(
    "tmdiag_job_seconds", "Time from acceptance to finish.", ["kind", "status"], buckets=_BUCKETS
)
JOBS = Gauge("tmdiag_jobs", "Unfinished jobs.", ["status"])
WORKERS = Gauge("tmdiag_workers", "Workers that are warm.")
TASK_RETRIES = Counter("tmdiag_task_retries", "Tasks rerun after a worker or scheduler was lost.")

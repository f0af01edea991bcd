"""An HTTP client for the service's jobs, projects and streams."""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic_core import to_json

from tmdiag.base.errors import TmdiagError
from tmdiag.evaluation.task_runner import Progress
from tmdiag.machine.descriptions import describe_machine, export_learned_arrays
from tmdiag.machine.machine import Machine
from tmdiag.models.tuned_model import TunedModel, load_model
from tmdiag.reports.revisions import RevisionComparison
from tmdiag.reports.schemas import Report
from tmdiag.streams.schemas import BatchReceipt, StreamInfo, StreamList, StreamTimeline

JobInput = str | os.PathLike[str] | Mapping[str, Any]

# No read timeout: the service parses a body before it responds, which is slow for a large one.
_UPLOAD_TIMEOUT = httpx.Timeout(None, connect=10)
_RETRYABLE_STATUSES = (None, 429, 502, 503, 504)


class ServiceError(TmdiagError):
    """The service returned an error `status`, or was unreachable: then `status` is None."""

    def __init__(self, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.status = status


class Client:
    """`url` and `api_key` default to `TMDIAG_URL` and `TMDIAG_API_KEY`.

    While the service is unreachable or overloaded, a call retries for up to `patience` seconds,
    with exponential backoff or as `Retry-After` says. Retries are idempotent.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, patience: float = 10.0
    ) -> None:
        url = url or os.environ.get("TMDIAG_URL", "http://127.0.0.1:8000")
        api_key = api_key or os.environ.get("TMDIAG_API_KEY")
        headers = {"Accept": "application/json"}
        headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=30)
        self._retry_timeout = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def diagnose(self, source: JobInput, **settings: Any) -> Report:
        """Diagnose a file or a request's fields. Keywords are parameters, such as `project`."""
        return Report.model_validate_json(self._run_source("diagnose", source, settings))

    def tune(self, source: JobInput, **settings: Any) -> TunedModel:
        """Tune a model on the service. The arguments are those of `diagnose`."""
        return load_model(self._run_source("tune", source, settings))

    def run_job(
        self,
        kind: str,
        files: Mapping[str, Any],
        parameters: Iterable[tuple[str, str]],
        fail_on: Iterable[str] = (),
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> bytes:
        """Submit a job, wait for it across restarts of the service, and return its result's JSON.

        Ctrl-C cancels the job. The terms of `fail_on` are validated, but not applied.
        """
        form: dict[str, list[str]] = {}
        for name, value in parameters:
            form.setdefault(name, []).append(value)
        headers = {"Prefer": "respond-async", "Idempotency-Key": uuid.uuid4().hex}
        options: dict[str, Any] = {"params": {"checkFailOn": list(fail_on)}, "headers": headers}
        options["timeout"] = _UPLOAD_TIMEOUT
        response = self.call("POST", f"/v1/{kind}", files=files, data=form, **options)
        try:
            path = self._wait_for_job(response.json(), on_progress)
        except json.JSONDecodeError, KeyError:
            raise ServiceError("the response is not that of a tmdiag service") from None
        # If the job failed or was cancelled, this request raises its error.
        return self.call("GET", f"{path}/{'model' if kind == 'tune' else 'report'}").content

    def project(self, project: str, **query: Any) -> Any:
        """Fetch a project's cases and their history. `query` takes `case`, `limit` and `before`."""
        return self.call("GET", f"/v1/projects/{quote(project, safe='')}", params=query).json()

    def revision(
        self, project: str, revision: str, *, raises: bool = True, **query: Any
    ) -> RevisionComparison:
        """Compare a revision with its baseline, or `against`. If `raises`, `failOn` can raise."""
        query = {name: value for name, value in query.items() if value is not None}
        path = _build_revision_path(project, revision)
        response = self.call("GET", path, params=query, allow=200 if raises else 412)
        return RevisionComparison.model_validate_json(response.content)

    def accept(self, project: str, revision: str, *, revoke: bool = False) -> None:
        """Make a revision a baseline for later ones regardless of its verdict, or revoke that."""
        path = _build_revision_path(project, revision)
        self.call("DELETE" if revoke else "POST", f"{path}/accept")

    def open_stream(self, machine: Machine | dict[str, Any], **fields: Any) -> RemoteStream:
        """Create a stream for a machine or its settings. `fields` are `name`, `project` etc."""
        machine = dict(describe_machine(machine)) if isinstance(machine, Machine) else machine
        body, headers = {"machine": machine, **fields}, {"Idempotency-Key": uuid.uuid4().hex}
        return RemoteStream(self, self.call("POST", "/v1/streams", body, headers=headers))

    def resume_stream(self, stream_id: str) -> RemoteStream:
        return RemoteStream(self, self.call("GET", f"/v1/streams/{stream_id}"))

    def list_streams(self) -> list[StreamInfo]:
        return StreamList.model_validate_json(self.call("GET", "/v1/streams").content).streams

    def call(
        self, method: str, path: str, body: Any = None, *, allow: int = 200, **options: Any
    ) -> httpx.Response:
        """Send `body` as JSON, with retries. A status other than 2xx or `allow` raises."""
        content = None if body is None else _serialize_json(body)
        if content:
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        deadline, backoff = time.monotonic() + self._retry_timeout, 0.05
        while True:
            try:
                response = self._http.request(method, path, content=content, **options)
                if response.is_success or response.status_code == allow:
                    return response
                error, delay = _build_error(response), max(backoff, _parse_retry_after(response))
            except httpx.TransportError as cause:
                error = ServiceError(f"no answer from {self._http.base_url}: {cause}")
                delay = backoff
            if error.status not in _RETRYABLE_STATUSES or time.monotonic() + delay > deadline:
                raise error
            time.sleep(delay)
            backoff = min(2 * backoff, 1.0)

    def _run_source(self, kind: str, source: JobInput, settings: Mapping[str, Any]) -> bytes:
        if isinstance(source, Mapping):
            file = "request", _serialize_json(source)
        else:
            file = Path(source).name, Path(source).read_bytes()
        pairs = [(name, text) for name in settings for text in _to_form_values(settings[name])]
        return self.run_job(kind, {"file": file}, pairs)

    def _wait_for_job(self, job: dict[str, Any], on_progress: Callable[[Progress], None]) -> str:
        """Long-poll until `job` has finished, and return its URL path."""
        path = f"/v1/jobs/{job['id']}"
        try:
            while job["status"] in ("queued", "running"):
                progress = job["progress"] or {"stage": job["status"], "done": 0, "total": 0}
                on_progress(Progress(**progress))
                job = self.call("GET", path, headers={"Prefer": "wait=1"}).json()
        except KeyboardInterrupt:
            with suppress(ServiceError):
                self.call("POST", f"{path}/cancel")
            raise
        return path


class RemoteStream:
    """A handle to a stream on the service, which assigns each batch its sequence number."""

    def __init__(self, client: Client, response: httpx.Response) -> None:
        info = StreamInfo.model_validate_json(response.content)
        self.id, self.next_seq = info.id, info.next_seq
        self._client, self._path = client, f"/v1/streams/{info.id}"

    def send(
        self,
        bits: Any = (),
        labels: Any = (),
        *,
        predictions: Any = None,
        snapshot: Any = None,
        **columns: Any,
    ) -> BatchReceipt:
        """Post a batch. `columns` are any of `order`, `rounds`, `resolved_at` and `within`.

        `snapshot` is a `Machine` or its teams. If no response arrives, send the same batch again.
        """
        samples = {"bits": bits, "labels": labels, **columns}
        batch = {"seq": self.next_seq, "samples": samples, "predictions": predictions}
        if isinstance(snapshot, Machine):
            batch |= export_learned_arrays(snapshot)
        elif snapshot is not None:
            batch["teams"] = snapshot
        response = self._client.call("POST", f"{self._path}/batches", batch)
        self.next_seq += 1
        return BatchReceipt.model_validate_json(response.content)

    def fetch_info(self) -> StreamInfo:
        return StreamInfo.model_validate_json(self._client.call("GET", self._path).content)

    def fetch_timeline(self) -> StreamTimeline:
        response = self._client.call("GET", f"{self._path}/timeline")
        return StreamTimeline.model_validate_json(response.content)

    def export(self, **query: Any) -> Any:
        """Fetch the stream as a diagnosis request. `query` takes `last`, `since` and `teams`."""
        return self._client.call("GET", f"{self._path}/export", params=query).json()

    def diagnose(self, **query: Any) -> Report:
        """Diagnose the stream's samples. `query` is that of `export`, plus `project` etc."""
        response = self._client.call("POST", f"{self._path}/diagnose", params=query, timeout=None)
        return Report.model_validate_json(response.content)

    def close(self) -> None:
        self._client.call("POST", f"{self._path}/close")

    def delete(self) -> None:
        self._client.call("DELETE", self._path)


def _build_revision_path(project: str, revision: str) -> str:
    return f"/v1/projects/{quote(project, safe='')}/revisions/{quote(revision, safe='')}"


def _build_error(response: httpx.Response) -> ServiceError:
    is_problem = response.headers.get("Content-Type", "").startswith("application/problem+json")
    detail = response.json()["detail"] if is_problem else f"HTTP {response.status_code}"
    return ServiceError(str(detail), response.status_code)


def _parse_retry_after(response: httpx.Response) -> float:
    """Return the header's delay in seconds, or 0. A proxy may give it as an HTTP date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        if value.isdigit():
            return int(value)
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _serialize_json(value: Any) -> bytes:
    return to_json(value, fallback=lambda array: array.tolist())


def _to_form_values(value: Any) -> list[str]:
    """Convert a parameter to form values. Strings stay separate, as they may contain commas."""
    if isinstance(value, Machine):
        value = describe_machine(value)
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if all(isinstance(item, str) for item in items):
        return list(items)
    if all(isinstance(item, int | float) for item in items):
        return [_serialize_json(items).decode()[1:-1]]
    return [_serialize_json(value).decode()]

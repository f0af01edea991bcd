"""The routes under /v1/streams."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

from service.errors import NotFoundError
from service.jobs.schemas import JobOrigin, JobSummary
from service.middleware.backpressure import acquire_response_slot
from service.problems import describe_statuses
from service.requests.bodies import RequestBody, receive_body
from service.routes.jobs import PageCursor, PageSize
from service.routes.negotiation import list_other_parameters, reject_other_parameters
from service.routes.openapi import describe_json_body, describe_query_parameters
from service.routes.reports import SUBMISSION_RESPONSES
from service.routes.responses import IdempotencyKey, JobSubmitter, Submitter
from service.streams.manager import StreamManager
from service.workers.process_pool import run_in_child
from tmdiag.base.arrays import Array
from tmdiag.base.errors import locate_errors
from tmdiag.base.limits import Limits
from tmdiag.data.request import JobMetadata
from tmdiag.data.request import Request as DiagnosisRequest
from tmdiag.reports.schemas import Report
from tmdiag.streams import schemas
from tmdiag.streams.export import ExportSelection, StreamExport
from tmdiag.streams.schemas import DiagnoseStreamRequest, StreamInfo

router = APIRouter(tags=["streams"])

StreamId = Annotated[str, Path(alias="id", description="The stream's id.")]
_JSON = "application/json"
_EVENT_INTERVAL_SECONDS = 0.2
_NOT_FOUND = describe_statuses(404)
_UPLOAD_ERRORS = describe_statuses(413, 415, 429, 507)
_OPEN_BODY = describe_json_body(
    schemas.CreateStreamRequest,
    {"name": "guess factor", "machine": {"nBits": 4, "nClasses": 2, "nClauses": 20}},
)
_BATCH_BODY = describe_json_body(
    schemas.BatchRequest,
    {"seq": 0, "samples": {"bits": ["0110", "1010"], "labels": [1, 0]}, "predictions": [1, 1]},
)
_DIAGNOSE_BODY = describe_json_body(DiagnoseStreamRequest, {"options": {"targetAccuracy": 0.9}})
_DIAGNOSE_BODY["requestBody"]["required"] = False


def get_stream_manager(request: Request) -> StreamManager:
    manager: StreamManager = request.state.streams
    return manager


def _load_stream_info(request: Request, stream_id: StreamId) -> StreamInfo:
    return get_stream_manager(request).store.get_info(stream_id)


async def _parse_selection(request: Request) -> ExportSelection:
    """Read the export's selection from the query. A POST may also have job metadata there."""
    metadata_keys = JobMetadata.model_fields if request.method == "POST" else {}
    reject_other_parameters(request, *ExportSelection.model_fields, *metadata_keys)
    with locate_errors():
        return ExportSelection.model_validate(dict(list_other_parameters(request, *metadata_keys)))


StoredStream = Annotated[StreamInfo, Depends(_load_stream_info)]
Selection = Annotated[ExportSelection, Depends(_parse_selection)]


def _read_metadata(request: Request) -> dict[str, str]:
    """Return the query's non-empty `JobMetadata` fields."""
    query = request.query_params
    return {name: query[name] for name in JobMetadata.model_fields if query.get(name)}


async def _receive_content(request: Request) -> bytes:
    """Return the request's body, received under the limits for streams."""
    admission = get_stream_manager(request).admission
    async with receive_body(request, admission.stream_limits, admission.batch_quota) as body:
        return body.content


@router.post(
    "/v1/streams",
    status_code=201,
    responses=_UPLOAD_ERRORS,
    openapi_extra=_OPEN_BODY | describe_query_parameters(JobMetadata),
)
async def open_stream(
    request: Request, response: Response, idempotency_key: IdempotencyKey = ""
) -> StreamInfo:
    """Open a stream for one machine. A bot with several heads opens one for each."""
    manager, content = get_stream_manager(request), await _receive_content(request)
    info = await manager.open_stream(content, idempotency_key, _read_metadata(request))
    response.headers["Location"] = f"/v1/streams/{info.id}"
    return info


@router.post(
    "/v1/streams/{id}/batches",
    response_model=schemas.BatchReceipt,
    responses=_UPLOAD_ERRORS | describe_statuses(404, 409),
    openapi_extra=_BATCH_BODY,
)
async def post_batch(request: Request, stream_id: StreamId) -> Response:
    """Add samples, a snapshot or both. The batch is durable before the response is sent."""
    manager, content = get_stream_manager(request), await _receive_content(request)
    return Response(await manager.post_batch(stream_id, content), media_type=_JSON)


@router.get("/v1/streams")
def list_streams(
    request: Request,
    name: Annotated[str | None, Query(description="Only streams with this name.")] = None,
    status: Annotated[Literal["open", "closed"] | None, Query(description="Only these.")] = None,
    before: PageCursor = None,
    limit: PageSize = 100,
) -> schemas.StreamList:
    """List the streams, newest first."""
    return get_stream_manager(request).store.list_streams(name, status, before, limit)


@router.get("/v1/streams/{id}", responses=_NOT_FOUND)
async def get_stream(info: StoredStream) -> StreamInfo:
    """Return the stream's current status."""
    return info


@router.get("/v1/streams/{id}/timeline", responses=_NOT_FOUND)
async def get_timeline(request: Request, info: StoredStream) -> schemas.StreamTimeline:
    """Return both machines' metrics over the whole stream."""
    return await get_stream_manager(request).compute_timeline(info.id)


@router.get("/v1/streams/{id}/events", response_class=EventSourceResponse, responses=_NOT_FOUND)
async def follow_stream(
    request: Request,
    info: StoredStream,
    last_event_id: Annotated[
        int, Header(ge=-1, le=10**15, description="The number of the last alert received.")
    ] = -1,
) -> AsyncIterator[ServerSentEvent]:
    """Send each `alert`, a `status` on every change, and finally `closed` or `deleted`."""
    # Polling the store means that a slow client misses no alert and delays no batch.
    manager = get_stream_manager(request)
    store, next_alert, last_sent = manager.store, last_event_id + 1, None
    while not manager.admission.stopping.is_set():
        if info != last_sent:
            alert_range = next_alert, info.alert_count
            for alert in await run_in_threadpool(store.list_alerts, info.id, *alert_range):
                data = alert.model_dump_json()
                yield ServerSentEvent(event="alert", id=str(alert.number), raw_data=data)
            data = info.model_copy(update={"alerts": info.alerts[-1:]}).model_dump_json()
            yield ServerSentEvent(event="status", raw_data=data)
            if info.status == "closed":
                yield ServerSentEvent(event="closed", data={"id": info.id})
                return
        last_sent, next_alert = info, max(next_alert, info.alert_count)
        await asyncio.sleep(_EVENT_INTERVAL_SECONDS)
        try:
            info = await run_in_threadpool(store.get_info, info.id)
        except NotFoundError:
            yield ServerSentEvent(event="deleted", data={"id": info.id})
            return


@router.get(
    "/v1/streams/{id}/export",
    response_model=DiagnosisRequest,
    responses=describe_statuses(404, 413),
    openapi_extra=describe_query_parameters(ExportSelection),
)
async def export_stream(request: Request, info: StoredStream, selection: Selection) -> Response:
    """Return the stream as a body for `/v1/diagnose`."""
    manager = get_stream_manager(request)
    # The export is created twice, so that no snapshot is held during the wait for a slot.
    await acquire_response_slot((await manager.create_export(info.id, selection)).n_bytes)
    export = await manager.create_export(info.id, selection)
    chunks = export.iter_json(await run_in_threadpool(manager.load_records, info.id, export))
    return StreamingResponse(manager.iter_in_export_lane(chunks), media_type=_JSON)


@router.post(
    "/v1/streams/{id}/diagnose",
    response_model=Report,
    responses=SUBMISSION_RESPONSES | _NOT_FOUND,
    openapi_extra=_DIAGNOSE_BODY | describe_query_parameters(ExportSelection, JobMetadata),
)
async def diagnose_stream(
    info: StoredStream, selection: Selection, submitter: Submitter
) -> Response:
    """Diagnose the stream's export, as a job. The stream accepts batches meanwhile."""
    return await submitter.respond(await _submit_export(submitter, info, selection))


async def _submit_export(
    submitter: JobSubmitter, info: StreamInfo, selection: ExportSelection
) -> JobSummary:
    """Submit a diagnosis job whose body is the stream's export, extended by the request's body."""
    manager, fields = get_stream_manager(submitter.request), _read_metadata(submitter.request)
    content = await _receive_content(submitter.request)
    export = await manager.create_export(info.id, selection)
    # The score of a subset must not replace the whole stream's in its revision, unless requested.
    inherits_metadata = export.first_sample == 0 or bool(fields.keys() - {"name"})
    fields = {"name": info.name or f"stream {info.id[:8]}"} | fields
    metadata = schemas.update_metadata(info if inherits_metadata else JobMetadata(), fields)
    query = tuple(metadata.model_dump(exclude_none=True).items())

    def build_body() -> RequestBody:
        records, limits = manager.load_records(info.id, export), manager.admission.stream_limits
        export_json = run_in_child(_encode_export, export, records, content, limits)
        return RequestBody(export_json, _JSON, query)

    body_bytes = len(content) + export.n_bytes
    return await submitter.submit("diagnose", body_bytes, build_body, JobOrigin(stream=info.id))


def _encode_export(export: StreamExport, records: Array, content: bytes, limits: Limits) -> bytes:
    """Return the export as a JSON request, with the `DiagnoseStreamRequest` in `content`."""
    limits.check_json(content)
    overrides = DiagnoseStreamRequest.from_json(content.strip() or b"{}")
    return b"".join(export.iter_json(records, overrides))


@router.post("/v1/streams/{id}/close", responses=describe_statuses(404, 507))
async def close_stream(request: Request, stream_id: StreamId) -> StreamInfo:
    """Accept no more batches. The stream can still be read, exported and diagnosed."""
    return await get_stream_manager(request).close_stream(stream_id)


@router.delete("/v1/streams/{id}", status_code=204, responses=describe_statuses(404, 507))
async def delete_stream(request: Request, stream_id: StreamId) -> None:
    """Delete the stream with its samples. The jobs that diagnosed it remain."""
    await get_stream_manager(request).delete_stream(stream_id)

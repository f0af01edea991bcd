"""Response options: the format and the gate that a request asks for, and their application."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import mimeparse
from fastapi import Depends, HTTPException, Query, Request, Response

from service import problems
from service.jobs.schemas import Job, JobSummary
from service.requests.parameters import normalize_key
from tmdiag.base.errors import InputError
from tmdiag.evaluation.study import Study
from tmdiag.gate import NO_GATE, REPORT_TERMS, Gate
from tmdiag.render import view
from tmdiag.render.formats import FORMATS, find_format, render
from tmdiag.reports.revisions import AnyReport

GATE_HEADER = "Tmdiag-Gate"
_OPTION_KEYS = ("failon", "checkfailon", "format")
# Among types of equal quality, mimeparse picks the last.
_FORMAT_BY_TYPE = {
    media_type: entry.name
    for entry in reversed(FORMATS.values())
    for media_type in entry.media_types
}

Tolerance = Annotated[
    float, Query(ge=0, le=1, description="A score must move by more than this to count.")
]
# These only document the parameters in OpenAPI: `parse_response_options` reads all spellings.
_FailOn = Annotated[
    str | None,
    Query(alias="failOn", description="Comma-separated causes, severities and finding ids."),
]
_CheckFailOn = Annotated[
    str | None,
    Query(alias="checkFailOn", description="A gate to reject if it can't fail. Not applied."),
]
ComparisonFailOn = Annotated[
    str | None,
    Query(alias="failOn", description="`regression`, or causes and findings that are new."),
]
FormatName = Annotated[
    str | None, Query(description=f"{', '.join(FORMATS)}. It overrides the `Accept` header.")
]


def describe_responses(schema: str, description: str) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI responses of a route that returns `schema` in any format."""
    media_types = [entry.media_types[0] for entry in FORMATS.values() if entry.name != "json"]
    content = {media_type: {"schema": {"type": "string"}} for media_type in media_types}
    json_content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}
    failure_description = f"The {schema.lower()} fails the gate. `{GATE_HEADER}` says why."
    return {
        200: {"description": description, "content": content},
        412: {"description": failure_description, "content": json_content | content},
        **problems.describe_statuses(406, 413, 503),
    }


REPORT_RESPONSES = describe_responses("Report", "The report.")
JOB_RESPONSES = describe_responses("Report", "The job as JSON, or its report in another format.")


@dataclass(frozen=True)
class ResponseOptions:
    """A response's format and gate. It is pickled, and its methods run off the event loop."""

    format: str = "json"
    gate: Gate = NO_GATE
    checked_gate: Gate = NO_GATE
    """A gate that the client applies itself, and that is only validated here."""
    has_format_parameter: bool = False

    @property
    def needs_report(self) -> bool:
        """Whether a job's GET must wait for the job, and fail if it ends without a report."""
        return self.format != "json" or bool(self.gate)

    def validate_study(self, study: Study) -> None:
        """Raise `InputError` if a gate could never fail on the report of `study`."""
        self.gate.check_applicable(study)
        self.checked_gate.check_applicable(study)

    def build_location(self, job: JobSummary) -> str:
        """Return the job's URL with the query's format. It needs no gate, which rules out a 202."""
        return f"{job.url}?format={self.format}" if self.has_format_parameter else job.url

    def render_report(self, report: AnyReport) -> Response:
        return self._build_response(report, render(report, self.format, self.gate))

    def render_job_report(self, job: Job) -> Response:
        assert job.report
        response = self.render_report(job.report)
        response.headers["Location"] = job.url
        return response

    def render_job(self, job: Job) -> Response:
        """Render the job as JSON, or only its report for another format or a failed gate."""
        if job.report is None:
            return Response(job.model_dump_json(), media_type="application/json")
        if self.format != "json" or self.gate.failures(job.report):
            return self.render_report(job.report)
        return self._build_response(job.report, job.model_dump_json())

    def _build_response(self, report: AnyReport, content: str) -> Response:
        """Return `content` with the gate's header, and status 412 if `report` fails the gate."""
        failures, media_type = self.gate.failures(report), find_format(self.format).media_types[0]
        headers = {GATE_HEADER: view.format_gate_outcome(failures)} if self.gate else {}
        return Response(content, 412 if failures else 200, {"Vary": "Accept"} | headers, media_type)


def list_other_parameters(request: Request, *known_names: str) -> tuple[tuple[str, str], ...]:
    """Return the query's pairs, except the response options and `known_names`."""
    return tuple(
        (name, text)
        for name, text in request.query_params.multi_items()
        if name not in known_names and normalize_key(name) not in _OPTION_KEYS
    )


def reject_other_parameters(request: Request, *known_names: str) -> None:
    """Raise on an unknown query parameter. If ignored, a misspelt `failOn` passes every build."""
    for name, _ in list_other_parameters(request, *known_names):
        choices = ", ".join([*known_names, "failOn", "format"])
        raise InputError(name, f"unknown parameter; this route takes {choices}")


async def reject_unused_gate(request: Request) -> None:
    """Raise on `failOn` in a route without a 412 response, where it would pass every build."""
    keys = map(normalize_key, request.query_params) if request.scope["query_string"] else ()
    if "failon" in keys and 412 not in request.scope["route"].responses:
        raise InputError("failOn", "is not applied by this route; put it on a report or a revision")


def parse_response_options(
    request: Request, terms: tuple[str, ...] = REPORT_TERMS
) -> ResponseOptions:
    """Read the format and the gates from the query and `Accept`. A gate may use `terms`."""
    pairs = request.query_params.multi_items()
    gates, checked_gates, formats = (
        [text for name, text in pairs if normalize_key(name) == key] for key in _OPTION_KEYS
    )
    if checked_gates and (request.method != "POST" or terms is not REPORT_TERMS):
        raise InputError("checkFailOn", "is for a POST that makes a report; use failOn here")
    accept = ",".join(request.headers.getlist("accept"))
    format_name = find_format(formats[-1]).name if formats else _negotiate_format(accept)
    gate, checked_gate = Gate.parse(gates, terms), Gate.parse(checked_gates, terms)
    return ResponseOptions(format_name, gate, checked_gate, bool(formats))


@lru_cache(maxsize=64)
def _negotiate_format(accept: str) -> str:
    try:
        return _FORMAT_BY_TYPE[mimeparse.best_match(_FORMAT_BY_TYPE, accept.lower() or "*/*")]
    except KeyError, ValueError:
        media_types = ", ".join(entry.media_types[0] for entry in FORMATS.values())
        raise HTTPException(406, f"the Accept header allows none of {media_types}") from None


async def _parse_get_options(
    request: Request, fail_on: _FailOn = None, format: FormatName = None
) -> ResponseOptions:
    options = parse_response_options(request)
    reject_other_parameters(request)
    return options


async def _parse_post_options(
    request: Request, check: _CheckFailOn = None, fail_on: _FailOn = None, format: FormatName = None
) -> ResponseOptions:
    return parse_response_options(request)


GetResponseOptions = Annotated[ResponseOptions, Depends(_parse_get_options)]
PostResponseOptions = Annotated[ResponseOptions, Depends(_parse_post_options)]

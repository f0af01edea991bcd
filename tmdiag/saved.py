"""Parsing of a report that was saved as JSON."""

from typing import Any

from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.io.text import parse_json
from tmdiag.reports.migrations import SCHEMA_VERSION
from tmdiag.reports.schemas import Report


def read_report(content: bytes, limits: Limits = UNLIMITED) -> Report:
    """Parse the JSON of a report or of a finished job."""
    if not content.strip():
        raise InputError("", "is empty")
    limits.check_json(content)
    try:
        fields = parse_json(content)
    except InputError:
        raise InputError("", "is not JSON in UTF-8; save the report in the format json") from None
    return parse_report(fields)


def parse_report(fields: Any) -> Report:
    """Validate decoded JSON. Errors identify other API responses, which CI scripts may save."""
    match fields:
        case {"report": dict(report)}:
            return parse_report(report)
        case {"schemaVersion": int(version)} if version > SCHEMA_VERSION:
            message = f"has the schemaVersion {version} of a newer release; upgrade tmdiag"
        case {"subject": _}:
            with locate_errors():
                return Report.model_validate(fields)
        case {"status": int(), "detail": str(detail)}:
            message = f"is an error from the service, not a report: {detail[:200]}"
        case {"kind": _, "status": str(status)}:
            message = f"is a job without a report; its status is {status[:20]!r}"
        case _:
            message = "is not a report of tmdiag"
    raise InputError("", message)

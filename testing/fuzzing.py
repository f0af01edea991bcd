"""Schemathesis against a real service. Schemathesis loads this module too, for its hook."""

import os
import subprocess
import sys
import zlib

import schemathesis

from testing.servers import ROOT

SMALL_LIMITS = {"max_work": 2, "max_automata": 1_000_000, "max_streams": 10**6}
"""Settings for the service, so that no generated request computes for long."""

_CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance"
)
_ROWS = [f"{index * 11 % 16:04b}" for index in range(24)]
_SAMPLES = {"bits": _ROWS, "labels": [int(row[0]) + int(row[1]) for row in _ROWS]}
_EXPORTED = {"nClauses": 2, "nBits": 4, "teams": [[1, 0, 0, 0, 0, 1, 0, 0] * 2] * 3}
_REPAIRS = {  # the generated fields to keep, and what to add to them
    "/v1/diagnose": (("machine", "options"), {"samples": _SAMPLES}),
    "/v1/tune": ((), {"samples": _SAMPLES, "options": {"effort": "quick"}}),
    "/v1/inspect": (("options",), {"samples": _SAMPLES, "machine": _EXPORTED}),
    "/v1/streams": (("name", "options"), {"machine": {"nBits": 4, "nClasses": 3}}),
    "/v1/streams/{id}/batches": ((), {"seq": 0, "samples": _SAMPLES}),
}
_SIZE_DEPENDENT_FIELDS = {  # fields that must agree with the samples
    *("teams", "states", "weights", "nBits", "nClasses", "dim", "patchDim"),
    *("scrambleBits", "explainRows", "trustedInputs"),
}
_sent_requests = set()


def _drop_size_dependent_fields(part):
    return (
        {name: value for name, value in part.items() if name not in _SIZE_DEPENDENT_FIELDS}
        if isinstance(part, dict)
        else part
    )


@schemathesis.hook
def before_call(ctx, case, kwargs):
    """Give most generated bodies consistent parts, since random parts rarely fit together."""
    is_object = case.media_type == "application/json" and isinstance(case.body, dict)
    if not (is_object and case.operation.path in _REPAIRS):
        return
    kept_fields, added_fields = _REPAIRS[case.operation.path]
    body = {
        name: _drop_size_dependent_fields(case.body[name])
        for name in kept_fields
        if name in case.body
    } | added_fields
    if case.operation.path == "/v1/diagnose" and isinstance(body.setdefault("options", {}), dict):
        body["options"] |= {"effort": "quick"}
    text = f"{case.formatted_path} {body!a}"
    if text not in _sent_requests and zlib.crc32(ascii(case.body).encode()) % 4:
        _sent_requests.add(text)
        case.body, case.query, case.headers = body, {}, {}


def run_schemathesis(server, *options):
    """Run Schemathesis. Return the completed process and the service's request log entries."""
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
        *("--checks", _CHECKS, "--suppress-health-check", "all", "--warnings", "off"),
        *("--generation-database", "none", "--no-shrink", "--request-timeout", "300"),
        *("--exclude-path", "/v1/streams/{id}/events"),  # an unbounded event stream
        *map(str, options),
    ]
    env = os.environ | {"SCHEMATHESIS_HOOKS": __name__, "PYTHONPATH": str(ROOT)}
    process = subprocess.run(command, env=env, cwd=server.directory, capture_output=True, text=True)
    return process, server.read_log_entries("request")

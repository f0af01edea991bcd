"""For each limit of the service, a request that just exceeds it."""

import base64
import gzip
import io
import json
import resource

import numpy as np
import psutil

from testing import workloads

_MEBIBYTE = 2**20


def limit_memory(server, spare_bytes):
    """Set RLIMIT_AS of the server and its descendants to their current size plus `spare_bytes`."""
    for process in (psutil.Process(server.process.pid), *server.list_descendants()):
        limit = process.memory_info().vms + spare_bytes
        resource.prlimit(process.pid, resource.RLIMIT_AS, (limit, limit))


def _make_json_body(body):
    return {"content": json.dumps(body).encode()}


def _make_zero_samples(n_rows, n_bits):
    text = base64.b64encode(bytes(n_rows * -(-n_bits // 8))).decode()
    return _make_json_body(
        {"samples": {"packedBits": text, "nBits": n_bits, "labels": [0] * n_rows}}
    )


def _iter_whitespace(count):
    return (b" " * _MEBIBYTE for _ in range(count // _MEBIBYTE + 1))


def _make_declared_body(settings):
    length = (settings.max_body_bytes // _MEBIBYTE + 1) * _MEBIBYTE
    return {
        "content": _iter_whitespace(settings.max_body_bytes),
        "headers": {"Content-Length": str(length)},
    }


def _make_gzip_body(settings):
    content = gzip.compress(b" " * _MEBIBYTE) * (8 * settings.max_body_bytes // _MEBIBYTE + 1)
    return {"content": content, "headers": {"Content-Encoding": "gzip"}}


def _make_npz_body(settings):
    file = io.BytesIO()
    bits = np.broadcast_to(np.uint8(0), (settings.max_body_bytes // 1000 + 1, 1000))
    np.savez_compressed(file, bits=bits, labels=bits[:, 0])
    return {"content": file.getvalue()}


def _make_packed_cells_body(settings):
    n_bits = min(settings.max_bits, 10_000)
    return _make_zero_samples(settings.max_cells // n_bits + 1, n_bits)


def _make_plain_cells_body(settings):
    n_rows = settings.max_cells // settings.max_bits + 1
    return _make_json_body(
        {"samples": {"bits": ["0" * settings.max_bits] * n_rows, "labels": [0] * n_rows}}
    )


def _make_nested_body(settings):
    depth = settings.max_nesting
    return {"content": b'{"samples":' + b"[" * depth + b"]" * depth + b"}"}


def _make_array_body_builder(item):
    return lambda settings: {"content": b'{"samples":[' + item * settings.max_containers + b"0]}"}


def _make_automata_body(settings):
    """The quick request has 3 classes and 16 literals."""
    return _make_json_body(
        workloads.make_quick_request()
        | {"machine": {"nClauses": settings.max_automata // 96 * 2 + 2}}
    )


OVER_LIMIT_CASES = {
    "a declared length": ("max_body_bytes", _make_declared_body),
    "a body in chunks": (
        "max_body_bytes",
        lambda settings: {"content": _iter_whitespace(settings.max_body_bytes)},
    ),
    "gzip": ("max_body_bytes", _make_gzip_body),
    "npz": ("max_body_bytes", _make_npz_body),
    "nesting": ("max_nesting", _make_nested_body),
    "arrays": ("max_containers", _make_array_body_builder(b"[],")),
    "strings": ("max_containers", _make_array_body_builder(b'"ab",')),
    "packed rows": ("max_rows", lambda settings: _make_zero_samples(settings.max_rows + 1, 8)),
    "table rows": (
        "max_rows",
        lambda settings: {"content": b"a,b\n" + b"0,1\n" * (settings.max_rows + 1)},
    ),
    "columns": ("max_columns", lambda settings: {"content": b"2," * settings.max_columns + b"1\n"}),
    "bits": ("max_bits", lambda settings: _make_zero_samples(2, settings.max_bits + 1)),
    "packed cells": ("max_cells", _make_packed_cells_body),
    "automata": ("max_automata", _make_automata_body),
    "work": (
        "max_work",
        lambda _: _make_json_body(workloads.make_long_request(epochs=10**6, n_clauses=10_000)),
    ),
}
"""The setting, and a function from the service's settings to the arguments of a POST."""

LOWERED_LIMIT_CASES = OVER_LIMIT_CASES | {"plain cells": ("max_cells", _make_plain_cells_body)}
"""Adds the cases that, at the default limits, exceed `max_body_bytes` first."""


def make_diagnosis_post(n_bits, n_classes, **machine):
    samples = {"bits": np.eye(4, n_bits, dtype=int).tolist(), "labels": [0, 1, 0, 1]}
    machine["nClasses"] = n_classes
    return "/v1/diagnose", _make_json_body({"samples": samples, "machine": machine})


def _make_long_block_name_post():
    spec = {"blocks": [{"name": "x" * 50_000, "count": 1000}] * 20}
    samples = {"bits": ["0" * 20_000] * 2, "labels": [0, 1]}
    return "/v1/diagnose", _make_json_body({"samples": samples, "spec": spec})


def _make_stream_post(**machine):
    return "/v1/streams", _make_json_body({"machine": {"nClasses": 2} | machine})


def _make_wide_npz_post():
    file = io.BytesIO()
    np.savez_compressed(file, X=np.zeros((4, 400_000), np.uint8) + 2, y=np.arange(4) % 2)
    return "/v1/diagnose", {"content": file.getvalue()}


def _make_unique_keys_post():
    lines = (json.dumps({f"key{row}": row, "label": row % 2}) for row in range(20_000))
    return "/v1/diagnose", {"content": "\n".join(lines).encode()}


_WEIGHTED = {"kind": "weighted"}
AMPLIFICATION_CASES = {
    "a stream of 1,000 x 1,000 images": lambda: _make_stream_post(
        **_WEIGHTED, nClauses=2, dim=[1000, 1000], patchDim=[3, 3]
    ),
    "1,000 classes of a million weighted clauses": lambda: make_diagnosis_post(
        4, 1000, **_WEIGHTED, nClauses=10**6
    ),
    "2 bits and 20 million clauses": lambda: make_diagnosis_post(2, 2, nClauses=20 * 10**6),
    "a stream of 1,000 classes and 50,000 weighted clauses": lambda: _make_stream_post(
        **_WEIGHTED, nBits=4, nClasses=1000, nClauses=50_000
    ),
    "an npz of 4 x 400,000 numbers": _make_wide_npz_post,
    "a long key over a long array": lambda: (
        "/v1/diagnose",
        _make_json_body([{"k" * 12_000: [row] * 2000, "label": row % 2} for row in range(2)]),
    ),
    "a long name for a block of many bits": _make_long_block_name_post,
    "JSON Lines with a new key in each row": _make_unique_keys_post,
}
"""Small requests that are expensive at the default settings. Each returns (path, POST keywords)."""

"""Request bodies: receiving, parsing and encoding one, and deriving one for a rerun."""

import asyncio
import gzip
import hashlib
import io
import logging
import math
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import httpx
from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic_core import to_json
from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from service.requests.parameters import (
    ARRAY_FIELDS,
    FRESH_KEY,
    TABLE_KEY,
    ParameterPairs,
    find_parameter,
    format_value,
    normalize_key,
    parse_fix,
)
from service.requests.submission import FileRole, Submission
from service.workers.admission import Quota
from tmdiag.base.errors import InputError
from tmdiag.base.files import decompress_file
from tmdiag.base.limits import Limits
from tmdiag.data.request import JobMetadata
from tmdiag.data.sources import remove_field
from tmdiag.io.text import parse_json

QueryPairs = tuple[tuple[str, str], ...]

FORM_MEDIA_TYPE = b"multipart/form-data"
_CHUNK_BYTES = 2**20
_READ_TIMEOUT_SECONDS = 120  # so that a stalled client releases its share of the quota
_MAX_FORM_PARTS = 200
_ROLE_BY_PART_NAME: dict[str, FileRole] = {
    **dict.fromkeys(["file", "samples", "table", "data", "train"], "file"),
    **dict.fromkeys(["eval", "evalsamples", "evalfile", "evaluation", "test"], "eval"),
    "machine": "machine",
    "settings": "settings",
    "spec": "spec",
}
_JSON_SECTIONS = ("machine", "options", "spec", TABLE_KEY)

# The parser logs each error that it raises. A child has no handler, and would print it as non-JSON.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class RequestBody:
    """A decompressed body. A job stores it unchanged, and parses it again after a restart."""

    content: bytes
    content_type: str
    """The whole header, or an empty string."""
    query: QueryPairs = ()
    """The query's pairs, except the response options."""

    def compute_fingerprint(self, kind: str) -> str:
        """Hash it with the job's `kind`, without the multipart boundary, which a retry changes."""
        media_type, parameters = parse_options_header(self.content_type)
        digest = hashlib.sha256(repr((kind, media_type, sorted(self.query))).encode())
        boundary = parameters.get(b"boundary")
        digest.update(self.content.replace(boundary, b"") if boundary else self.content)
        return digest.hexdigest()


@asynccontextmanager
async def receive_body(
    request: Request, limits: Limits, quota: Quota, query: QueryPairs = ()
) -> AsyncIterator[RequestBody]:
    """Yield the decompressed body. Its bytes count against `quota` until the block ends."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip"):
        raise HTTPException(415, f"Content-Encoding {encoding!r} is not supported; gzip is")
    limits.check("bytes", int(request.headers.get("content-length", 0)), "body")
    loop, buffer = asyncio.get_running_loop(), io.BytesIO()
    with quota.reserve() as reserve_bytes:
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS) as timeout:
                async for chunk in request.stream():
                    limits.check("bytes", buffer.tell() + len(chunk), "body")
                    reserve_bytes(len(chunk))
                    buffer.write(chunk)
                    timeout.reschedule(loop.time() + _READ_TIMEOUT_SECONDS)
        except TimeoutError:
            raise HTTPException(408, f"no body data came for {_READ_TIMEOUT_SECONDS} s") from None
        content = buffer.getvalue()
        if encoding != "identity":
            content = await run_in_threadpool(_decompress_gzip, content, limits, reserve_bytes)
        yield RequestBody(content, request.headers.get("content-type", ""), query)


def _decompress_gzip(content: bytes, limits: Limits, reserve_bytes: Callable[[int], None]) -> bytes:
    """Decompress in two passes. The first only counts, so an oversized body takes no memory."""
    buffer = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(content)) as file:
            while file.read(_CHUNK_BYTES):
                limits.check("bytes", file.tell(), "body after gzip")
            file.seek(0)
            while chunk := file.read(_CHUNK_BYTES):
                reserve_bytes(len(chunk))
                buffer.write(chunk)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError("Content-Encoding", f"is gzip, but the body is not: {error}") from None
    return buffer.getvalue()


class FormPart(NamedTuple):
    name: str
    content: bytes
    content_type: str
    is_file: bool
    file_name: str


def parse_form(body: RequestBody) -> list[FormPart] | None:
    """Return the non-empty parts of a multipart form, or None for any other media type."""
    media_type, parameters = parse_options_header(body.content_type)
    if media_type != FORM_MEDIA_TYPE:
        return None
    parts: list[FormPart] = []
    end_events: list[None] = []

    def add_part(part: Field | File) -> None:
        if len(parts) == _MAX_FORM_PARTS:
            raise InputError("", f"the form has more than {_MAX_FORM_PARTS} parts")
        if isinstance(part, File):
            assert isinstance(part.file_object, io.BytesIO)
            content = part.file_object.getvalue()
            file_name = (part.file_name or b"").decode(errors="replace")
            is_file = bool(content or file_name)
        else:
            content, file_name, is_file = part.value or b"", "", False
        name = (part.field_name or b"").decode(errors="replace")
        parts.append(FormPart(name, content, part.content_type or "", is_file, file_name))

    try:
        FormParser(
            FORM_MEDIA_TYPE.decode(),
            on_field=add_part,
            on_file=add_part,
            on_end=lambda: end_events.append(None),
            boundary=parameters.get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": math.inf},
        ).write(body.content)
    except FormParserError as error:
        raise InputError("", f"the body is not the form that Content-Type says: {error}") from None
    if not end_events:  # the parser would silently drop the incomplete part
        raise InputError("", "the form is cut off before its last boundary")
    return [part for part in parts if part.content or part.is_file]


def parse_submission(body: RequestBody) -> Submission:
    """Split `body` into files and parameters. Unless it is a form, it is the main file."""
    if (parts := parse_form(body)) is None:
        # Other media types are unreliable: curl labels any body a form, and Windows CSV a workbook.
        is_json = parse_options_header(body.content_type)[0] == b"application/json"
        encoding = _parse_charset(body.content_type)
        return Submission({"file": body.content}, body.query, encoding, is_json)
    files: dict[FileRole, bytes] = {}
    file_names: dict[FileRole, str] = {}
    parameters, encoding = list(body.query), None
    for part in parts:
        role = _ROLE_BY_PART_NAME.get(normalize_key(part.name))
        if role and (part.is_file or role not in ("machine", "spec")):
            if role in files:
                raise InputError(part.name, f"is a second `{role}`; the form can have only one")
            files[role], file_names[role] = part.content, part.file_name
            encoding = _parse_charset(part.content_type) if role == "file" else encoding
        elif part.is_file and part.name != "options":
            raise InputError(part.name, "unknown file; use file, eval, machine, settings or spec")
        else:
            parameters.append((part.name, part.content.decode(errors="replace")))
    return Submission(files, parameters, encoding, file_names=file_names)


def _parse_charset(content_type: str) -> str | None:
    """Return the header's charset, or None if it is missing or a subset of UTF-8."""
    charset = parse_options_header(content_type)[1].get(b"charset", b"").decode("latin-1").lower()
    return None if charset in ("", "utf-8", "utf8", "us-ascii") else charset


def encode_submission(submission: Submission) -> RequestBody:
    """Encode `submission` as a multipart form: the inverse of `parse_submission`."""
    files = build_form_files(submission.files, submission.file_names, submission.encoding)
    post = httpx.Request("POST", "/", files=files)
    return RequestBody(post.read(), post.headers["content-type"], tuple(submission.parameters))


def build_form_files(
    files: Mapping[FileRole, bytes], names: Mapping[FileRole, str], encoding: str | None = None
) -> dict[str, tuple[str, bytes, str]]:
    """Return the `files` argument of httpx: each role's file name, content and media type."""
    media_type = "application/octet-stream" + (f"; charset={encoding}" if encoding else "")
    return {role: (names.get(role) or role, data, media_type) for role, data in files.items()}


def build_rerun_body(
    stored_body: RequestBody, changes: RequestBody, fix: Mapping[str, Any] | None, name: str | None
) -> RequestBody:
    """Apply `fix` to a job's body, then the parameters and files of `changes`."""
    old, new = parse_submission(stored_body), parse_submission(changes)
    unset_paths = [find_parameter(key).path for key, text in new.parameters if not text]
    old = _unset_in_json(old, [path for path in unset_paths if path[0] in _JSON_SECTIONS])
    new_files = {role: data for role, data in new.files.items() if data}
    # The metadata is cleared, so that an experiment does not replace its parent in a project.
    pairs = _override_parameters(old.parameters, [(key, "") for key in JobMetadata.model_fields])
    pairs += [("name", name)] if name and "file" not in new_files else []
    if fix:
        # Each setting becomes a parameter, so that the next run's form can show and change it.
        fix_pairs = [
            (f"{section}.{key}", format_value(value))
            for section in ("machine", "options")
            for key, value in fix[section].items()
        ]
        pairs = [pair for pair in pairs if find_parameter(pair[0]).path[0] != "machine"]
        pairs = _override_parameters(pairs, [(FRESH_KEY, "true"), ("searchRest", ""), *fix_pairs])
    submission = Submission(
        {**old.files, **new_files},
        _override_parameters(pairs, new.parameters),
        new.encoding if "file" in new_files else old.encoding,
        file_names={**old.file_names, **new.file_names},
    )
    return encode_submission(submission)


def _unset_in_json(submission: Submission, paths: list[tuple[str, ...]]) -> Submission:
    """Delete the settings at `paths` from each file and each parameter that is a JSON object."""
    if not paths:
        return submission
    files, parameters = dict(submission.files), []
    for role in files.keys() & {"file", "settings", "machine"}:
        files[role] = _remove_settings(role, files[role], paths)
    for key, text in submission.parameters:
        if (path := find_parameter(key).path) in (("machine",), ("options",)):
            text = _remove_settings(path[0], text.encode(), paths).decode()
        parameters.append((key, text))
    return replace(submission, files=files, parameters=parameters)


def _remove_settings(role: str, content: bytes, paths: list[tuple[str, ...]]) -> bytes:
    """Return JSON `content` without the settings at `paths`. A trained machine keeps its own."""
    try:
        document = parse_json(decompress_file(content))
    except InputError:
        return content
    if not isinstance(document, dict) or (role == "file" and "samples" not in document):
        return content
    is_section = role in ("machine", "options") and not parse_fix(document)
    fields = {role: document} if is_section else document
    if isinstance(machine := fields.get("machine"), dict) and machine.keys() & ARRAY_FIELDS:
        paths = [path for path in paths if path[0] != "machine"]
    removed_count = sum(remove_field(fields, path) for path in paths)
    return to_json(document) if removed_count else content


def _override_parameters(pairs: ParameterPairs, overrides: ParameterPairs) -> list[tuple[str, str]]:
    """Append `overrides` to `pairs`, and drop the earlier pairs of the same parameters."""
    overrides = list(overrides)
    overridden = {find_parameter(key) for key, _ in overrides}
    return [pair for pair in pairs if find_parameter(pair[0]) not in overridden] + overrides

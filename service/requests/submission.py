"""Files and parameters, from an upload or the command line, and their conversion to a request."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from service.requests import parameters
from service.requests.parameters import FRESH_KEY, TABLE_KEY, ParameterPairs, RequestFields
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.files import ZIP_MAGIC
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.data.request import MAX_NAME_LENGTH, Request, as_sample_table
from tmdiag.data.sources import merge_fields, read_column_names, read_request
from tmdiag.io.options import TableOptions
from tmdiag.io.text import parse_json
from tmdiag.machine.descriptions import parse_description
from tmdiag.machine.serialization import read_description

FileRole = Literal["file", "eval", "machine", "settings", "spec"]

_MAX_FIX_BYTES = 2**16


@dataclass(frozen=True)
class Submission:
    files: Mapping[FileRole, bytes]
    parameters: ParameterPairs = ()
    encoding: str | None = None
    """The tables' text encoding, unless the parameters or the settings override it."""
    is_json: bool = False
    """Whether `file` is known to be JSON, so that no other format is considered."""
    file_names: Mapping[FileRole, str] = field(default_factory=dict)

    def to_request(self, limits: Limits = UNLIMITED) -> Request:
        """Build the request. Parameters override the settings, and both override other files."""
        fix = _try_parse_fix(self.files.get("machine", b""))
        overrides = merge_fields(fix or {}, parameters.parse_parameters(self.parameters, limits))
        if not isinstance(is_fresh := overrides.pop(FRESH_KEY, False), bool):
            raise InputError(FRESH_KEY, "must be true or false")
        fields = self._parse_settings(limits) | ({"machine": None} if is_fresh else {})
        fields = merge_fields(fields, overrides)
        table = _pop_section(fields, TABLE_KEY)
        if self.encoding:
            table.setdefault("encoding", self.encoding)
        if is_fresh:
            settings = _pop_section(fields, "machine")
            with locate_errors("machine"):
                fields["machine"] = parse_description(settings, {}) if settings else None
        elif (data := self.files.get("machine")) is not None:
            changes = _pop_section(fields, "machine")
            with locate_errors("machine"):
                if not data.startswith((ZIP_MAGIC, b"\x80")):
                    limits.check_json(data)
                fields["machine"] = read_description(data, limits, changes)
        source: Any = self.files.get("file")
        if self.is_json and not isinstance(source := parse_json(source, limits), dict | list):
            raise InputError("", "the body must be a JSON object")
        request = read_request(source, self.files.get("eval"), fields, table, limits=limits)
        if is_fresh:
            samples = request.samples and as_sample_table(request.samples)
            samples = samples and samples.model_copy(update={"predictions": None})
            request = request.model_copy(update={"machine": fields["machine"], "samples": samples})
        file_name = self.file_names.get("file") or self.file_names.get("machine") or ""
        name = request.name or file_name[-MAX_NAME_LENGTH:] or None
        return request.model_copy(update={"name": name})

    def read_column_names(self, limits: Limits) -> list[str]:
        """Return the names in the header of `file`, using only the table parameters."""
        pairs = [p for p in self.parameters if parameters.find_parameter(p[0]).path[0] == TABLE_KEY]
        with locate_errors():
            table = parameters.parse_parameters(pairs, limits).get(TABLE_KEY, {})
            options = TableOptions.model_validate(table)
        return read_column_names(self.files.get("file", b""), options, limits)

    def _parse_settings(self, limits: Limits) -> RequestFields:
        """Return the fields of the `settings` and `spec` files."""
        with locate_errors("settings"):
            settings = parse_json(self.files.get("settings", b"{}"), limits)
            if not isinstance(settings, dict):
                raise InputError("", "must be a JSON object")
        if "spec" in self.files:
            with locate_errors("spec"):
                settings["spec"] = parse_json(self.files["spec"], limits)
        return settings


def _try_parse_fix(data: bytes) -> RequestFields | None:
    with suppress(InputError):  # the error is reported when the file is read as a machine
        return parameters.parse_fix(parse_json(data)) if len(data) <= _MAX_FIX_BYTES else None
    return None


def _pop_section(fields: RequestFields, name: str) -> RequestFields:
    if not isinstance(section := fields.pop(name, None) or {}, dict):
        raise InputError(name, "must be a JSON object")
    return section

"""Detection of a source's format from its content, and dispatch to that format's reader."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from tmdiag.base.arrays import Array
from tmdiag.base.errors import InputError
from tmdiag.base.files import decompress_file, is_zip, read_npz, read_zip_sizes
from tmdiag.base.limits import Limits
from tmdiag.io import frames
from tmdiag.io.arff import is_arff, read_arff
from tmdiag.io.arrow import read_arrow
from tmdiag.io.csv import read_delimited
from tmdiag.io.excel import read_workbook
from tmdiag.io.options import TableOptions
from tmdiag.io.sparse import is_libsvm, is_sparse, read_libsvm, read_sparse, read_sparse_npz
from tmdiag.io.table import RawTable, format_quoted_list
from tmdiag.io.text import LineReader, as_utf8, parse_json
from tmdiag.machine.serialization import contains_machine, read_npz_fields

Fields = dict[str, Any]
SourceContent = RawTable | Fields
SourceSets = tuple[SourceContent, SourceContent | None]  # for training and evaluation

# The fields of `Request` and `Sample`, which this layer can't import. A test compares them.
REQUEST_KEYS = {"samples", "evalSamples", "eval_samples", "spec", "machine", "options"}
REQUEST_KEYS |= {"name", "project", "case", "revision"}
SAMPLE_KEYS = {"lits", "bits", "label", "order", "round", "resolvedAt", "resolved_at"}
SAMPLE_KEYS |= {"prediction", "within", "subject"}

_MACHINE_KEYS = {"formatVersion", "teams", "states"}
_JSON_START = re.compile(r"\{|\[\s*(?:[^A-Za-z\s]|true|false|null|$)")  # but not `[time],speed`
_UNSUPPORTED_SIGNATURES = {
    rb"\xd0\xcf\x11\xe0": "is an xls or encrypted workbook; save it as xlsx or CSV",
    rb"\x93NUMPY": "is a single array; save it with numpy.savez, as `bits` and `labels`",
    rb"\x80[\x02-\x05]": "is a pickle, which is never loaded; save it as CSV, Parquet or npz",
    rb"FEA1\0": "is Feather version 1; save it as version 2, or as Parquet",
    rb"\xff\xff\xff\xff": "is an Arrow stream; save it as Feather or Parquet",
    rb"\x28\xb5\x2f\xfd": "is compressed with Zstandard; decompress it, or use gzip",
    rb"\x89HDF": "is HDF5; save the table as CSV, Parquet or npz",
    rb"SQLite format 3\0": "is an SQLite database; save one of its tables as CSV or Parquet",
    rb"(?s).{257}ustar[\0 ]": "is a tar archive; extract the table from it",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|(?s:RIFF....WEBP)": "is an image, and isn't a table",
    rb"%PDF-": "is a PDF, and isn't a table",
    rb"\s*<(?i:!doctype|html|\?xml)": "is a web page or XML, and isn't a table",
    rb"version https://git-lfs": "is a Git LFS pointer, and isn't a table; run `git lfs pull`",
}
_AUXILIARY_FIELDS = ("order", "rounds", "resolvedAt", "subjects", "within", "predictions")
_INPUT_FIELDS = ("bits", "lits", "packedBits")
_METADATA_FIELDS = ("nBits", "independent", "classes")
_FIELD_BY_STEM = {
    **{name.lower(): name for name in _AUXILIARY_FIELDS + _INPUT_FIELDS + _METADATA_FIELDS},
    **dict.fromkeys(["x", "data", "inputs", "features", "images", "arr0"], "bits"),
    **dict.fromkeys(["labels", "label", "y", "target", "targets", "arr1"], "labels"),
}
_TRAINING_AFFIX = re.compile(r"^(?:train|samples)|train$")
_EVALUATION_AFFIX = re.compile(r"^(?:test|evalsamples|eval)|(?:test|eval)$")
_MAX_METADATA_VALUES = 1000


def is_table_source(source: Any) -> bool:
    """Return whether `source` is a DataFrame, a path or a file's bytes."""
    return isinstance(source, bytes | str | os.PathLike) or frames.is_frame(source)


def is_sample_record(record: Any) -> bool:
    """Return whether `record` has the fields of a `Sample`, and so is not a table's row."""
    keys = record.keys() if isinstance(record, dict) else set()
    return keys <= SAMPLE_KEYS and bool(keys & {"lits", "bits"})


def read_source(source: Any, options: TableOptions, limits: Limits) -> SourceSets:
    """Return the table or request fields in `source`, and the evaluation set of an npz file."""
    if isinstance(source, dict | list):
        return _convert_json_value(source, limits), None
    if frames.is_frame(source):
        return frames.read_frame(source, limits), None
    if is_sparse(source):
        return read_sparse(source, limits), None
    if hasattr(source, "__array__"):
        return frames.read_matrix(np.asarray(source), limits), None
    if not is_table_source(source):
        raise InputError("", "must be a DataFrame, an array or the path of a file")
    data = source if isinstance(source, bytes) else Path(source).read_bytes()
    if is_zip(data := decompress_file(data, limits)):
        sizes = read_zip_sizes(data, limits)
        if "xl/workbook.xml" in sizes:
            return read_workbook(data, sum(sizes.values()), options, limits), None
        if contains_machine(arrays := read_npz(data, limits)):
            return {"machine": read_npz_fields(arrays)}, None
        return _convert_npz(arrays, options, limits)
    if re.match(rb"PAR1[^ -~\t\r\n]", data):
        return read_arrow(data, "parquet", limits), None
    if data.startswith(b"ARROW1\0"):
        return read_arrow(data, "feather", limits), None
    for signature, problem in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data):
            raise InputError("", problem)
    return _read_text(as_utf8(data, options.encoding), options, limits), None


def _read_text(data: bytes, options: TableOptions, limits: Limits) -> SourceContent:
    """Read JSON, JSON Lines, ARFF, libsvm or delimited text."""
    lines = LineReader(data, options).iter_content("#", "//")
    head = list(islice(lines, 2))
    if head and _JSON_START.match(head[0][1]):
        limits.check_json(data)
        if len(head) > 1 and head[0][1][-1] in "}]" and head[1][1][0] in "{[":  # JSON Lines
            records = ((n, parse_json(text.encode(), line=n)) for n, text in chain(head, lines))
            return _convert_records(records, limits)
        return _convert_json_value(parse_json(data), limits)
    if is_arff(data, options):
        return read_arff(data, options, limits)
    if not options.separator and is_libsvm(data, options):
        return read_libsvm(data, options, limits)
    return read_delimited(data, options, limits)


def _convert_json_value(value: Fields | list[Any], limits: Limits) -> SourceContent:
    """Interpret parsed JSON as rows, a request, or only a request's machine or samples."""
    if isinstance(value, list):
        return _convert_records(((None, record) for record in value), limits)
    if value.keys() & REQUEST_KEYS:
        return value
    if value.keys() & _MACHINE_KEYS:
        return {"machine": value}
    return {"samples": value} if "labels" in value else value


def _convert_records(records: Iterator[frames.NumberedRecord], limits: Limits) -> SourceContent:
    """Interpret `records` as samples if the first is a `Sample`, and otherwise as a table."""
    head = list(islice(records, 1))
    if head and is_sample_record(head[0][1]):
        return {"samples": [record for _, record in chain(head, records)]}
    return frames.read_records(chain(head, records), limits)


def _convert_npz(arrays: dict[str, Array], options: TableOptions, limits: Limits) -> SourceSets:
    """Return the training set and any evaluation set, recognized by names such as `X_test`."""
    if {"format", "shape", "data"} <= arrays.keys():
        return read_sparse_npz(arrays, limits), None
    training, evaluation, unknown_names = dict[str, Array](), dict[str, Array](), []
    for name, array in arrays.items():
        key = _TRAINING_AFFIX.sub("", re.sub(r"[\W_]", "", name.lower()))
        stem, is_evaluation = _EVALUATION_AFFIX.subn("", key)
        field_name, fields = _FIELD_BY_STEM.get(stem), evaluation if is_evaluation else training
        if field_name is None or field_name in fields:
            unknown_names.append(name)
        else:
            fields[field_name] = array
    has_matrix = any(name in training and training[name].ndim > 1 for name in _INPUT_FIELDS)
    if not has_matrix or "labels" not in training or (unknown_names and options.label):
        return frames.read_arrays(arrays, limits), None
    if unknown_names:
        problem = f"has the unknown arrays {format_quoted_list(unknown_names)}"
        raise InputError("", f"{problem}; to read them as columns, set `label`")

    has_table_options = options.model_fields_set - {"independent", "encoding"}
    if "bits" in training and (has_table_options or not is_bit_array(training["bits"])):
        table = _convert_npz_to_table(training, limits)
        return table, _convert_npz_to_table(evaluation, limits) if evaluation else None
    shared = {name: training[name] for name in ("nBits", "classes") if name in training}
    samples = _convert_npz_to_samples(training)
    return samples, _convert_npz_to_samples(shared | evaluation) if evaluation else None


def is_bit_array(array: Array) -> bool:
    """Return whether nearly all values are 0 or 1. Rare others are errors, not measurements."""
    if array.dtype.kind not in "biuf":
        return False
    n_others = array.size - int((array == 0).sum()) - int((array == 1).sum())
    return n_others <= max(1, array.size // 10_000)


def _convert_npz_to_table(arrays: dict[str, Array], limits: Limits) -> RawTable:
    for name in ("bits", "labels"):
        if name not in arrays:
            raise InputError(name, "is missing from the evaluation arrays")
    for name in arrays.keys() - {"bits", "labels", *_AUXILIARY_FIELDS}:
        raise InputError(name, "is valid only with inputs that are already bits")
    auxiliary = {name: arrays[name] for name in _AUXILIARY_FIELDS if name in arrays}
    columns = auxiliary | {"x": arrays["bits"], "label": arrays["labels"]}
    table = frames.read_arrays(columns, limits)
    return replace(table, auxiliary_names=tuple(auxiliary), label_names=("label",))


def _convert_npz_to_samples(arrays: dict[str, Array]) -> Fields:
    samples: Fields = dict(arrays)
    for name in arrays.keys() & _METADATA_FIELDS:
        if (size := arrays[name].size) > _MAX_METADATA_VALUES:
            raise InputError(name, f"has {size:,} values; the limit is {_MAX_METADATA_VALUES:,}")
        samples[name] = arrays[name].astype(str if name == "classes" else object).tolist()
    return {"samples": samples}

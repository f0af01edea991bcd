"""Reading any source (JSON, file, DataFrame or array) as a `Request`, or as new rows to predict."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tmdiag.base.arrays import Floats
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import UNLIMITED, Limits
from tmdiag.data.request import Request
from tmdiag.data.table_request import build_table_request
from tmdiag.encoding.features import FeatureBlock, FeatureSpec
from tmdiag.io.columns import ColumnSchema, parse_column
from tmdiag.io.detection import Fields, SourceContent, SourceSets, read_source
from tmdiag.io.frames import read_matrix, read_records
from tmdiag.io.options import DecimalMark, TableOptions
from tmdiag.io.parsing import detect_decimal_mark, parse_numbers
from tmdiag.io.sparse import restore_zero_columns
from tmdiag.io.table import Cells, NumericCells, RawTable, as_float64, quote_text
from tmdiag.machine.descriptions import parse_description

_NUMERIC_KINDS = ("bit", "number")


def read_request(
    source: Any,
    evaluation: Any = None,
    fields: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    labels: Any = None,
    eval_labels: Any = None,
    names: Sequence[str] | None = None,
    limits: Limits = UNLIMITED,
) -> Request:
    """Read a training `source` and an `evaluation` source, each a table or parsed JSON.

    `fields` override the request fields in the source, and `options` are `TableOptions`. `labels`
    are for a table without a label column, and `names` name its first columns or its bits.
    """
    with locate_errors():
        table_options = TableOptions.model_validate(options or {})
    fields = {name: value for name, value in (fields or {}).items() if value is not None}
    if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", table_options.within or ""):
        fields = merge_fields(fields, {"options": {"within": table_options.within}})
        other_options = table_options.model_dump(exclude_unset=True, exclude={"within"})
        table_options = TableOptions(**other_options)
    training, held_out = _read_set(source, "samples", table_options, limits)
    if evaluation is not None:
        is_headerless = isinstance(training, RawTable) and not training.has_header
        eval_options = table_options.model_copy(update={"header": False} if is_headerless else {})
        held_out, _ = _read_set(evaluation, "evalSamples", eval_options, limits)
    if not isinstance(training, RawTable):
        fields |= {"spec": build_spec_from_names(names)} if names else {}
        return _build_bits_request(training, held_out, fields, table_options)
    if held_out is not None and not isinstance(held_out, RawTable):
        raise InputError("evalSamples", "must be a table, as the training samples are")
    base = Request.from_fields(fields)
    if base.samples is not None or base.eval_samples is not None:
        raise InputError("samples", "can't be in the settings as well as in a table")
    if labels is not None and table_options.label:
        raise InputError("label", "names a column, but the labels were also passed separately")
    training = _attach_names_and_labels(training, names, labels, table_options.classes)
    if held_out is not None:
        held_out = _attach_names_and_labels(held_out, names, eval_labels, table_options.classes)
        held_out = restore_zero_columns(held_out, training.names)
    if len(training.columns) < 2 and training.format == "delimited":
        problem = "has one column, and isn't a table of inputs and a label; or set `separator`"
        raise InputError("samples", problem)
    if training.label_names and not table_options.label:
        table_options = table_options.model_copy(update={"label": training.label_names})
    return build_table_request(training, held_out, base, table_options, limits)


def build_spec_from_names(names: Sequence[str]) -> FeatureSpec:
    return FeatureSpec(blocks=tuple(FeatureBlock(name=name, count=1) for name in names))


def read_column_names(data: bytes, options: TableOptions, limits: Limits = UNLIMITED) -> list[str]:
    """Return a file's column names, or an empty list if it contains bits or a machine."""
    content, _ = _read_set(data, "samples", options, limits)
    return content.names if isinstance(content, RawTable) else []


def merge_fields(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Fields:
    """Merge request fields recursively, matching keys in camelCase or snake_case."""
    result, spellings = dict(base), {_normalize_key(key): key for key in base}
    for key, value in overrides.items():
        current = result.pop(spellings.get(_normalize_key(key), key), None)
        are_dicts = type(current) is type(value) is dict
        result[key] = merge_fields(current, value) if are_dicts else value
    return result


def remove_field(fields: Fields, path: Sequence[str]) -> bool:
    """Delete the field at `path`, in any spelling. Return whether it existed."""
    for key, value in fields.items():
        if _normalize_key(key) == _normalize_key(path[0]):
            if len(path) > 1:
                return isinstance(value, dict) and remove_field(value, path[1:])
            del fields[key]
            return True
    return False


def _normalize_key(key: str) -> str:
    return key.replace("_", "").lower().replace("svalue", "s")


def _read_set(source: Any, field_name: str, options: TableOptions, limits: Limits) -> SourceSets:
    with locate_errors(field_name):
        return ({}, None) if source is None else read_source(source, options, limits)


def _build_bits_request(
    fields: Fields, held_out: SourceContent | None, overrides: Fields, options: TableOptions
) -> Request:
    """Build the request of a source whose samples are already bits."""
    if isinstance(held_out, RawTable):
        raise InputError("evalSamples", "can be a table only if the training samples are one")
    if held_out is not None:
        if "samples" not in held_out:
            raise InputError("evalSamples", "contains no samples")
        fields = merge_fields(fields, {"evalSamples": None}) | {"evalSamples": held_out["samples"]}
    for name in options.model_fields_set - {"encoding", "independent"}:
        alias = TableOptions.model_fields[name].alias or name
        raise InputError(alias, "is for reading tables, but these samples are already bits")
    if options.independent and isinstance(fields.get("samples"), dict):
        fields = merge_fields(fields, {"samples": {"independent": True}})
    if isinstance(fields.get("machine"), dict) and isinstance(overrides.get("machine"), dict):
        with locate_errors("machine"):
            overrides["machine"] = parse_description(fields["machine"], overrides["machine"])
    return Request.from_fields(merge_fields(fields, overrides))


def _attach_names_and_labels(
    table: RawTable, names: Sequence[str] | None, labels: Any, classes: Sequence[str]
) -> RawTable:
    """Rename the first columns to `names`, and append `labels` (rows[, classes]) as columns."""
    if names is not None:
        if len(table.columns) - len(names) not in (0, int(labels is None)):  # a label needs no name
            raise InputError("spec", f"has {len(names)} names for {len(table.columns)} columns")
        columns = [replace(table.columns[index], name=name) for index, name in enumerate(names)]
        table = replace(table, columns=columns + table.columns[len(names) :])
    if labels is None:
        return table
    values = np.asarray(labels, object if isinstance(labels, list) else None)
    if values.shape[:1] != (table.n_rows,) or values.ndim > 2 or not values.size:
        raise InputError("labels", f"has the shape {values.shape} for {table.n_rows} rows")
    arrays = values.reshape(table.n_rows, -1).T
    default_names = map(str, getattr(labels, "columns", range(len(arrays))))
    label_names = ["label"] if len(arrays) == 1 else [*(classes or default_names)]
    if len(label_names) != len(arrays):
        raise InputError("classes", f"has {len(label_names)} names for {len(arrays)} labels")
    label_names = [f"({name})" if name in table.names else name for name in label_names]
    columns = [*table.columns, *map(Cells.from_array, label_names, arrays, strict=True)]
    return replace(table, columns=columns, label_names=tuple(label_names))


def read_feature_matrix(
    source: Any,
    schemas: Sequence[ColumnSchema],
    options: Mapping[str, Any] | None = None,
    limits: Limits = UNLIMITED,
) -> Floats:
    """Read the columns `schemas` of a source, or of a dict that is one row, as (rows, schemas).

    Missing values and unknown categories are NaN. Other columns are ignored.
    """
    if (matrix := _try_without_parsing(source, schemas)) is not None:
        return matrix
    with locate_errors():
        table_options = TableOptions.model_validate(options or {})
    table = read_raw_table(source, table_options, limits)
    table = restore_zero_columns(table, [schema.name for schema in schemas])
    return convert_table_to_matrix(table, schemas, table_options.decimal)


def convert_table_to_matrix(
    table: RawTable, schemas: Sequence[ColumnSchema], mark: DecimalMark | None = None
) -> Floats:
    """Parse the columns `schemas` of `table` as they were in training, to (rows, schemas)."""
    columns = list(_select_columns(table, schemas))
    mark = mark or detect_decimal_mark(table, columns)
    matrix = np.empty((table.n_rows, len(schemas)), order="F")
    for index, (schema, cells) in enumerate(zip(schemas, columns, strict=True)):
        matrix[:, index] = _parse_by_schema(cells, schema, mark)
    return matrix


def read_raw_table(source: Any, options: TableOptions, limits: Limits = UNLIMITED) -> RawTable:
    """Read `source` as a table, even if its keys are those of a request."""
    if isinstance(source, dict | list | tuple):
        rows = [source] if isinstance(source, dict) else source
        return read_records(((None, row) for row in rows), limits)
    content, _ = read_source(source, options, limits)
    if isinstance(content, RawTable):
        return content
    samples = content.get("samples")
    if isinstance(samples, dict) and isinstance(samples.get("bits"), np.ndarray):
        return read_matrix(samples["bits"], limits)
    raise InputError("", "contains no table of rows")


def _try_without_parsing(source: Any, schemas: Sequence[ColumnSchema]) -> Floats | None:
    """Convert a numeric array or one typed record directly, for fast row-by-row prediction."""
    if isinstance(source, np.ndarray):
        is_matrix = source.dtype.kind in "biuf" and source.shape[1:] == (len(schemas),)
        is_numeric = all(schema.kind in _NUMERIC_KINDS for schema in schemas)
        return as_float64(source) if is_matrix and is_numeric else None
    row = source[0] if isinstance(source, list) and len(source) == 1 else source
    if isinstance(row, dict):
        with suppress(KeyError, OverflowError, ValueError):
            return np.array([[_convert_value(row[s.name], s) for s in schemas]], float)
    return None


def _convert_value(value: Any, schema: ColumnSchema) -> float:
    """Return a number or a category's index. Raise `ValueError` if `value` needs parsing."""
    if value is None:
        return np.nan
    if schema.kind in _NUMERIC_KINDS and isinstance(value, int | float):
        return value
    if schema.kind == "category" and isinstance(value, str):
        return schema.words.index(value)
    raise ValueError


def _select_columns(table: RawTable, schemas: Sequence[ColumnSchema]) -> Iterator[Cells]:
    """Match by name, or without a header by order or by index in the training table."""
    names, width = list(dict.fromkeys(schema.name for schema in schemas)), len(table.columns)
    for schema in schemas:
        if table.has_header:
            index = table.find_column(schema.name)
        else:
            index = names.index(schema.name) if width == len(names) else schema.position
        if index is None or index >= width:
            problem = f"lacks the column {quote_text(schema.name)}"
            counts = f": it has {width} without names, and {len(names)} are needed"
            raise InputError("", problem if table.has_header else problem + counts)
        yield table.columns[index]


def _parse_by_schema(cells: Cells, schema: ColumnSchema, mark: DecimalMark) -> Floats:
    """Return each row's number, category index or bit string digit, with NaN if unknown."""
    if schema.kind == "category" and isinstance(cells, NumericCells) and not cells.is_date:
        # An array can't distinguish 3 from 3.0 or 03, so match by value if that is unambiguous.
        numbers = parse_numbers(schema.words, mark)[0].tolist()
        indices = {number: index for index, number in enumerate(numbers) if number == number}
        if len(indices) == sum(number == number for number in numbers) > 0:
            levels = np.array([indices.get(number, np.nan) for number in cells.numbers.tolist()])
            return cells.expand_to_rows(levels)
    column = parse_column(schema.kind, cells, mark, schema.is_literal)
    if schema.kind in ("bit", "number", "date"):
        return column.values
    if (digit := schema.digit) is None:
        return column.cells.expand_to_rows(column.align_levels(schema.words))
    bits = [{"0": 0.0, "1": 1.0}.get(text[digit : digit + 1], np.nan) for text in column.categories]
    return column.cells.expand_to_rows(column.map_categories(np.array(bits), np.nan))

"""Conversion of raw tables to a `Request`: parse each column by its role, and encode the inputs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmdiag.base.arrays import Array, Bits
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import Limits
from tmdiag.data.labels import map_to_class_indices, read_label_columns
from tmdiag.data.request import Request, SampleTable
from tmdiag.data.schema import (
    AUXILIARY_ROLES,
    ColumnReport,
    ColumnRole,
    IndexKind,
    ParsedTable,
    RawColumn,
    TableReport,
)
from tmdiag.encoding.column_encoders import ColumnEncoder, fit_column_encoder
from tmdiag.encoding.features import FeatureBlock, FeatureSpec
from tmdiag.io.columns import Column, RawValues, infer_column, parse_column
from tmdiag.io.options import ALL_COLUMNS, TableOptions
from tmdiag.io.parsing import detect_decimal_mark
from tmdiag.io.table import (
    INDEX_COLUMN_NAME,
    Cells,
    RawTable,
    TextCells,
    check_table_size,
    check_total_name_length,
    quote_text,
)

_Columns = dict[int, Column]  # keyed by the index in the training table
_Blocks = dict[int, tuple[ColumnEncoder, range]]  # each input column's encoder and bit indices

_MAX_BIT_NAME_CHARACTERS = 20_000_000
_BYTES_PER_CELL, _BYTES_PER_BIT = 16, 500
_CHUNK_BITS, _MIN_CHUNK_ROWS = 2**20, 2000
_MIN_ROWS_FOR_INDEX = 20
_ID_WORDS = {"id", "uuid", "guid", "key", "index", "idx", "row", "serial", "no", "nr"}
_CLOCK_WORDS = {"time", "timestamp", "ts", "t", "tick", "turn", "step", "frame", "date", "day"}
_ROUND_WORDS = {"round", "episode", "battle", "game", "session", "epoch", "run", "match"}
_EXCLUDED_KINDS = {
    "empty": "left out, as it has no values",
    "free text": "left out, as nearly every row has a text of its own",
}
_UNSEEN_VALUES_NOTE = (
    "In {}, {:,} evaluation rows have a value, or lack one, in a way that no training row does. "
    "It has no bit of its own."
)
_ROLE_DESCRIPTIONS = {
    "label": "the label",
    "subjects": "whom each row is of; not an input",
    "within": "how near a guess must be to hit; not an input",
    "predictions": "what your machine predicted; not an input",
}


@dataclass(frozen=True)
class _ColumnRoles:
    """`TableOptions` resolved to column indices."""

    by_column: list[ColumnRole]
    verbatim: set[int]  # the columns to read as verbatim categories
    max_bits: dict[int, int]
    max_numeric_bits: int | None  # for numeric columns that are not in `max_bits`
    has_row_index: bool  # column 0 is a saved row index, and so is ignored

    def list_columns(self, role: ColumnRole) -> list[int]:
        return [index for index, column_role in enumerate(self.by_column) if column_role == role]


def build_table_request(
    table: RawTable, held_out: RawTable | None, base: Request, options: TableOptions, limits: Limits
) -> Request:
    """Return `base` with `table` and `held_out` as its samples, encoded as fitted to `table`."""
    roles = _assign_roles(table, options)
    label_indices = roles.list_columns("label")
    with locate_errors("samples"):
        cells = {k: c for k, c in enumerate(table.columns) if roles.by_column[k] != "ignored"}
        mark = options.decimal or detect_decimal_mark(table, cells.values())
        columns = {k: infer_column(cells[k], mark, is_literal=k in roles.verbatim) for k in cells}
        label_column = columns[label_indices[0]]
        if table.has_inferred_layout and not table.has_header and options.header is None:
            _reject_undetected_header(label_column)
    blocks = _fit_blocks(columns, roles, limits)
    sets = {"samples": columns}
    notes = table.notes + [note for column in columns.values() for note in column.notes]
    if held_out is not None:
        with locate_errors("evalSamples"):
            cells = {index: _match_column(table, held_out, index) for index in columns}
            default = mark if held_out.separator == table.separator else None
            eval_mark = options.decimal or detect_decimal_mark(held_out, cells.values(), default)
            sets["evalSamples"] = eval_columns = {
                index: parse_column(column.kind, cells[index], eval_mark, column.is_literal)
                for index, column in columns.items()
            }
        notes += (f"In the evaluation table: {note}" for note in held_out.notes)
        for index in blocks:
            if count := eval_columns[index].count_unseen_rows(columns[index]):
                notes.append(_UNSEEN_VALUES_NOTE.format(quote_text(columns[index].name), count))

    label_columns = {key: [sets[key][index] for index in label_indices] for key in sets}
    labels, classes = read_label_columns(label_columns, options.classes, base)
    samples = {}
    for key, set_columns in sets.items():
        with locate_errors(key):
            fields = {"labels": labels[key], "classes": classes, "independent": options.independent}
            fields["bits"] = _encode_inputs(set_columns, blocks, limits)
            for role, name in AUXILIARY_ROLES.items():
                for column in (set_columns[index] for index in roles.list_columns(role)):
                    if role == "predictions":
                        fields[name] = map_to_class_indices(classes, column)
                    else:
                        fields[name] = read_auxiliary_column(role, column)
            samples[key] = SampleTable.model_validate(fields)
    report = TableReport(
        format=table.format,
        separator=table.separator,
        decimal=mark,
        has_header=table.has_header,
        assumed_label=None if options.label else label_column.name,
        n_rows=table.n_rows,
        n_eval_rows=held_out.n_rows if held_out else None,
        columns=list(_build_column_reports(table.names, columns, roles, blocks)),
        notes=notes,
    )
    inputs = tuple(_build_raw_column(sets, blocks, index) for index in blocks)
    lines = {key: next(iter(sets[key].values())).cells.lines for key in sets}
    is_typed = table.format in ("frame", "parquet", "feather")
    has_text_labels = is_typed and isinstance(table.columns[label_indices[0]], TextCells)
    feature_blocks = tuple(
        FeatureBlock(name=columns[index].name, count=len(bits), bit_names=encoder.bit_names)
        for index, (encoder, bits) in blocks.items()
    )
    return base.with_table(
        ParsedTable(report, inputs, lines, has_text_labels),
        samples=samples["samples"],
        eval_samples=samples.get("evalSamples"),
        spec=base.spec or FeatureSpec(blocks=feature_blocks),
    )


def _assign_roles(table: RawTable, options: TableOptions) -> _ColumnRoles:
    """Resolve the columns that `options` names. The default label is the last unassigned one."""
    with locate_errors("ignore"):
        ignored_indices = table.resolve_columns(options.ignore)
    roles: dict[int, ColumnRole] = dict.fromkeys(ignored_indices, "ignored")
    names_by_role: dict[ColumnRole, tuple[str, ...]] = {"label": options.label}
    for role, option in AUXILIARY_ROLES.items():
        name = getattr(options, option) or (role if role in table.auxiliary_names else None)
        names_by_role[role] = (name,) if name else ()
    for role, names in names_by_role.items():
        with locate_errors(role):
            is_label = role == "label"
            indices = table.resolve_columns(names) if is_label else map(table.resolve_column, names)
            for index in indices:
                # An auxiliary column is not an input, so it may also be in `ignore`.
                if index in roles and (is_label or roles[index] != "ignored"):
                    problem = f"{quote_text(table.names[index])} is also `{roles[index]}`"
                    raise InputError("", problem)
                roles[index] = role
    width, first = len(table.columns), table.columns[0]
    if "label" not in roles.values():
        if len(roles) == width:
            raise InputError("label", "no column is left to be the label")
        roles[max(index for index in range(width) if index not in roles)] = "label"
    is_unnamed = 0 not in roles and first.name == INDEX_COLUMN_NAME
    if has_row_index := is_unnamed and len(first.counts) > min(2, table.n_rows - 1):
        roles[0] = "ignored"
    with locate_errors("categories"):
        verbatim = set(table.resolve_columns(options.categories))
    with locate_errors("bits"):
        bits = {table.resolve_column(k): n for k, n in options.bits.items() if k != ALL_COLUMNS}
    by_column = [roles.get(index, "input") for index in range(width)]
    return _ColumnRoles(by_column, verbatim, bits, options.bits.get(ALL_COLUMNS), has_row_index)


def _reject_undetected_header(label: Column) -> None:
    """Raise if only the first row has a class of its own, as a header read as data would."""
    codes, is_singleton = label.cells.codes, label.cells.counts == 1
    if label.categories and is_singleton[codes[0]] and is_singleton.sum() == 1 and len(codes) > 10:
        problem = "could be a column name or a label; set `header` to true or false"
        raise label.cells.build_error(is_singleton, problem)


def _match_column(training: RawTable, evaluation: RawTable, index: int) -> Cells:
    """Return the evaluation column for training column `index`: by name if both have names."""
    if training.has_header and evaluation.has_header:
        if (match := evaluation.find_column(training.names[index])) is None:
            raise InputError("", f"lacks the column {quote_text(training.names[index])}")
        return evaluation.columns[match]
    if (width := len(evaluation.columns)) != len(training.columns):
        problem = f"has {width} columns, but the training table has {len(training.columns)}"
        raise InputError("", problem)
    return evaluation.columns[index]


def _fit_blocks(columns: _Columns, roles: _ColumnRoles, limits: Limits) -> _Blocks:
    """Fit an encoder to each usable input column, and assign it the next range of bits."""
    blocks, n_bits, name_length = {}, 0, 0
    for index in roles.list_columns("input"):
        if (column := columns[index]).kind in _EXCLUDED_KINDS:
            continue
        # Each bit's name repeats the column's, so check their total length before building them.
        min_bits = column.n_digits if column.kind == "bit string" else 1
        limits.check("bits", n_bits + min_bits, "samples")
        check_total_name_length(name_length + len(column.name) * min_bits, _MAX_BIT_NAME_CHARACTERS)
        default_bits = None if column.kind == "category" else roles.max_numeric_bits
        encoder = fit_column_encoder(column, roles.max_bits.get(index, default_bits))
        blocks[index] = encoder, range(n_bits, n_bits + len(encoder.bit_names))
        n_bits += len(encoder.bit_names)
        name_length += sum(map(len, encoder.bit_names))
    if not blocks:
        raise InputError("samples", "no column is left to be an input")
    return blocks


def _encode_inputs(columns: _Columns, blocks: _Blocks, limits: Limits) -> Bits:
    n_rows = len(columns[min(blocks)].cells.codes)
    n_bits = sum(len(bits) for _, bits in blocks.values())
    limits.check("bits", n_bits, "")
    limits.check("cells", n_rows * n_bits, "")
    buffer_bytes = n_rows * (n_bits + _BYTES_PER_CELL * len(columns)) + _BYTES_PER_BIT * n_bits
    check_table_size(limits, n_rows, len(columns), buffer_bytes=buffer_bytes)
    output = np.empty((n_rows, n_bits), np.uint8)
    writers = [(encoder.make_writer(columns[k]), bits) for k, (encoder, bits) in blocks.items()]
    step = max(_MIN_CHUNK_ROWS, _CHUNK_BITS // n_bits)  # a chunk fits in the CPU cache
    for rows in (slice(start, start + step) for start in range(0, n_rows, step)):
        for write, bits in writers:
            write(output[rows, bits.start : bits.stop], rows)
    return output


def read_auxiliary_column(role: str, column: Column) -> Array:
    """Return a time, group or tolerance column as numbers (rows,), as int64 if integral."""
    column.require_values(f"`{role}`")
    values = column.values
    if not column.categories:
        is_integer = (values == np.floor(values)) & (np.abs(values) < 2**62)
        return values.astype(np.int64) if is_integer.all() else values
    if role not in ("rounds", "subjects"):
        raise column.cells.build_error(column.levels >= 0, "is not a number, a date or a time")
    _, first_rows, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_rows[inverse]  # named groups are ordered by first occurrence


def _build_raw_column(sets: dict[str, _Columns], blocks: _Blocks, index: int) -> RawColumn:
    column, (encoder, bits), evaluation = sets["samples"][index], blocks[index], None
    if eval_column := sets.get("evalSamples", {}).get(index):
        evaluation = RawValues(eval_column.align_levels(column.categories), eval_column.cells.codes)
    values = RawValues(column.levels, column.cells.codes), evaluation, column.build_schemas(index)
    return RawColumn(column.name, column.kind, bits, encoder.lossy_thresholds, *values)


def _build_column_reports(
    names: list[str], columns: _Columns, roles: _ColumnRoles, blocks: _Blocks
) -> Iterator[ColumnReport]:
    for index, (name, role) in enumerate(zip(names, roles.by_column, strict=True)):
        if (column := columns.get(index)) is None:
            reason = "as it numbers the rows" if index == 0 and roles.has_row_index else "as asked"
            yield ColumnReport(name=name, role=role, reading=f"left out, {reason}")
            continue
        fields: dict[str, Any] = {"role": role}
        if index in blocks:
            encoder, bits = blocks[index]
            fields.update(first_bit=bits.start, bit_names=encoder.bit_names)
            fields.update(reading=encoder.description)
        elif role == "input":
            fields.update(role="ignored", reading=_EXCLUDED_KINDS[column.kind])
        else:
            fields.update(reading=_ROLE_DESCRIPTIONS.get(role, "the time; not an input"))
        fields.update(kind=column.kind, distinct=column.n_distinct, missing=column.n_missing)
        looks_like = _detect_index_kind(column) if role == "input" else None
        yield ColumnReport(name=name, looks_like=looks_like, **fields)


def _detect_index_kind(column: Column) -> IndexKind | None:
    """Return whether `column` appears to be a row identifier or a clock, by its name and values."""
    if column.kind in ("free text", "date"):
        return "clock" if column.kind == "date" else "id"
    if column.kind != "number":
        return None
    values = column.values
    values = values if (is_finite := np.isfinite(values)).all() else values[is_finite]
    if len(values) < _MIN_ROWS_FOR_INDEX:
        return None
    # The last word is the head noun: `resolved_turn` is a turn, but `turn_rate` is a rate.
    noun = (re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column.name) or [""])[-1].lower()
    increase_rate = np.count_nonzero(values[1:] > values[:-1]) / (len(values) - 1)
    decrease_rate = np.count_nonzero(values[1:] < values[:-1]) / (len(values) - 1)
    if noun in _CLOCK_WORDS and increase_rate > 5 * decrease_rate:
        return "clock"
    if noun in _ROUND_WORDS and increase_rate > 0 == decrease_rate:
        return "clock"
    if column.n_distinct == len(values) and (values == np.floor(values)).all():
        is_dense = float(values.max()) - float(values.min()) < 1.5 * len(values)
        if is_dense or noun in _ID_WORDS:
            return "id"
    # A counter that often resets, such as ticks since the last reversal, is a valid input.
    return "clock" if increase_rate > 0.8 and decrease_rate <= 0.002 else None

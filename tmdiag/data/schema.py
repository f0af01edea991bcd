"""The roles of a table's columns, the report on how it was read, and its unencoded inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, get_args

from pydantic.alias_generators import to_snake

from tmdiag.base.arrays import Floats, Indices
from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel
from tmdiag.io.columns import ColumnKind, ColumnSchema, RawValues
from tmdiag.io.options import DecimalMark
from tmdiag.io.table import TableFormat

_AuxiliaryRole = Literal["order", "rounds", "resolvedAt", "subjects", "within", "predictions"]
ColumnRole = Literal["input", "label", _AuxiliaryRole, "ignored"]
IndexKind = Literal["id", "clock"]

# Each auxiliary role's field name in `TableOptions` and `SampleTable`.
AUXILIARY_ROLES: dict[ColumnRole, str] = {role: to_snake(role) for role in get_args(_AuxiliaryRole)}


class ColumnReport(JsonModel):
    """How one column was read."""

    name: str
    """The column's name. Unnamed columns are x0, x1 and so on."""
    role: ColumnRole
    """How it was used."""
    kind: ColumnKind | None = None
    """Its inferred type. Null if it was ignored without parsing."""
    reading: str
    """A description of its encoding, such as "10 thresholds, from 152 to 610"."""
    distinct: int | None = None
    """The number of distinct values in the training rows."""
    missing: int | None = None
    """The number of training rows with a missing value."""
    first_bit: int | None = None
    """The index of its first bit."""
    bit_names: tuple[str, ...] = ()
    """The names of its bits."""
    looks_like: IndexKind | None = None
    """Set if it appears to be a row identifier or a clock."""


class TableReport(JsonModel):
    """How a table was read."""

    format: TableFormat
    """The detected format."""
    separator: str | None
    """The cell separator of delimited text."""
    decimal: DecimalMark
    """The decimal mark."""
    has_header: bool
    """Whether the source named the columns."""
    assumed_label: str | None = None
    """The label column's name, if it defaulted to the last column."""
    n_rows: int
    """The number of training rows."""
    n_eval_rows: int | None
    """The number of rows in the evaluation table."""
    columns: list[ColumnReport]
    """Every column, in the file's order."""
    notes: list[str]
    """Notes on skipped lines and merged spellings."""


@dataclass(frozen=True, eq=False)
class RawColumn:
    """An input column before encoding."""

    name: str
    kind: ColumnKind
    bits: range  # the indices of its encoded bits
    lossy_thresholds: Floats | None  # its thresholds, if they merge distinct training values
    training: RawValues
    evaluation: RawValues | None
    sources: tuple[ColumnSchema, ...]

    def take(self, source_rows: Indices, *, is_training: bool = True) -> Floats:
        """Return the values at `Dataset.source_rows` of the training or the evaluation table."""
        levels, codes = self.training if is_training else self.evaluation or self.training
        return levels[codes[source_rows]]

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "date")


@dataclass(frozen=True, eq=False)
class ParsedTable:
    """What a request retains of the table that it was read from."""

    report: TableReport
    inputs: tuple[RawColumn, ...]
    lines: Mapping[str, Indices | None]  # each row's line, for `samples` and `evalSamples`
    has_text_labels: bool = False  # the labels had a string dtype, even if they parse as numbers

    def with_label_description(self, description: str) -> ParsedTable:
        columns = [
            column.model_copy(update={"reading": description}) if column.role == "label" else column
            for column in self.report.columns
        ]
        return replace(self, report=self.report.model_copy(update={"columns": columns}))

    @contextmanager
    def translate_error_locations(self) -> Iterator[None]:
        """Re-raise an `InputError` in a request's field with the file's line and column name."""
        try:
            yield
        except InputError as error:
            key, _, field_name = error.field.partition(".")
            role = "label" if field_name == "labels" else field_name
            names = [column.name for column in self.report.columns if column.role == role]
            if key not in self.lines or len(names) != 1:
                raise
            lines = self.lines[key]
            line = None if lines is None or error.row is None else int(lines[error.row])
            raise type(error)(key, error.problem, error.row, names[0], line) from None

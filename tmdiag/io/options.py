"""Options for reading a table."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel

MAX_BITS_PER_COLUMN = 4096
ALL_COLUMNS = "*"

DecimalMark = Literal[".", ","]

_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "pipe": "|"}
_MARKS = {"point": ".", "comma": ","}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _validate_column_name(value: Any) -> Any:
    if not isinstance(value, str | int | float | None):
        raise InputError("", "must name a column of the table, not contain its values")
    return value


def _parse_bit_counts(value: Any) -> Any:
    """Convert 16, "16" or "distance:32,speed:16" to a dict of bit counts by column name."""
    if isinstance(value, dict):
        return value
    if not isinstance(value := _as_list(value), list | tuple):
        raise InputError("", "must be a number, or COLUMN:NUMBER")
    parts = [part.rpartition(":") for item in value for part in str(item).split(",")]
    return {name or ALL_COLUMNS: count for name, _, count in parts}


def _accept_aliases(aliases: dict[str, str]) -> BeforeValidator:
    return BeforeValidator(lambda value: aliases.get(str(value).lower(), value))


_Name = Annotated[str | None, BeforeValidator(_validate_column_name)]
_Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
_BitCount = Annotated[int, Field(ge=1, le=MAX_BITS_PER_COLUMN)]
_BitCounts = Annotated[dict[str, _BitCount], BeforeValidator(_parse_bit_counts)]
_Separator = Literal[",", ";", "\t", " ", "|"]


class TableOptions(JsonModel):
    """How to read a table. A column is identified by its name or its zero-based index."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    label: _Names = ()
    """The column to predict. Default: the last. Several 0/1 columns make a multi-label task."""
    ignore: _Names = ()
    """Comma-separated columns to exclude."""
    order: _Name = None
    """The column with each row's observation time: numbers, dates or times."""
    rounds: _Name = None
    """The column that identifies each row's round, battle or recording."""
    resolved_at: _Name = None
    """The column with the time at which each label became known."""
    subjects: _Name = None
    """The column that identifies each row's subject. A subject's rows stay in one fold."""
    within: _Name = None
    """The maximum absolute error of a hit: a column or a number. Selects the metric `hit`."""
    predictions: _Name = None
    """The column with your machine's prediction for each row, made before training on it."""
    independent: bool = False
    """Declare the rows independent, and skip the test for serial dependence."""
    categories: _Names = ()
    """Columns to read as verbatim categories, even if they are numeric."""
    classes: _Names = ()
    """The class names in the machine's order. Required for text labels with an exported machine."""
    bits: _BitCounts = Field(default_factory=dict)
    """The maximum bit count of every numeric column (`16`) or of named columns (`distance:32`)."""
    header: bool | None = None
    """Whether the first row has the column names. Default: detected."""
    skip_lines: int = Field(0, ge=0)
    """The number of leading lines to skip. Titles and comments are skipped automatically."""
    separator: Annotated[_Separator | None, _accept_aliases(_SEPARATORS)] = None
    """The cell separator: `comma`, `semicolon`, `tab`, `space` or `pipe`. Default: detected."""
    decimal: Annotated[DecimalMark | None, _accept_aliases(_MARKS)] = None
    """The decimal mark: `point` or `comma`. Default: detected."""
    encoding: str | None = None
    """The text encoding, such as `utf-16` or `cp1252`. Default: UTF-8."""
    sheet: str | None = None
    """The worksheet to read, by name or zero-based index."""

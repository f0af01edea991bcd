"""Type inference for raw cells: bits, bit strings, numbers, dates or categories."""

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import polars as pl

from tmdiag.base.arrays import Array, Floats, Indices, Mask, find_top_indices
from tmdiag.base.schema import JsonModel
from tmdiag.io.options import DecimalMark
from tmdiag.io.parsing import MISSING_TOKENS, NUMBER_LIKE, has_dates, parse_dates, parse_numbers
from tmdiag.io.table import Cells, NumericCells, TextCells, quote_text

ColumnKind = Literal["bit", "bit string", "number", "date", "category", "free text", "empty"]

_LOW_CARDINALITY, _MAX_LISTED_CATEGORIES = 20, 50_000
_MAX_INVALID_SHARE = 0.02
_SAMPLE_SIZE = 50
_NUMBER_WITH_UNIT = r"[+-]?\d[\d.,]{0,30} ?[^\d]{1,6}"
_SIMPLE_CATEGORY = r"^[!-~]+(?: [!-~]+)*[!-\-/-~]$"  # `normalize_category` only lowercases these


class ColumnSchema(JsonModel):
    """How to read one raw column."""

    name: str
    """The column's name."""
    kind: Literal["bit", "bit string", "number", "date", "category"] = "number"
    """Its type. A date's value is in seconds, and a category's is its index in `words`."""
    words: tuple[str, ...] = ()
    """Its categories."""
    is_literal: bool = False
    """Whether categories are matched verbatim, without case folding."""
    position: int | None = None
    """Its index in the training table, used for rows without column names."""
    digit: int | None = None
    """The digit's index in a bit string, which has one source per digit."""

    @property
    def display_name(self) -> str:
        return self.name if self.digit is None else f"{self.name}[{self.digit}]"


class RawValues(NamedTuple):
    """Dictionary-encoded values. A category's value is its index, and NaN is missing."""

    levels: Floats  # (entries,)
    codes: Indices  # (rows,)


@dataclass(frozen=True, eq=False)
class Column:
    """Cells with their type and parsed values."""

    cells: Cells
    kind: ColumnKind
    levels: Floats  # (entries,): a number or an index into `categories`; NaN is missing
    categories: Sequence[str] = ()  # the sorted categories or bit strings
    is_literal: bool = False  # categories are matched verbatim
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.cells.name

    @property
    def values(self) -> Floats:
        return self.cells.expand_to_rows(self.levels)

    @cached_property
    def n_missing(self) -> int:
        return int(self.cells.counts[np.isnan(self.levels)].sum())

    @cached_property
    def n_distinct(self) -> int:
        return len(self.categories) or int(np.count_nonzero(self._sort_levels()[1]))

    @property
    def n_digits(self) -> int:
        """The length of the most frequent bit string."""
        return len(self.categories[int(self.compute_histogram()[1].argmax())])

    def compute_histogram(self) -> tuple[Floats, Array]:
        """Return the sorted distinct values and their row counts, which are too large to cache."""
        if self.cells.has_identity_codes:
            values, is_first = self._sort_levels()
            starts = np.flatnonzero(is_first)
            vars(self)["n_distinct"] = len(starts)  # saves that property a second sort
            return values.take(starts), np.diff(starts, append=len(values))
        is_present = ~np.isnan(self.levels)
        values, inverse = np.unique(self.levels[is_present], return_inverse=True)
        return values, np.bincount(inverse, self.cells.counts[is_present], len(values))

    def _sort_levels(self) -> tuple[Floats, Mask]:
        """Return the sorted levels without NaN, and a mask of each value's first occurrence."""
        values = np.sort(self.levels)
        values = values[: np.searchsorted(values, np.nan)]
        return values, np.r_[True, values[1:] != values[:-1]][: len(values)]

    def build_schemas(self, position: int) -> tuple[ColumnSchema, ...]:
        """Return the schema for reading this column in new rows: one per digit of a bit string."""
        schema = partial(ColumnSchema, name=self.name, kind=self.kind, position=position)
        if self.kind == "bit string":
            return tuple(schema(digit=digit) for digit in range(self.n_digits))
        return (schema(words=tuple(self.categories), is_literal=self.is_literal),)

    def align_levels(self, categories: Sequence[str]) -> Floats:
        """Return the levels as indices into other `categories`, with NaN for unknown ones."""
        if not self.categories:
            return self.levels
        normalize = partial(normalize_category, is_literal=self.is_literal)
        index_by_key = {normalize(text): index for index, text in enumerate(categories)}
        indices = [index_by_key.get(normalize(text), np.nan) for text in self.categories]
        return self.map_categories(np.array(indices, float), np.nan)

    def map_categories(self, by_category: Array, fill_value: float) -> Array:
        """Map an array indexed by category to one indexed by entry, filling missing entries."""
        padded = np.append(by_category, fill_value)
        return np.asarray(padded[np.nan_to_num(self.levels, nan=-1).astype(int)])

    def count_unseen_rows(self, training: Column) -> int:
        """Count the rows with a value, or a missing value, that `training` has no bit for."""
        is_new = np.zeros(len(self.levels), bool)
        if training.kind == "category":
            is_new = np.isnan(self.align_levels(training.categories))
        elif training.kind == "bit":
            is_new = ~np.isin(self.levels, (0, 1))
        is_unseen = np.where(np.isnan(self.levels), not training.n_missing, is_new)
        return int(self.cells.counts[is_unseen].sum())

    def require_values(self, role: str) -> None:
        """Raise `InputError` at the first missing value."""
        if self.n_missing:
            problem = f"is a missing value, but every row needs its {role}; fill or remove the row"
            raise self.cells.build_error(np.isnan(self.levels), problem)


def infer_column(cells: Cells, mark: DecimalMark, *, is_literal: bool = False) -> Column:
    """Infer the type of `cells` and parse them. A rare text among numbers raises `InputError`."""
    parsed = None if is_literal else _as_parsed(cells, mark)
    if parsed and not np.isnan(parsed.numbers).all():
        kind = "date" if parsed.is_date else _infer_numeric_kind(parsed.numbers)
        return Column(parsed, kind, parsed.numbers)
    cells = cells.as_text()
    if is_literal or cells.is_categorical:
        return _parse_categories(cells, "category", is_literal=True)
    if sampled_kind := _infer_kind_from_sample(cells):
        return parse_column(sampled_kind, cells, mark)
    # This fast test saves parsing a long column of identifiers as numbers.
    is_identifier = cells.texts.str.contains(r"^[A-Za-z][^\d]*\d").to_numpy()
    if 2 * cells.counts[is_identifier].sum() < len(cells.codes):
        numbers, is_invalid = parse_numbers(cells.texts, mark)
        if _is_numeric_column(cells, numbers, is_invalid):
            _reject_invalid_numbers(cells, mark, is_invalid)
            return Column(cells, _infer_numeric_kind(numbers), numbers)
    column = _parse_categories(cells, "category")
    n_present = len(cells.codes) - column.n_missing
    is_free_text = len(column.categories) > max(_LOW_CARDINALITY, 0.8 * n_present)
    return replace(column, kind="free text", notes=[]) if is_free_text else column


def parse_column(
    kind: ColumnKind, cells: Cells, mark: DecimalMark, is_literal: bool = False
) -> Column:
    """Parse `cells` as a column of the known type `kind`. `is_literal`: verbatim categories."""
    if kind not in ("bit", "number", "date"):
        return _parse_categories(cells.as_text(), kind, is_literal=is_literal)
    if (parsed := _as_parsed(cells, mark)) and parsed.is_date == (kind == "date"):
        return Column(parsed, kind, parsed.numbers)
    cells = cells.as_text()
    if kind == "date":
        return Column(cells, kind, parse_dates(cells, _mask_tokens(cells.texts, MISSING_TOKENS)))
    numbers, is_invalid = parse_numbers(cells.texts, mark)
    _reject_invalid_numbers(cells, mark, is_invalid)
    return Column(cells, kind, numbers)


def normalize_category(text: str, is_literal: bool) -> str:
    """Return the key that spellings of one category share. A single letter keeps its case."""
    if is_literal:
        return text
    key = " ".join(unicodedata.normalize("NFKC", text).split()).removesuffix(".")
    return key if len(key) == 1 else key.casefold()


def _as_parsed(cells: Cells, mark: DecimalMark) -> NumericCells | None:
    """Return `cells` if they are numeric and parsing with `mark` would give the same numbers."""
    if isinstance(cells, NumericCells) and (cells.decimal_mark == mark or not cells.marked_texts):
        return cells
    return None


def _infer_numeric_kind(numbers: Floats) -> ColumnKind:
    return "bit" if ((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all() else "number"


def _infer_kind_from_sample(cells: TextCells) -> ColumnKind | None:
    """Recognize an empty, date or bit string column from its first entries."""
    texts = (cells.texts[index] for index in range(len(cells.texts)))
    sample = [*islice((text for text in texts if text.lower() not in MISSING_TOKENS), _SAMPLE_SIZE)]
    if not sample:
        return "empty"
    if has_dates(sample):
        return "date"
    # 10 and 11 are numbers, but 01 and 11010110 are bit strings.
    strings = [text for text in sample if len(text) > 1 and not text.strip("01")]
    is_padded = any(text[0] == "0" or len(text) >= 8 for text in strings)
    return "bit string" if is_padded and len(strings) > 0.9 * len(sample) else None


def _is_numeric_column(cells: TextCells, numbers: Floats, is_invalid: Mask) -> bool:
    """Distinguish numbers, possibly with invalid cells, from categories such as 2, 4, more."""
    is_number = ~np.isnan(numbers)
    if not is_invalid.any():
        return bool(is_number.any())
    pattern = f"^(?:{NUMBER_LIKE.pattern}|{_NUMBER_WITH_UNIT})$"
    is_numeric = is_number | (is_invalid & cells.texts.str.contains(pattern).to_numpy())
    n_present = cells.counts[is_number | is_invalid].sum()
    if 2 * cells.counts[is_numeric].sum() <= n_present:
        return False
    has_few_invalid = cells.counts[is_invalid].sum() <= max(1, _MAX_INVALID_SHARE * n_present)
    has_fractions = (numbers[is_number] != np.floor(numbers[is_number])).any()
    return bool(has_few_invalid or has_fractions or is_numeric.sum() > _LOW_CARDINALITY)


def _reject_invalid_numbers(cells: TextCells, mark: DecimalMark, is_invalid: Mask) -> None:
    if is_invalid.any():
        notation = " with the table's decimal comma" if mark == "," else ""
        remedy = "correct it, or name the column in `categories` or `ignore`"
        if is_invalid[cells.codes[0]] and cells.counts[is_invalid].sum() == 1:
            remedy = "correct it or, if this row has names or units, set `header` or `skipLines`"
        raise cells.build_error(is_invalid, f"is not a number{notation}; {remedy}")


def _mask_tokens(texts: pl.Series, tokens: Collection[str]) -> Mask:
    return texts.str.to_lowercase().is_in(list(tokens)).to_numpy()


def _parse_categories(cells: TextCells, kind: ColumnKind, *, is_literal: bool = False) -> Column:
    """Group the entries by normalized text, and name each group by its most frequent spelling."""
    is_missing = _mask_tokens(cells.texts, {""} if is_literal else MISSING_TOKENS)
    by_frequency = find_top_indices(cells.counts)
    entries = by_frequency[~is_missing[by_frequency]]
    keys = texts = cells.texts.gather(entries)
    if not is_literal:
        irregular = (~texts.str.contains(_SIMPLE_CATEGORY)).arg_true()
        normalized = [normalize_category(text, False) for text in texts.gather(irregular)]
        keys = texts.str.to_lowercase().scatter(irregular, pl.Series(normalized, dtype=pl.String))
    groups = keys.rank("dense").to_numpy().astype(int) - 1
    most_frequent = np.full(groups.max(initial=-1) + 1, len(groups))
    np.minimum.at(most_frequent, groups, np.arange(len(groups)))
    names = texts.gather(most_frequent)
    levels = np.full(len(is_missing), np.nan)
    levels[entries] = groups
    notes = [
        f"In {quote_text(cells.name)}, {quote_text(texts[index])} "
        f"was read as {quote_text(names[int(groups[index])])}."
        for index in (texts != names.gather(groups)).arg_true().head(3)
    ]
    categories = _SeriesView(names) if len(names) > _MAX_LISTED_CATEGORIES else names.to_list()
    return Column(cells, kind, levels, categories, is_literal, notes)


class _SeriesView(Sequence[str]):
    """Many categories, usually identifiers. As a list they would be as large as the file."""

    def __init__(self, series: pl.Series) -> None:
        self._series = series

    def __len__(self) -> int:
        return len(self._series)

    def __getitem__(self, index: Any) -> Any:
        return self._series[index if isinstance(index, slice) else int(index)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

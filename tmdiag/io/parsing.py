"""Parsing and formatting of numbers and dates in locale-specific notation."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

import numpy as np
lazy import polars as pl

from tmdiag.base.arrays import Floats, Mask
from tmdiag.io.options import DecimalMark
from tmdiag.io.table import Cells, NumericCells, RawTable, TextCells

MISSING_TOKENS = {"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null"}
# Digits with only punctuation around them, whether or not they parse.
NUMBER_LIKE = re.compile(r"[^\w#]{0,3}\d[\d\W]{0,60}(?:[eE][+-]?\d{1,4})?")

# These are missing only in numeric columns. Elsewhere they may be categories.
_NAN_TOKENS = {"none", "nil", "missing", "unknown", "-", "--", ".", "\N{EM DASH}"}
_TOKEN_VALUES = {**dict.fromkeys(MISSING_TOKENS | _NAN_TOKENS, np.nan), "false": 0.0, "true": 1.0}
_SYMBOLS = dict.fromkeys("$€£¥%", "") | {"\N{MINUS SIGN}": "-", "\u2019": "'"}
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?$"
_SAMPLE_SIZE = 200

_DEFAULT_DAY = "1900-01-01 "  # for a time without a date
_EPOCH = datetime(1970, 1, 1)
_YEAR_1000 = (datetime(1000, 1, 1) - _EPOCH).total_seconds()
_DATE_PATTERN = re.compile(
    r"^(?:(?:\d{1,4}(?:-\d\d?-|/\d\d?/|\.\d\d?\.)\d{1,4}"
    r"|\d\d?[- .]+[A-Za-z]{3,9}[- .]+\d{2,4}"
    r"|[A-Za-z]{3,9}\.? \d\d?,? \d{4})(?:[ T,].{0,30})?"
    r"|\d\d?:\d\d.{0,15})$"
)
_ISO = tuple(
    f"%Y-%m-%d{time}{zone}"
    for time in ("", *(f"{gap}%H:%M{seconds}" for gap in " T" for seconds in (":%S%.f", "")))
    for zone in (("", "%#z") if time else ("",))
)
_DAYS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y")
_DAYS_WITH_MONTH_NAME = ("%d %B %Y", "%B %d %Y", "%d %B %y")
_TIMES = ("%H:%M", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S %p")
_LOCAL = [(day, *(f"{day} {time}" for time in _TIMES)) for day in _DAYS + _DAYS_WITH_MONTH_NAME]
_DATE_STYLES = (_ISO, _TIMES, *_LOCAL)  # a style's formats may be mixed in one column
_DATE_SEPARATORS = r"(:\d\d\.)|[-/.,] ?"  # except the point in 10:00:00.5


def is_number_like(text: str) -> bool:
    return NUMBER_LIKE.fullmatch(text) is not None


def parse_numbers(texts: pl.Series | Sequence[str], mark: DecimalMark) -> tuple[Floats, Mask]:
    """Return each text's number or NaN, and a mask of texts that are not numeric or missing."""
    numbers = parse_number_series(pl.Series(texts, dtype=pl.String), mark)
    return numbers.to_numpy(), numbers.is_null().to_numpy()


def parse_number_series(texts: pl.Series, mark: DecimalMark) -> pl.Series:
    """Parse texts as floats, with NaN for a missing value and null for a non-numeric text."""
    numbers = _cast_to_float(texts, mark)
    if numbers.null_count() == texts.null_count():
        return numbers.fill_null(np.nan) if numbers.has_nulls() else numbers
    indices = numbers.is_null().arg_true()
    tokens = texts.gather(indices).fill_null("").str.strip_chars().str.to_lowercase()
    values = _cast_to_float(tokens, mark)
    if (is_keyword := tokens.is_in(list(_TOKEN_VALUES))).any():
        constants = tokens.filter(is_keyword).replace_strict(_TOKEN_VALUES, return_dtype=pl.Float64)
        values = values.scatter(is_keyword.arg_true(), constants)
    if (is_formatted := values.is_null() & ~is_keyword & ~tokens.str.contains("[a-df-z]")).any():
        formatted_values = _parse_formatted_numbers(tokens.filter(is_formatted), mark)
        values = values.scatter(is_formatted.arg_true(), formatted_values)
    return numbers.scatter(indices, values)


def _cast_to_float(texts: pl.Series, mark: DecimalMark) -> pl.Series:
    if mark == ",":  # swapped, not replaced, so that a text with a point fails to parse
        texts = texts.str.replace_many([",", "."], [".", ","])
    return texts.cast(pl.Float64, strict=False)


def _parse_formatted_numbers(texts: pl.Series, mark: DecimalMark) -> pl.Series:
    """Parse numbers with currency signs, typographic characters or thousands separators."""
    group_mark = "," if mark == "." else "."
    texts = texts.str.normalize("NFKC").str.replace_many(_SYMBOLS).str.strip_chars()
    is_grouped = texts.str.contains(_GROUPED.format(group=group_mark, mark=mark))
    ungrouped = texts.str.replace_many([group_mark, " ", "'"], [""] * 3)
    return _cast_to_float(ungrouped.zip_with(is_grouped, texts), mark)


def sample_marked_texts(texts: pl.Series) -> list[str]:
    """Return a sample of the distinct texts that contain a point or a comma."""
    indices = texts.str.contains("[.,]").arg_true().head(5 * _SAMPLE_SIZE)
    return [*dict.fromkeys(texts.gather(indices).to_list())][:_SAMPLE_SIZE]


def infer_majority_mark(texts: Sequence[str]) -> DecimalMark | None:
    """Return the decimal mark of most texts that parse with only one, or None if none does."""
    fits_point = ~np.isnan(parse_numbers(texts, ".")[0])
    fits_comma = ~np.isnan(parse_numbers(texts, ",")[0])
    if (fits_point == fits_comma).all():
        return None
    return "," if fits_comma.sum() > fits_point.sum() else "."


def detect_decimal_mark(
    table: RawTable, columns: Iterable[Cells], default: DecimalMark | None = None
) -> DecimalMark:
    """Return the decimal mark of `columns`. If it is ambiguous, return `default` or raise."""
    if not table.has_inferred_layout:
        return "."
    samples, separator = [], table.separator
    for cells in columns:
        if isinstance(cells, NumericCells):
            marked_texts = cells.marked_texts
        else:
            marked_texts = sample_marked_texts(cells.as_text().texts.head(_SAMPLE_SIZE))
        samples += [(cells, text) for text in marked_texts]
    texts = [text.strip() for _, text in samples]
    if separator != ";" and default != "," and not any("," in text for text in texts):
        return "."
    if mark := infer_majority_mark(texts) or default:
        return mark
    for (cells, _), text, number in zip(samples, texts, parse_numbers(texts, ".")[0], strict=True):
        # 1.234 is a fraction, unless semicolons suggest a decimal comma.
        if not np.isnan(number) and ("," in text or separator == ";"):
            text_cells = cells.as_text()
            problem = "could be thousands or a fraction; set `decimal` to point or comma"
            raise text_cells.build_error((text_cells.texts == text).to_numpy(), problem)
    return "."


def format_float(number: float) -> str:
    """Return the shortest text that parses back to `number`."""
    return repr(float(number) + 0.0).removesuffix(".0")


def has_dates(texts: Sequence[str]) -> bool:
    """Return whether more than half of `texts` parse as dates or times."""
    candidates = pl.Series([text for text in texts if _DATE_PATTERN.match(text)], dtype=pl.String)
    if 2 * len(candidates) <= len(texts):
        return False
    is_parsed = np.zeros(len(candidates), bool)
    for style in _DATE_STYLES:
        is_parsed |= ~np.isnan(_parse_date_style(candidates, style))
        if 2 * is_parsed.sum() > len(texts):
            return True
    return False


def parse_dates(cells: TextCells, is_missing: Mask) -> Floats:
    """Return each entry's Unix timestamp. One style must parse all, and no other may disagree."""
    first_text = cells.texts.slice(int(is_missing.argmin()), 1)
    matches = (s for s in _DATE_STYLES if not np.isnan(_parse_date_style(first_text, s)[0]))
    first_style = next(matches, _ISO)
    styles = [_ISO] if first_style is _ISO else [first_style, *matches]
    by_style = np.array([_parse_date_style(cells.texts, style) for style in styles])
    is_invalid = np.isnan(by_style) & ~is_missing
    if is_invalid.any(axis=1).all():
        problem = "is not a date in the column's format"
        raise cells.build_error(is_invalid[is_invalid.sum(axis=1).argmin()], problem)
    timestamps, *alternatives = by_style[~is_invalid.any(axis=1)]
    for alternative in alternatives:
        if (is_ambiguous := (alternative != timestamps) & ~is_missing).any():
            problem = "could have the day or the month first; write dates as 2024-01-31"
            raise cells.build_error(is_ambiguous, f"{problem}, or `ignore` the column")
    return np.asarray(timestamps)


def format_timestamp(seconds: float) -> str:
    text = (_EPOCH + timedelta(seconds=seconds)).isoformat(" ")
    return text.removesuffix(" 00:00:00").removeprefix(_DEFAULT_DAY)


def _parse_date_style(texts: pl.Series, style: tuple[str, ...]) -> Floats:
    """Return each text's Unix timestamp, or NaN where no format in `style` matches."""
    seconds = np.full(len(texts), np.nan)
    pending = np.flatnonzero(texts.str.contains(r"^\d{4}-" if style is _ISO else r"\d").to_numpy())
    if style is not _ISO:
        texts = texts.str.replace_all(_DATE_SEPARATORS, "$1 ").str.replace(". ", ".", literal=True)
    if style is _TIMES:
        texts, style = _DEFAULT_DAY + texts, tuple(f"%F {pattern}" for pattern in style)
    if len(pending) > 100:  # a failed parse is slow, so try the first text's format first
        head = texts.gather(pending[:1])
        style = tuple(sorted(style, key=lambda p: np.isnan(_parse_date_format(head, p)).any()))
    for pattern in style:
        if len(pending):
            seconds[pending] = _parse_date_format(texts.gather(pending), pattern)
            pending = pending[np.isnan(seconds[pending])]
    return seconds


def _parse_date_format(texts: pl.Series, pattern: str) -> Floats:
    datetimes = texts.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    seconds = datetimes.to_physical().to_numpy() / 1e6
    # With %Y, Polars would accept 24 as a year of the first century.
    return np.where((seconds < _YEAR_1000) & (pattern not in _ISO), np.nan, seconds)

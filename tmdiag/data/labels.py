"""Labels. `LabelSpace.infer` decides the task and classes for requests, streams and estimators.

The functions after it only convert a table's label columns, or lists of classes, to its input.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmdiag.base.arrays import Array, Bits, Floats, Indices, Labels
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.validation import as_finite, as_integers, as_numbers, require_all
from tmdiag.data.request import Request
from tmdiag.io.columns import Column, normalize_category
from tmdiag.io.parsing import format_float
from tmdiag.machine.settings import MAX_REGRESSION_TARGET, Task
from tmdiag.machine.targets import validate_labels

_LabelSets = dict[str, Floats]  # keyed by `samples` or `evalSamples`
_Range = tuple[float, float]

MAX_CLASSES = 1000
DEFAULT_BIN_COUNT = 15
GUESS_FACTOR_RANGE = -1.0, 1.0

_LOW_CARDINALITY, _MAX_FRACTIONAL_CLASSES, _MIN_ROWS_PER_CLASS = 20, 10, 5
_ORDER_REQUIRED = "is needed with task=ordered: list the labels from the lowest to the highest"


class UnknownClassError(InputError):
    """A label is not one of the class names."""


class ClassIndexError(InputError):
    """A numeric label is not an integer from 0 to the class count minus 1."""


@dataclass(frozen=True)
class LabelHints:
    """What is known about the labels apart from their values."""

    task: Task | None = None
    n_classes: int | None = None
    classes: Sequence[str] | None = None
    label_range: _Range | None = None
    needs_classes: bool = False  # the machine can't do regression, so continuous labels are binned
    allows_multilabel: bool = True
    is_trained: bool = False
    is_ordered: bool = False
    is_distance_scored: bool = False  # a prediction is scored by its distance from the label
    predicted_classes: Collection[int] = ()  # these may include classes that no label has
    is_stream: bool = False  # the labels are only a first batch, so they don't define the classes
    max_tolerance: float | None = None  # the largest `within` in a stream's first batch
    classes_are_values: bool = False  # as in scikit-learn: any distinct value is a valid class


@dataclass(frozen=True)
class LabelSpace:
    """The prediction task, and the mapping between labels and a machine's outputs."""

    task: Task
    names: tuple[str, ...]  # the class names; a numbered class is named by its number
    values: tuple[float, ...] | None = None  # each class's number, if numeric or ordinal
    label_range: _Range | None = None  # set if and only if the labels are continuous
    has_numeric_names: bool = False  # labels such as -1 and 1 are class names, not indices
    is_text: bool = False

    @classmethod
    def infer(cls, labels: Mapping[str, Any], hints: LabelHints) -> LabelSpace:
        """Infer the task and classes from `hints` and the `labels` of each sample set.

        `labels` has the training set first. Its keys prefix the field of any `InputError`.
        """
        if hints.classes_are_values:
            return _infer_from_values(np.concatenate(list(labels.values())), hints)
        if hints.is_stream:
            return _infer_from_first_batch(labels, hints)
        if len(set(hints.classes or ())) < len(hints.classes or ()):
            raise InputError("samples.classes", "must list each class once")
        texts, numbers = _split_by_type(labels, hints)
        first_set = next(iter(numbers.values()), np.zeros(0))
        is_matrix = first_set.ndim > 1 and first_set.shape[1] > 1
        if is_matrix and not hints.allows_multilabel:
            raise InputError(f"{next(iter(numbers))}.labels", "must have one label for each row")
        if hints.task == "multilabel" or (is_matrix and not hints.task):
            width = max((rows[0].size for rows in numbers.values()), default=0)
            return cls("multilabel", _pad_class_names(hints.classes or [], width, hints))
        if hints.task == "regression" or (not texts and _is_continuous(first_set.ravel(), hints)):
            n_bins = (hints.n_classes or DEFAULT_BIN_COUNT) if hints.needs_classes else None
            _pad_class_names([], n_bins or 1, hints)  # enforces MAX_CLASSES
            label_range = hints.label_range or _choose_label_range(numbers, hints)
            return cls("regression", ()).as_continuous(n_bins, label_range)
        return _infer_classes(texts, numbers, hints)

    @property
    def has_classes(self) -> bool:
        return self.task in ("multiclass", "binary")

    @property
    def is_binned(self) -> bool:
        return self.has_classes and self.label_range is not None

    @property
    def description(self) -> str:
        if self.label_range:
            bins = "in {} bins from {:g} to {:g}".format(len(self.names), *self.label_range)
            return f"a number to predict, {bins}" if self.is_binned else "a number to predict"
        if not self.has_classes:
            return "one of several labels"
        if self.names == _make_index_names(len(self.names)):
            return f"classes numbered from 0 to {self.names[-1]}"
        suffix = f" and {len(self.names) - 8:,} more" if len(self.names) > 8 else ""
        return f"the classes {', '.join(self.names[:8])}{suffix}"

    def as_continuous(
        self, n_bins: int | None = None, label_range: _Range | None = None
    ) -> LabelSpace:
        """Return the space for regression on these labels, or for `n_bins` equal-width bins."""
        low, high = label_range or self.label_range or _compute_range(np.array(self.values))
        if n_bins is None:
            return LabelSpace("regression", ("value",), None, (low, high))
        centers = tuple((low + (np.arange(n_bins) + 0.5) * (high - low) / n_bins).tolist())
        return LabelSpace("multiclass", _make_index_names(n_bins), centers, (low, high))

    def to_numeric(self, labels: Labels) -> Array:
        """Map class indices to their `values`. Floats are returned unchanged."""
        return labels if labels.dtype.kind == "f" else np.array(self.values)[labels]

    def to_targets(self, labels: Labels) -> Labels:
        """Map floats to the index of their bin or nearest class, if the task has classes."""
        if labels.dtype.kind != "f" or not self.has_classes:
            return labels
        if self.label_range:
            low, high = self.label_range
            bins = (labels - low) * len(self.names) / (high - low)
            return np.asarray(np.clip(bins, 0, len(self.names) - 1), np.int64)
        order = np.argsort(np.array(self.values))
        values = np.array(self.values)[order]
        return np.asarray(order[np.searchsorted((values[1:] + values[:-1]) / 2, labels)])

    def parse_labels(self, labels: Any) -> tuple[Labels, Array | None]:
        """Validate raw `labels`. Return the training targets, and their numeric values if any."""
        if self.label_range:
            numbers = _check_magnitude(validate_labels(labels, "labels", "regression", 1))
            return self.to_targets(numbers), numbers
        if is_string_list(labels, "labels"):
            labels = _look_up_classes(labels, self.names)
        elif self.has_numeric_names and self.values:
            labels = validate_labels(labels, "labels", "regression", 1)
            labels = _look_up_classes(labels, self.values)
        try:
            targets = validate_labels(labels, "labels", self.task, len(self.names))
        except InputError:
            if self.has_classes:  # prefer the typed error, without checking valid labels twice
                _check_class_indices(as_numbers(labels, "labels"), "labels", len(self.names))
            raise
        return targets, self.to_numeric(targets) if self.values else None


def is_string_list(values: Any, name: str) -> bool:
    """Return whether the list `values` has strings. Raise if it mixes them with other types."""
    if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray):
        raise InputError(name, "must be a list")
    if isinstance(values, np.ndarray) and values.dtype.kind != "O":
        return bool(values.dtype.kind == "U")
    if set(map(type, values)) <= {int, float}:
        return False
    is_string = [isinstance(value, str) for value in values]
    if any(is_string) and not all(is_string):
        raise InputError(name, "mixes strings with other values", is_string.index(not is_string[0]))
    return any(is_string)


def _infer_from_values(labels: Labels, hints: LabelHints) -> LabelSpace:
    if labels.dtype.kind in "iuf" and _is_continuous(labels, hints):
        return LabelSpace("regression", ("value",), None, _compute_range(labels))
    return LabelSpace("multiclass", tuple(map(str, np.unique(labels))))


def _infer_from_first_batch(labels: Mapping[str, Any], hints: LabelHints) -> LabelSpace:
    """Return the classes that `hints` declare, as bins if the labels are continuous."""
    space = LabelSpace.infer({}, LabelHints(hints.task, hints.n_classes, hints.classes))
    n_classes = len(space.names)
    if hints.label_range:
        return space.as_continuous(n_classes, hints.label_range)
    if hints.is_distance_scored and space.names == _make_index_names(n_classes):
        for key, batch in labels.items():
            with locate_errors(key):
                if not is_string_list(batch, "labels") and _is_guess_factor_batch(batch, hints):
                    return space.as_continuous(n_classes, GUESS_FACTOR_RANGE)
    return space


def _is_guess_factor_batch(labels: Any, hints: LabelHints) -> bool:
    """Return whether the first numeric `labels` of a stream can't be class indices."""
    numbers = as_finite(labels, "labels")
    # The first guess factors may all be 0, but a tolerance below 1 is meaningless for indices.
    has_fine_tolerance = 0 < (hints.max_tolerance or 0) < 1 and np.abs(numbers).max() <= 1
    return bool(has_fine_tolerance or (numbers % 1).any() or (numbers < 0).any())


def _split_by_type(labels: Mapping[str, Any], hints: LabelHints) -> tuple[set[str], _LabelSets]:
    """Return the distinct string labels, and the validated labels of each numeric set."""
    texts, numbers = set[str](), {}
    for key, values in labels.items():
        with locate_errors(key):
            if is_string_list(values, "labels"):
                if hints.is_trained and hints.classes is None:
                    problem = "is needed to match string labels to the machine's class order"
                    raise InputError("classes", problem)
                texts.update(map(str, values))
            elif len(values):
                numbers[key] = _check_magnitude(as_finite(values, "labels"))
                if not numbers[key].size:
                    raise InputError("labels", "must have a label for each row")
    if texts and numbers and hints.classes is None:
        raise InputError(f"{[*labels][-1]}.labels", "must be strings in both sets, or in neither")
    return texts, numbers


def _is_continuous(labels: Labels, hints: LabelHints) -> bool:
    """Return whether numeric `labels` have too many distinct or fractional values to be classes."""
    if hints.classes or hints.task == "binary":
        return False
    distinct = np.unique(labels)
    max_fractional = 0 if hints.is_distance_scored else _MAX_FRACTIONAL_CLASSES
    if hints.label_range or np.count_nonzero(distinct % 1) > max_fractional:
        return True
    max_classes = min(MAX_CLASSES, max(_LOW_CARDINALITY, len(labels) / _MIN_ROWS_PER_CLASS))
    return not (hints.n_classes or hints.task) and len(distinct) > max_classes


def _infer_classes(texts: set[str], numbers: _LabelSets, hints: LabelHints) -> LabelSpace:
    """Return the space of single-label classes: the `texts`, or the labels in `numbers`."""
    if is_text := bool(texts or hints.classes):
        sorted_texts = sorted(texts)
        with suppress(ValueError):
            sorted_texts = sorted(sorted_texts, key=float)
        names = _pad_class_names(hints.classes or sorted_texts, 0, hints)
    else:
        names = _infer_numeric_class_names(numbers, hints)
    indices = tuple(map(float, range(len(names))))
    values = indices if hints.is_ordered else None
    with suppress(ValueError):
        if all(abs(float(name)) <= MAX_REGRESSION_TARGET for name in names):
            values = tuple(map(float, names))
    if hints.is_ordered and texts and not hints.classes and values == indices:
        raise InputError("samples.classes", _ORDER_REQUIRED)
    # With `classes`, numeric labels are indices into it, unless they can only be its names.
    are_indices = hints.classes and np.isin(_concatenate_sets(numbers), indices).all()
    has_numeric_names = values != indices and not are_indices and not texts
    return LabelSpace(hints.task or "multiclass", names, values, None, has_numeric_names, is_text)


def _infer_numeric_class_names(numbers: _LabelSets, hints: LabelHints) -> tuple[str, ...]:
    """Treat labels that count from 0 as class indices, and others, such as -1 and 1, as names."""
    for key, labels in numbers.items():
        is_integer = labels % 1 == 0
        if (~is_integer).sum() <= max(1, len(labels) / 100) < is_integer.sum():
            require_all(is_integer, labels, f"{key}.labels", "an integer, as the other labels are")
    distinct = np.unique(_concatenate_sets(numbers))
    if count := 2 if hints.task == "binary" else hints.n_classes:
        are_indices = np.isin(distinct, np.arange(min(count, MAX_CLASSES))).all()
        are_names = len(distinct) == count and not (are_indices or (hints.is_trained and count > 2))
    else:
        distinct = np.union1d(distinct, list(hints.predicted_classes))
        are_names = distinct[0] != 0 or distinct[-1] >= 2 * len(distinct) or any(distinct % 1)
    if are_names:
        return _pad_class_names(list(map(format_float, distinct)), 0, hints)
    if count:
        for key, labels in numbers.items():
            _check_class_indices(labels, f"{key}.labels", count)
    return _pad_class_names([], int(distinct.max(initial=0)) + 1, hints)


def _pad_class_names(names: Sequence[str], n_observed: int, hints: LabelHints) -> tuple[str, ...]:
    """Extend `names` with index names up to the machine's class count, and check that count."""
    count = 2 if hints.task == "binary" else hints.n_classes or len(names) or max(1, n_observed)
    if len(names) > count:
        problem = f"there are {len(names)} classes, the machine has {count}"
        raise InputError("samples.labels", problem)
    if count > MAX_CLASSES and hints.n_classes:
        raise InputError("machine.nClasses", f"{count} is more than the limit of {MAX_CLASSES}")
    if count > MAX_CLASSES:
        problem = f"has {count:,} distinct values, more than the limit of {MAX_CLASSES} classes"
        raise InputError("samples.labels", problem)
    return (*names, *map(str, range(len(names), count)))


def _make_index_names(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _concatenate_sets(numbers: _LabelSets) -> Floats:
    return np.concatenate([np.zeros(0), *(labels.ravel() for labels in numbers.values())])


def _check_magnitude(labels: Labels) -> Array:
    limit = MAX_REGRESSION_TARGET
    require_all(np.abs(labels) <= limit, labels, "labels", f"within ±{limit}")
    return labels


def _check_class_indices(labels: Labels, name: str, n_classes: int) -> None:
    rule = f"one of the machine's classes (0 to {n_classes - 1})"
    try:
        as_integers(labels, name, 0, n_classes - 1, rule)
    except InputError as error:
        raise ClassIndexError(*error.args) from None


def _look_up_classes(labels: Any, classes: Sequence[Any]) -> Indices:
    """Return each label's index in `classes`, or raise `UnknownClassError`."""
    distinct, inverse = np.unique(np.asarray(labels), return_inverse=True)
    index_by_class = {label: index for index, label in enumerate(classes)}
    indices = np.array([index_by_class.get(label, -1) for label in distinct.tolist()], np.int64)
    if (indices < 0).any():
        row = int(indices[inverse].argmin())
        text = str(labels[row]) if isinstance(labels[row], str) else format_float(labels[row])
        raise UnknownClassError("labels", f"{text!r} is not one of the classes", row)
    return indices[inverse]


def _choose_label_range(numbers: _LabelSets, hints: LabelHints) -> _Range:
    """Return the range of all labels. For bins, round it outward, or to -1..1 for guess factors."""
    low, high = _compute_range(_concatenate_sets(numbers))
    if not (hints.needs_classes or hints.is_distance_scored):
        return low, high
    if max(-low, high) <= 1.1 and (low < 0 or hints.is_distance_scored):  # a few may overshoot
        return GUESS_FACTOR_RANGE
    step = 10.0 ** math.floor(math.log10((high - low) / 3))
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _compute_range(values: Array) -> _Range:
    """Return the minimum and maximum of `values`, widened if they are equal."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (-1.0, 1.0)
    return low, high if high > low else low + max(1.0, abs(low))


def read_label_columns(
    columns: dict[str, list[Column]], classes: Sequence[str], request: Request
) -> tuple[_LabelSets, list[str] | None]:
    """Return `SampleTable.labels` for each set's label `columns`, and `SampleTable.classes`."""
    for key, group in columns.items():
        with locate_errors(key):
            for column in group:
                column.require_values("label")
                if len(group) > 1 and column.kind != "bit":
                    is_invalid = ~np.isin(column.levels, (0, 1)) | bool(column.categories)
                    raise column.cells.build_error(is_invalid, "is not 0 or 1")
    if len(columns["samples"]) > 1:
        bits = {key: np.column_stack([c.values for c in group]) for key, group in columns.items()}
        return bits, [column.name for column in columns["samples"]]

    training = columns["samples"][0]
    names = [name.strip() for name in (classes[0].split(",") if len(classes) == 1 else classes)]
    if not names and training.categories:
        if training.kind == "free text":
            problem = f"has {len(training.categories):,} distinct values, too many to be classes"
            remedy = "if it is not the label, name the right column with `label`"
            raise InputError("samples", f"{problem}; {remedy}", column=training.name)
        if any(getattr(request.machine, name, None) is not None for name in ("teams", "states")):
            raise InputError("classes", "is needed: list the labels in the machine's class order")
        if request.options.task == "ordered":
            raise InputError("classes", _ORDER_REQUIRED)
        texts = (text for (column,) in reversed(columns.values()) for text in column.categories)
        spellings = {normalize_category(text, training.is_literal): text for text in texts}
        names = [spellings[key] for key in sorted(spellings)]
    labels = {}
    for key, (column,) in columns.items():
        with locate_errors(key):
            labels[key] = map_to_class_indices(names or None, column)
    return labels, names or None


def map_to_class_indices(classes: Sequence[str] | None, column: Column) -> Floats:
    """Return each row's index in `classes`, or its number if that is None. Missing is NaN."""
    is_present = ~np.isnan(column.levels)
    if classes is None:
        if column.categories:
            raise column.cells.build_error(is_present, "is not a number, as the labels are")
        return column.values
    index_by_key: dict[str | float, int] = {}
    for index, name in enumerate(classes):
        index_by_key[normalize_category(name, column.is_literal)] = index
        with suppress(ValueError):
            index_by_key[float({"true": "1", "false": "0"}.get(name.lower(), name))] = index
    if all(isinstance(key, str) for key in index_by_key):  # then numbers can only be indices
        index_by_key |= {float(index): index for index in range(len(classes))}
    keys: Iterable[Any] = column.levels[is_present]
    if column.categories:
        keys = (normalize_category(column.categories[int(k)], column.is_literal) for k in keys)
    indices = np.full(len(is_present), np.nan)
    indices[is_present] = [index_by_key.get(key, -1) for key in keys]
    if (indices < 0).any():
        raise column.cells.build_error(indices < 0, "is not one of `classes`")
    return indices[column.cells.codes]


def convert_label_lists(
    label_sets: Sequence[Any], classes: Sequence[Any] | None, min_classes: int
) -> tuple[list[Bits | None], list[str]] | None:
    """Convert sparse matrices, or class lists such as `[[0, 2], [1], []]`, to indicator matrices.

    Return one matrix (rows, classes) per set and the class names, or None for other labels.
    """
    if hasattr(label_sets[0], "toarray"):
        dense = [rows.toarray() if hasattr(rows, "toarray") else rows for rows in label_sets]
        return dense, [*map(str, classes or range(label_sets[0].shape[1]))]
    row_sets = list(map(_as_row_lists, label_sets))
    if not row_sets[0] or not _has_class_lists(row_sets[0]):
        return None
    distinct = {label for rows in row_sets for row in rows or () for label in row}
    are_indices = all(isinstance(label, int) and 0 <= label < MAX_CLASSES for label in distinct)
    if classes is None and are_indices:
        classes = range(max(min_classes, max(distinct, default=0) + 1))
    names = sorted(set(map(str, distinct))) if classes is None else list(map(str, classes))
    uses_indices = are_indices and not set(map(str, distinct)) <= set(names)
    keys = _make_index_names(len(names)) if uses_indices else names
    return [None if rows is None else _build_indicators(rows, keys) for rows in row_sets], names


def _as_row_lists(labels: Any) -> list[Any] | None:
    """Return `labels` as lists or sets of Python scalars, or None if a row isn't a collection."""
    is_matrix = getattr(labels, "ndim", 1) > 1 or hasattr(labels, "columns")
    if is_matrix or not hasattr(labels, "__len__") or isinstance(labels, str):
        return None
    rows = labels.to_list() if hasattr(labels, "to_list") else labels
    if not all(isinstance(row, list | tuple | set | frozenset | np.ndarray) for row in rows):
        return None
    return [
        (set if isinstance(row, set | frozenset) else list)(
            label.item() if isinstance(label, np.generic) else label for label in row
        )
        for row in rows
    ]


def _has_class_lists(rows: list[Any]) -> bool:
    """Distinguish lists of classes from rows of indicator bits, and from a column vector."""
    if not all(isinstance(label, int | str) for row in rows for label in row):
        return False
    if any(isinstance(row, set) for row in rows):
        return True
    lengths = set(map(len, rows))
    if lengths == {1} or any(len(set(row)) < len(row) for row in rows):
        return False
    return len(lengths) > 1 or not all(label in (0, 1) for row in rows for label in row)


def _build_indicators(rows: list[Any], classes: Sequence[str]) -> Bits:
    index_by_class = {name: index for index, name in enumerate(classes)}
    bits = np.zeros((len(rows), len(classes)), np.uint8)
    for row, labels in enumerate(rows):
        for label in labels:
            if str(label) not in index_by_class:
                raise InputError("labels", f"{label!r} is not one of `classes`", row)
            bits[row, index_by_class[str(label)]] = 1
    return bits

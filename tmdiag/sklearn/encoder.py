"""`TsetlinEncoder`, and the reading of scikit-learn's `X` as typed columns."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from tmdiag.base.arrays import Array, Bits, Floats, Labels, find_top_indices
from tmdiag.base.errors import InputError
from tmdiag.base.limits import UNLIMITED
from tmdiag.data.labels import LabelHints, LabelSpace
from tmdiag.data.sources import convert_table_to_matrix
from tmdiag.encoding.column_encoders import (
    DEFAULT_MAX_CATEGORIES,
    DEFAULT_THRESHOLD_COUNT,
    compute_quantile_thresholds,
)
from tmdiag.encoding.encoder import DerivationFamily, EncodedInput, Encoder
from tmdiag.encoding.threshold_selection import compute_threshold_gains
from tmdiag.evaluation.candidates import DEFAULT_FITTED_BITS
from tmdiag.io.columns import ColumnSchema, infer_column
from tmdiag.io.frames import is_frame, read_frame, read_matrix
from tmdiag.io.table import RawTable, as_float64, make_column_name

_FAMILIES = ("combinations", "projections")
_BIT_KINDS = ("bit", "bit string")
_MAX_DENSE_COLUMNS = 1000
_MAX_DENSE_CELLS = 20_000_000
_BITS_PER_COLUMN = 30


class TsetlinEncoder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Encode numbers, dates and categories as named bits.

    With `y`, thresholds are the split points of boosted trees; without it, they are near the
    quantiles. Binary columns are unchanged. A sparse matrix that is binary, or has over 1,000
    columns, stays sparse, with the bit `value > 0` for each column.

    Parameters
    ----------
    n_bits : int, default=None
        The approximate total of thresholds over all numeric columns. By default 30 per column, up
        to 250 or the number of columns; without `y`, 10 per column.
    derive : tuple of {"combinations", "projections"}, default=()
        Inputs to add where they help: differences, sums and ratios, or weighted sums. Needs `y`.

    Attributes
    ----------
    encoding_ : Encoder
        The inputs and their thresholds. Its `spec` names the bits.
    """

    def __init__(self, n_bits: int | None = None, derive: Sequence[DerivationFamily] = ()) -> None:
        self.n_bits = n_bits
        self.derive = derive

    def fit(self, X: Any, y: Any = None) -> Self:
        return self.fit_targets(X, None if y is None else _build_targets(y))

    def fit_targets(self, X: Any, targets: Floats | None) -> Self:
        """Fit to numeric `targets` (rows, outputs), in which classes are one-hot encoded."""
        n_bits = self.n_bits
        if n_bits is not None and not (np.issubdtype(type(n_bits), np.integer) and n_bits > 0):
            raise InputError("n_bits", f"must be a positive integer or None, not {n_bits!r}")
        if not isinstance(self.derive, tuple | list) or set(self.derive) - {*_FAMILIES}:
            raise InputError("derive", f"must be a tuple with any of {_FAMILIES}")
        if self.derive and targets is None:
            raise InputError("derive", "requires `y`")
        X = validate_features(self, X, reset=True)
        check_consistent_length(X, targets)
        self.columns_ = tuple(_infer_schemas(X))
        if not self.columns_:
            raise InputError("X", "has no column of numbers, dates or categories")
        return self._fit_thresholds(X, targets)

    def refit_copy(self, X: Any, targets: Floats) -> Self:
        """Return a copy with the same column schemas, and thresholds fitted to these rows."""
        return copy.copy(self)._fit_thresholds(X, targets)

    def transform(self, X: Any) -> Any:
        """Return the bits (rows, bits) as uint8."""
        check_is_fitted(self)
        X = validate_features(self, X, reset=False)
        if not _is_numeric_matrix(X):
            return self._encode_rows(X)
        if self._is_sign_encoding:
            return (X > 0).astype(np.uint8)
        step = max(1, _MAX_DENSE_CELLS // X.shape[1])
        starts = range(0, X.shape[0], step)
        return np.concatenate([self._encode_rows(X[start : start + step]) for start in starts])

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Array:
        """Return the bits' names, such as `distance > 410`."""
        check_is_fitted(self)
        return np.array(self.get_named_encoding(input_features).spec.names, object)

    def get_named_encoding(self, input_features: Sequence[str] | None) -> Encoder:
        """Return `encoding_`, with `input_features` as the names of the fitted columns."""
        if input_features is None:
            return self.encoding_
        names = list(map(str, input_features))
        if names != list(getattr(self, "feature_names_in_", names)):
            raise ValueError("input_features is not equal to feature_names_in_")
        if len(names) != self.n_features_in_:
            raise ValueError(f"input_features should have length equal to {self.n_features_in_}")
        if hasattr(self, "feature_names_in_"):
            return self.encoding_
        schemas = (s.model_copy(update={"name": names[s.position or 0]}) for s in self.columns_)
        return Encoder(sources=tuple(schemas), inputs=self.encoding_.inputs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _encode_rows(self, X: Any) -> Bits:
        values = _extract_values(X, self.columns_)
        return self.encoding_.encode(values, np.zeros(len(values), int))

    def _fit_thresholds(self, X: Any, targets: Floats | None) -> Self:
        schemas = self.columns_
        is_binary = all(schema.kind in _BIT_KINDS for schema in schemas)
        if issparse(X) and (is_binary or len(schemas) > _MAX_DENSE_COLUMNS):
            inputs = [EncodedInput(columns=(index,), above=(0.0,)) for index in range(len(schemas))]
        else:
            if issparse(X):  # only a sample of the rows is densified
                order = np.random.RandomState(0).permutation(X.shape[0])
                rows = np.sort(order[: _MAX_DENSE_CELLS // len(schemas)])
                X, targets = X[rows], None if targets is None else targets[rows]
            inputs = self._select_inputs(_extract_values(X, schemas), targets)
        self.encoding_ = Encoder(sources=schemas, inputs=tuple(inputs))
        layout = [(item.columns, item.op, item.above, item.n_bits) for item in inputs]
        sign_layout = [((index,), "column", (0,), 1) for index in range(self.n_features_in_)]
        self._is_sign_encoding = layout == sign_layout
        return self

    def _select_inputs(self, values: Floats, targets: Floats | None) -> list[EncodedInput]:
        """Choose thresholds by boosted trees, or by quantiles if `targets` is None or constant."""
        schemas = self.columns_
        numeric_count = sum(schema.kind in ("number", "date") for schema in schemas)
        if targets is None or not numeric_count or not np.ptp(targets, axis=0).any():
            count = DEFAULT_THRESHOLD_COUNT
            if self.n_bits:
                count = max(1, self.n_bits // max(1, numeric_count))
            return [_fit_column(i, schema, values[:, i], count) for i, schema in enumerate(schemas)]
        # Trees miss a bit that matters only in an interaction, so every bit column is kept.
        bit_inputs = {
            ("column", (index,)): _fit_column(index, schema, values[:, index], 1)
            for index, schema in enumerate(schemas)
            if schema.kind in _BIT_KINDS
        }
        default = max(min(_BITS_PER_COLUMN * numeric_count, DEFAULT_FITTED_BITS), numeric_count)
        rows, ages = np.arange(len(values)), np.zeros(len(values), int)
        gains = compute_threshold_gains(schemas, values, ages, rows, targets, self.derive)
        fitted = gains.select_thresholds((self.n_bits or default) + len(bit_inputs)).encoding
        inputs = [item for item in fitted.inputs if (item.op, item.columns) not in bit_inputs]
        inputs += bit_inputs.values()
        return sorted(inputs, key=lambda item: (item.op != "column", item.columns))


def validate_features(estimator: Any, X: Any, *, reset: bool) -> Any:
    """Return `X` as a frame, array or CSR matrix. Record its columns if `reset`, or check them."""
    if isinstance(X, list | tuple) and _has_strings(objects := np.asarray(X, object)):
        X = objects
    is_table = is_frame(X) or (isinstance(X, np.ndarray) and X.ndim == 2 and _has_strings(X))
    checks = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}
    return validate_data(estimator, X, reset=reset, skip_check_array=is_table, **checks)


def encode_one_hot(labels: Labels, class_count: int) -> Floats:
    return np.asarray(labels[:, None] == np.arange(class_count), np.float32)


def _build_targets(y: Any) -> Floats:
    """Return (rows, outputs). Unlike in scikit-learn, many distinct integers are continuous."""
    y = y.toarray() if issparse(y) else np.asarray(y)
    if y.ndim > 1 and y.shape[1] > 1:
        return np.asarray(y, float)
    if not LabelSpace.infer({"y": y.ravel()}, LabelHints(classes_are_values=True)).has_classes:
        return np.asarray(y.reshape(-1, 1), float)
    classes, indices = np.unique(y.ravel(), return_inverse=True)
    return encode_one_hot(indices, len(classes))


def _fit_column(index: int, schema: ColumnSchema, values: Floats, max_bits: int) -> EncodedInput:
    """Encode a column without labels: by its most frequent categories, or at quantiles."""
    is_missing = np.isnan(values)
    fields: dict[str, Any] = {"columns": (index,), "missing": bool(is_missing.any())}
    if schema.kind in _BIT_KINDS:
        return EncodedInput(**fields, above=(0.0,))
    distinct, counts = np.unique(values[~is_missing], return_counts=True)
    if schema.kind == "category":
        frequent = distinct[find_top_indices(counts, DEFAULT_MAX_CATEGORIES)]
        return EncodedInput(**fields, equals=tuple(sorted(map(int, frequent))))
    thresholds = compute_quantile_thresholds(distinct, counts, max_bits, schema.kind == "date")
    return EncodedInput(**fields, above=tuple(thresholds))


def _infer_schemas(X: Any) -> Iterator[ColumnSchema]:
    """Yield the schemas of the columns of `X`, except for empty and free-text ones."""
    if not _is_numeric_matrix(X):
        for index, cells in enumerate(_read_table(X).columns):
            if (column := infer_column(cells, ".")).kind not in ("empty", "free text"):
                yield from column.build_schemas(index)
        return
    if issparse(X):
        is_binary = ~np.isin(np.arange(X.shape[1]), X.indices[(X.data != 0) & (X.data != 1)])
    else:
        is_binary = ((X == 0) | (X == 1) | (X != X)).all(axis=0)
    for index, kind in enumerate(np.where(is_binary, "bit", "number").tolist()):
        yield ColumnSchema(name=make_column_name(index), kind=kind, position=index)


def _extract_values(X: Any, schemas: Sequence[ColumnSchema]) -> Floats:
    """Return the float matrix (rows, schemas) that `Encoder.encode` takes."""
    if _is_numeric_matrix(X) and all(schema.kind in ("bit", "number") for schema in schemas):
        dense = X.toarray() if issparse(X) else X
        return as_float64(dense[:, [schema.position for schema in schemas]])
    return convert_table_to_matrix(replace(_read_table(X), has_header=False), schemas)


def _read_table(X: Any) -> RawTable:
    if is_frame(X):
        return read_frame(X, UNLIMITED)
    return read_matrix(X.toarray() if issparse(X) else X, UNLIMITED)


def _has_strings(array: Array) -> bool:
    kind = array.dtype.kind
    return kind == "U" or (kind == "O" and any(isinstance(value, str) for value in array.flat))


def _is_numeric_matrix(X: Any) -> bool:
    return not is_frame(X) and X.dtype.kind in "biuf"

"""Conversion of the Python API's arguments to a `Request`.

A fitted `tmdiag.sklearn` estimator is duck-typed, to avoid importing scikit-learn.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any, cast

import numpy as np
lazy import joblib
lazy import narwhals as nw
lazy from sklearn.base import clone
lazy from sklearn.utils import _safe_indexing

from tmdiag.base.arrays import Bits, Indices, Labels
from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel
from tmdiag.data.labels import convert_label_lists
from tmdiag.data.options import Options
from tmdiag.data.request import Request, SampleTable, as_sample_table
from tmdiag.data.schema import AUXILIARY_ROLES
from tmdiag.data.sources import build_spec_from_names, read_request
from tmdiag.encoding.features import FeatureSpec
from tmdiag.io.columns import parse_column
from tmdiag.io.detection import is_bit_array, is_sample_record, is_table_source
from tmdiag.io.frames import is_frame
from tmdiag.io.options import TableOptions
from tmdiag.io.sparse import is_sparse
from tmdiag.io.table import Cells
from tmdiag.machine.serialization import describe_model

_Encoded = tuple[Bits, FeatureSpec]

_SAMPLE_KEYWORDS = SampleTable.model_fields.keys() - {"bits", "lits", "packed_bits", "labels"}
_TABLE_KEYWORDS = TableOptions.model_fields.keys() - _SAMPLE_KEYWORDS


def build_request(
    X: Any, Y: Any, evaluation: Any, machine: Any, spec: Any, options: Any, keywords: dict[str, Any]
) -> Request:
    """Build a request. `keywords` are `Options`, `TableOptions` or per-row auxiliary values."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if isinstance(options, Options):
        options = options.model_dump(by_alias=False, exclude_unset=True)
    eval_X, eval_Y = evaluation if isinstance(evaluation, tuple) else (evaluation, None)
    if pipeline := find_fitted_pipeline(machine):
        label = keywords.pop("label", None)
        pipeline.resolve_keywords(X, keywords)
        spec, machine = pipeline.build_spec(spec), pipeline.estimator.machine_
        X, Y = pipeline.encode(X, Y, label)
        eval_X, eval_Y = pipeline.encode(eval_X, eval_Y, label)
        options = {**pipeline.estimator.get_training_options(), **(options or {})}
    description = _describe_machine(machine, X)
    machine_fields = dict(description or {})
    n_classes = machine_fields.get("n_classes") or machine_fields.get("nClasses")
    min_classes = n_classes if isinstance(n_classes, int) else 1
    if indicators := convert_label_lists([Y, eval_Y], keywords.get("classes"), min_classes):
        (Y, eval_Y), keywords["classes"] = indicators
    names = list(map(str, spec)) if _is_name_list(spec) else None
    # A spec or a machine of fixed width requires bits, so other values are errors, not raw data.
    widths = map(machine_fields.get, ("teams", "states", "dim", "n_bits", "nBits"))
    needs_bits = (spec is not None and names is None) or any(w is not None for w in widths)
    is_raw = is_table_source(X) or (_has_raw_values(X, keywords) and not needs_bits)
    reader_keywords = TableOptions.model_fields.keys() if is_raw else _SAMPLE_KEYWORDS
    columns = {name: keywords.pop(name) for name in keywords.keys() & reader_keywords}
    row_values = {
        name: _convert_row_values(columns.pop(name))
        for name in AUXILIARY_ROLES.values()
        if hasattr(columns.get(name), "__len__") and not isinstance(columns[name], str)
    }
    if "within" in columns and not is_raw:
        keywords["within"] = columns.pop("within")
    fields = {"machine": description, "options": {**(options or {}), **keywords}}

    if not is_raw:
        classes = {name: columns[name] for name in columns.keys() & {"classes"}}
        fields["samples"] = _build_sample_fields(X, Y, columns | row_values)
        fields["evalSamples"] = _build_sample_fields(eval_X, eval_Y, classes)
        fields["spec"] = build_spec_from_names(names) if names else spec
        return Request.from_fields(fields)
    fields["spec"] = None if names else spec
    request = read_request(X, eval_X, fields, columns, labels=Y, eval_labels=eval_Y, names=names)
    if not row_values or request.samples is None:
        return request
    samples = as_sample_table(request.samples).model_copy(update=row_values)
    return request.model_copy(update={"samples": samples})


def _is_name_list(spec: Any) -> bool:
    is_list = isinstance(spec, Sequence) or hasattr(spec, "__array__")
    return is_list and not isinstance(spec, str) and all(map(np.isscalar, spec)) and len(spec) > 0


def _has_raw_values(X: Any, keywords: Mapping[str, Any]) -> bool:
    """Return whether an array or list is a table that still needs encoding, as opposed to bits."""
    if isinstance(X, list) and X and isinstance(X[0], dict):
        return not is_sample_record(X[0])
    has_table_options = bool(keywords.keys() & _TABLE_KEYWORDS)
    if is_sparse(X):
        return has_table_options or not is_bit_array(X.tocsr().data)
    with suppress(TypeError, ValueError):  # ragged rows are reported later, as invalid bits
        array = np.asarray(X)
        has_columns = array.ndim > 1 or bool(array.dtype.names)
        if array.dtype.kind in "OU" and has_columns:
            with suppress(TypeError, ValueError):
                array = array.astype(float)
        return has_columns and (has_table_options or not is_bit_array(array))
    return False


def _convert_row_values(values: Any) -> Any:
    """Convert per-row values to a list or an array, with dates as Unix timestamps."""
    array = np.asarray(values, object if isinstance(values, list) else None)
    if array.ndim == 1 and (array.dtype.kind == "M" or any(isinstance(v, date) for v in array[:1])):
        return parse_column("date", Cells.from_array("", array), ".").values
    return values if isinstance(values, list) else array


def _build_sample_fields(X: Any, Y: Any, columns: dict[str, Any]) -> Any:
    """Return `SampleTable` fields. Without `Y`, a non-array `X` is already a request's samples."""
    if Y is None and not hasattr(X, "shape"):
        return X
    bits = X.toarray() if is_sparse(X) else X
    labels = Y.to_numpy() if hasattr(Y, "to_numpy") else Y
    return {"bits": bits} | columns | ({} if Y is None else {"labels": labels})


def _describe_machine(machine: Any, X: Any) -> Any:
    if machine is None or isinstance(machine, Mapping):
        return machine
    if isinstance(machine, JsonModel):
        return {name: getattr(machine, name) for name in machine.model_fields_set | {"kind"}}
    return describe_model(machine, getattr(X, "shape", ())[1:])


@dataclass(frozen=True)
class FittedPipeline:
    """A fitted `tmdiag.sklearn` estimator, and the pipeline steps before it, if any."""

    estimator: Any
    preprocessor: Any

    def resolve_keywords(self, X: Any, keywords: dict[str, Any]) -> None:
        """Replace column names in `keywords` by their values in `X`, and set `classes`."""
        keywords.pop("ignore", None)  # the estimator reads only the columns that it was fitted to
        for name in AUXILIARY_ROLES.values():
            if isinstance(keywords.get(name), str):
                keywords[name] = _extract_column(X, keywords[name], name)
        if hasattr(self.estimator, "classes_") and X is not None:
            keywords["classes"] = list(map(str, self.estimator.classes_.tolist()))

    def build_spec(self, input_names: Any) -> FeatureSpec:
        if input_names is None and self.preprocessor:
            input_names = _get_output_names(self.preprocessor)
        return _build_encoder_spec(self.estimator.encoder_, input_names)

    def encode(self, X: Any, Y: Any, label: str | None) -> tuple[Any, Any]:
        """Return the bits and targets that the estimator's machine receives for `X` and `Y`."""
        if X is None:
            return X, Y
        X, labels = self.split_inputs_and_labels(X, Y, label)
        X = self.preprocessor.transform(X) if self.preprocessor else X
        return self.estimator.transform_bits(X), self.estimator.encode_labels(labels)

    def split_inputs_and_labels(self, X: Any, Y: Any, label: str | None) -> tuple[Any, Labels]:
        """Select the fitted columns of `X`. `Y` defaults to column `label` or the only other."""
        if is_table_source(X) and not is_frame(X):
            raise InputError("samples", "must be a frame or an array, as the estimator expects")
        names = list(getattr(self.preprocessor or self.estimator, "feature_names_in_", ()))
        if is_frame(X) and names:
            frame = nw.from_native(X, eager_only=True)
            other_names = [name for name in frame.columns if name not in names]
            if Y is None and (label or len(other_names) == 1):
                Y = _extract_column(X, label or other_names[0], "label")
            if other_names and len(other_names) + len(names) == X.shape[1]:
                X = frame.select(names).to_native()
        if Y is None:
            raise InputError("labels", "are needed: pass `Y`, or name a column with `label`")
        return X, np.asarray(Y).ravel()

    def refit(self, X: Any, labels: Labels, names: Any, columns: Any, rows: Indices) -> _Encoded:
        """Fit a copy to `rows` and encode `X`. `columns` name the inputs, unless `names` match."""
        if preprocessor := self.preprocessor and clone(self.preprocessor):
            X = preprocessor.fit(_safe_indexing(X, rows), labels[rows]).transform(X)
            columns = _get_output_names(preprocessor, columns)
        encoder = self.estimator.fit_new_encoder(_safe_indexing(X, rows), labels[rows])
        bits = encoder.transform(X)
        names = names if names is not None and len(names) == encoder.n_features_in_ else columns
        return bits.toarray() if is_sparse(bits) else bits, _build_encoder_spec(encoder, names)


def find_fitted_pipeline(model: Any) -> FittedPipeline | None:
    """Find a `tmdiag.sklearn` estimator: `model` itself, its last step or its best estimator."""
    model, preprocessor = getattr(model, "best_estimator_", model), None
    if hasattr(model, "steps") and hasattr(model, "named_steps"):
        model, preprocessor = model[-1], model[:-1] if len(model) > 1 else None
        model = getattr(model, "best_estimator_", model)
    if not hasattr(model, "get_training_options"):
        return None
    if not hasattr(model, "machine_"):
        raise InputError("machine", f"this {type(model).__name__} is not fitted yet; call `fit`")
    return FittedPipeline(model, preprocessor)


def make_refit_function(
    pipeline: FittedPipeline, X: Any, Y: Any, names: Any, label: str | None
) -> Callable[[Indices], _Encoded] | None:
    """Return `refit(rows)`, which encodes all of `X` with the supervised steps fitted to `rows`.

    Return None if no step depends on the labels. Leading unsupervised steps are not refitted: on
    fewer rows they might reject a rare category.
    """
    X, labels = pipeline.split_inputs_and_labels(X, Y, label)
    steps: Any = pipeline.preprocessor or ()
    n_fixed = _count_unsupervised_steps(steps, X, labels)
    kinds = {schema.kind for schema in pipeline.estimator.encoder_.columns_}
    if n_fixed == len(steps) and not kinds & {"number", "date"}:
        return None
    columns = _get_output_names(steps[:n_fixed]) if n_fixed else None
    X = steps[:n_fixed].transform(X) if n_fixed else X
    remainder = FittedPipeline(pipeline.estimator, steps[n_fixed:] or None)
    return partial(remainder.refit, X.tocsr() if is_sparse(X) else X, labels, names, columns)


def _count_unsupervised_steps(steps: Any, X: Any, labels: Labels) -> int:
    """Count the leading steps whose output is the same with permuted labels. No tag says that."""
    permuted_labels = np.random.RandomState(0).permutation(labels)
    for index, step in enumerate(steps):
        if hasattr(step, "fit"):
            outputs = (clone(step).fit(X, y).transform(X) for y in (labels, permuted_labels))
            if len(set(map(joblib.hash, outputs))) > 1:
                return index
            X = step.transform(X)
    return len(steps)


def _build_encoder_spec(encoder: Any, input_names: Any) -> FeatureSpec:
    input_names = None if hasattr(encoder, "feature_names_in_") else input_names
    return cast(FeatureSpec, encoder.get_named_encoding(input_names).spec)


def _get_output_names(steps: Any, input_names: Any = None) -> Any:
    with suppress(AttributeError):  # a step that doesn't name its outputs
        return steps.get_feature_names_out(input_names)


def _extract_column(X: Any, name: str, option: str) -> Any:
    if not is_frame(X) or name not in (frame := nw.from_native(X, eager_only=True)).columns:
        raise InputError(option, f"no column is named {name!r}")
    return frame[name].to_numpy()

"""`TunedModel`: prediction and online learning on raw rows, and saving and loading."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tmdiag.base.arrays import Indices, Labels, find_top_indices
from tmdiag.base.display import DisplayMixin
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.files import write_atomically
from tmdiag.base.limits import UNLIMITED
from tmdiag.data.dataset import Dataset, read_dataset
from tmdiag.data.labels import LabelSpace, map_to_class_indices
from tmdiag.data.request import SampleTable
from tmdiag.data.sources import read_feature_matrix, read_raw_table
from tmdiag.data.table_request import read_auxiliary_column
from tmdiag.encoding.features import ConditionFormatter
from tmdiag.evaluation.candidates import Candidate, CandidateTrainer
from tmdiag.evaluation.dependence import compute_row_ages, sort_by_time
from tmdiag.evaluation.metrics import Metric
from tmdiag.io.columns import Column, infer_column
from tmdiag.io.options import TableOptions
from tmdiag.io.parsing import detect_decimal_mark
from tmdiag.io.table import Cells, quote_text
from tmdiag.io.text import parse_json
from tmdiag.machine.descriptions import build_machine
from tmdiag.measurements.clause_table import ClauseTable, describe_rule
from tmdiag.models.schemas import AuxiliaryColumns, ModelCard, ModelFile
from tmdiag.reports.schemas import Report


class TunedModel(DisplayMixin):
    """An encoder and a trained machine. `accuracy` is their expected `metric` on new rows."""

    def __init__(self, file: ModelFile, report: Report | None = None) -> None:
        self.file, self.encoding, self.summary = file, file.encoding, file.summary
        self.metric, self.accuracy = file.metric, file.accuracy
        self.report = report
        """The diagnosis and search that produced the model. None for a loaded model."""
        with locate_errors("machine"):
            self.machine = build_machine(file.machine)
        self.clause_count = self.machine.n_banks * self.machine.n_clauses
        shape = self.machine.n_bits, self.machine.n_classes
        if shape != (expected := (file.encoding.n_bits, len(file.classes))):
            message = f"has (bits, classes) {shape}, but `encoding` and `classes` give {expected}"
            raise InputError("machine", message)
        task = self.machine.settings.task
        self._space = LabelSpace(task, file.classes, file.values, file.label_range)
        _check_label_fields(file, has_classes=self._space.has_classes)

    def predict(self, rows: Any, **keywords: Any) -> Labels:
        """Return a label for each row of a frame, a file, an array or a list of records.

        Lagged inputs are computed from `rows`, sorted by their time columns. Keywords give those
        columns separately (`order=`), or are table options (`separator=`).
        """
        dataset = _read_rows(self.file, rows, keywords, is_online=False)
        return self._decode_labels(self.machine.predict(dataset.bits), dataset.source_rows)

    def play(self, log: Any, labels: Any = None, **keywords: Any) -> Labels:
        """Predict prequentially with an untrained machine, learning each row once it resolves."""
        keywords |= {} if labels is None else {"label": labels}
        dataset, space = _read_rows(self.file, log, keywords, is_online=True), self._space
        is_labelled = ~np.isnan(dataset.labels.reshape(len(dataset), -1)).any(axis=1)
        values = np.nan_to_num(dataset.labels)
        if space.label_range:
            dataset = replace(dataset, labels=space.to_targets(values), numeric_labels=values)
        else:
            targets, numeric_labels = space.parse_labels(values)
            dataset = replace(dataset, labels=targets, numeric_labels=numeric_labels)
        options = self.file.options.model_dump(by_alias=False, exclude={"within", "seed"})
        bin_count = len(self.file.classes) if space.is_binned else None
        candidate = Candidate(self.machine.settings, bin_count, **options)
        trainer = CandidateTrainer(candidate, space, dataset, self.file.options.seed)
        predictions = trainer.predict_prequential(np.flatnonzero(is_labelled))
        return self._decode_labels(predictions, dataset.source_rows)

    def rules(self, count: int = 20) -> list[str]:
        """Return the `count` clauses with the largest weights, in terms of the column names."""
        class_names = self.file.classes
        if self._space.is_binned and self._space.values:
            class_names = tuple(f"{value:.3g}" for value in self._space.values)
        table = ClauseTable(self.machine, class_names, self.encoding.spec)
        formatter, clauses = ConditionFormatter(table.features), table.distinct_rules
        top = clauses[find_top_indices(table.total_weights[clauses], count)]
        return [describe_rule(table, formatter, i, table.main_outputs[i]).text for i in top]

    def to_json(self) -> bytes:
        return self.file.model_dump_json().encode()

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_json())

    def _decode_labels(self, predictions: Labels, source_rows: Indices) -> Labels:
        """Convert machine outputs to the training labels' type, in the caller's row order."""
        has_text_labels, space = self.file.has_text_labels, self._space
        if ordered := self.file.ordered_classes:
            space = LabelSpace("multiclass", tuple(ordered), tuple(ordered.values()))
            predictions = space.to_targets(predictions)
        if predictions.ndim == 1 and predictions.dtype.kind != "f":
            values = np.array(space.names if has_text_labels else space.values)
            is_integral = not has_text_labels and not (values % 1).any()
            predictions = (values.astype(np.int64) if is_integral else values)[predictions]
        return np.asarray(predictions[np.argsort(source_rows)])

    def _format_summary(self) -> str:
        score = Metric(self.metric, self._space).format_score(self.accuracy)
        return f"{self.clause_count:,} clauses on {self.machine.n_bits:,} bits, {score}"


def load_model(source: str | os.PathLike[str] | bytes) -> TunedModel:
    """Load a file that `TunedModel.save` wrote, from its path or its content."""
    fields = parse_json(source if isinstance(source, bytes) else Path(source).read_bytes())
    if not isinstance(fields, dict) or fields.get("format") != "tmdiag model":
        raise InputError("", "is not a model from `tune`; for a saved machine, use load_machine")
    with locate_errors():
        return TunedModel(ModelFile.model_validate(fields))


def build_model_card(model: TunedModel) -> ModelCard:
    fields = model.file.model_dump(include={"summary", "metric", "accuracy", "interval"})
    fields |= {"clauses": model.clause_count, "n_bits": model.machine.n_bits}
    return ModelCard(**fields, rules=model.rules())


def _check_label_fields(file: ModelFile, *, has_classes: bool) -> None:
    """Raise InputError unless the fields that map predictions to labels are consistent."""
    if file.values is not None and len(file.values) != len(file.classes):
        message = f"has {len(file.values)} entries, but `classes` has {len(file.classes)}"
        raise InputError("values", message)
    if has_classes and file.values is None and not file.has_text_labels:
        raise InputError("hasTextLabels", "is false, but `values` is null")
    if file.ordered_classes and file.label_range is None:
        raise InputError("orderedClasses", "is for a regression, but `labelRange` is null")
    if has_classes and file.label_range and not file.label_range[0] < file.label_range[1]:
        raise InputError("labelRange", f"is {list(file.label_range)}, which leaves its bins empty")


def _read_rows(
    file: ModelFile, source: Any, keywords: Mapping[str, Any], *, is_online: bool
) -> Dataset:
    """Encode `source`, sorted by time. If `is_online`, read its labels too: NaN where unknown."""
    encoder, schemas = file.encoding, file.encoding.sources
    options = {key: keywords[key] for key in keywords if key not in AuxiliaryColumns.model_fields}
    indices = [i for i, schema in enumerate(schemas) if schema.display_name not in file.left_out]
    values = read_feature_matrix(source, [schemas[i] for i in indices], options, UNLIMITED)
    row_count = len(values)
    matrix, zeros = np.zeros((row_count, len(schemas))), np.zeros(row_count, np.int64)
    matrix[:, indices] = values
    if not is_online and not any(expression.lag for expression in encoder.inputs):
        return Dataset(encoder.encode(matrix, zeros), zeros, np.arange(row_count))

    roles = _resolve_roles(file, keywords, is_online)
    columns = _read_auxiliary_columns(file, source, roles, options, is_online)
    if len(labels := columns.pop("label", np.zeros(row_count))) != row_count:
        raise InputError("label", f"has {len(labels)} entries for {row_count} rows")
    # A one-class placeholder, because `read_dataset` rejects NaN labels.
    table, space = SampleTable(labels=zeros, **columns), LabelSpace("multiclass", ("0",))
    dataset = read_dataset(table, np.zeros((row_count, 0), np.uint8), space)
    dataset = sort_by_time(replace(dataset, labels=labels))
    bits = encoder.encode(matrix[dataset.source_rows], compute_row_ages(dataset))
    return replace(dataset, bits=bits)


def _resolve_roles(file: ModelFile, keywords: Mapping[str, Any], is_online: bool) -> dict[str, Any]:
    """Return a column name, a scalar or per-row values for each role in use."""
    roles = {role: keywords.get(role, name) for role, name in file.columns}
    roles["within"] = file.options.within if roles["within"] is None else roles["within"]
    unused = set() if is_online else {"label", "resolved_at", "within"}
    unused |= set() if file.options.hit_targets else {"within"}
    for role in ("label", "within"):
        if role not in unused and roles[role] is None:
            raise InputError(role, "is required by `play`: pass a column name or per-row values")
    return {role: roles[role] for role in roles if roles[role] is not None and role not in unused}


def _read_auxiliary_columns(
    file: ModelFile, source: Any, roles: dict[str, Any], options: dict[str, Any], is_online: bool
) -> dict[str, Any]:
    """Return the values of each of `roles`. Unless `is_online`, absent columns are skipped."""
    with locate_errors():
        table_options = TableOptions.model_validate(options)
    has_names = any(isinstance(value, str) for value in roles.values())
    table = read_raw_table(source, table_options, UNLIMITED) if has_names else None
    columns: dict[str, Any] = {}
    for role, value in roles.items():
        if isinstance(value, str) and table:
            if (index := table.find_column(value)) is None and is_online:
                raise InputError(role, f"the rows lack the column {quote_text(value)}")
            if index is None:
                continue
            cells = table.columns[index]
        elif np.ndim(value) != 1:
            columns[role] = np.asarray(value, float) if np.ndim(value) else value
            continue
        else:
            cells = Cells.from_array(role, np.asarray(value))
        decimal_mark = table_options.decimal
        if not decimal_mark and table and table.format == "delimited":
            decimal_mark = detect_decimal_mark(table, [cells])
        column = infer_column(cells, decimal_mark or ".")
        if role == "label":
            columns[role] = _parse_labels(column, file)
        else:
            columns[role] = read_auxiliary_column(role, column)
    return columns


def _parse_labels(column: Column, file: ModelFile) -> Labels:
    """Return continuous values or class indices, as floats with NaN for a missing label."""
    if column.categories and file.ordered_classes:
        indices = np.nan_to_num(map_to_class_indices(tuple(file.ordered_classes), column), nan=-1)
        return np.array([*file.ordered_classes.values(), np.nan]).take(indices.astype(int))
    return map_to_class_indices(None if file.label_range else file.classes, column)

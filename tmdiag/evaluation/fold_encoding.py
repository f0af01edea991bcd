"""Encoders fitted inside each fold, so that held-out labels never influence the bits."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tmdiag.base.arrays import Floats, Indices, Integers, find_top_indices
from tmdiag.data.dataset import Dataset
from tmdiag.encoding.encoder import DerivationFamily, EncodedInput, Encoder
from tmdiag.encoding.threshold_selection import (
    FittedEncoding,
    ThresholdGains,
    compute_threshold_gains,
)
from tmdiag.evaluation.candidates import Candidate, build_targets, compute_hit_mask
from tmdiag.evaluation.dependence import compute_row_ages
from tmdiag.evaluation.study import Study
from tmdiag.io.columns import ColumnSchema

_N_HIT_BINS = 15  # the label bins that thresholds are fitted to, with the metric `hit`


def fit_fold_encoding(
    study: Study, candidate: Candidate, fold: int | None = None
) -> FittedEncoding:
    """Fit the candidate's encoder to the training rows of `fold`, or to all samples; cached."""
    is_numeric = bool(candidate.resolve_space(study.space).label_range)
    key = candidate.derive, is_numeric, None if study.split.scores_on_evaluation else fold
    return study.compute_once(_select_thresholds, candidate.fitted_bits or 0, *key)


def build_final_encoding(study: Study, candidate: Candidate) -> Encoder:
    """Return the encoder for all samples. Without `fitted_bits`, it reproduces the study's bits."""
    if candidate.fitted_bits:
        return fit_fold_encoding(study, candidate).encoding
    sources, inputs = study.compute_once(_list_sources), []
    columns = {column.name: column for column in (study.table.inputs if study.table else ())}
    for index, values in enumerate(study.compute_once(_extract_raw_columns, study.samples)[0].T):
        source, is_missing, rule = sources[index], np.isnan(values), {"above": [0.0]}
        if source.kind not in ("bit", "bit string"):
            column = columns[source.name]
            levels, counts = np.unique(values[~is_missing], return_counts=True)
            above = levels[:-1] if column.lossy_thresholds is None else column.lossy_thresholds
            if source.kind == "category":
                codes = levels[find_top_indices(counts, len(column.bits))]
                rule = {"equals": np.sort(codes).astype(int).tolist()}
            elif np.isfinite(above).any():
                rule = {"above": above[np.isfinite(above)].tolist()}
        inputs.append(EncodedInput(columns=(index,), missing=bool(is_missing.any()), **rule))
    return Encoder(sources=sources, inputs=tuple(inputs))


def encode_samples(
    study: Study, encoder: Encoder, samples: Dataset, rows: Indices | slice
) -> Dataset:
    """Return `rows` of one of the study's sample sets, with their bits encoded by `encoder`."""
    values, ages = study.compute_once(_extract_raw_columns, samples)
    return replace(samples.take_without_bits(rows), bits=encoder.encode(values, ages, rows))


def encode_for_fold(
    study: Study, candidate: Candidate, fold: int | None, samples: Dataset, rows: Indices | slice
) -> Dataset:
    """Return `rows` of `samples`, with the bits that `candidate` has in `fold`."""
    if not candidate.fitted_bits:
        return samples.take(rows)
    return encode_samples(study, fit_fold_encoding(study, candidate, fold).encoding, samples, rows)


def refit_estimator_bits(study: Study, train_rows: Indices) -> tuple[Study, Indices]:
    """Refit the user's supervised encoder, if any, to `train_rows` only.

    Returns the study with the new bits, and for each of them the matching original bit, or -1.
    """
    if study.refit_bits is None or study.split.scores_on_evaluation:
        return study, np.arange(study.n_bits)
    source_rows = np.unique(study.samples.source_rows[train_rows])
    return study.compute_once(_refit_study, source_rows.tobytes())


def _refit_study(study: Study, source_row_bytes: bytes) -> tuple[Study, Indices]:
    """The cached part of `refit_estimator_bits`. The rows are passed as bytes to be hashable."""
    assert study.refit_bits
    rows, original_blocks = study.samples.source_rows, dict(study.spec.list_block_ranges())
    bits, spec = study.refit_bits(np.frombuffer(source_row_bytes, rows.dtype))
    bits, origins = bits[rows], np.full(spec.n_bits, -1)
    for name, block in spec.list_block_ranges():  # match by relative position within each block
        if original := original_blocks.get(name):
            origins[block] = original.start + np.arange(len(block)) * len(original) // len(block)
    bits[:, np.isin(origins, [*study.hidden_bits])] = 0
    samples = replace(study.samples, bits=bits)
    split = replace(study.split, samples=samples, scored_samples=samples)
    return replace(study, spec=spec, split=split, refit_bits=None, hidden_bits=frozenset()), origins


def _list_sources(study: Study) -> tuple[ColumnSchema, ...]:
    """List the raw columns: the table's inputs or, without a table, one for each bit."""
    if study.table is not None:
        return tuple(source for column in study.table.inputs for source in column.sources)
    names = enumerate(study.spec.names)
    return tuple(ColumnSchema(name=name, kind="bit", position=bit) for bit, name in names)


def _extract_raw_columns(study: Study, samples: Dataset) -> tuple[Floats, Integers]:
    """Return raw values (n_rows, n_sources), with hidden columns set to 0, and the rows' ages."""
    if study.table is None:
        return samples.bits, compute_row_ages(samples)
    parts = []
    for column in study.table.inputs:
        if column.kind == "bit string":
            parts.append(samples.bits[:, column.bits[: len(column.sources)]])
        elif study.hidden_bits.isdisjoint(column.bits):
            parts.append(column.take(samples.source_rows, is_training=samples is study.samples))
        else:
            parts.append(np.zeros(len(samples)))
    return np.column_stack(parts).astype(float), compute_row_ages(samples)


def _select_thresholds(study: Study, n_bits: int, *key: Hashable) -> FittedEncoding:
    return study.compute_once(_compute_fold_gains, *key).select_thresholds(n_bits)


def _compute_fold_gains(
    study: Study, families: tuple[DerivationFamily, ...], is_numeric: bool, fold: int | None
) -> ThresholdGains:
    """Score the candidate thresholds on the training rows of `fold`, for every `n_bits` at once."""
    rows = np.arange(len(study.samples)) if fold is None else study.folds[fold].train
    values, ages = study.compute_once(_extract_raw_columns, study.samples)
    truth = study.samples.take_without_bits(rows)
    space = study.space.as_continuous() if is_numeric else study.space
    targets = build_targets(space, truth)
    if study.metric.name == "hit" and is_numeric:
        targets = compute_hit_mask(space.as_continuous(_N_HIT_BINS), truth).astype(np.float32)
    sources = study.compute_once(_list_sources)
    return compute_threshold_gains(sources, values, ages, rows, targets, families)

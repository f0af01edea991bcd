"""Trials: a candidate fitted to each fold's training rows and applied to its test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from tmdiag.base.arrays import Indices, Labels
from tmdiag.base.schema import JsonModel
from tmdiag.data.dataset import Dataset
from tmdiag.evaluation.candidates import Candidate, CandidateTrainer
from tmdiag.evaluation.cross_validation import subsample_rows
from tmdiag.evaluation.fold_encoding import encode_for_fold, refit_estimator_bits
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, TaskRunner

_MIN_ROWS, _MIN_EPOCHS = 2000, 3


@dataclass(frozen=True)
class Trial:
    """A candidate to score on the first few folds, optionally with perturbed data."""

    candidate: Candidate
    folds: tuple[int, ...]
    max_rows: int | None = None
    """The maximum number of training rows."""
    run_index: int = 0
    """Trials with the same index share their seeds."""
    dropped_bits: tuple[int, ...] = ()
    scrambled_bit: int | None = None
    scrambles_labels: bool = False


class TrainingSize(JsonModel):
    """The amount of training in an experiment. A large one is reduced to fit `options.effort`."""

    rows: int
    """Number of training rows in each fit."""
    epochs: int
    """Number of epochs."""
    folds: int
    """Number of fits, each scored on different rows."""
    is_reduced: bool
    """Whether the training rows were subsampled, which may lower the scores."""


def make_full_trial(study: Study, candidate: Candidate) -> Trial:
    return Trial(candidate, tuple(range(len(study.folds))))


def submit_trials(
    runner: TaskRunner, stage: str, trials: Sequence[Trial]
) -> Deferred[list[Labels]]:
    """Submit all fits. Each trial's result is its test predictions, concatenated in fold order."""
    groups = [_split_into_fits(runner.study, trial) for trial in trials]
    fits = [fit for group in groups for fit in group]
    cost = partial(estimate_trial_seconds, runner.study)

    def concatenate_folds(predictions: list[Labels]) -> list[Labels]:
        iterator = iter(predictions)
        return [np.concatenate(list(islice(iterator, len(group)))) for group in groups]

    return runner.map(stage, _fit_and_predict, fits, cost).map(concatenate_folds)


def predict_prequential(study: Study, candidate: Candidate) -> Labels:
    """Predict every sample with a new machine that trains on each once its label resolves."""
    samples = encode_for_fold(study, candidate, 0, study.samples, slice(None))
    seed = study.derive_seed("machine", 0, 0)
    return CandidateTrainer(candidate, study.space, samples, seed).predict_prequential()


def count_training_rows(study: Study, trial: Trial) -> int:
    """Count the rows that one fit of `trial` trains on."""
    first, last = study.folds[trial.folds[0]], study.folds[trial.folds[-1]]
    n_available = last.test[-1] + 1 if study.split.is_prequential else len(first.train)
    return int(min(n_available, trial.max_rows or n_available))


def describe_training(study: Study, trial: Trial) -> TrainingSize:
    n_rows, epochs = count_training_rows(study, trial), trial.candidate.epochs
    is_reduced = n_rows < count_training_rows(study, replace(trial, max_rows=None))
    return TrainingSize(rows=n_rows, epochs=epochs, folds=len(trial.folds), is_reduced=is_reduced)


def estimate_trial_seconds(study: Study, trial: Trial) -> float:
    row_counts = (count_training_rows(study, fit) for fit in _split_into_fits(study, trial))
    return sum(study.estimate_seconds(trial.candidate, n_rows) for n_rows in row_counts)


def shrink_to_budget(study: Study, trial: Trial, max_seconds: float) -> Trial:
    """Reduce a trial's folds, then its rows, then its epochs, toward a cost of `max_seconds`."""
    while (seconds := estimate_trial_seconds(study, trial)) > max_seconds and len(trial.folds) > 1:
        trial = replace(trial, folds=trial.folds[:-1])
    if seconds > max_seconds and (n_rows := count_training_rows(study, trial)) > _MIN_ROWS:
        trial = replace(trial, max_rows=max(_MIN_ROWS, int(n_rows * max_seconds / seconds)))
    # A machine configured with many epochs needs them, so they may use four times the budget.
    epochs = int(4 * trial.candidate.epochs * max_seconds / estimate_trial_seconds(study, trial))
    epochs = min(trial.candidate.epochs, max(_MIN_EPOCHS, epochs))
    return replace(trial, candidate=replace(trial.candidate, epochs=epochs))


def _split_into_fits(study: Study, trial: Trial) -> list[Trial]:
    """Return one trial per fold. A prequential pass covers all folds, unless bits are fitted."""
    if study.split.is_prequential and not trial.candidate.fitted_bits:
        return [trial]
    return [replace(trial, folds=(fold,)) for fold in trial.folds]


def _fit_and_predict(study: Study, trial: Trial) -> Labels:
    """Run one fit: encode and perturb the rows, train a machine, and predict the test rows."""
    candidate, fold, is_prequential = trial.candidate, trial.folds[0], study.split.is_prequential
    study, origins = refit_estimator_bits(study, study.folds[fold].train)
    test_rows = np.concatenate([study.folds[index].test for index in trial.folds])
    all_rows = np.arange(test_rows[-1] + 1) if is_prequential else study.folds[fold].train
    is_ordered, n_rows = study.dependence.is_ordered, count_training_rows(study, trial)
    train_rows = subsample_rows(all_rows, n_rows, is_ordered, study.derive_seed("thin", fold))
    rng = np.random.RandomState(study.derive_seed("scramble", fold))

    def prepare_rows(samples: Dataset, rows: Indices) -> Dataset:
        subset = encode_for_fold(study, candidate, fold, samples, rows)
        return _perturb_samples(trial, subset, origins, is_ordered, rng)

    samples = prepare_rows(study.samples, all_rows if is_prequential else train_rows)
    if samples.n_bits != study.n_bits and getattr(candidate.settings, "dim", None):
        candidate = candidate.with_settings(dim=None, patch_dim=None)
    seed = study.derive_seed("machine", fold, trial.run_index)
    trainer = CandidateTrainer(candidate, study.space, samples, seed)
    if is_prequential:
        return np.asarray(trainer.predict_prequential(train_rows)[test_rows])
    class_sums = trainer.fit().score(prepare_rows(study.scored_samples, test_rows).bits)
    return trainer.predict_from_sums(class_sums)


def _perturb_samples(
    trial: Trial, samples: Dataset, origins: Indices, is_ordered: bool, rng: np.random.RandomState
) -> Dataset:
    """Permute labels or a bit, or drop bits, in place. `origins` maps bits to `trial`'s indices."""
    if trial.scrambles_labels or trial.scrambled_bit is not None:
        # A circular shift of ordered rows breaks the association but keeps the autocorrelation.
        rotation = np.roll(np.arange(len(samples)), int(len(samples) * rng.uniform(0.25, 0.75)))
        permutation = rotation if is_ordered else rng.permutation(len(samples))
        if trial.scrambles_labels:
            return samples.with_labels_from(permutation)
        columns = np.flatnonzero(origins == trial.scrambled_bit)
        samples.bits[:, columns] = samples.bits[:, columns][permutation]
    if not trial.dropped_bits:
        return samples
    columns = np.flatnonzero(np.isin(origins, trial.dropped_bits))
    # Columns are deleted where possible. If set to 0, their negations would join every clause,
    # which changes the training even if the bits were uninformative.
    geometry = trial.candidate.settings.build_geometry(samples.n_bits)
    if geometry.is_convolutional or len(columns) == samples.n_bits:
        samples.bits[:, columns] = 0
        return samples
    return replace(samples, bits=np.delete(samples.bits, columns, axis=1))

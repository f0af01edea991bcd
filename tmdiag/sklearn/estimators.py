"""The classifier and the regressor: a `TsetlinEncoder`, and a weighted machine on its bits."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import scipy.sparse
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.utils import _safe_indexing, assert_all_finite, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_consistent_length, check_is_fitted
lazy import narwhals

from tmdiag.base.arrays import Floats, Labels, Scores
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.encoding.encoder import DerivationFamily
from tmdiag.io.frames import is_frame
from tmdiag.machine.machine import Machine
from tmdiag.machine.settings import Task, WeightedSettings
from tmdiag.machine.targets import decode_class_sums, with_label_range
from tmdiag.search.estimator_search import MAX_TRIAL_ROWS, search_s_and_threshold, split_stratified
from tmdiag.sklearn.calibration import fit_calibration
from tmdiag.sklearn.encoder import TsetlinEncoder, encode_one_hot, validate_features

_WARM_UP_ROWS = 1000
_CALIBRATION_WINDOW_ROWS = 2000

_EncodedFold = tuple[Any, Labels, Any, Labels]
"""Training bits and labels, then test bits and labels. The encoder saw only the training rows."""


@dataclass(kw_only=True, repr=False, eq=False)
class TsetlinEstimator(BaseEstimator):  # type: ignore[misc]
    n_clauses: int = 400
    T: float | None = None
    s: float | None = None
    epochs: int = 30
    n_bits: int | None = None
    derive: Sequence[DerivationFamily] = ()
    coalesced: bool = False
    negatives: Literal["sampled", "all", "one", "focused"] = "focused"
    q: float = 1.0
    max_includes: int | None = None
    n_states: int = 256
    ta_init: Literal["middle"] | int = "middle"
    boost_tp_inc: bool = True
    boost_tp_dec: bool = False
    learn_weights: bool = True
    allow_polarity_change: bool = True
    negative_clauses: bool = True
    negated_literals: bool = True
    clause_drop_p: float = 0.0
    dim: int | tuple[int, ...] | None = None
    patch_dim: tuple[int, int] | None = None
    position_literals: bool = True
    shuffle: bool = True
    random_state: Any = 0
    n_jobs: int | None = None

    _task: ClassVar[Task]

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validate_rows(X, y, reset=True)
        if self._task == "multiclass":
            self.classes_ = np.unique(y)
        self._warm_up_batches: list[tuple[Any, Labels]] | None = None
        return self._fit_from_scratch(X, self.encode_labels(y), self.epochs)

    def get_training_options(self) -> dict[str, Any]:
        """Return the diagnosis options that reproduce this estimator's training."""
        return {"epochs": self._epochs, "shuffle": bool(self.shuffle)}

    def transform_bits(self, X: Any) -> Any:
        """Encode `X` as the bits (rows, bits) that `machine_` takes."""
        check_is_fitted(self)
        return self.encoder_.transform(validate_features(self, X, reset=False))

    def fit_new_encoder(self, X: Any, y: Any) -> TsetlinEncoder:
        """Return the encoder that `fit(X, y)` would produce, without changing the estimator."""
        encoder: TsetlinEncoder = clone(self.encoder_)
        labels = self.encode_labels(np.asarray(y).ravel())
        return encoder.fit_targets(X, self._build_targets(labels))

    @abstractmethod
    def encode_labels(self, y: Labels) -> Labels:
        """Convert `y` to the machine's labels: class indices or floats."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "machine_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _validate_rows(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, Labels]:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        X, y = validate_features(self, X, reset=reset), column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_consistent_length(X, y)
        if self._task == "multiclass":
            check_classification_targets(y)
        return X, y

    def _fit_batch(self, X: Any, labels: Labels) -> Self:
        """Train on a batch once. Until `_WARM_UP_ROWS`, refit whenever the rows have doubled.

        Thresholds and settings that were fitted to the first few rows would be poor.
        """
        if not self.__sklearn_is_fitted__():
            self._warm_up_batches, self._fitted_row_count = [], 0
        if self._warm_up_batches is not None:
            self._warm_up_batches.append((X.copy() if hasattr(X, "copy") else X, labels))
            batches, batch_labels = zip(*self._warm_up_batches, strict=True)
            if (row_count := sum(map(len, batch_labels))) >= 2 * self._fitted_row_count:
                self._warm_up_batches = self._warm_up_batches if row_count < _WARM_UP_ROWS else None
                return self._fit_from_scratch(_stack_rows(batches), np.concatenate(batch_labels), 1)
        bits = self.encoder_.transform(X)
        self._update_calibration(bits, labels)
        self.machine_.fit(bits, labels, self.shuffle)
        return self

    def _fit_from_scratch(self, X: Any, labels: Labels, epochs: int) -> Self:
        """Fit the encoder, cross-validate any unset `s` and `T`, and train a new machine."""
        if not np.issubdtype(type(epochs), np.integer) or epochs < 1:
            raise InputError("epochs", f"must be a positive integer, not {epochs!r}")
        rng, targets = check_random_state(self.random_state), self._build_targets(labels)
        self._seed, self._epochs = rng.randint(2**31 - 1), int(epochs)
        self._fitted_row_count = len(labels)
        settings = cast(WeightedSettings, with_label_range(self._build_settings(), labels))
        encoder = TsetlinEncoder(self.n_bits, self.derive).set_output(transform="default")
        encoder.fit_targets(X, targets)
        free_names = [name for name in ("s", "T") if getattr(self, name) is None]
        is_classifier, folds = self._task == "multiclass", []
        strata = labels if is_classifier else labels.argsort().argsort() // 10
        for train, test in split_stratified(strata, rng) if free_names or is_classifier else ():
            train = train if self.shuffle else np.sort(train)
            X_train, X_test = _safe_indexing(X, train), _safe_indexing(X, test)
            encode = encoder.refit_copy(X_train, targets[train]).transform
            folds.append((encode(X_train), labels[train], encode(X_test), labels[test]))

        def compute_loss(trial: WeightedSettings) -> float:
            sums, y = self._predict_out_of_fold(trial, folds, max(1, epochs // 2), MAX_TRIAL_ROWS)
            return self._compute_loss(trial, sums, y)

        settings = search_s_and_threshold(settings, free_names, compute_loss if folds else None)
        self._init_calibration(settings, folds)
        self.encoder_ = encoder
        self.machine_ = self._train_machine(settings, encoder.transform(X), labels, epochs)
        return self

    def _build_settings(self) -> WeightedSettings:
        fields = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.get_params().items()
            if name in WeightedSettings.model_fields and value is not None
        }
        with locate_errors():
            return WeightedSettings(task=self._task, **fields)

    def _train_machine(
        self, settings: WeightedSettings, bits: Any, labels: Labels, epochs: int
    ) -> Machine:
        machine = Machine(settings, bits.shape[1], self._output_count, self._seed)
        machine.threads = effective_n_jobs(self.n_jobs)
        return machine.fit(bits, labels, self.shuffle, epochs=epochs)

    def _predict_out_of_fold(
        self, settings: WeightedSettings, folds: list[_EncodedFold], epochs: int, limit: int | None
    ) -> tuple[Scores, Labels]:
        """Return out-of-fold class sums (rows, outputs) and labels. `limit` caps training rows."""
        sums, labels = [np.zeros((0, self._output_count))], [np.zeros(0, int)]
        for bits, train_labels, test_bits, test_labels in folds:
            machine = self._train_machine(settings, bits[:limit], train_labels[:limit], epochs)
            sums.append(machine.score(test_bits))
            labels.append(test_labels)
        return np.concatenate(sums), np.concatenate(labels)

    @property
    def _output_count(self) -> int:
        return len(self.classes_) if self._task == "multiclass" else 1

    @abstractmethod
    def _build_targets(self, labels: Labels) -> Floats:
        """Convert the machine's labels to the encoder's targets (rows, outputs)."""

    @abstractmethod
    def _compute_loss(self, trial: WeightedSettings, sums: Scores, y: Labels) -> float: ...

    def _init_calibration(self, settings: WeightedSettings, folds: list[_EncodedFold]) -> None:
        pass

    def _update_calibration(self, bits: Any, labels: Labels) -> None:
        pass


class TsetlinClassifier(ClassifierMixin, TsetlinEstimator):  # type: ignore[misc]
    """A weighted Tsetlin Machine with a bank of clauses for each class.

    Parameters
    ----------
    n_clauses : int, default=400
        The number of clauses in each bank.
    T, s : float, default=None
        The vote threshold and the specificity. If None, they are chosen by cross-validation.
    epochs : int, default=30
        The number of passes over the rows in `fit`. `partial_fit` makes one.
    n_bits, derive
        See `TsetlinEncoder`.
    shuffle : bool, default=True
        Whether to shuffle the rows in each epoch.
    random_state : int, RandomState or None, default=0
    n_jobs : int, default=None
        The number of threads, which does not affect the result.

    The other parameters are the weighted machine's settings of the same names.

    Attributes
    ----------
    classes_ : ndarray
    encoder_ : TsetlinEncoder
    machine_ : Machine
        Its `settings` have the chosen `s` and `T`, and its `score` returns class sums.
    """

    _task = "multiclass"

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Train on these rows once. The first call must pass all `classes`."""
        is_first = not self.__sklearn_is_fitted__()
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        X, y = self._validate_rows(X, y, reset=is_first)
        if is_first:
            self.classes_ = unique_labels(classes)
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise InputError("classes", "differs from the first call to partial_fit")
        return self._fit_batch(X, self.encode_labels(y))

    def predict(self, X: Any) -> Labels:
        bits = self.transform_bits(X)
        return np.asarray(self.classes_[self.machine_.predict(bits)])

    def predict_log_proba(self, X: Any) -> Scores:
        bits = self.transform_bits(X)
        return self._calibration.predict_log_proba(self.machine_.score(bits))

    def predict_proba(self, X: Any) -> Scores:
        """Return probabilities calibrated on held-out rows. Their argmax agrees with `predict`."""
        return np.exp(self.predict_log_proba(X))

    def encode_labels(self, y: Labels) -> Labels:
        if not (is_known := np.isin(y, self.classes_)).all():
            row = int(is_known.argmin())
            raise InputError("y", f"{y[row : row + 1].tolist()[0]!r} is not one of `classes`", row)
        return np.asarray(np.searchsorted(self.classes_, y))

    def _build_targets(self, labels: Labels) -> Floats:
        return encode_one_hot(labels, self._output_count)

    def _compute_loss(self, trial: WeightedSettings, sums: Scores, y: Labels) -> float:
        return fit_calibration(sums, y).compute_log_loss(sums, y)

    def _init_calibration(self, settings: WeightedSettings, folds: list[_EncodedFold]) -> None:
        self._window = self._predict_out_of_fold(settings, folds, self._epochs, None)
        self._calibration, self._new_row_count = fit_calibration(*self._window), 0

    def _update_calibration(self, bits: Any, labels: Labels) -> None:
        """Add a batch, before it is learned, to the sliding window. Refit once a tenth is new."""
        pairs = zip(self._window, (self.machine_.score(bits), labels), strict=True)
        sums, labels = (np.concatenate(pair)[-_CALIBRATION_WINDOW_ROWS:] for pair in pairs)
        self._window, self._new_row_count = (sums, labels), self._new_row_count + bits.shape[0]
        if 10 * self._new_row_count >= len(labels):
            self._calibration, self._new_row_count = fit_calibration(sums, labels), 0


@dataclass(kw_only=True, repr=False, eq=False)
class TsetlinRegressor(RegressorMixin, TsetlinEstimator):  # type: ignore[misc]
    """A weighted Tsetlin Machine whose votes span the range of the labels.

    It has the parameters and attributes of `TsetlinClassifier`, with 2,000 clauses and 60 epochs.
    `y_range` bounds the predictions. By default it is the range of the labels in `fit`, or in the
    first 1,000 rows of `partial_fit`.
    """

    n_clauses: int = 2000
    epochs: int = 60
    y_range: tuple[float, float] | None = None

    _task = "regression"

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Train on these rows once."""
        X, y = self._validate_rows(X, y, reset=not self.__sklearn_is_fitted__())
        return self._fit_batch(X, self.encode_labels(y))

    def predict(self, X: Any) -> Labels:
        bits = self.transform_bits(X)
        return self.machine_.predict(bits)

    def encode_labels(self, y: Labels) -> Labels:
        return y.astype(float)

    def _build_targets(self, labels: Labels) -> Floats:
        return labels[:, None]

    def _compute_loss(self, trial: WeightedSettings, sums: Scores, y: Labels) -> float:
        return float(np.mean((decode_class_sums(trial, sums) - y) ** 2))


def _stack_rows(batches: Sequence[Any]) -> Any:
    """Concatenate frames, sparse matrices or arrays along their rows."""
    if is_frame(batches[0]):
        frames = [narwhals.from_native(batch, eager_only=True) for batch in batches]
        return narwhals.concat(frames).to_native()
    if any(map(scipy.sparse.issparse, batches)):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, batches)), "csr")
    return np.concatenate(batches)

"""Cross-validation of the reference learners, on the machine's bits and on raw columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tmdiag.base.arrays import Floats, Indices, Labels, Scores
from tmdiag.data.dataset import Dataset
from tmdiag.data.labels import LabelSpace
from tmdiag.diagnosis import constants as const
from tmdiag.diagnosis import learners
from tmdiag.encoding.derived_features import append_parities, find_parities
from tmdiag.evaluation.candidates import build_targets, convert_labels
from tmdiag.evaluation.cross_validation import Fold, subsample_rows
from tmdiag.evaluation.dependence import find_resolution_rows
from tmdiag.evaluation.fold_encoding import refit_estimator_bits
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.search_budget import count_aim_bins
from tmdiag.evaluation.statistics import Z_95, Estimate, InputLevel, ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, TaskRunner

FeatureForm = Literal["bits", "ranks", "numbers"]  # trees get ranks, smooth learners z-scores
Featurizer = Callable[[Dataset, Indices], Floats]

_TREE, _FOREST, _LINEAR = "pruned tree", "extra trees", "linear model"
_KERNEL, _BOOSTING, _NEIGHBORS = "kernel machine", "boosted trees", "nearest neighbours"
_SVM = "quadratic support vector machine"
_FAST_LEARNERS = (_TREE, _FOREST, _LINEAR)
_FIT_FUNCTIONS = {
    _TREE: learners.fit_pruned_tree,
    _FOREST: learners.fit_extra_trees,
    _LINEAR: learners.fit_linear_model,
    _KERNEL: learners.fit_kernel_ridge,
    _SVM: learners.fit_quadratic_svm,
    _BOOSTING: learners.fit_boosting,
}
_ENSEMBLES = {
    "mean of tree, forest and linear model": _FAST_LEARNERS,
    "mean of forest and kernel machine": (_FOREST, _KERNEL),
}
_FORMS: dict[str, list[FeatureForm]] = {"": ["bits"], " on raw columns": ["ranks", "numbers"]}

_SECONDS, _PROBE_SECONDS, _BOOSTING_SECONDS, _MAX_BOOSTING_SECONDS = 0.8, 0.05, 2.0, 4.0
_CELLS_PER_CHUNK, _ROWS_PER_CHUNK = 10_000_000, 5000
_DISTANCES_PER_SECOND = 1e8
_MAX_SVM_ROWS = 400


@dataclass(frozen=True, eq=False)
class ReferenceOutputs:
    """The learners' out-of-fold outputs (n_rows, n_outputs) for `rows`."""

    rows: Indices
    by_learner: dict[str, Floats]
    n_train_rows: int

    @classmethod
    def concatenate(cls, folds: Sequence[ReferenceOutputs]) -> ReferenceOutputs:
        names, rows = folds[0].by_learner, np.concatenate([fold.rows for fold in folds])
        outputs = {name: np.concatenate([f.by_learner[name] for f in folds]) for name in names}
        return cls(rows, outputs, folds[-1].n_train_rows)

    @property
    def mean(self) -> Floats:
        return np.asarray(np.mean(list(self.by_learner.values()), axis=0))

    def score_best(self, study: Study, table: ScoreTable) -> Scores:
        """Return the per-row scores in `table` of the best learner, or of their mean if better."""
        outputs = (*self.by_learner.values(), self.mean)
        predictions = (decode_outputs(study, table.metric, output) for output in outputs)
        return max(map(table.score_samples, predictions), key=np.mean)

    def evaluate(self, study: Study, metric: Metric) -> tuple[ScoreTable, Scores]:
        """Return a score table for `rows` of the training samples, and the best scores in it."""
        table = ScoreTable(metric, study.samples.take_without_bits(self.rows), study.dependence)
        return table, self.score_best(study, table)


class ReferenceModels:
    """Starts the fast learners on construction. The slow ones run only where they may help."""

    def __init__(self, runner: TaskRunner, metric: Metric | None = None) -> None:
        self._runner, self.study, self._metric = runner, (study := runner.study), metric
        has_eval = study.split.scores_on_evaluation
        self._folds = [Fold(study.folds[0].train, study.held_out_rows)] if has_eval else study.folds
        # With evaluation rows, half of the budget goes to `predict_training_rows`.
        self._budget_share = 1 / (len(self._folds) + has_eval)
        inputs = study.table.inputs if study.table else ()
        self._has_numeric_columns = any(column.is_numeric for column in inputs)
        # Raw columns add information only if their thresholds lose some.
        self._is_lossy = any(column.lossy_thresholds is not None for column in inputs)
        self._start_fast_learners(metric or study.metric)
        self.n_train_rows: dict[str, int] = {}  # by the name of a score table entry

    def select_metric(self) -> Metric:
        """Resolve `auto`, once: keep accuracy unless only another metric shows clear signal."""
        study, default = self.study, self.study.metric
        if self._metric or study.options.metric != "auto" or default.name != "accuracy":
            return self._metric or default
        alternatives = []
        if study.space.values and len(study.space.names) > 2:
            reason = "as the inputs show that neighbouring classes are near misses"
            alternatives.append(Metric("r2", study.space, reason))
        if is_imbalanced(study):
            reason = "as plain accuracy hides what can be learned about the rare classes"
            alternatives.append(Metric("balanced", study.space, reason))
        self._metric = next(filter(self.has_hidden_signal, alternatives), default)
        if self._metric.name == "r2":
            self._start_fast_learners(self._metric)  # regressors fit ordered classes far better
        return self._metric

    def has_hidden_signal(self, metric: Metric) -> bool:
        """Return whether `metric` shows a significant gain where accuracy shows no clear one."""
        min_gain = self.study.options.thresholds.data_gain
        accuracy_gain = self._estimate_gain(Metric("accuracy", self.study.space))
        if accuracy_gain.compute_bound(-Z_95) >= min_gain:
            return False
        gain = self._estimate_gain(metric)
        min_gain = max(min_gain, accuracy_gain.value + const.METRIC_SWITCH_GAIN)
        return gain.value >= min_gain and gain.compute_bound(-Z_95) > 0

    def predict_training_rows(self) -> ReferenceOutputs | None:
        """Return the fast learners' out-of-fold outputs on the training samples, for the checks."""
        study, metric = self.study, self.select_metric()
        if not study.split.scores_on_evaluation:
            return self._pending["bits"][0]()
        folds = study.split.cv_folds[: len(study.folds)]
        seconds = study.scale_budget(_SECONDS / 2) / max(1, len(folds))
        return self._submit(metric, folds, seconds)() if folds else None

    def fit_all(self) -> ScoreTable:
        """Run the slow learners unless the task is solved, and return a table of all learners."""
        study, metric = self.study, self.select_metric()
        table = self.build_score_table(metric)
        if table.estimate_gain(table.find_best_entry(["bits"]).scores).value >= const.SOLVED_GAIN:
            return table
        names = [_KERNEL] + [_NEIGHBORS] * study.split.is_prequential
        is_small = len(self._folds[-1].train) <= _MAX_SVM_ROWS and metric.name == "accuracy"
        names += [_SVM] * (is_small and study.space.has_classes)
        for form in [form for form in self._pending if form != "ranks"]:
            self._start_learners(names, form)
        if study.options.effort == "thorough" or (_needs_boosting(table) and not study.is_tuning):
            self._start_boosting("ranks" if self._is_lossy else "bits")
        return self.build_score_table(metric)

    def build_score_table(self, metric: Metric) -> ScoreTable:
        """Wait for the learners started so far, and score them and their means in a new table."""
        table = self.study.create_score_table(metric)
        for suffix, forms in _FORMS.items():
            results = [(form, wait()) for form in forms for wait in self._pending.get(form, ())]
            entries = {
                name: (outputs, self._get_input_level(form, name), result.n_train_rows)
                for form, result in results
                for name, outputs in result.by_learner.items()
            }
            for name, members in _ENSEMBLES.items():
                if entries.keys() >= set(members):
                    mean = np.mean([entries[member][0] for member in members], axis=0)
                    entries[name] = mean, *entries[members[-1]][1:]
            for name, (outputs, level, n_rows) in entries.items():
                scores = table.score_samples(decode_outputs(self.study, metric, outputs))
                table.add_entry(name + suffix, scores, level)
                self.n_train_rows[name + suffix] = n_rows
        return table

    def _estimate_gain(self, metric: Metric) -> Estimate:
        table = self.build_score_table(metric)
        gain = table.estimate_best_score()[1] - table.estimate_mean(table.baseline_scores)
        return gain / table.estimate_baseline_error()

    def _get_input_level(self, form: FeatureForm, learner: str) -> InputLevel:
        """Linear and kernel models use sums of columns, which no thresholds can represent."""
        if form == "bits" or not self._is_lossy:
            return "bits"
        return "more" if learner in (_LINEAR, _KERNEL, _SVM) else "columns"

    def _start_fast_learners(self, metric: Metric) -> None:
        self._training_metric = metric
        self._pending: dict[FeatureForm, list[Deferred[ReferenceOutputs]]] = {}
        self._start_learners(_FAST_LEARNERS, "bits")
        if self._has_numeric_columns:
            self._start_learners((_TREE, _FOREST), "ranks")
            self._start_learners((_LINEAR,), "numbers")

    def _start_boosting(self, form: FeatureForm) -> None:
        study, space = self.study, _select_output_space(self.study, self._training_metric)
        seconds = self._budget_share * study.scale_budget(_BOOSTING_SECONDS)
        seconds = min(seconds, study.effort_factor * _MAX_BOOSTING_SECONDS)
        n_features = _count_features(study, form)
        max_rows = learners.count_affordable_rows(n_features, len(space.names), seconds)
        n_cells = min(len(self._folds[-1].train), max_rows) * n_features
        if learners.count_boosting_rounds(space, n_cells, seconds):
            self._start_learners((_BOOSTING,), form, seconds)

    def _start_learners(self, names: Sequence[str], form: FeatureForm, seconds: float = 0) -> None:
        seconds = seconds or self._budget_share * self.study.scale_budget(_SECONDS)
        pending = self._submit(self._training_metric, self._folds, seconds, names, form, True)
        self._pending.setdefault(form, []).append(pending)

    def _submit(self, metric: Metric, folds: list[Fold], *args: Any) -> Deferred[ReferenceOutputs]:
        """Run `fit_reference_models(study, metric, fold, *args)` on a worker for each fold."""
        submit, stage = self._runner.submit, "reference learners"
        tasks = [submit(stage, fit_reference_models, metric, fold, *args) for fold in folds]
        return Deferred(lambda: ReferenceOutputs.concatenate([wait() for wait in tasks]))


def fit_reference_models(
    study: Study,
    metric: Metric,
    fold: Fold,
    seconds: float,
    names: Sequence[str] = _FAST_LEARNERS,
    form: FeatureForm = "bits",
    uses_scored: bool = False,
) -> ReferenceOutputs:
    """Fit the learners `names` on `fold.train`, and predict `fold.test`.

    The test rows index `study.scored_samples` if `uses_scored`, and otherwise `study.samples`.
    """
    study = refit_estimator_bits(study, fold.train)[0]
    space = _select_output_space(study, metric)
    seed = study.derive_seed("reference", *fold.test[:1])
    n_rows = learners.count_affordable_rows(_count_features(study, form), len(space.names), seconds)
    train = subsample_rows(fold.train, n_rows, study.dependence.is_ordered, seed)
    if space.has_classes and len(train) < 2 * len(space.names):
        train = np.repeat(train, 2)  # or scikit-learn warns that the labels may not be classes
    truth, design_effect = study.samples.take_without_bits(train), study.dependence.design_effect
    labels, targets = convert_labels(space, truth), build_targets(space, truth)
    if form == "bits":
        has_trees = _FOREST in names or _BOOSTING in names
        featurize = _fit_bit_featurizer(study, train, targets, seconds * has_trees)
    else:
        featurize = _fit_raw_featurizer(study, train, form)
    features = featurize(study.samples, train)
    task = learners.LearningTask(
        features, labels, targets, space, seconds, seed, design_effect, study.effort_factor
    )
    predictors = {name: _FIT_FUNCTIONS[name](task) for name in names if name != _NEIGHBORS}
    test_samples = study.scored_samples if uses_scored else study.samples
    chunk_size = min(_ROWS_PER_CHUNK, max(1, _CELLS_PER_CHUNK // features.shape[1]))
    chunks: dict[str, list[Floats]] = {name: [] for name in predictors}
    for rows in np.array_split(fold.test, -(-len(fold.test) // chunk_size)):
        test_features = featurize(test_samples, rows)
        for name, predict in predictors.items():
            chunks[name].append(predict(test_features))
    if _NEIGHBORS in names:
        chunks[_NEIGHBORS] = [_predict_live_neighbors(study, space, fold, featurize, seconds)]
    dtype: Any = np.float64 if space.task == "regression" else np.float32
    outputs = {name: np.concatenate(parts, dtype=dtype) for name, parts in chunks.items()}
    return ReferenceOutputs(fold.test, outputs, len(train))


def fit_probe(study: Study, metric: Metric, folds: Sequence[Fold]) -> ReferenceOutputs:
    """Cross-validate the fast learners on `folds` of the training samples, with a small budget."""
    seconds = study.scale_budget(_PROBE_SECONDS)
    outputs = [fit_reference_models(study, metric, fold, seconds) for fold in folds]
    return ReferenceOutputs.concatenate(outputs)


def decode_outputs(study: Study, metric: Metric, outputs: Floats) -> Labels:
    """Convert a learner's `outputs` to the predictions with the highest expected `metric`."""
    is_regression = outputs.shape[1] == 1 and metric.name == "r2"
    space = _select_output_space(study, metric if is_regression else study.metric)
    return metric.choose_predictions(outputs, space, study.samples)


def estimate_reference_bytes(study: Study, n_rows: int) -> int:
    """Return the peak memory of the largest learner, excluding its copy of the rows."""
    n_fits = 2 if study.split.scores_on_evaluation else max(1, len(study.folds))
    return learners.estimate_kernel_bytes(n_rows, study.scale_budget(_SECONDS) / n_fits)


def is_imbalanced(study: Study) -> bool:
    """Return whether a class or a label is far rarer, or far more common, than if uniform."""
    labels = study.samples.labels
    if study.space.label_range or not len(labels):
        return False
    if labels.ndim == 2:
        return bool((np.abs(labels.mean(axis=0) - 0.5) > (1 - const.RARE_CLASS_RATIO) / 2).any())
    counts = np.bincount(labels)
    ratios = counts[counts > 0] / counts[counts > 0].mean()
    return bool(ratios.min() < const.RARE_CLASS_RATIO or ratios.max() > const.COMMON_CLASS_RATIO)


def _needs_boosting(table: ScoreTable) -> bool:
    """Boosting is slow, and helps where a single tree captures only part of an imperfect signal."""
    best = table.find_best_entry().scores
    tree = next(entry.scores for entry in table.entries if entry.name == _TREE)
    gain, over_tree = table.estimate_gain(best), table.estimate_advantage(best, tree)
    has_signal = gain.is_significant_effect(const.BOOSTING_MIN_GAIN)
    beats_tree = over_tree.is_significant_effect(const.BOOSTING_MIN_GAIN_OVER_TREE)
    return has_signal and beats_tree and gain.value < const.SOLVED_GAIN


def _select_output_space(study: Study, metric: Metric) -> LabelSpace:
    """Return what the learners predict: for hit rate a distribution over bins, for R² a mean."""
    if study.space.label_range and metric.name == "hit" and study.samples.within is not None:
        return study.space.as_continuous(count_aim_bins(study))
    return study.space.as_continuous() if metric.name == "r2" else study.space


def _count_features(study: Study, form: FeatureForm) -> int:
    return study.n_bits if form == "bits" or not study.table else len(study.table.inputs)


def _fit_bit_featurizer(study: Study, rows: Indices, targets: Floats, seconds: float) -> Featurizer:
    """Return a function that appends predictive XORs, as trees miss a parity among many bits."""
    bits = study.samples.bits[rows]
    parities = find_parities(bits, targets, study.dependence.design_effect, seconds)
    return lambda samples, indices: append_parities(samples.bits[indices], parities)


def _fit_raw_featurizer(study: Study, train: Indices, form: FeatureForm) -> Featurizer:
    """Return a function that replaces each numeric column's bits with its rank or its z-score."""
    inputs = study.table.inputs if study.table else ()
    columns = [c for c in inputs if c.is_numeric and study.hidden_bits.isdisjoint(c.bits)]
    replaced_bits = {bit for column in columns for bit in column.bits}
    kept_bits = [bit for bit in range(study.n_bits) if bit not in replaced_bits]
    train_values = (column.take(study.samples.source_rows[train]) for column in columns)
    distributions = [np.sort(values[np.isfinite(values)]) for values in train_values]

    def transform(samples: Dataset, rows: Indices) -> Floats:
        parts = [samples.bits[rows][:, kept_bits]]
        for column, distribution in zip(columns, distributions, strict=True):
            values = column.take(samples.source_rows[rows], is_training=samples is study.samples)
            if form == "ranks" or not len(distribution):
                parts.append(np.where(np.isnan(values), -1, np.searchsorted(distribution, values)))
            else:
                z_scores = (values - distribution.mean()) / (distribution.std() or 1)
                parts.append(np.clip(np.nan_to_num(z_scores), -6, 6))
        return np.asfortranarray(np.column_stack(parts), np.float32)

    return transform


def _predict_live_neighbors(
    study: Study, space: LabelSpace, fold: Fold, featurize: Featurizer, seconds: float
) -> Floats:
    """Predict `fold.test` by k-NN, which uses each row as soon as it resolves, with no refit."""
    window = max(500, math.ceil(seconds * _DISTANCES_PER_SECOND / len(fold.test)))
    start = max(0, int(fold.train[-1]) - window)
    rows, test_rows = np.arange(start, fold.test[-1] + 1), fold.test - start
    targets = build_targets(space, study.samples.take_without_bits(rows))
    resolved_at = find_resolution_rows(study.samples)[rows] - start
    features = np.ascontiguousarray(featurize(study.samples, rows))
    return learners.predict_nearest_neighbors(features, targets, resolved_at, test_rows, window)

"""Studies derived from another: with a data fault repaired, or with a candidate's encoding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tmdiag.base.errors import InputError
from tmdiag.data.dataset import Dataset
from tmdiag.encoding.encoder import Encoder
from tmdiag.evaluation.candidates import Candidate, convert_labels
from tmdiag.evaluation.cross_validation import split_samples
from tmdiag.evaluation.fold_encoding import encode_samples
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.task_runner import Deferred, StudyTask, TaskRunner

type _Transform = Callable[[Study], Study]


@dataclass(frozen=True)
class DataRepair:
    """Transforms a study: shifts labels, drops early rows, zeroes bits or ignores the row order."""

    label_shift: int = 0
    since_row: int = 0
    hidden_bits: tuple[int, ...] = ()
    independent: bool = False

    def __call__(self, study: Study) -> Study:
        samples = study.samples
        if self.since_row:
            if not len(indices := np.flatnonzero(samples.source_rows == self.since_row)):
                raise InputError("options.sinceRow", f"`samples` has no row {self.since_row}")
            samples = samples.take(slice(indices[0], None))
        if abs(self.label_shift) >= len(samples) > 0:
            raise InputError("options.labelShift", f"leaves none of the {len(samples)} rows")
        eval_samples = study.eval_samples and self._apply(study.eval_samples)
        rng = np.random.RandomState(study.derive_seed("splits"))
        split = split_samples(self._apply(samples), eval_samples, study.split.warm_up, rng)
        # An exported machine, like recorded predictions, is only valid for the original rows.
        machine = None if self.hidden_bits else study.exported_machine
        hidden_bits = study.hidden_bits | set(self.hidden_bits)
        return replace(study, split=split, exported_machine=machine, hidden_bits=hidden_bits)

    @property
    def options(self) -> dict[str, Any]:
        """The part of the repair that a request's `options` can express."""
        options = {"labelShift": self.label_shift, "sinceRow": self.since_row}
        return {name: value for name, value in options.items() if value}

    def _apply(self, samples: Dataset) -> Dataset:
        if shift := self.label_shift:
            rows = np.arange(max(0, -shift), len(samples) - max(0, shift))
            samples = samples.with_labels_from((np.arange(len(samples)) + shift) % len(samples))
            samples = replace(samples.take(rows), predictions=None)
        if self.hidden_bits:
            samples = replace(samples, bits=samples.bits.copy(), predictions=None)
            samples.bits[:, self.hidden_bits] = 0
        return replace(samples, independent=samples.independent or self.independent)


@dataclass(frozen=True)
class CandidateView:
    """Transforms a study to a candidate's bits and labels, so that its bits can be measured."""

    candidate: Candidate
    encoding: Encoder | None
    """Fitted in the fold of `select_report_fold`. Folds that test its training rows are dropped."""

    def __call__(self, study: Study) -> Study:
        space, split, folds = self.candidate.resolve_space(study.space), study.split, study.folds

        def encode(samples: Dataset) -> Dataset:
            if self.encoding:
                samples = encode_samples(study, self.encoding, samples, slice(None))
            return replace(samples, labels=convert_labels(space, samples))

        if self.encoding and not split.scores_on_evaluation:
            folds = folds[select_report_fold(study) :] if split.is_prequential else folds[:1]
        split = replace(
            split,
            samples=(samples := encode(split.samples)),
            eval_samples=split.eval_samples and encode(split.eval_samples),
            scored_samples=encode(split.scored_samples) if split.scores_on_evaluation else samples,
            folds=folds,
        )
        candidate = self.candidate.without_fitted_bits
        view = replace(study, space=space, candidate=candidate, split=split, table=None)
        if self.encoding:
            return replace(view, spec=self.encoding.spec, has_spec=True, refit_bits=None)
        return view


def select_report_fold(study: Study) -> int | None:
    """Return the fold whose encoder a report shows: fold 0, or the first prequential test fold."""
    return (len(study.folds) // 2 if study.split.is_prequential else 0) if study.folds else None


class VariantTaskRunner(TaskRunner):
    """Runs tasks on `transform(study)`, which workers derive from the study that they hold."""

    def __init__(self, parent: TaskRunner, transform: _Transform) -> None:
        self.study = parent.study.compute_once(transform)
        self._parent, self._transform = parent, transform

    def submit[**P, R](
        self, stage: str, task: StudyTask[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> Deferred[R]:
        return self._parent.submit(stage, _run_on_variant, self._transform, task, args, kwargs)


def _run_on_variant[R](
    study: Study, transform: _Transform, task: Callable[..., R], args: Any, kwargs: Any
) -> R:
    return task(study.compute_once(transform), *args, **kwargs)

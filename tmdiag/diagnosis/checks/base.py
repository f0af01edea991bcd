"""The definition of a check: its finding id, its inputs, its result and its effect on the cause."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from tmdiag.base.arrays import Scores
from tmdiag.diagnosis.decision import Effect
from tmdiag.diagnosis.reference_models import ReferenceOutputs
from tmdiag.evaluation.candidates import Candidate
from tmdiag.evaluation.metrics import Metric
from tmdiag.evaluation.statistics import ScoreTable
from tmdiag.evaluation.study import Study
from tmdiag.evaluation.variants import DataRepair
from tmdiag.measurements.accuracy import Accuracy
from tmdiag.measurements.learning_curve import Curve
from tmdiag.measurements.trained_machine import MachineMeasurements
from tmdiag.reports.schemas import Diagnosis, Severity
from tmdiag.search.evaluator import CandidateEvaluator

Need = Literal["samples", "retraining", "table", "evaluation", "predictions", "exported"]


@dataclass(frozen=True)
class CheckResult:
    """A `Finding` without its id."""

    severity: Severity
    message: str
    meaning: str
    remedy: str
    evidence: dict[str, Any] = field(default_factory=dict)
    repair: DataRepair | None = None  # removes the fault; the repaired rows are diagnosed too


@dataclass(frozen=True, eq=False)
class DataContext:
    """The input of a check of the data, which runs on a worker in parallel with the search."""

    study: Study
    metric: Metric
    outputs: ReferenceOutputs | None = None  # out-of-fold on the training rows, with retraining


@dataclass(frozen=True, eq=False)
class ScoreContext:
    """The input of a check of the scores, which runs before the decision and may submit tasks."""

    evaluator: CandidateEvaluator
    subject: Candidate  # the machine that the report is about
    twin: Scores  # of fresh machines like the subject
    own: Scores | None  # of the user's predictions, or else of the exported machine
    outputs: ReferenceOutputs | None
    data_finding_ids: Collection[str]

    @property
    def study(self) -> Study:
        return self.evaluator.study

    @property
    def table(self) -> ScoreTable:
        return self.evaluator.score_table


@dataclass(frozen=True, eq=False)
class ReportContext:
    """The input of a check of the machine or of the diagnosis, which runs after the decision."""

    study: Study
    metric: Metric
    measurements: MachineMeasurements
    scores: ScoreContext | None = None
    diagnosis: Diagnosis | None = None
    accuracy: Accuracy | None = None
    curve: Curve | None = None

    @property
    def model_severity(self) -> Severity:
        """A weakness of the machine is a warning only if the model is blamed."""
        return "warning" if self.diagnosis and self.diagnosis.cause in ("model", "both") else "info"


Context = DataContext | ScoreContext | ReportContext
CheckResults = dict[str, CheckResult]  # by finding id


@dataclass(frozen=True)
class Check:
    id: str
    stage: type[Context]
    test: Callable[[Any], CheckResult | None]
    needs: frozenset[Need]
    effect: Effect | None  # on the cause, if the finding is critical
    is_slow: bool  # whether it gets a task of its own


def check(
    id: str, stage: type[Context], *needs: Need, effect: Effect | None = None, is_slow: bool = False
) -> Callable[[Callable[[Any], CheckResult | None]], Check]:
    """Return a decorator that turns a function of a `stage` context into a `Check`."""
    needs = (*needs, "samples") if "retraining" in needs else needs
    return lambda test: Check(id, stage, test, frozenset(needs), effect, is_slow)


def list_satisfied_needs(study: Study) -> set[Need]:
    values: dict[Need, object] = {
        "samples": len(study.samples),
        "retraining": study.retrains,
        "table": study.table,
        "evaluation": study.eval_samples,
        "predictions": study.samples.predictions is not None,
        "exported": study.exported_machine,
    }
    return {need for need, value in values.items() if value}

"""The schema of a report: its diagnosis, its findings and its measurement groups."""

from typing import Any, Literal, get_args

from pydantic import Field, model_validator

from tmdiag.base.display import DisplayMixin
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import Effort, MetricName, Regime
from tmdiag.data.schema import TableReport
from tmdiag.evaluation.statistics import Interval
from tmdiag.evaluation.trials import TrainingSize
from tmdiag.measurements.ablation import Ablation
from tmdiag.measurements.accuracy import Accuracy
from tmdiag.measurements.automata import Automata
from tmdiag.measurements.clauses import Clauses
from tmdiag.measurements.explanations import Explanation
from tmdiag.measurements.feature_usage import Features
from tmdiag.measurements.label_checks import DataChecks
from tmdiag.measurements.learning_curve import Curve
from tmdiag.measurements.shape import Shape
from tmdiag.measurements.sweeps import Sweeps
from tmdiag.reports.migrations import migrate_report

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


class Finding(JsonModel):
    """One detected problem, with its measurement and its remedy."""

    id: str
    """A stable identifier, with an entry in the docs."""
    severity: Severity
    """`critical` decides the cause or makes the scores misleading, `warning` costs accuracy, and
    `info` is good to know."""
    message: str
    """The measurement."""
    meaning: str
    """What it means."""
    remedy: str
    """What to do."""
    evidence: dict[str, Any] = Field({})
    """The measurement as data: bits, rows and figures."""


Cause = Literal["healthy", "model", "data", "both", "inconclusive"]
Interpretation = Literal[
    "after the change", "labels realigned", "without the leak", "independent rows"
]
MachineBasis = Literal[
    "retrained", "picked", "exported", "exported, may have seen the rows", "twin", "predictions"
]


class ErrorBudget(JsonModel):
    """The baseline error, split into three fractions that sum to 1."""

    learned: float
    """Removed by the machine."""
    lost_by_model: float
    """Removed from the machine's bits by the best learner, but not by the machine."""
    left_by_data: float
    """Removed from those bits by no learner that was tried."""
    in_other_inputs: float = 0.0
    """The part of `leftByData` that raw or derived inputs remove."""


class Intervals(JsonModel):
    """95% confidence intervals, with cluster-robust variance for dependent rows."""

    baseline_accuracy: Interval
    """The interval of the baseline's score."""
    machine_accuracy: Interval
    """The interval of the machine's score."""
    best_accuracy: Interval
    """The interval of the best learner's score."""
    lost_by_model: Interval
    """The interval of that fraction of `budget`."""
    left_by_data: Interval
    """The interval of that fraction of `budget`."""


class PlainAccuracy(JsonModel):
    """Plain accuracy, when the diagnosis uses another metric."""

    baseline_accuracy: float
    """The accuracy of always predicting the majority class."""
    machine_accuracy: float
    """The machine's score."""
    interval: Interval
    """Its 95% confidence interval."""


class ScoreTrace(JsonModel):
    """The machine's score along the scored rows, for a paired comparison of two reports."""

    rows: str
    """A digest of those rows' labels. It is the same for any machine and any bins."""
    blocks: list[float]
    """The mean score in each of up to 25 equal, consecutive blocks of those rows."""
    seed_spread: float
    """The standard deviation of the score from one training seed to the next."""


class BalancedAccuracy(JsonModel):
    """Mean recall, which shows signal about rare classes that plain accuracy can't."""

    baseline_accuracy: float
    """One over the number of classes that occur."""
    machine_accuracy: float
    """The machine's score."""
    best_accuracy: float
    """The best learner's score, with all classes weighted equally."""
    has_hidden_signal: bool
    """Whether learners significantly beat the baseline in this metric, but not in accuracy."""


class LearnerScore(JsonModel):
    """A learner that was scored on the held-out rows."""

    name: str
    """The type of learner, and its inputs."""
    accuracy: float
    """Its score."""
    training_rows: int
    """Its number of training rows, which on large data are a subsample."""


class FixChange(JsonModel):
    """A setting that the fix changes."""

    setting: str
    """Its name in a request."""
    old: Any
    """Your value."""
    new: Any
    """The fix's value."""
    accuracy_lost_without: float
    """The fix's loss in score when this change is reverted."""
    accuracy_gained_alone: float
    """Your machine's gain in score from this change alone."""
    matters: bool
    """Whether it suffices alone or, if no change does, whether its effect is among the largest."""


class DerivedInput(JsonModel):
    """An input that is computed from your columns."""

    name: str
    """Its expression, in the columns' names."""
    n_bits: int
    """Its number of thresholds."""
    share: float
    """Its fraction of the split gain of the trees that select thresholds."""
    accuracy_lost_without: float
    """A small machine's loss in score when only this input is removed."""


class SizeTradeoff(JsonModel):
    """The best candidate at one size."""

    clauses: int
    """The number of clauses, over all classes."""
    tick_microseconds: float
    """The estimated time per row, as in `Fix`."""
    accuracy: float
    """Its score on the validation rows."""


class Fix(JsonModel):
    """Tested settings. Put `machine` and `options` in your request, or in your own code."""

    machine: dict[str, Any]
    """The `machine` of a request."""
    options: dict[str, Any]
    """Its `options`."""
    accuracy: float
    """The score on test rows, which were not used to select these settings."""
    interval: Interval
    """Its 95% confidence interval."""
    reaches_reference: bool
    """False if a reference learner is still significantly better."""
    changes: list[FixChange]
    """What differs from your machine, the most important first."""
    summary: str
    """The fix in a sentence or two."""
    derived_inputs: list[DerivedInput] = Field([])
    """The derived inputs with the highest split gain."""
    clauses: int | None = None
    """The number of clauses, over all classes."""
    tick_microseconds: float | None = None
    """Our engine's estimated time to predict one row and, if live, to learn it."""
    code: str | None = None
    """For an imported model: Python that, given `X` and `Y`, leaves a trained `model`."""


class TriedCandidate(JsonModel):
    """A candidate that the search tried."""

    machine: dict[str, Any]
    """Its settings."""
    options: dict[str, Any] = Field({})
    """Its inputs and its training."""
    accuracy: float
    """Its validation score in the last round that it reached."""
    training: TrainingSize
    """The size of its training in that round."""


class SearchSummary(JsonModel):
    """The search over candidates."""

    effort: Effort
    """As `options.effort`."""
    note: str
    """What was tried and on how many rows, or why no search was needed."""
    tried: list[TriedCandidate]
    """Each candidate, those of the latest round first."""
    sizes: list[SizeTradeoff] = Field([])
    """The trade-off between score and size, the smallest first."""


class LiveRun(JsonModel):
    """One machine's prequential (test-then-train) run over the rows."""

    by_round: list[float | None]
    """Its score in each segment. Null where it made no prediction."""
    useful_after: int | None
    """The row where it reaches half of its final advantage over the baseline, if it has any."""
    tick_microseconds: float
    """The estimated time per row, as in `Fix`."""


class LiveScores(JsonModel):
    """The scores of live machines over time."""

    is_by_round: bool
    """False if there are no rounds, or over 100: the segments are then tenths of the rows."""
    first_rows: list[int]
    """The first row of each segment."""
    fixed_aim: int | float | list[int]
    """The baseline's constant prediction."""
    real: LiveRun | None = None
    """Your `predictions`."""
    twin: LiveRun
    """A fresh machine with your settings."""
    fix: LiveRun | None = None
    """The fix."""
    best_fix: LiveRun | None = None
    """The best fix."""


class Alternative(JsonModel):
    """The diagnosis of the same rows under another interpretation."""

    reading: Interpretation
    """The interpretation."""
    diagnosis: Diagnosis
    """The diagnosis under it."""


class Diagnosis(JsonModel):
    """The attribution of the machine's errors to the model or to the data."""

    cause: Cause
    """What limits the score."""
    summary: str
    """The cause in plain sentences, with what to do."""
    metric: MetricName = "accuracy"
    """The metric of every field that is named as an accuracy."""
    metric_reason: str | None = None
    """Why that metric was selected."""
    regime: Regime = "batch"
    """Whether machines train in epochs, or predict each row before they learn it."""
    changed_at: int | None = None
    """The row from which the labels follow another rule."""
    baseline_accuracy: float | None = None
    """The score of the best constant prediction. Scores are null if no row can be held out."""
    machine_accuracy: float | None = None
    """The machine's score."""
    twin_accuracy: float | None = None
    """The score of freshly trained machines with the same settings as yours."""
    best_accuracy: float | None = None
    """The best held-out score that any learner reached. A better learner may exist."""
    budget: ErrorBudget | None = None
    """The decomposition of the baseline error."""
    intervals: Intervals | None = None
    """The confidence intervals of those figures."""
    machine_basis: MachineBasis | None = None
    """Whose score `machineAccuracy` is. `picked` is the search's choice, when you gave none."""
    best_learner: str | None = None
    """Whose score `bestAccuracy` is."""
    plain: PlainAccuracy | None = None
    """Given where there are classes and the metric isn't accuracy."""
    balanced: BalancedAccuracy | None = None
    """Given when the classes are imbalanced."""
    warm_accuracy: float | None = None
    """For ordered rows, the test-then-train score in live order: see `accuracy.warm`."""
    rows_scored: int = 0
    """The number of held-out rows."""
    independent_rows: int = 0
    """The effective sample size of the set that they come from."""
    rows_needed: int | None = None
    """If there are too few rows to decide, the approximate number that would suffice."""
    learners: list[LearnerScore] = Field([])
    """The reference learners."""
    search: SearchSummary | None = None
    """What the search tried."""
    fix: Fix | None = None
    """The smallest machine of your kind that is as good as the best that was found."""
    weighted_fix: Fix | None = None
    """A weighted machine, if yours is classic and a weighted one does clearly better still."""
    best_fix: Fix | None = None
    """The best Tsetlin Machine that was found, with any kind, training and inputs."""
    derived_inputs: list[DerivedInput] = Field([])
    """The derived inputs of a machine that the search picked."""
    live: LiveScores | None = None
    """Given in the regime `live`."""
    alternatives: list[Alternative] = Field([])
    """Given where a finding, or an uncertain row order, allows another interpretation."""
    trace: ScoreTrace | None = None
    """The data for paired comparisons of reports."""


class Subject(JsonModel):
    """The machine that the report is about."""

    source: Literal["trained", "exported", "picked"]
    """Trained here with your settings, exported by you, or trained with the search's settings."""
    machine: dict[str, Any]
    """Its settings, as the `machine` of a request."""
    options: dict[str, Any]
    """How it, or its twin, was trained, as the `options` of a request."""
    classes: list[str]
    """The names of its classes."""
    given: list[Literal["evalSamples", "predictions"]] = Field([])
    """The optional evaluation data that the request included."""


class Report(DisplayMixin, JsonModel):
    """What was measured, and what follows from it. A group that was not run is null."""

    schema_version: Literal[2] = 2
    """The version of this schema."""
    diagnosis: Diagnosis | None = None
    """Whether the model or the data limits the score."""
    findings: list[Finding] = Field([])
    """What was found, the most important first. An inspection has those that need no training."""
    health_line: str
    """The state of the automata in one line."""
    shape_line: str
    """The shape of the clauses in one line."""
    subject: Subject
    """The machine."""
    unavailable: dict[str, str] = Field({})
    """For each group that was asked for but is null, `n/a` and the reason."""
    explanations: list[Explanation] = Field([])
    """The clauses that fired on `options.explainRows`, and on the most confident errors."""
    table: TableReport | None = None
    """How each column was read, if the samples came as a table."""
    data: DataChecks | None = None
    """The class distribution and the checks of the labels."""
    clauses: Clauses | None = None
    """The clauses."""
    features: Features | None = None
    """The inputs."""
    accuracy: Accuracy | None = None
    """The scores."""
    curve: Curve | None = None
    """The learning curve."""
    ablation: Ablation | None = None
    """The effect on the score of removing or permuting inputs."""
    automata: Automata | None = None
    """The automata."""
    shape: Shape | None = None
    """The shape of the clauses."""
    sweeps: Sweeps | None = None
    """The sweeps that the options asked for."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        return migrate_report(fields)

    def finding_rows(self) -> list[dict[str, Any]]:
        """Return one record per finding, for a data frame."""
        return [finding.model_dump(exclude={"evidence"}) for finding in self.findings]

    def clause_rows(self) -> list[dict[str, Any]]:
        """Return one record per clause, or per top clause if the report doesn't list them all."""
        clauses = (self.clauses.infos or self.clauses.top_clauses) if self.clauses else []
        return [clause.model_dump(exclude={"literals", "patch"}) for clause in clauses]

    def trial_rows(self) -> list[dict[str, Any]]:
        """Return one record per candidate that the search tried, with a column per setting."""
        search = self.diagnosis.search if self.diagnosis else None
        trials = [trial.model_dump() for trial in search.tried] if search else []
        return [
            {"accuracy": trial["accuracy"], "trainingRows": trial["training"]["rows"]}
            | trial["machine"]
            | trial.get("options", {})
            for trial in trials
        ]

    def _format_summary(self) -> str:
        parts = [f"findings: {len(self.findings)}"]
        if diagnosis := self.diagnosis:
            names = ("machine", "baseline", "best")
            scores = {name: getattr(diagnosis, f"{name}_accuracy") for name in names}
            known = [f"{name} {value:.3f}" for name, value in scores.items() if value is not None]
            return ", ".join([f"cause {diagnosis.cause}", diagnosis.metric, *known, *parts])
        score = [f"{self.accuracy.metric} {self.accuracy.acc:.3f}"] if self.accuracy else []
        return ", ".join(["no diagnosis", *score, *parts])

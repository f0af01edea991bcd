"""What to compute, and the thresholds that turn measurements into verdicts."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from tmdiag.base.errors import InputError
from tmdiag.base.schema import JsonModel
from tmdiag.encoding.encoder import DerivationFamily
from tmdiag.machine.settings import RegressionTarget, Task

Group = Literal[
    "data", "clauses", "features", "accuracy", "curve", "ablation", "automata", "shape", "diagnosis"
]
GROUPS: tuple[Group, ...] = get_args(Group)
Effort = Literal["quick", "normal", "thorough"]
MetricName = Literal["accuracy", "balanced", "hit", "r2", "payoff"]
Regime = Literal["batch", "live"]

DEFAULT_EPOCHS = 15

_Fraction = Annotated[float, Field(ge=0, le=1)]
_Index = Annotated[int, Field(ge=0)]


class Thresholds(JsonModel):
    """The thresholds that turn measurements into verdicts."""

    class_share: _Fraction = 0.30
    """A class with a larger fraction of the rows is `overThreshold`."""
    dead_input: _Fraction = 0.05
    """An input is dead if it contributes less than this fraction of what the top input does."""
    necessary_share: _Fraction = 0.95
    """A literal is necessary if it is true in this fraction of the rows assigned to a class."""
    curve_band: _Fraction = 0.02
    """A learning curve is `flat` unless it changes by this much, and by more than its noise."""
    settled: _Fraction = 0.5
    """An automaton with at least this commitment is settled."""
    settledness_band: _Fraction = 0.02
    """The settledness trend is `flat` unless it changes by this much."""
    wavering: _Fraction = 0.3
    """A mean commitment below this is `wavering`."""
    scattered: _Fraction = 0.05
    """A diversity below this is `scattered`."""
    redundant: _Fraction = 0.7
    """A diversity above this is `redundant`."""
    collapsed_diversity: _Fraction = 0.9
    """A within-class diversity of at least this is `collapsed`."""
    conflicted: _Fraction = 0.2
    """A vote disagreement of at least this is `conflicted`."""
    churn_falling: float = Field(0.5, ge=0)
    """Churn is `falling` if the ratio of its last quarter to its first is at most this."""
    churn_rising: float = Field(1.5, ge=0)
    """Churn is `rising` if the ratio of its last quarter to its first is at least this."""
    collapsed_max: float = Field(2.0, ge=0)
    """A mean clause length below this is `collapsed`."""
    healthy_lo: float = Field(3.0, ge=0)
    """A mean clause length below this is `short`."""
    healthy_hi: float = Field(8.0, ge=0)
    """A mean clause length above this is `too long`."""
    model_loss: _Fraction = 0.10
    """The cause is the model if it loses this fraction of the baseline's error."""
    data_gain: _Fraction = 0.25
    """The cause is the data if the best learner removes less of the baseline's error than this."""


class Options(JsonModel):
    """How to compute a report."""

    metric: Literal["auto", MetricName] = "auto"
    """The scoring metric. `auto` is accuracy, unless another metric shows signal that it hides."""
    within: float | None = Field(None, ge=0)
    """The maximum absolute error of a hit. Selects the metric `hit`."""
    payoff: list[list[RegressionTarget]] | None = None
    """The reward matrix, by true class and then predicted class. Selects the metric `payoff`."""
    task: Literal[Task, "ordered"] | None = None
    """The prediction task. Default: inferred from the labels. `ordered` means ordinal classes."""
    label_range: tuple[RegressionTarget, RegressionTarget] | None = None
    """The range of numeric labels that the machine's classes divide into equal-width bins."""
    regime: Regime | None = None
    """Batch or online training. A `live` machine predicts each row, and trains on it once its label
    resolves. Default: `live` with `predictions`, or for one unshuffled epoch on timed rows."""
    epochs: int | None = Field(None, ge=1, le=10**6)
    """The number of training epochs. Default: 15, or 1 for exported teams with timed rows."""
    shuffle: bool | None = None
    """Whether to shuffle each epoch. Default: true, except for exported teams' single epoch."""
    clause_drop_p: float = Field(0.0, ge=0, lt=1)
    """The fraction of clauses dropped in each epoch."""
    balance_classes: bool = False
    """Train on each class equally often."""
    replay: int = Field(0, ge=0, le=100)
    """The number of earlier rows that a live machine retrains on with each new row."""
    hit_targets: bool = False
    """Train every bin on whether it would have hit, instead of only the label's bin."""
    drop_suspects: bool = False
    """Exclude training rows whose labels a small boosted-tree model finds unlikely."""
    fitted_bits: int | None = Field(None, ge=1, le=4096)
    """Replace the default bits with about this many thresholds, fitted to the training labels."""
    derive: tuple[DerivationFamily, ...] = ()
    """Families of features to derive from the columns. Only those with a gain are kept."""
    label_shift: int = Field(0, ge=-1000, le=1000)
    """Give each row the label that is this many rows later."""
    since_row: _Index = 0
    """Exclude the rows that precede this row in time."""
    search_rest: bool = False
    """Search for the settings that `machine` omits."""
    max_clauses: int | None = Field(None, ge=2)
    """The maximum number of clauses, over all classes, that the search may choose."""
    max_tick_microseconds: float | None = Field(None, gt=0)
    """The time limit to predict one row and, if live, train on it. Default: 300 if live."""
    seed: int = Field(777, ge=0)
    """The random seed. The same request and seed give the same report."""
    groups: tuple[Group, ...] = GROUPS
    """The parts of the report to compute."""
    target_accuracy: _Fraction | None = None
    """The score that you need. If it is missed, the diagnosis names the cause."""
    effort: Effort = "normal"
    """The compute budget of the search, the reference learners and the experiments."""
    s_sweep: tuple[Annotated[float, Field(ge=1)], ...] = Field((), max_length=32)
    """Values of s to retrain with."""
    inertia_sweep: tuple[Annotated[int, Field(ge=1, le=65536)], ...] = Field((), max_length=32)
    """Values of nStates to retrain with."""
    scramble_bits: tuple[_Index, ...] | None = Field(None, max_length=256)
    """Indices of the bits to permute in the ablation. Default: the four that contribute most."""
    explain_rows: tuple[_Index, ...] = Field((), max_length=100)
    """Indices of the rows to explain, in `evalSamples` if given and otherwise in `samples`."""
    trusted_inputs: tuple[str, ...] = ()
    """Names of bits or blocks that are known before the label, and so are not leaks."""
    warm_up: float = Field(0.2, ge=0, lt=1)
    """The initial fraction of ordered rows that is excluded from the warm score."""
    top_clauses: int = Field(10, ge=0, le=10_000)
    """The number of clauses to list as rules."""
    curve_points: int = Field(10, ge=2, le=50)
    """The number of training set sizes on the learning curve."""
    n_hist_bins: int = Field(9, ge=1, le=1000)
    """The number of bins in the state histogram."""
    window: int = Field(100, ge=1, le=10**9)
    """Training steps per point of the churn trace. Increased if needed to stay at 500 points."""
    thresholds: Thresholds = Thresholds()
    """The thresholds that turn measurements into verdicts."""

    @model_validator(mode="after")
    def _check_label_range(self) -> Self:
        if self.label_range and self.label_range[0] >= self.label_range[1]:
            raise InputError("labelRange", "its lower bound must be below its upper bound")
        return self

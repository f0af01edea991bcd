"""The JSON requests and responses of streams."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, SkipValidation

from tmdiag.base.errors import locate_errors
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import MetricName, Options
from tmdiag.data.request import JobMetadata, Prediction, RequestModel, SampleSet, SpecOrPreset
from tmdiag.machine.descriptions import MachineDescription

MachineRole = Literal["real", "twin"]
AlertKind = Literal["behaviour-change", "dead-input", "frozen", "collapsed", "behind-twin"]
Count = Annotated[int, Field(ge=0, le=2**53)]


class CreateStreamRequest(RequestModel, JobMetadata):
    """Opens a stream for one machine."""

    machine: MachineDescription
    """The settings, with `nBits` and `nClasses`. Any teams or states initialise the twin."""
    spec: SpecOrPreset | None = None
    """Names for the bits, or the name of a preset."""
    classes: list[str] | None = None
    """The class names in the machine's order. Required for string labels."""
    options: Options = Options()
    """The metric, `labelRange`, the twin's seed, and all other options of a full diagnosis."""


def update_metadata(metadata: JobMetadata, overrides: dict[str, str]) -> JobMetadata:
    """A validated copy of `metadata` with the fields in `overrides` replaced."""
    with locate_errors():
        return JobMetadata.model_validate(dict(metadata.extract_metadata()) | overrides)


class BatchRequest(RequestModel):
    """The next samples of a stream, a snapshot of the real machine, or both."""

    seq: Count
    """The sequence number, from 0. A repeated batch gets the same response and counts once."""
    samples: SampleSet | None = None
    """In the order in which they were observed, or in which their labels resolved."""
    predictions: SkipValidation[list[Prediction] | None] = None
    """The real machine's class or aim for each sample, or null where it made no prediction."""
    teams: SkipValidation[list[list[int]] | None] = None
    """A classic machine's `exportTeams()`, taken after it has seen these samples."""
    states: SkipValidation[list[list[list[int]]] | None] = None
    """A weighted machine's states, instead of `teams`."""
    weights: SkipValidation[list[list[int]] | None] = None
    """A weighted machine's weights, with `states`."""
    dropped: Count = Field(0, validation_alias=AliasChoices("dropped", "samplesDropped"))
    """The number of samples that the client dropped since its previous batch."""


class DiagnoseStreamRequest(RequestModel):
    """Optional additions to the full diagnosis of a stream."""

    eval_samples: SampleSet | None = None
    """Held-out samples to score on."""
    options: Options = Options()
    """These override the options that the stream was opened with."""


class Alert(JsonModel):
    """A fault or a change that was detected in a stream."""

    number: int
    """The index among the stream's alerts, from 0."""
    kind: AlertKind
    """The type of fault or change."""
    machine: MachineRole | None
    """The machine that it concerns. Null if it concerns the data."""
    at_sample: int
    """The stream's sample count when it was raised."""
    since_sample: int
    """The estimated sample count at which the condition began."""
    message: str
    """What was measured."""
    remedy: str
    """The recommended action."""
    inputs: list[int] = []  # noqa: RUF012
    """For `dead-input`, the indices of the bits that became constant."""


class StreamScore(JsonModel):
    """A prequential score: each prediction was made before training on its label."""

    samples: int
    """The number of predictions."""
    accuracy: float
    """Their score in the stream's metric, such as the hit rate."""
    baseline_accuracy: float
    """The score of the best constant prediction on the same samples."""
    recent_accuracy: float
    """The score of the last 1,000 predictions."""
    recent_baseline_accuracy: float
    """The baseline's score on those samples."""
    plain_accuracy: float | None = None
    """The classification accuracy, if the stream has another metric."""


class Vitals(JsonModel):
    """The automata and clause-shape statistics of one machine."""

    at_sample: int
    """The stream's sample count when they were measured."""
    health_line: str
    """The statistics below, on one line."""
    verdict: str
    """The automata verdict."""
    settledness: float
    """The mean commitment of the automata."""
    diversity: float | None
    """The mean Jaccard index of clauses of one polarity."""
    churn: float | None
    """The fraction of automata that flip per sample. For the real machine, an estimate."""
    churn_trend: str
    """The churn in the last quarter of the stream, compared with the first."""
    disagreement: float | None
    """The fraction of firing clauses that oppose their class's vote, on the last 500 samples."""
    mean_length: float | None
    """The mean length of the non-empty clauses."""
    shape: str
    """The shape verdict."""


class MachineStatus(JsonModel):
    """The score and vitals of one machine."""

    score: StreamScore | None
    """Null until the first prediction. The real machine's is computed from `predictions`."""
    vitals: Vitals | None
    """The real machine's are those of its last snapshot, and null until there is one."""


class StreamStatus(JsonModel):
    """The current counts, scores and alerts of a stream."""

    next_seq: int
    """The `seq` that the next batch must have."""
    samples_seen: int
    """The number of samples in all batches so far."""
    samples_pending: int
    """How many of those the twin has not trained on, because their labels are unresolved."""
    samples_dropped: int
    """The number of samples that the client reported as dropped."""
    snapshots: int
    """The number of snapshots of the real machine."""
    health_line: str
    """The real machine's if there is a snapshot, else the twin's."""
    health_line_of: MachineRole
    """The machine that `healthLine` describes."""
    metric: MetricName = "accuracy"
    """The metric of all scores."""
    accuracy: float | None
    """The running score: the real machine's if predictions were sent, else the twin's."""
    baseline_accuracy: float | None
    """The score of the best constant prediction on the same samples."""
    accuracy_of: MachineRole
    """The machine that `accuracy` describes."""
    twin: MachineStatus
    """The machine that the service trains on the stream."""
    real: MachineStatus
    """The user's machine."""
    alert_count: int
    """The number of alerts raised so far."""
    alerts: list[Alert]
    """In the response to a batch, those that it raised. Elsewhere the last 100, oldest first."""


class BatchReceipt(StreamStatus):
    """The response to a batch."""

    seq: int
    """The batch's sequence number."""


class StreamInfo(StreamStatus, JobMetadata):
    """A stored stream, with its status."""

    id: str
    """The identifier in `/v1/streams/{id}`."""
    status: Literal["open", "closed"]
    """A closed stream rejects new batches. All other routes still work."""
    created_at: datetime
    """When it was opened."""
    updated_at: datetime
    """When it last changed."""


class StreamList(JsonModel):
    """One page of streams, newest first."""

    streams: list[StreamInfo]
    """Each has only its last alert."""
    next: int | None = None
    """The `before` cursor of the next page. Null on the last page."""


class StreamTimelinePoint(JsonModel):
    """The status of both machines at one sample count."""

    samples_seen: int
    """The stream's sample count at this point."""
    twin: MachineStatus
    """The machine that the service trains on the stream."""
    real: MachineStatus
    """The user's machine."""


class StreamTimeline(JsonModel):
    """A stream's scores and vitals over its whole length."""

    points: list[StreamTimelinePoint]
    """One per 100 samples (2,000 for a large machine), thinned to 200. The last is current."""
    alerts: list[Alert]
    """The last 100, oldest first."""

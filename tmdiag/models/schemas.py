"""The JSON schemas of a tuned model: its file, and its summary in a job."""

from typing import Any, Literal

from pydantic import Field, field_validator

from tmdiag.base.schema import JsonModel
from tmdiag.data.options import MetricName, Regime
from tmdiag.encoding.encoder import Encoder
from tmdiag.evaluation.statistics import Interval
from tmdiag.machine.descriptions import MachineDescription


class LearningOptions(JsonModel):
    """The options of online learning. Each has the meaning of the request's option."""

    replay: int = Field(0, ge=0, le=100)
    """The number of earlier rows that are learned again with each new row."""
    hit_targets: bool = False
    """Whether each aim's target is whether it would have hit."""
    balance_classes: bool = False
    """Whether each class is sampled equally often."""
    within: float | None = None
    """The largest error that counts as a hit, unless a column gives it."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The random seed."""


class AuxiliaryColumns(JsonModel):
    """The names of the training table's non-input columns, by role."""

    label: str | None = None
    """The column that the model predicts."""
    order: str | None = None
    """When each row was observed."""
    rounds: str | None = None
    """Each row's round."""
    resolved_at: str | None = None
    """When each label became known."""
    within: str | None = None
    """The largest error that counts as a hit."""
    subjects: str | None = None
    """Each row's subject."""


class ModelFile(JsonModel):
    """A saved tuned model: an encoder and its trained machine."""

    format: Literal["tmdiag model"] = "tmdiag model"
    """The file type."""
    format_version: Literal[1] = 1
    """The version of this schema."""
    summary: str
    """The selected machine and its expected score, in words."""
    metric: MetricName
    """The metric of `accuracy`."""
    regime: Regime
    """Whether the model was scored after training, or prequentially while it learned."""
    accuracy: float
    """The expected score on new rows."""
    interval: Interval
    """The 95% interval of `accuracy`."""
    classes: tuple[str, ...]
    """The names of the machine's classes."""
    values: tuple[float, ...] | None
    """The numeric value of each class, if any. For a gun, these are its aims."""
    label_range: tuple[float, float] | None
    """For continuous labels, the range that the bins or the votes cover."""
    has_text_labels: bool
    """Whether predictions are class names rather than `values`."""
    ordered_classes: dict[str, float] = Field({})
    """Each class's value, if ordered classes are learned as a regression."""
    columns: AuxiliaryColumns
    """The label and time columns of a log."""
    left_out: tuple[str, ...] = ()
    """Sources that were excluded for leaking the label. New rows may omit them."""
    options: LearningOptions
    """The options of online learning."""
    encoding: Encoder
    """The encoder from raw rows to bits."""
    machine: MachineDescription
    """The machine, in the format of a saved machine."""

    @field_validator("format_version", mode="before")
    @classmethod
    def _reject_newer_version(cls, version: Any) -> Any:
        if isinstance(version, int) and version > 1:
            raise ValueError(f"format {version} is from a newer release; upgrade tmdiag")
        return version


class ModelCard(JsonModel):
    """A summary of a tuned model."""

    summary: str
    """The selected machine and its expected score, in words."""
    metric: MetricName
    """The metric of `accuracy`."""
    accuracy: float
    """The expected score on new rows."""
    interval: Interval
    """The 95% interval of `accuracy`."""
    clauses: int
    """The number of clauses over all classes."""
    n_bits: int
    """The number of bits that a row is encoded to."""
    rules: list[str]
    """The clauses with the largest weights, in terms of the column names."""

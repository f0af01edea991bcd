"""The request body. Bulk data skips Pydantic's validation: `dataset` validates it as arrays."""

from datetime import date
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, SkipValidation, Tag, model_validator

from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import Options
from tmdiag.data.schema import ParsedTable
from tmdiag.encoding.features import FeatureSpec, PresetName
from tmdiag.io.text import parse_json
from tmdiag.machine.descriptions import MachineDescription
from tmdiag.machine.settings import PositiveCount

MAX_NAME_LENGTH = 200
# The names that tmdiag's clients, curl, HTTP libraries and browsers send when there is no file.
_PLACEHOLDER_NAMES = ("", "-", "stdin", "request", "file", "upload", "blob")

BitRow = list[int] | str
Label = int | float | str | list[int]
Prediction = int | float | str | None


def _parse_identifier(value: Any) -> Any:
    """Convert an integer, such as a build number, to text, and an empty string to None."""
    if isinstance(value, str) and value and not (value.isprintable() and value.strip(". ")):
        raise InputError("", "must be printable text, and not only dots and spaces")
    return str(value) if type(value) is int else None if value == "" else value


_Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
_Identifier = Annotated[_Name | None, BeforeValidator(_parse_identifier)]


class JobMetadata(JsonModel):
    """The name, project, case and revision of a job or stream. They don't affect its report."""

    name: str | None = Field(None, max_length=MAX_NAME_LENGTH)
    """The display name. Default: the file's name."""
    project: _Identifier = None
    """The project that it belongs to, such as a bot or a gun."""
    case: _Identifier = None
    """The test case that every revision runs, such as an opponent. Default: the name."""
    revision: _Identifier = None
    """The project's version, such as a commit. Default: today's date."""

    @model_validator(mode="after")
    def _check_project(self) -> Self:
        if self.project and "/" in self.project:
            raise InputError("project", "can't have a slash, as it is a URL path segment")
        if self.project is None and (self.case or self.revision):
            raise InputError("project", "is needed with `case` and `revision`")
        return self

    @property
    def has_unnamed_case(self) -> bool:
        """Whether `project` is set, but neither `case` nor `name` identifies the case."""
        return bool(self.project) and not self.case and (self.name or "") in _PLACEHOLDER_NAMES

    def extract_metadata(self) -> JobMetadata:
        """Return a copy without the fields of any subclass."""
        return JobMetadata(**{name: getattr(self, name) for name in JobMetadata.model_fields})

    def with_defaults(self, day: date) -> JobMetadata:
        """Return the metadata, with the default `case` and `revision` if it has a project."""
        if self.project is None:
            return self.extract_metadata()
        case = self.case or derive_case_name(self.name or "")
        revision = self.revision or day.isoformat()
        return JobMetadata(name=self.name, project=self.project, case=case, revision=revision)


def derive_case_name(name: str) -> str:
    """Strip file extensions from `name`, so that `walls.csv` and `walls.csv.gz` are one case."""
    suffix = PurePosixPath(name := name.removesuffix(".gz")).suffix
    stem = name.removesuffix(suffix) if suffix[1:].isalpha() and suffix.islower() else name
    return "".join(filter(str.isprintable, stem)).strip(". ") or "default"


class SampleTable(JsonModel):
    """Samples as columns. Give the inputs as one of `bits`, `lits` and `packedBits`."""

    bits: SkipValidation[list[BitRow] | None] = None
    """One row per sample: an array of 0 and 1, or a string such as "0110"."""
    lits: SkipValidation[list[BitRow] | None] = None
    """Rows of literals: the bits, then their negations."""
    packed_bits: SkipValidation[str | None] = Field(
        None, json_schema_extra={"contentEncoding": "base64"}
    )
    """Base64 of all rows, each padded to whole bytes, most significant bit first."""
    n_bits: PositiveCount | None = None
    """The number of bits per row. Required with `packedBits`."""
    labels: SkipValidation[list[Label]]
    """Zero-based class indices, class names or numeric targets. Rows of 0 and 1 for multi-label."""
    classes: list[str] | None = None
    """The class names in the machine's order. Required for string labels with exported states."""
    order: SkipValidation[list[float] | None] = None
    """Each sample's observation time within its round, such as a tick."""
    rounds: SkipValidation[list[int | str] | None] = None
    """Each sample's round, battle or recording."""
    resolved_at: SkipValidation[list[float] | None] = None
    """The time at which each label became known, on the clock of `order`."""
    predictions: SkipValidation[list[Prediction] | None] = None
    """Your machine's prediction for each sample, made before training on it, or null."""
    within: SkipValidation[float | list[float] | None] = None
    """The maximum absolute error of a hit: one number, or one per sample."""
    subjects: SkipValidation[list[int | str] | None] = None
    """Each sample's subject, such as a patient. A subject's rows stay in one fold."""
    independent: bool = False
    """Declare rows without time columns independent, and skip the test for serial dependence."""


class Sample(JsonModel):
    """One sample, like the Nim kit's `DiagSample`."""

    lits: SkipValidation[BitRow | None] = None
    """The bits, then their negations."""
    bits: SkipValidation[BitRow | None] = None
    """The bits alone, instead of `lits`."""
    label: SkipValidation[Label]
    """The true class."""
    order: float | None = None
    """The observation time."""
    round: int | str | None = None
    """The round that it belongs to."""
    resolved_at: float | None = None
    """The time at which its label became known."""
    prediction: SkipValidation[Prediction] = None
    """Your machine's prediction, made before training on this sample."""
    within: float | None = None
    """The maximum absolute error of a hit."""
    subject: int | str | None = None
    """The subject that it belongs to, such as a patient."""


SampleSet = Annotated[
    Annotated[SampleTable, Tag("<table>")] | Annotated[list[Sample], Tag("<list>")],
    Discriminator(lambda samples: "<list>" if isinstance(samples, list) else "<table>"),
]
_EMPTY_AS_NONE = BeforeValidator(lambda data: None if isinstance(data, dict) and not data else data)
SpecOrPreset = Annotated[
    Annotated[FeatureSpec, Tag("<blocks>")] | Annotated[PresetName, Tag("<preset>")],
    Discriminator(lambda spec: "<preset>" if isinstance(spec, str) else "<blocks>"),
]


class RequestModel(JsonModel):
    """A model of user input, whose constructors raise `InputError` for invalid fields."""

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        return cls.from_fields(parse_json(body))

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        with locate_errors():
            return cls.model_validate(fields)


class Request(RequestModel, JobMetadata):
    """What to diagnose or inspect."""

    samples: Annotated[SampleSet | None, _EMPTY_AS_NONE] = None
    """The training samples. Optional for an inspection."""
    eval_samples: Annotated[SampleSet | None, _EMPTY_AS_NONE] = None
    """Held-out samples to score on."""
    spec: SpecOrPreset | None = None
    """Names for the bits, or the name of a preset."""
    machine: MachineDescription | None = None
    """Settings to train with, or an exported machine. Default: a search chooses the settings."""
    options: Options = Options()
    """How to compute the report."""

    _table: ParsedTable | None = None

    @property
    def table(self) -> ParsedTable | None:
        """The table that the samples were read from, if any."""
        return self._table

    def with_table(self, table: ParsedTable, **updates: Any) -> Self:
        request = self.model_copy(update=updates)
        request._table = table
        return request


def as_sample_table(samples: SampleSet) -> SampleTable:
    """Transpose a list of samples. Only `prediction` may be set in some and not in others."""
    if isinstance(samples, SampleTable):
        return samples
    columns: dict[str, Any] = {"labels": [sample.label for sample in samples]}
    for name in ("lits", "bits", "order", "round", "resolved_at", "within", "subject"):
        values = [getattr(sample, name) for sample in samples]
        missing_rows = [row for row, value in enumerate(values) if value is None]
        if not missing_rows:
            columns[f"{name}s" if name in ("round", "subject") else name] = values
        elif len(missing_rows) < len(values):
            alias = Sample.model_fields[name].alias or name
            raise InputError(alias, "is missing here, but other samples have it", missing_rows[0])
    if any(sample.prediction is not None for sample in samples):
        columns["predictions"] = [sample.prediction for sample in samples]
    return SampleTable(**columns) if samples else SampleTable(bits=[], labels=[])

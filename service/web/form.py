"""The settings form, generated from the request's parameters."""

import re
from typing import NamedTuple

from service.requests import parameters
from service.requests.parameters import PARAMETERS, TABLE_KEY, Parameter, ParameterPairs
from tmdiag.data.request import JobMetadata

SEARCHED_KEYS = ("nClauses", "T", "s")
"""If one of these fields is blank, the form requests a search for its value."""
_COMMON_MACHINE_KEYS = ("kind", *SEARCHED_KEYS, "nStates")
# These come first in their sections. The other fields keep their models' order.
_LEADING_KEYS = (*_COMMON_MACHINE_KEYS, "effort", "targetAccuracy", "metric", "epochs")
_MENTION = re.compile(
    r"(`?)(?:(options|machine)\.)?(\w[\w']*)(?:=([^\s`)]+)| to (\d+(?:\.\d+)?)\b(?!%))?"
)
_UNAMBIGUOUS_KEY = re.compile(r"^(effort|epochs|s|T)$|[a-z][A-Z]")


class FormField(NamedTuple):
    key: str
    parameter: Parameter

    @property
    def takes_columns(self) -> bool:
        """Whether the file's column names are offered as suggestions."""
        is_column = self.parameter.path[0] == TABLE_KEY and "olumn" in self.parameter.description
        return (is_column or self.key == "trustedInputs") and not self.parameter.choices

    @property
    def choices(self) -> tuple[str, ...]:
        """The options of a `<select>`. Empty if one is whitespace, which would be invisible."""
        return self.parameter.choices if all(map(str.strip, self.parameter.choices)) else ()


def _choose_section(parameter: Parameter) -> str:
    match parameter.path:
        case ("options", "thresholds", _):
            return "Thresholds"
        case ("options", "searchRest"):
            return "Machine"
        case ("options", *_) | ("spec",):
            return "Scoring and training"
        case (parent, _) if parent == TABLE_KEY:
            return "Columns and reading"
        case (name,) if name in JobMetadata.model_fields:
            return "Name and project"
        case ("machine", name) if name not in _COMMON_MACHINE_KEYS:
            return "Machine, in detail"
    return "Machine"


def _build_sections() -> dict[str, list[FormField]]:
    """Group the fields of all parameters by section title, in display order."""
    titles = "Columns and reading", "Machine", "Machine, in detail", "Scoring and training"
    sections: dict[str, list[FormField]] = {title: [] for title in (*titles, "Name and project")}
    for parameter in sorted(PARAMETERS, key=lambda p: (*_LEADING_KEYS, p.name).index(p.name)):
        field = FormField(parameters.find_shortest_key(parameter), parameter)
        sections.setdefault(_choose_section(parameter), []).append(field)
    return sections


SECTIONS = _build_sections()
_KEYS = {"eval", *(field.key for fields in SECTIONS.values() for field in fields)}


def to_field_values(pairs: ParameterPairs) -> dict[str, str]:
    """Convert a job's parameters to field values, without the metadata, which no rerun inherits."""
    texts: dict[str, dict[str, None]] = {}
    for name, text in pairs:
        key = text and parameters.find_shortest_key(parameters.find_parameter(name))
        if key and key not in JobMetadata.model_fields:
            texts.setdefault(key, {})[text] = None
    return {key: ",".join(parts) for key, parts in texts.items()}


def find_mentioned_fields(text: str) -> dict[str, str]:
    """Map the key of each field that `text` names to the value that it suggests, or to "".

    A key counts if it is in backticks, is qualified, has a value, or is no ordinary word.
    """
    values: dict[str, str] = {}
    for backtick, parent, word, assigned_value, number in _MENTION.findall(text):
        value = assigned_value.rstrip(".,;") or number
        key = "eval" if word == "evalSamples" else word
        if key in _KEYS and (backtick or parent or value or _UNAMBIGUOUS_KEY.search(word)):
            values[key] = values.get(key) or value
    return values

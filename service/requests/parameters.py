"""Settings as flat key-value strings: a URL's query, form fields or command-line flags."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal, Union, get_args, get_origin

from pydantic_core import PydanticUndefined, to_json

from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import Limits
from tmdiag.base.schema import JsonModel
from tmdiag.data.options import Options, Thresholds
from tmdiag.data.request import JobMetadata
from tmdiag.data.sources import merge_fields
from tmdiag.io.options import TableOptions
from tmdiag.io.text import parse_json
from tmdiag.machine.descriptions import DESCRIPTION_CLASSES

ParameterPairs = Iterable[tuple[str, str]]
RequestFields = dict[str, Any]

TABLE_KEY = "table"
"""The key of `TableOptions`, beside the fields of a request."""
FRESH_KEY = "fresh"
"""The key of the one parameter that is not a field of a request."""
ARRAY_FIELDS = {name for kind in DESCRIPTION_CLASSES.values() for name in kind.array_fields}
"""The fields that hold a trained machine's state."""
_PERCENTAGE = re.compile(r"(\d{1,3}(?:\.\d{1,9})?) ?%")


@dataclass(frozen=True)
class Parameter:
    path: tuple[str, ...]
    description: str
    is_list: bool = False
    choices: tuple[str, ...] = ()
    """The allowed values, if they can be enumerated."""
    default: str = ""
    """The default as text, if all kinds of machine have the same one."""

    @property
    def name(self) -> str:
        return self.path[-1]


def _list_parameters(model: type[JsonModel], *parents: str) -> list[Parameter]:
    """Return a parameter for each settable field of `model`, whose path is `parents`."""
    return [
        Parameter(
            (*parents, info.alias or name),
            info.description or "",
            get_origin(info.annotation) in (tuple, dict),
            _list_choices(info.annotation),
            "" if info.default is PydanticUndefined else format_value(info.default),
        )
        for name, info in model.model_fields.items()
        if name not in (*ARRAY_FIELDS, "thresholds", "format_version")
    ]


def _iter_alternatives(annotation: Any) -> Iterator[Any]:
    """Yield the literal values and the other member types of a union, except None."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif get_origin(annotation) is Union:
        for member in get_args(annotation):
            yield from _iter_alternatives(member)
    elif annotation is bool:
        yield from (True, False)
    elif annotation is not type(None):
        yield annotation


def _list_choices(annotation: Any) -> tuple[str, ...]:
    """Return the values of `annotation` as text, or nothing if they cannot be enumerated."""
    values = list(_iter_alternatives(annotation))
    return tuple(map(format_value, values)) if all(isinstance(v, str | int) for v in values) else ()


def _list_machine_parameters() -> list[Parameter]:
    """Merge the settings of all machine kinds by name, keeping the first kind's description."""
    groups: dict[str, list[Parameter]] = {}
    for model in DESCRIPTION_CLASSES.values():
        for parameter in _list_parameters(model, "machine"):
            groups.setdefault(normalize_key(parameter.name), []).append(parameter)
    return [
        replace(
            group[0],
            choices=tuple(dict.fromkeys(choice for member in group for choice in member.choices)),
            default=group[0].default if len({member.default for member in group}) == 1 else "",
        )
        for group in groups.values()
    ]


def format_value(value: Any) -> str:
    """Format a setting's value as the parameter text that parses back to it."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | tuple) and all(isinstance(v, str | int | float) for v in value):
        return ",".join(map(format_value, value))
    return to_json(value).decode()


def normalize_key(key: str) -> str:
    return key.replace("_", "").replace("-", "").lower()


# If two share a name, the later one has it. The other needs its path, as in `machine.classes`.
PARAMETERS = [
    *_list_parameters(Thresholds, "options", "thresholds"),
    *_list_machine_parameters(),
    *_list_parameters(Options, "options"),
    *_list_parameters(TableOptions, TABLE_KEY),
    *_list_parameters(JobMetadata),
    Parameter(
        ("machine",),
        "A kind of machine, a machine as JSON, or a fix's JSON. Else a search picks one.",
    ),
    Parameter(("options",), "Options as JSON."),
    Parameter(("spec",), "The name of a preset, or a spec as JSON."),
    Parameter(
        (FRESH_KEY,),
        "Train a machine from these settings alone, without the machine and the predictions "
        "that the files hold.",
        choices=("true", "false"),
        default="false",
    ),
]
_PARAMETER_BY_KEY = {
    normalize_key(".".join(parameter.path[start:])): parameter
    for parameter in PARAMETERS
    for start in range(len(parameter.path))
}
_SYNONYMS = {"clauses": "nclauses", "states": "nstates", "n": "nstates", "svalue": "s"}


def parse_parameters(pairs: ParameterPairs, limits: Limits) -> RequestFields:
    """Return nested request fields, with table options under `TABLE_KEY`. Empty text is unset."""
    texts: dict[Parameter, list[str]] = {}
    fields: RequestFields = {}
    for key, text in pairs:
        parameter = find_parameter(key)
        if text:
            texts.setdefault(parameter, []).append(text)
        elif parameter.path[0] in JobMetadata.model_fields:
            fields[parameter.name] = ""  # clears this metadata field of a JSON request
    for parameter in sorted(texts, key=lambda parameter: len(parameter.path)):
        with locate_errors(parameter.name):
            value = _parse_value(parameter, texts[parameter], limits)
        for key in reversed(parameter.path):
            value = {key: value}
        fields = merge_fields(fields, parse_fix(value.get("machine")) or value)
    return fields


def parse_fix(value: Any) -> RequestFields | None:
    """Return the request fields of `value` if it is a fix's JSON, or else None."""
    if not isinstance(value, dict) or not isinstance(value.get("machine"), dict):
        return None
    return {"machine": value["machine"], "options": value.get("options") or {}, FRESH_KEY: True}


def find_parameter(key: str) -> Parameter:
    """Look up `key`, ignoring case and separators. The error suggests the closest name."""
    normalized_key = normalize_key(key)
    if parameter := _PARAMETER_BY_KEY.get(_SYNONYMS.get(normalized_key, normalized_key)):
        return parameter
    if normalized_key in ("failon", "format"):
        raise InputError(key, "is a response option, so it must be in the URL's query")
    names = {key: parameter.name for key, parameter in _PARAMETER_BY_KEY.items()}
    names["failon"] = "failOn"
    matches = difflib.get_close_matches(normalized_key[:40], names, 1)
    hint = f"; did you mean {names[matches[0]]}?" if matches else ""
    raise InputError(key, f"unknown parameter{hint}")


def find_shortest_key(parameter: Parameter) -> str:
    """Return the shortest suffix of the parameter's path that `find_parameter` resolves to it."""
    keys = (".".join(parameter.path[-length:]) for length in range(1, len(parameter.path) + 1))
    return next(key for key in keys if _PARAMETER_BY_KEY[normalize_key(key)] is parameter)


def _parse_value(parameter: Parameter, texts: list[str], limits: Limits) -> Any:
    """Convert the texts given for `parameter` to a list, a number, JSON or a string."""
    if len(set(texts)) > 1 and not parameter.is_list:
        raise InputError("", "is given more than once, with different values")
    if parameter.path[0] in (TABLE_KEY, *JobMetadata.model_fields):  # strings, even if numeric
        return texts if parameter.is_list else texts[0]
    if parameter.is_list:
        return [item.strip() for text in texts for item in text.split(",")]
    text = texts[0]
    if parameter.path == ("machine",) and not text.lstrip().startswith("{"):
        if text not in ("default", *DESCRIPTION_CLASSES):
            kinds = ", ".join(DESCRIPTION_CLASSES)
            raise InputError("", f"must be default, {kinds}, or a machine as JSON")
        return {"kind": text.replace("default", "classic")}
    if percentage := _PERCENTAGE.fullmatch(text.strip()):
        return float(Decimal(percentage[1]) / 100)
    if text.lstrip().startswith(("{", "[")):
        return parse_json(text.encode(), limits)
    with suppress(InputError):  # a number, true or false, or several as in dim=28,28
        values = parse_json(f"[{text}]".encode(), limits)
        return values[0] if len(values) == 1 else values
    return text

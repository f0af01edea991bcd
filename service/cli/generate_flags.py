"""Run `python -m service.cli.generate_flags` after changing a request model's fields.

It writes flags.json, which spares `--help` the second that importing the models takes.
"""

import json
from typing import Any

from service.cli.flags import FLAGS_PATH, MACHINE_FLAG_ALIASES
from service.requests.parameters import find_parameter
from tmdiag.data.options import Options
from tmdiag.data.request import JobMetadata
from tmdiag.io.options import TableOptions
from tmdiag.machine.settings import ClassicSettings

# If two models have a field of one name, the flag sets the later model's, as a parameter does.
_SECTIONS: dict[str, Any] = {
    "Machine": ClassicSettings,
    "Training and scoring": Options,
    "Table": TableOptions,
    "Project": JobMetadata,
}
_METAVARS = {"integer": "N", "number": "X", "array": "A,B", "object": "KEY:VALUE"}


def generate_flags() -> dict[str, dict[str, str | None]]:
    """Return each flag's section, metavar and help by field name. A switch has no metavar."""
    flags = {}
    for section, model in _SECTIONS.items():
        for name, schema in model.model_json_schema(by_alias=False)["properties"].items():
            if name == "thresholds" or (section == "Machine" and name not in MACHINE_FLAG_ALIASES):
                continue  # `--set` reaches these
            parameter = find_parameter(name)
            value = schema.get("anyOf", [schema])[0]
            is_matrix = value.get("items", {}).get("type") == "array"
            metavar: str | None = "JSON" if is_matrix else _METAVARS.get(value.get("type"), "TEXT")
            if parameter.choices and all(map(str.isalnum, parameter.choices)):
                metavar = "|".join(parameter.choices)
            help_text = " ".join(parameter.description.split())
            if schema.get("default") is False:
                metavar = None
            elif parameter.default:
                help_text += f"  [default: {parameter.default.replace(',', ', ')}]"
            flags[name] = {"section": section, "metavar": metavar, "help": help_text}
    return flags


if __name__ == "__main__":
    FLAGS_PATH.write_text(json.dumps(generate_flags(), indent=2) + "\n")

"""Flags for the request's fields, from the flags.json that `generate_flags` writes.

Their values stay text: the service's parser of query parameters validates them.
"""

import json
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, override

import typer
from typer.core import TyperCommand

FLAGS_PATH = Path(__file__).with_name("flags.json")
FLAGS: dict[str, dict[str, Any]] = json.loads(FLAGS_PATH.read_bytes())
MACHINE_FLAG_ALIASES = {"n_clauses": "--clauses", "T": "-T", "s": "-s", "n_states": "--states"}


class SectionedCommand(TyperCommand):
    """A command whose help lists each generated flag under its section's heading."""

    @override
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            heading = getattr(option, "rich_help_panel", None) or f"{option.param_type_name}s"
            if record := option.get_help_record(ctx):
                sections.setdefault(heading.capitalize(), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def add_flags[Command: Callable[..., None]](*selection: str) -> Callable[[Command], Command]:
    """Replace a command's `**flags` with the flags whose section or name is in `selection`."""

    def decorate(command: Command) -> Command:
        *parameters, _ = signature(command).parameters.values()
        names = (name for name in FLAGS if name in selection or FLAGS[name]["section"] in selection)
        command.__signature__ = Signature([*parameters, *map(_build_parameter, names)])  # type: ignore[attr-defined]
        return command

    return decorate


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def to_query_parameters(
    flags: dict[str, Any], assignments: list[str] | None = None
) -> list[tuple[str, str]]:
    """Convert the flags' values and the `NAME=VALUE` assignments of `--set` to query pairs."""
    texts = {name: ["true"] if value is True else value or [] for name, value in flags.items()}
    pairs = [(name, text) for name in texts for text in texts[name]]
    for assignment in assignments or []:
        name, _, text = assignment.partition("=")
        if not text:
            raise typer.BadParameter(f"{assignment!r} is not NAME=VALUE", param_hint="--set")
        pairs.append((name, text))
    return pairs


def _build_parameter(name: str) -> Parameter:
    section, metavar, help_text = FLAGS[name].values()
    names = filter(None, (format_flag(name), MACHINE_FLAG_ALIASES.get(name)))
    option = typer.Option(*names, metavar=metavar, help=help_text, rich_help_panel=section)
    # As a list, a repeated flag accumulates or is rejected. Otherwise the last would silently win.
    value_type, default = (list[str] | None, None) if metavar else (bool, False)
    annotation = Annotated[value_type, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

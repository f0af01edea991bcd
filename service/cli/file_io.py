"""Reading a command's input files, and printing or writing its results."""

import csv
import io
import os
import re
import sys
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import cast

import typer
from pydantic.alias_generators import to_snake

from service.cli.exit_codes import GATE_FAILED
from service.requests.parameters import TABLE_KEY, ParameterPairs, parse_parameters
from service.requests.submission import FileRole, Submission
from tmdiag.base.arrays import Labels
from tmdiag.base.errors import InputError, locate_errors
from tmdiag.base.limits import UNLIMITED
from tmdiag.data.request import derive_case_name
from tmdiag.data.schema import TableReport
from tmdiag.gate import Gate
from tmdiag.io.table import format_quoted_list
from tmdiag.models.tuned_model import TunedModel, load_model
from tmdiag.render.formats import find_format, infer_format
from tmdiag.render.text import format_comparison, format_section, format_summary
from tmdiag.render.view import format_gate_line
from tmdiag.reports.revisions import AnyReport
from tmdiag.reports.schemas import Report
from tmdiag.saved import read_report

STDIN = "-"
# A spreadsheet evaluates a cell with such a prefix, unless it is a number or a lone sign.
_FORMULA = re.compile(r"\s*(?![-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\Z|[-+]\Z)[-+=@]", re.I | re.A)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_PRINTED_RULES = 10
_WRAPPER = textwrap.TextWrapper(98, subsequent_indent="  ", break_on_hyphens=False)


def load_submission(names: Mapping[str, str], parameters: ParameterPairs) -> Submission:
    """Read the files in `names`, by role. `machine` and `spec` may be inline values instead."""
    if list(names.values()).count(STDIN) > 1:
        raise InputError("", "only one file can come from stdin")
    values = {role: name for role, name in names.items() if not _is_file(role, name)}
    files = {cast(FileRole, role): _read_file(names[role]) for role in names if role not in values}
    file_names = {role: _format_file_name(names[role]) for role in files}
    return Submission(files, [*parameters, *values.items()], file_names=file_names)


def find_case_files(directory: str) -> dict[str, str]:
    """Map each case's name to its path. Hidden files, Markdown and subdirectories are skipped."""
    cases: dict[str, str] = {}
    for path in sorted(Path(directory).iterdir()):
        if path.is_file() and not path.name.startswith(".") and path.suffix.lower() != ".md":
            if other_path := cases.get(case := derive_case_name(_format_file_name(path.name))):
                raise InputError(str(path), f"has the same case name, {case!r}, as {other_path}")
            cases[case] = str(path)
    if not cases:
        raise InputError(directory, "contains no file to diagnose")
    return cases


def load_report(name: str) -> Report:
    with locate_errors(name):
        return read_report(_read_file(name))


def predict_file(names: Mapping[str, str], parameters: ParameterPairs, is_online: bool) -> Labels:
    """Apply the saved model `names["model"]` to `names["file"]`. Online, it learns each row too."""
    with locate_errors(names["model"]):
        model = load_model(_read_file(names["model"]))
    options = parse_parameters(parameters, UNLIMITED).get(TABLE_KEY, {})
    keywords = {to_snake(name): value for name, value in options.items()}
    if "label" in keywords:
        keywords["label"] = keywords["label"][-1]
    return (model.play if is_online else model.predict)(_read_file(names["file"]), **keywords)


def _read_file(name: str) -> bytes:
    return sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes()


def _format_file_name(name: str) -> str:
    """Return the base name, with `?` for any bytes that are not valid UTF-8."""
    return "stdin" if name == STDIN else Path(name).name.encode(errors="replace").decode()


def _is_file(role: str, name: str) -> bool:
    """Whether an argument names a file, and not a machine kind, a preset or inline JSON."""
    if role not in ("machine", "spec") or name == STDIN:
        return True
    is_path = os.path.isfile(name) or "." in name or os.sep in name
    return is_path and not name.lstrip().startswith("{")


class ResultWriter:
    """The outputs of `--format` and `--output`. Create it before the work, as it validates them."""

    def __init__(
        self, format_name: str | None, paths: list[Path] | None, gate: Gate, inputs: Collection[str]
    ) -> None:
        explicit_format = None if format_name is None else find_format(format_name)
        self.gate, self._file_formats = gate, {}
        self._stdout_format = None if paths else explicit_format  # None prints a summary
        for path in paths or []:
            if (file_format := explicit_format or infer_format(path)) is None:
                raise InputError(str(path), "its suffix names no format; add --format")
            check_writable(path, inputs)
            self._file_formats[path] = file_format

    def write(self, result: AnyReport) -> None:
        """Write and print `result`, and then exit with 1 if it fails the gate."""
        gate, stdout_format = self.gate, self._stdout_format
        failures = gate.failures(result)
        for path, file_format in self._file_formats.items():
            path.write_bytes(file_format.render(result, gate).encode())
        print_text(stdout_format.render(result, gate) if stdout_format else _summarize(result))
        if gate and not (stdout_format and stdout_format.name == "text"):
            typer.echo(format_gate_line(gate, failures), err=True)
        if failures:
            raise typer.Exit(GATE_FAILED)


def check_writable(path: Path, inputs: Collection[str]) -> None:
    """Raise InputError if `path` can't be created as a file, or is one of the `inputs`."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(str(path), "is not a file in an existing directory")
    if path.exists() and any(map(path.samefile, filter(os.path.isfile, inputs))):
        raise InputError(str(path), "is an input, which the output would overwrite")


def print_text(text: str) -> None:
    """Print as UTF-8. On a terminal, control characters from the user's data are replaced."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
    try:
        typer.echo(text.encode(), nl=False)
    except BrokenPipeError:  # as from `| head`, which must not change the exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def format_labels_as_csv(labels: Labels, escape_formulas: bool) -> str:
    """Format labels of shape (n_rows,), or (n_rows, n_classes) of 0 and 1, one row on a line."""
    values, needs_quotes = labels.tolist(), False
    if labels.dtype.kind == "U" and escape_formulas:
        escaped = {label: f"'{label}" if _FORMULA.match(label) else label for label in set(values)}
        values = [escaped[label] for label in values]
        # In some locales a spreadsheet splits cells at these, and a formula could follow one.
        parts = (part for label in escaped for part in re.split("[;\t]", label)[1:])
        needs_quotes = any(map(_FORMULA.match, parts))
    buffer, rows = io.StringIO(), values if labels.ndim > 1 else zip(values)
    csv.writer(
        buffer, lineterminator="\n", quoting=csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL
    ).writerows(rows)
    return buffer.getvalue()


def format_model_summary(model: TunedModel) -> str:
    """Format the summary, the top rules and the label, which defaults to the last column."""
    label = [f"label: {model.file.columns.label!r}"] if model.file.columns.label else []
    summary = format_section("MODEL", [*_WRAPPER.wrap(model.summary), *label])
    return "\n".join([summary, format_section("RULES", model.rules(_MAX_PRINTED_RULES))])


def _summarize(result: AnyReport) -> str:
    if not isinstance(result, Report):
        return format_comparison(result)
    lines = _describe_table(result.table) if result.table else ()
    wrapped = (part for line in lines for part in _WRAPPER.wrap(line))
    return "\n".join(filter(None, [format_summary(result), format_section("TABLE", wrapped)]))


def _describe_table(table: TableReport) -> Iterator[str]:
    """Yield lines with the table's size, its columns by role, and the reader's notes."""
    eval_rows = f", and {table.n_eval_rows:,} to score on" if table.n_eval_rows else ""
    n_bits = sum(len(column.bit_names) for column in table.columns)
    yield f"{table.n_rows:,} rows of {n_bits:,} bits{eval_rows}"
    for role in dict.fromkeys(["label", *(column.role for column in table.columns)]):
        columns = [column for column in table.columns if column.role == role]
        label_type = f", read as {columns[0].reading}" if role == "label" else ""
        yield f"{role}: {format_quoted_list([column.name for column in columns])}{label_type}"
    yield from table.notes

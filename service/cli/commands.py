"""The commands: first those for reports and models, then those that run the service."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import expanduser, isdir
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
lazy import httpx

from service.cli.exit_codes import BAD_INPUT, EXIT_CODE_HELP, exit_on_error, fail
from service.cli.flags import SectionedCommand, add_flags, to_query_parameters
lazy from service.cli import demo, execution, file_io, http_server
lazy from service.settings import Settings, SetupError, load_settings, read_api_key
lazy from service.storage.database import create_backup
lazy from service.workers import bootstrap
lazy from service.workers.cluster import standalone
lazy from tmdiag.gate import COMPARISON_TERMS, Gate
lazy from tmdiag.reports import comparison

app = typer.Typer()
_command = app.command(cls=SectionedCommand, epilog=EXIT_CODE_HELP, no_args_is_help=True)
_REQUEST_SECTIONS = "Machine", "Training and scoring", "Table"

EvalFile = Annotated[
    str | None, Option("--eval", metavar="FILE", help="Samples to score on, in the same format.")
]
MachineSource = Annotated[
    str | None,
    Option(metavar="FILE|KIND", help="A saved machine, a fix's JSON, 'default', or a kind."),
]
SettingsFile = Annotated[
    str | None, Option(metavar="FILE", help="JSON with any of machine, options, spec and table.")
]
SpecSource = Annotated[str | None, Option(metavar="FILE|PRESET", help="Names for the bits.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Any machine setting, option or threshold."),
]
FormatName = Annotated[
    str | None,
    Option("--format", "-f", metavar="text|json|html|markdown|junit", help="Default: a summary."),
]
OutputPaths = Annotated[
    list[Path] | None,
    Option("--output", "-o", metavar="FILE", help="Write it in its suffix's format. Repeatable."),
]
FailOn = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="Exit with 1 on these causes, severities or finding ids."),
]
ServerUrl = Annotated[
    str | None, Option(metavar="URL", help="Run on this service, with the key in TMDIAG_API_KEY.")
]
Tolerance = Annotated[
    float | None, Option(metavar="X", help="The minimum change of a score that counts.")
]
Host = Annotated[str | None, Option(help="The address to listen on. Loopback by default.")]
DataDir = Annotated[Path | None, Option(help="Where jobs, streams and the key are kept.")]


@_command
@add_flags(*_REQUEST_SECTIONS, "Project")
def diagnose(
    file: Annotated[
        str, Argument(metavar="FILE", help="A table, npz file, JSON request, directory, or -.")
    ],
    eval_file: EvalFile = None,
    format: FormatName = None,
    output: OutputPaths = None,
    fail_on: FailOn = None,
    server: ServerUrl = None,
    machine: MachineSource = None,
    settings: SettingsFile = None,
    spec: SpecSource = None,
    assignments: Assignments = None,
    against: Annotated[
        str | None,
        Option(metavar="REVISION", help="The baseline. Default: the last passed or accepted one."),
    ] = None,
    tolerance: Tolerance = None,
    **flags: Any,
) -> None:
    """Say whether the machine or the data is at fault. Without a machine, a search picks one.

    The files of a directory are the cases of one revision, which is compared with a baseline.
    The project defaults to the directory's name.
    """
    files = _collect_files(file=file, eval=eval_file, machine=machine, settings=settings, spec=spec)
    parameters = to_query_parameters(flags, assignments)
    if isdir(files["file"]):
        with exit_on_error():
            gate = Gate.parse(fail_on, COMPARISON_TERMS)
            file_io.ResultWriter(format, output, gate, files.values()).write(
                execution.evaluate_revision(files, parameters, against, tolerance, gate, server)
            )
    elif against is not None or tolerance is not None:
        raise typer.BadParameter("--against and --tolerance need a directory", param_hint="FILE")
    else:
        with exit_on_error(files):
            writer = file_io.ResultWriter(format, output, Gate.parse(fail_on), files.values())
            submission = file_io.load_submission(files, parameters)
            writer.write(execution.compute_report("diagnose", submission, writer.gate, server))


@_command
@add_flags(*_REQUEST_SECTIONS)
def inspect(
    file: Annotated[str, Argument(metavar="FILE", help="A saved machine, or a request with one.")],
    samples: Annotated[str | None, Argument(metavar="[SAMPLES]", help="Samples for it.")] = None,
    eval_file: EvalFile = None,
    format: FormatName = None,
    output: OutputPaths = None,
    fail_on: FailOn = None,
    server: ServerUrl = None,
    machine: Annotated[
        str | None, Option(metavar="FILE", help="The machine, if FILE has samples.")
    ] = None,
    settings: SettingsFile = None,
    spec: SpecSource = None,
    assignments: Assignments = None,
    **flags: Any,
) -> None:
    """Measure a trained machine as it is, without retraining."""
    if samples and machine:
        raise typer.BadParameter("with SAMPLES, FILE is the machine", param_hint="--machine")
    names = {"machine": file, "file": samples} if samples else {"machine": machine, "file": file}
    files = _collect_files(**names, eval=eval_file, settings=settings, spec=spec)
    parameters = to_query_parameters(flags, assignments)
    with exit_on_error(files):
        writer = file_io.ResultWriter(format, output, Gate.parse(fail_on), files.values())
        submission = file_io.load_submission(files, parameters)
        writer.write(execution.compute_report("inspect", submission, writer.gate, server))


@_command
def compare(
    before: Annotated[str, Argument(metavar="BEFORE", help="The earlier report, as JSON.")],
    after: Annotated[str, Argument(metavar="AFTER", help="The later report, as JSON.")],
    tolerance: Tolerance = None,
    format: FormatName = None,
    output: OutputPaths = None,
    fail_on: FailOn = None,
) -> None:
    """Say what got better or worse between two reports, beyond noise.

    --fail-on also takes 'regression', and counts only new causes, severities and findings.
    """
    with exit_on_error():
        gate = Gate.parse(fail_on, COMPARISON_TERMS)
        writer = file_io.ResultWriter(format, output, gate, [before, after])
        reports = file_io.load_report(before), file_io.load_report(after)
        tolerance = comparison.DEFAULT_TOLERANCE if tolerance is None else tolerance
        writer.write(comparison.compare(*reports, tolerance))


@_command
def accept(
    project: Annotated[str, Argument(metavar="PROJECT", help="The project's name.")],
    revision: Annotated[str, Argument(metavar="REVISION", help="The revision's name.")],
    revoke: Annotated[bool, Option("--revoke", help="Undo an earlier acceptance.")] = False,
    server: ServerUrl = None,
) -> None:
    """Make a revision the baseline, although it failed its gate."""
    with exit_on_error():
        execution.set_accepted(project, revision, not revoke, server)


@app.command("demo")
def run_demo(
    save: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Save each case's table and HTML report.")
    ] = None,
    server: ServerUrl = None,
) -> None:
    """Show a healthy case, a bad model and bad data. The logs are synthetic."""
    with exit_on_error():
        demo.run_cases(save, server)


@_command
@add_flags(*_REQUEST_SECTIONS)
def tune(
    file: Annotated[str, Argument(metavar="FILE", help="As for `diagnose`.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to save the model.")
    ] = Path("model.json"),
    eval_file: EvalFile = None,
    server: ServerUrl = None,
    machine: MachineSource = None,
    settings: SettingsFile = None,
    spec: SpecSource = None,
    assignments: Assignments = None,
    **flags: Any,
) -> None:
    """Search for the best Tsetlin Machine. Save it as a model that takes raw rows."""
    files = _collect_files(file=file, eval=eval_file, machine=machine, settings=settings, spec=spec)
    parameters = to_query_parameters(flags, assignments)
    with exit_on_error(files):
        file_io.check_writable(output, files.values())
        model = execution.tune_model(file_io.load_submission(files, parameters), server)
        model.save(output)
        file_io.print_text(file_io.format_model_summary(model))
        typer.echo(f"Saved as {output}.", err=True)


@_command
@add_flags(
    *("label", "order", "rounds", "resolved_at"),
    *("header", "skip_lines", "separator", "decimal", "encoding", "sheet"),
)
def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="A file that `tune` saved.")],
    file: Annotated[str, Argument(metavar="FILE", help="A table of new rows; - for stdin.")],
    play: Annotated[
        bool, Option("--play", help="Start untrained, and predict each row before learning it.")
    ] = False,
    raw: Annotated[
        bool, Option("--raw", help="Put no ' before a label that a spreadsheet would evaluate.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write there, not to stdout.")
    ] = None,
    **flags: Any,
) -> None:
    """Print the model's label for each row, as CSV without a header.

    Give a column's flag only if the column is named differently than in training.
    """
    files = _collect_files(model=model, file=file)
    with exit_on_error(files):
        if output:
            file_io.check_writable(output, files.values())
        labels = file_io.predict_file(files, to_query_parameters(flags), play)
        text = file_io.format_labels_as_csv(labels, escape_formulas=not raw)
        if output:
            output.write_bytes(text.encode())
        else:
            file_io.print_text(text)


def _collect_files(**names: str | None) -> dict[str, str]:
    """Return the file names that were given, by role, with a leading `~` expanded."""
    # Some shells don't expand the ~ in `make diagnose FILE=~/my.csv`.
    return {role: expanduser(name) for role, name in names.items() if name is not None}


@app.command()
def serve(
    host: Host = None,
    port: Annotated[int | None, Option(help="8000 by default; 0 picks a free one.")] = None,
    workers: Annotated[int | None, Option(help="One for each core by default.")] = None,
    data_dir: DataDir = None,
) -> None:
    """Run the service and its workers. TMDIAG_* variables hold the other settings."""
    bootstrap.start_fork_server()  # first, so that it imports its libraries while we import ours
    with _use_settings(host=host, port=port, workers=workers, data_dir=data_dir) as settings:
        http_server.run_server(settings)


@app.command("ready")
def check_readiness(
    port: Annotated[int | None, Option(help="TMDIAG_PORT by default, or 8000.")] = None,
    wait: Annotated[float, Option(help="Keep trying for this many seconds.")] = 0,
) -> None:
    """Exit with 0 if the service on this machine is ready. For health checks and CI."""
    with _use_settings(port=port) as settings:
        url, deadline = f"http://127.0.0.1:{settings.port}/readyz", time.monotonic() + wait
    while True:
        with suppress(httpx.TransportError):
            if httpx.get(url, trust_env=False).is_success:
                return
        if time.monotonic() >= deadline:
            fail(f"{url} does not answer 200", 1)
        time.sleep(0.2)


@app.command("key")
def print_api_key(data_dir: DataDir = None) -> None:
    """Print the API key."""
    with _use_settings(data_dir=data_dir) as settings:
        typer.echo(read_api_key(settings))


@app.command("backup", no_args_is_help=True)
def write_backup(
    output_directory: Annotated[Path, Argument(metavar="DIRECTORY", help="A new directory.")],
    data_dir: DataDir = None,
) -> None:
    """Copy the jobs, the streams and the key. The service may be running."""
    with _use_settings(data_dir=data_dir) as settings:
        create_backup(settings.data_dir, output_directory)


@app.command("scheduler")
def run_scheduler(
    host: Host = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8786,
) -> None:
    """Run a Dask scheduler. It admits only holders of the file TMDIAG_CLUSTER_KEY_FILE."""
    with _use_settings(host=host) as settings:
        standalone.run_scheduler(settings, port)


@app.command("worker")
def run_workers(
    scheduler: Annotated[str | None, Argument(help="TMDIAG_SCHEDULER by default.")] = None,
    workers: Annotated[int, Option(help="How many processes to run.")] = 1,
    ready_file: Annotated[
        Path | None, Option(help="For health checks: it is touched while a worker is connected.")
    ] = None,
) -> None:
    """Run single-threaded Dask workers. They rejoin the scheduler when it restarts."""
    bootstrap.start_fork_server()
    with _use_settings(scheduler=scheduler, workers=workers) as settings:
        standalone.run_workers(settings, ready_file)


@contextmanager
def _use_settings(**options: object) -> Iterator[Settings]:
    """Yield the settings, overridden by `options`. A setup error in the block exits with 2."""
    try:
        yield load_settings(**options)
    except (SetupError, OSError) as error:
        fail(str(error), BAD_INPUT)

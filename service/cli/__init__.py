"""The `tmdiag` command. Heavy libraries are imported lazily, so that `--help` is fast."""

import typer

from service.cli import commands

app = typer.Typer(
    help="Diagnostics for Tsetlin Machines: is the machine learning badly, or is the data bad?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # laying out the flags with Rich would double the time of `--help`
)
app.add_typer(commands.app)

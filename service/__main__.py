"""`python -m service` is the `tmdiag` command."""

from service.cli import app

app(prog_name="tmdiag")

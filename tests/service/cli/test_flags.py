"""The flags that are generated from the request models."""

import subprocess
import sys

import pytest
from typer.main import get_command

from service.cli import app
from service.cli.flags import FLAGS, to_query_parameters
from service.cli.generate_flags import generate_flags
from service.requests.parameters import find_parameter
from testing.servers import ROOT
from tmdiag.data.options import Options
from tmdiag.data.request import JobMetadata
from tmdiag.io.options import TableOptions


def parse_flags(*arguments):
    values = (
        get_command(app).commands["diagnose"].make_context("diagnose", ["-", *arguments]).params
    )
    return to_query_parameters({name: values[name] for name in FLAGS})


def test_the_generated_flags_are_up_to_date():
    expected = list(generate_flags().items())
    assert list(FLAGS.items()) == expected, "run python -m service.cli.generate_flags"


@pytest.mark.parametrize("model", [Options, TableOptions, JobMetadata])
def test_every_field_has_a_flag_with_its_description(model):
    for name in model.model_fields.keys() - {"thresholds"}:
        assert FLAGS[name]["help"].startswith(" ".join(find_parameter(name).description.split()))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", []),
        ("--clauses 4", [("n_clauses", "4")]),
        ("--states 8", [("n_states", "8")]),
        ("-T 2", [("T", "2")]),
        ("-s 3", [("s", "3")]),
        ("--independent", [("independent", "true")]),
        ("--header false", [("header", "false")]),
        ("--s-sweep 2,4", [("s_sweep", "2,4")]),
        ("--ignore a --ignore b", [("ignore", "a"), ("ignore", "b")]),
    ],
)
def test_only_given_flags_become_parameters(arguments, expected):
    assert parse_flags(*arguments.split()) == expected


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "service", "diagnose", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"tmdiag", "numpy", "fastapi", "httpx"}
    assert "--fail-on" in result.stdout
    assert "Table:" in result.stdout

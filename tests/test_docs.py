"""The docs' examples run, their links resolve, and their lists are complete."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

import tmdiag
from examples.battle import write_battle_log
from testing.servers import ROOT, TIMEOUT_SECONDS
from tmdiag.diagnosis.checks import CHECKS, FINDING_IDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BASH = ["bash", "-euo", "pipefail", "-c"]


def extract_examples(page):
    """Return a page's python and sh blocks as one program. Adjacent sh blocks share a shell."""
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    parts = []
    for language, run in groupby(blocks, key=lambda block: block[0]):
        code = "\n".join(block[1] for block in run)
        shell_call = f"import subprocess\nsubprocess.run({[*BASH, code]}, check=True)"
        parts.append(shell_call if language == "sh" else code)
    return "\n".join(parts)


def list_anchors(page):
    text = page.read_text()
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    slugs = {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r'<a id="(.*?)"', text))


@pytest.mark.integration
@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, server, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "TMDIAG_URL": server.url}
    program = extract_examples(page).replace("http://127.0.0.1:8000", server.url)
    assert ":8000" not in program
    command = [sys.executable, "-c", program]
    result = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, (result.stdout[-1000:] + result.stderr).decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"


def test_each_finding_has_an_entry_that_says_whether_it_needs_retraining():
    entries = re.findall(r"</a>`(.*?)`( †)?", (ROOT / "docs/findings.md").read_text())
    assert sorted(id for id, _ in entries) == sorted(FINDING_IDS)
    assert {id for id, mark in entries if mark} == {c.id for c in CHECKS if "retraining" in c.needs}


def test_the_kits_table_names_functions_that_exist():
    rows = re.findall(r"^\| `.*? \| (.*?) \|", (ROOT / "docs/nim-kit.md").read_text(), re.MULTILINE)
    names = re.findall(r"`(\w+)`", " ".join(rows))
    assert len(names) > 40
    assert set(names) <= set(tmdiag.__all__)


def test_the_guns_logs_have_the_columns_that_its_settings_name(tmp_path):
    write_battle_log("walls", 0, None, tmp_path / "walls.csv")
    head = (tmp_path / "walls.csv").read_text().splitlines()[:2]
    assert "\n".join(head) in (ROOT / "docs/gun.md").read_text()
    roles = json.loads((ROOT / "examples/gun.json").read_text())["table"].values()
    assert {role for role in roles if isinstance(role, str)} <= set(head[0].split(","))

"""Rules about the structure of the diagnosis's code."""

import ast
from pathlib import Path

import tmdiag

PACKAGE = Path(tmdiag.__file__).parent


def find_module_file(module):
    path = PACKAGE.joinpath(*module.split(".")[1:])
    files = path.with_suffix(".py"), path / "__init__.py"
    return next((file for file in files if file.is_file()), None)


def collect_imports(module):
    """Return the project's modules that `module` imports, directly or not, and lazily too.

    The top-level package is excluded: it exports the whole public API.
    """
    modules, queue = set(), [module]
    while queue:
        name = queue.pop()
        if name in modules or not name.startswith("tmdiag."):
            continue
        queue.append(name.rpartition(".")[0])
        if file := find_module_file(name):
            modules.add(name)
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    queue += [prefix + alias.name for alias in node.names]
    return modules


def test_cost_estimate_does_not_import_the_search():
    assert "tmdiag.search" in collect_imports("tmdiag.diagnosis.summary")
    modules = collect_imports("tmdiag.diagnosis.cost")
    assert "tmdiag.evaluation.search_budget" in modules
    assert "tmdiag.search" not in modules


def test_every_cause_comes_from_a_decision():
    arguments = [
        ast.unparse(node.value)
        for file in (PACKAGE / "diagnosis").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.keyword) and node.arg == "cause"
    ]
    assert set(arguments) == {"decision.cause"}

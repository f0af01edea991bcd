"""The import order of the packages, as docs/architecture.md states it."""

import ast
import sys
from collections import Counter

import pytest

from testing.servers import ROOT

SERVICE_PACKAGES = {"service", "fastapi", "starlette", "uvicorn", "dask", "distributed"}
LAYERS = {
    "tmdiag": [
        *("base", "machine", "io", "encoding", "data", "evaluation", "measurements", "reports"),
        *("search", "diagnosis", "models", "saved", "gate", "api", "render", "streams", "kit"),
        *("client", "sklearn", "__init__"),
    ],
    "service": [
        *("__init__", "settings", "errors", "monitoring", "problems", "storage", "workers"),
        *("requests", "jobs", "middleware", "routes", "streams", "projects", "web", "app", "cli"),
        "__main__",
    ],
}


def iter_imports(path):
    """Yield the dotted name of everything that a file imports, including inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_imported_packages(directory):
    names = (name for path in (ROOT / directory).rglob("*.py") for name in iter_imports(path))
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


@pytest.mark.parametrize(
    ("directory", "forbidden"),
    [
        ("tmdiag", SERVICE_PACKAGES | {"testing", "tests", "benchmarks"}),
        ("service", {"testing", "tests", "benchmarks"}),
        ("testing", {"tests", "benchmarks"}),
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests"}),
    ],
)
def test_top_level_package_avoids_forbidden_imports(directory, forbidden):
    packages = list_imported_packages(directory)
    assert "tmdiag" in packages
    assert not packages & forbidden


@pytest.mark.parametrize("root_package", LAYERS)
def test_each_layer_imports_only_earlier_layers(root_package):
    layers, violations = LAYERS[root_package], []
    for path in (ROOT / root_package).rglob("*.py"):
        layer = path.relative_to(ROOT / root_package).parts[0].removesuffix(".py")
        allowed_layers = layers[: layers.index(layer) + 1]
        for name in iter_imports(path):
            package, imported_layer, *_ = f"{name}.__init__".split(".")
            if package == root_package and imported_layer not in allowed_layers:
                violations.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not violations


def test_public_class_names_are_unique():
    definition_counts = Counter(
        node.name
        for root_package in LAYERS
        for path in (ROOT / root_package).rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert definition_counts["Report"] == 1
    assert not [name for name, count in definition_counts.items() if count > 1]

"""Every speed figure in one table: python -m benchmarks [NAME ...]"""

import importlib
import sys

from benchmarks.table import print_table

_ALL = (
    "engine",
    "diagnosis",
    "serving",
    "growth",
    "scaling",
    "streams",
    "tables",
    "rendering",
    "projects",
)

if __name__ == "__main__":
    modules = (importlib.import_module(f"benchmarks.{name}") for name in sys.argv[1:] or _ALL)
    print_table(row for module in modules for row in module.measure())

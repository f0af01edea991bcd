import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tmdiag.base import jit

CALLER = """
from package.base.jit import compile_kernel
from package.machine.kernels.inlined import get_constant

@compile_kernel
def call_inlined():
    return get_constant()

print(call_inlined(), len(call_inlined.stats.cache_hits))
"""
INLINED = """
from package.base.jit import compile_inline

@compile_inline
def get_constant():
    return {}
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that runs the kernel in a new process: [result, number of cache hits]."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    kernels = tmp_path / "package/machine/kernels"
    kernels.mkdir(parents=True)
    (tmp_path / "package/base").mkdir()
    shutil.copy(Path(jit.__file__), tmp_path / "package/base")
    (tmp_path / "caller.py").write_text(CALLER)

    def run_kernel(constant):
        (kernels / "inlined.py").write_text(INLINED.format(constant))
        command = [sys.executable, "caller.py"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    return run_kernel


def test_the_cache_is_used_until_an_inlined_function_changes(run_kernel, tmp_path):
    assert [run_kernel(1), run_kernel(1), run_kernel(20)] == [["1", "0"], ["1", "1"], ["20", "0"]]
    assert len(list(tmp_path.glob("__pycache__/*.nbc"))) == 1


def test_kernels_run_without_a_writable_cache_directory(run_kernel, tmp_path, monkeypatch):
    (non_directory := tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(non_directory))
    assert run_kernel(1) == ["1", "0"]
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(non_directory))
    assert run_kernel(2) == ["2", "0"]

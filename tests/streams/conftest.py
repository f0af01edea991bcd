import os
import shutil
import subprocess

import pytest

from testing.servers import ROOT, ServerProcess

COMPILERS = {"nim": "nim", "nim2": str(ROOT / ".venv-nim2/bin/nim")}


@pytest.fixture(scope="session", params=COMPILERS)
def compile_nim(request, tmp_path_factory):
    """A function that compiles a program: with the system's Nim, then `.ci/install-nim`'s Nim 2."""
    compiler = COMPILERS[request.param]
    is_required = os.environ.get("CI") and (request.param == "nim" or shutil.which("micromamba"))
    if not (shutil.which(compiler) or is_required):
        pytest.skip(f"{request.param} is not installed")

    def build_program(source, *options):
        directory = tmp_path_factory.mktemp("nim")
        path_flags = f"--nimcache:{directory}", f"-o:{directory}/program"
        command = [compiler, "c", "--threads:on", "--hints:off", *path_flags, *options, source]
        subprocess.run(command, check=True)
        return directory / "program"

    return build_program


@pytest.fixture(scope="session")
def strict_server(tmp_path_factory):
    """A server with an API key and low limits. A test that kills it must restart it."""
    limits = {"max_streams": 10, "max_stream_samples": 30_000, "max_rows": 25_000}
    limits |= {"max_batch_rows": 21_000, "max_batch_bytes": 4_000_000}
    directory = tmp_path_factory.mktemp("strict")
    with ServerProcess(directory, api_key="sesame", wait_until_ready=False, **limits) as server:
        yield server

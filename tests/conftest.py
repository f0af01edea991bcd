import pytest

from testing.servers import ServerProcess


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real service with two workers, shared by all tests. Don't kill or restart it."""
    with ServerProcess(tmp_path_factory.mktemp("server"), workers=2) as running:
        yield running


@pytest.fixture(scope="session")
def http(server):
    """An `httpx.Client` for the shared service."""
    return server.http

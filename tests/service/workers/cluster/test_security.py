"""Authentication of the cluster's connections, and their isolation from each other's errors."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dask.config
import pytest

from service.settings import Settings, SetupError
from service.workers.cluster.security import (
    check_cluster_security,
    create_mutual_tls,
    generate_cluster_key,
)
from testing.servers import CommandProcess


def connect_tls_pair(security, stack):
    client_context = security.get_connection_args("worker")["ssl_context"]
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_socket, server_socket = socket.socketpair()
    with ThreadPoolExecutor(1) as executor:
        server = executor.submit(server_context.wrap_socket, server_socket, server_side=True)
        client = stack.enter_context(client_context.wrap_socket(client_socket))
    return client, stack.enter_context(server.result())


def test_a_broken_pipe_does_not_fail_reads_on_another_connection():
    security = create_mutual_tls(generate_cluster_key())
    with ExitStack() as stack:
        (broken, peer), (healthy, _) = (connect_tls_pair(security, stack) for _ in range(2))
        peer.close()
        with pytest.raises((BrokenPipeError, ssl.SSLEOFError)):
            broken.send(b"x")
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)


@pytest.mark.parametrize("command", ["serve", "worker"])
@pytest.mark.integration
def test_a_command_refuses_to_join_a_cluster_without_a_key(tmp_path, command):
    with CommandProcess(tmp_path, command, scheduler="tcp://127.0.0.1:1", port=0) as process:
        assert process.process.wait(300) == 2
    message = process.log_path.read_text()
    assert "TMDIAG_CLUSTER_KEY_FILE" in message
    assert "TMDIAG_REQUIRE_CLUSTER_KEY=false" in message


@pytest.mark.parametrize(
    ("address", "key_file", "dask_ca_file", "is_accepted"),
    [
        ("tls://scheduler:8786", "key.pem", None, True),
        ("tls://scheduler:8786", None, "ca.pem", True),
        ("tls://scheduler:8786", None, None, False),
        ("tcp://scheduler:8786", None, "ca.pem", False),
        ("tcp://scheduler:8786", "key.pem", None, False),
        ("scheduler:8786", None, None, False),
    ],
)
def test_only_tls_with_a_certificate_is_accepted(address, key_file, dask_ca_file, is_accepted):
    settings = Settings(scheduler=address, cluster_key_file=key_file)
    with dask.config.set({"distributed.comm.tls.ca-file": dask_ca_file}), ExitStack() as stack:
        if not is_accepted:
            stack.enter_context(pytest.raises(SetupError, match="tls://"))
        assert check_cluster_security(settings) is None

"""Access control of the API, and the service's other listening ports."""

import asyncio
import ipaddress
import socket
import ssl
import subprocess
from contextlib import suppress

import httpx
import psutil
import pytest
from starlette.responses import Response

from service.middleware.access import AccessMiddleware
from service.settings import Settings, load_api_key
from testing.servers import ServerProcess, list_listening_addresses


def read_key_from_cli(server):
    command = [*server.program, "key"]
    return subprocess.check_output(command, env=server.env, text=True).strip()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ],
)
@pytest.mark.integration
def test_cross_site_request_is_rejected(http, headers):
    assert http.get("/v1/jobs", headers=headers).status_code == 403
    assert http.post("/v1/diagnose", content=b"{}", headers=headers).status_code == 403


@pytest.mark.integration
def test_same_origin_requests_and_links_are_allowed(server, http):
    link_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers in (
        {"Origin": server.url},
        {"Host": "localhost:1"},
        {"Host": "[::1]:1"},
        link_headers,
    ):
        assert http.get("/v1/jobs", headers=headers).status_code == 200


@pytest.mark.integration
def test_all_ports_are_on_loopback_and_only_the_api_speaks_http(server):
    server.wait_for_workers(2)
    processes = [psutil.Process(server.process.pid), *server.list_descendants()]
    addresses = [address for process in processes for address in list_listening_addresses(process)]
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses)
    assert len(addresses) == 4  # the API, the scheduler and two workers
    for port in {address.port for address in addresses} - {server.port}:
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)


@pytest.mark.integration
def test_scheduler_disconnects_a_client_without_its_key(server):
    port = httpx.URL(server.wait_for_log_entry("connected to the scheduler")["scheduler"]).port
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    greeting = b""  # Dask sends first to an authenticated client
    with (
        socket.create_connection(("127.0.0.1", port), 60) as tcp_socket,
        suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(tcp_socket) as tls_socket,
    ):
        greeting = tls_socket.recv(1)
    assert not greeting


@pytest.mark.slow
@pytest.mark.integration
def test_key_is_generated_stored_and_required_beyond_loopback(tmp_path):
    with ServerProcess(tmp_path, host="0.0.0.0", wait_until_ready=False) as server:
        key, http = read_key_from_cli(server), server.http
        for path in ("/v1/jobs", "/metrics", "/"):
            assert http.get(path).status_code == 401
        for authorization in ("Bearer", f"Bearer {key}x", "Basic !", key):
            assert http.get("/v1/jobs", headers={"Authorization": authorization}).status_code == 401
        bearer = {"Authorization": f"Bearer {key}"}
        assert http.get("/v1/jobs", headers=bearer | {"Host": "any.example"}).status_code == 200
        assert http.get("/v1/jobs", auth=("anyone", key)).status_code == 200
        assert http.get("/v1/jobs", headers=bearer | {"Origin": "http://a.example"}).is_error
        assert http.get("/healthz").status_code == 200
    assert key not in server.log_path.read_text()
    assert (tmp_path / "data" / "api-key").stat().st_mode & 0o077 == 0
    assert load_api_key(Settings(host="0.0.0.0", data_dir=tmp_path / "data")) == key


@pytest.fixture(scope="module")
def proxied_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proxied")
    with ServerProcess(directory, allowed_hosts="tm.example", wait_until_ready=False) as server:
        yield server, read_key_from_cli(server)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "tm.example"},
        {"Host": "TM.example:443"},
        {"Forwarded": "for=192.0.2.1"},
        {"X-Forwarded-For": "192.0.2.1"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"X-Forwarded-Proto": "https"},
        {"X-Real-IP": "192.0.2.1"},
        {"Via": "1.1 proxy"},
    ],
)
@pytest.mark.integration
def test_proxied_request_needs_the_key_on_loopback(proxied_server, headers):
    server, key = proxied_server
    assert server.http.get("/v1/jobs").status_code == 200
    assert server.http.get("/v1/jobs", headers=headers).status_code == 401
    assert server.http.get("/healthz", headers=headers).status_code == 200
    authorized_headers = headers | {"Authorization": f"Bearer {key}"}
    assert server.http.get("/v1/jobs", headers=authorized_headers).status_code == 200


@pytest.mark.parametrize(
    ("settings", "headers", "expected_status"),
    [
        ({"api_key": "secret"}, {}, 401),
        ({"api_key": "secret", "require_api_key": False}, {}, 401),
        ({"require_api_key": False}, {"Host": "tm.example", "Via": "1.1 proxy"}, 200),
        ({"require_api_key": False}, {"Host": "rebound.example"}, 403),
    ],
)
def test_only_require_api_key_disables_the_key(tmp_path, settings, headers, expected_status):
    all_settings = Settings(data_dir=tmp_path, allowed_hosts=["tm.example"], **settings)
    app = AccessMiddleware(Response(), all_settings, load_api_key(all_settings))

    async def get_status():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.get("http://localhost/v1/jobs", headers=headers)).status_code

    assert asyncio.run(get_status()) == expected_status

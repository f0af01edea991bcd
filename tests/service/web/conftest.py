"""Real browsers, and one service with a key that they reach through nginx, under a path."""

import os
import shutil
import subprocess

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from testing.servers import ServerProcess, find_free_port, list_listening_addresses, wait_until
from tests.service.web.browser import API_KEY, MonitoredPage

_PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
# A minimal configuration, in which nginx even replaces the Host header.
_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; client_max_body_size 0; {temp_paths}
  server {{ listen 127.0.0.1:{port}; location /tm/ {{ proxy_pass {service}/; }} }}
}}
"""

expect.set_options(timeout=60_000)


def _find_program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    if not path and not os.environ.get("CI"):
        pytest.skip(f"needs {names[0]}: see .ci/install-browsers")
    return path


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as driver:
        yield driver


@pytest.fixture(scope="module")
def browser(request, playwright):
    """Chromium, unless the test asks for others."""
    name = getattr(request, "param", "chromium")
    options = {
        "chromium": {"args": ["--disable-gpu", "--disable-quic"]},
        # The ordinary build, by WebDriver BiDi. Playwright 1.65 sends commands that it lacks.
        "firefox": {"channel": "moz-firefox"},
    }[name]
    path = _find_program(*_PROGRAMS[name])
    with getattr(playwright, name).launch(executable_path=path, **options) as instance:
        yield instance


@pytest.fixture(scope="module")
def keyed_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("service"), api_key=API_KEY) as server:
        yield server


@pytest.fixture(scope="module")
def home_url(keyed_server, tmp_path_factory):
    """The home page's URL at the proxy."""
    directory, port = tmp_path_factory.mktemp("proxy"), find_free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temp_paths = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (directory / "conf").write_text(
        _NGINX_CONFIG.format(port=port, service=keyed_server.url, temp_paths=temp_paths)
    )
    command = [_find_program("nginx"), "-p", directory, "-c", "conf", "-e", "errors"]
    with subprocess.Popen(command) as nginx:
        try:
            wait_until(lambda: list_listening_addresses(psutil.Process(nginx.pid)), 30)
            yield f"http://127.0.0.1:{port}/tm/"
        finally:
            nginx.terminate()


@pytest.fixture
def page(browser, home_url):
    """An authenticated browser page at the home page."""
    with MonitoredPage(
        browser, home_url, http_credentials={"username": "anyone", "password": API_KEY}
    ) as page:
        page.goto(home_url)
        yield page

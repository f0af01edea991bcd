"""Real processes of the `tmdiag` command, for tests and benchmarks."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 300  # long enough to compile every kernel on a slow, loaded machine
_BUSY_CPU_SECONDS = 0.15  # an idle worker uses almost none


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {condition}"
        time.sleep(0.03)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def list_listening_addresses(process):
    """Return the local addresses of the process's listening sockets."""
    with suppress(psutil.Error):
        return [
            connection.laddr
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
    return []


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_cpu_seconds(process):
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:2])
    return 0


def wait_for_busy_worker(workers):
    """Return the first of `workers` to use `_BUSY_CPU_SECONDS` more CPU time."""
    initial_seconds = {worker: read_cpu_seconds(worker) for worker in workers}
    return wait_until(
        lambda: [
            worker
            for worker in workers
            if read_cpu_seconds(worker) > initial_seconds[worker] + _BUSY_CPU_SECONDS
        ]
    )[0]


class CommandProcess:
    """A running `tmdiag ARGS`. Keywords are settings: `max_rows=5` sets TMDIAG_MAX_ROWS."""

    program = (sys.executable, "-m", "service")

    def __init__(self, directory, *args, env=None, **settings):
        self.directory, self.args = Path(directory), [str(arg) for arg in args]
        self.directory.mkdir(parents=True, exist_ok=True)
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith("TMDIAG_")
        }
        self.env |= {"PYTHONPATH": str(ROOT), "TMDIAG_DATA_DIR": str(self.directory / "data")}
        self.env |= {f"TMDIAG_{name.upper()}": str(value) for name, value in settings.items()}
        self.env |= env or {}
        self.log_path = self.directory / "log"
        self.process = None

    def start(self):
        self.log_path.unlink(missing_ok=True)  # children of an earlier start may still write to it
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*self.program, *self.args],
                env=self.env,
                cwd=self.directory,
                stdout=log,
                stderr=log,
            )
        return self

    def read_log_entries(self, event):
        """Return the JSON log entries with this `event` since the last start."""
        lines = self.log_path.read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if entry["event"] == event]

    def wait_for_log_entry(self, event):
        def read_entries():
            assert self.process.poll() is None, self.log_path.read_text()
            return self.read_log_entries(event)

        return wait_until(read_entries)[0]

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def list_workers(self):
        """Return the Dask workers: the only descendants that listen on a port."""
        return [child for child in self.list_descendants() if list_listening_addresses(child)]

    def kill(self):
        """Send SIGKILL, and wait for the process to exit."""
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class ServerProcess(CommandProcess):
    """`tmdiag serve` on a free port. Its port and data directory persist across restarts."""

    def __init__(self, directory, *, wait_until_ready=True, **settings):
        super().__init__(directory, "serve", **{"port": 0, "workers": 1} | settings)
        self.wait_until_ready = wait_until_ready
        key = settings.get("api_key")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(timeout=TIMEOUT_SECONDS, headers=headers, trust_env=False)

    def start(self):
        super().start()
        try:
            self.port = httpx.URL(self.wait_for_log_entry("listening")["url"]).port
            self.env["TMDIAG_PORT"] = str(self.port)
            self.http.base_url = self.url = f"http://127.0.0.1:{self.port}"
            if self.wait_until_ready:
                self.wait_for_workers(1)
        except BaseException:
            self.kill()
            raise
        return self

    def wait_for_workers(self, count):
        wait_until(lambda: self.http.get("/readyz").json().get("workers", 0) >= count)

    def wait_for_busy_workers(self, count):
        """Wait until `count` workers are computing. A worker may be replaced meanwhile."""
        initial_seconds = {}

        def is_busy(worker):
            seconds = read_cpu_seconds(worker)
            return seconds > initial_seconds.setdefault(worker, seconds) + _BUSY_CPU_SECONDS

        wait_until(lambda: sum(map(is_busy, self.list_workers())) >= count)

    def submit_job(self, request, kind="diagnose"):
        """Post a job without waiting for it, and return its URL."""
        response = self.http.post(f"/v1/{kind}", json=request, headers={"Prefer": "respond-async"})
        assert response.status_code == 202, response.text
        return response.headers["location"]

    def fetch_report(self, job_url):
        response = self.http.get(f"{job_url}/report")
        assert response.status_code == 200, response.text
        return response.json()

    def fetch_status(self, job_url):
        return self.http.get(job_url).json()["status"]

    def __exit__(self, *_):
        self.http.close()
        self.stop()

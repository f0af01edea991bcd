"""Quotas, lanes, and the escalation of work that exceeds the light limits."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
from starlette.requests import ClientDisconnect

from service.errors import BusyError, StoppingError
from service.settings import Settings
from service.workers.admission import AdmissionPolicy, Lane, Quota
from service.workers.process_pool import ResourceLimitError
from testing.servers import ROOT
from tmdiag.base.cancellation import raise_if_cancelled
from tmdiag.base.errors import LimitError

HEAVY_INPUT_BYTES = 2**30
SCRIPT = """
import asyncio, time
from service.workers import bootstrap, process_pool

def allocate_memory(byte_count):
    data = b"x" * byte_count
    time.sleep(0.3)
    return len(data)

async def main():
    from service.settings import Settings
    from service.workers.admission import AdmissionPolicy

    admission = AdmissionPolicy(Settings(max_memory="256MiB"))
    for byte_count in (1, 200 * 2**20, 400 * 2**20, 2):
        attempts = []
        def run_attempt():
            attempts.append(byte_count)
            return process_pool.run_in_child(allocate_memory, byte_count)
        try:
            print(await admission.run("parsing", 0, run_attempt) == byte_count, len(attempts))
        except ValueError as error:
            print("TMDIAG_MAX_MEMORY" in str(error) and type(error).__name__, len(attempts))

if __name__ == "__main__":
    bootstrap.start_fork_server()
    asyncio.run(main())
"""


@pytest.fixture
def admission():
    with closing(AdmissionPolicy(Settings())) as policy:
        yield policy


def run_until_cancelled():
    while True:
        raise_if_cancelled()
        time.sleep(0.01)


def exceed_limits():
    raise ResourceLimitError


@pytest.mark.integration
@pytest.mark.slow
def test_child_over_the_light_limit_is_retried_as_heavy_and_killed_at_max_memory(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    lines = subprocess.check_output([sys.executable, script], text=True, env=env).splitlines()
    assert lines == ["True 1", "True 2", "LimitError 2", "True 1"]


def test_quota_rejects_excess_and_releases_extended_reservations():
    quota = Quota(10, "exhausted")
    with quota.reserve(4) as extend_reservation:
        extend_reservation(6)
        with pytest.raises(BusyError, match="exhausted"):
            extend_reservation(1)
    with quota.reserve(10):
        pass
    with pytest.raises(BusyError), quota.reserve(5, count_other_usage=lambda: 6):
        pass


def test_lane_rejects_work_beyond_its_backlog():
    lane, release = Lane(1, max_backlog=2), threading.Event()

    async def overfill_lane():
        tasks = [asyncio.create_task(lane.run(lambda: release.wait(60))) for _ in range(4)]
        await asyncio.sleep(0)
        release.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    *results, error = asyncio.run(overfill_lane())
    assert (results, type(error)) == ([True] * 3, BusyError)


def test_busy_heavy_lane_delays_neither_light_work_nor_other_categories(admission):
    release = threading.Event()

    async def run_beside_heavy_work():
        heavy_work = admission.run("parsing", HEAVY_INPUT_BYTES, lambda: release.wait(60))
        heavy_task = asyncio.create_task(heavy_work)
        await asyncio.sleep(0)
        assert await admission.run("parsing", 0, lambda: "light") == "light"
        assert await admission.run("rendering", HEAVY_INPUT_BYTES, lambda: "other") == "other"
        release.set()
        assert await heavy_task

    asyncio.run(run_beside_heavy_work())


def test_stream_work_escalates_and_names_the_stream_limit(admission):
    def run_stream_work(heavy_work):
        return asyncio.run(admission.run_light_or_heavy("streaming", exceed_limits, heavy_work, 1))

    assert run_stream_work(lambda: "heavy") == "heavy"
    with pytest.raises(LimitError, match="TMDIAG_MAX_STREAM_MEMORY"):
        run_stream_work(exceed_limits)


def test_work_is_cancelled_on_disconnect_and_on_shutdown(admission):
    async def is_disconnected():
        return True

    with pytest.raises(ClientDisconnect):
        asyncio.run(admission.run("inspection", 0, run_until_cancelled, is_disconnected))
    admission.stopping.set()
    with pytest.raises(StoppingError):
        asyncio.run(admission.run("inspection", 0, run_until_cancelled))

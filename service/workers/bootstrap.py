"""Process start-up. On Linux, children are forked from a server that has imported `preload`."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from typing import NoReturn

import psutil

START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_THREAD_VARS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")


def start_fork_server() -> None:
    """Set up child processes. Call this before importing numpy, to limit it to one thread."""
    os.environ.update(dict.fromkeys(_THREAD_VARS, "1"))
    os.environ["MALLOC_ARENA_MAX"] = "1"  # or glibc keeps freed memory for each task's thread
    os.environ["PYTHONSAFEPATH"] = "1"  # the working directory may have its own `service`
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # the disk is full or read-only, and only small files are needed
        os.environ["TMPDIR"] = "/dev/shm"
    if START_METHOD == "forkserver":
        forkserver.set_forkserver_preload(["service.workers.preload"])
        forkserver.ensure_running()
    elif sys.platform != "win32":
        _block_sigint_in_children()


def wait_for_fork_server() -> None:
    """Block until the fork server has finished preloading, which may compile the kernels."""
    if START_METHOD == "forkserver":
        probe = multiprocessing.get_context("forkserver").Process()
        probe.start()
        probe.join()


def exit_immediately() -> NoReturn:
    """Kill all descendants and exit, without waiting for their threads."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(0)


def measure_usage(process: psutil.Process) -> tuple[int, float]:
    """Return the resident bytes, excluding mapped files, and the CPU seconds of `process`."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0), sum(process.cpu_times()[:2])


def set_niceness(niceness: int) -> None:
    """Lower this process's priority, so that the server responds while every core is busy."""
    if sys.platform != "win32":
        os.nice(niceness)


def set_gil_switch_interval() -> None:
    """Shorten the interval to 1 ms: a request waits that long each time it needs a busy GIL."""
    sys.setswitchinterval(0.001)


def _block_sigint_in_children() -> None:
    """Block SIGINT in this thread, whose mask children inherit. An idle thread receives it."""
    resource_tracker.ensure_running()  # it unblocks them when it starts
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})

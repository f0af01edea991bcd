"""Imported by the fork server, so that all children share its loaded libraries and kernels."""

import gc
import signal
from contextlib import suppress
from importlib import import_module

# Ctrl-C reaches every process of the terminal. The parent handles it, and stops its children.
signal.signal(signal.SIGINT, signal.SIG_IGN)

# Do not import Polars here: its import starts threads, and a fork would copy their locks.
import_module("service.app")
import_module("clevercsv")
with suppress(Exception):  # each worker tries again, and then the error is logged
    import_module("tmdiag.diagnosis.pipeline").warm_up()
gc.freeze()

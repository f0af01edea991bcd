"""Limits on the size of a request (none by default), and on this process's cores and memory."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal
lazy import resource

import numpy as np
import psutil
lazy from joblib import cpu_count

from tmdiag.base.errors import LimitError

_InputQuantity = Literal["bytes", "nesting", "containers", "rows", "columns", "bits", "cells"]
Quantity = Literal[_InputQuantity, "automata", "memory", "work"]
LimitedQuantity = Quantity | Literal["streams", "samples"]
"""`streams` is the number of streams, and `samples` the length of one stream."""

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Limits:
    maximums: Mapping[LimitedQuantity, float] = field(default_factory=dict)
    """The maximum of each limited quantity. `work` is in nominal CPU seconds, and `memory` in
    peak bytes: code checks its own estimate before it allocates."""
    setting_names: Mapping[LimitedQuantity, str] = field(default_factory=dict)
    """The name of the setting that configures each limit, for error messages."""

    def check(self, quantity: LimitedQuantity, value: float, field_name: str) -> None:
        """Raise a `LimitError` for `field_name` if `value` exceeds the maximum of `quantity`."""
        if value > self.maximums.get(quantity, value):
            raise self.build_error(quantity, field_name, f"{value:,.0f} is over")

    def build_error(
        self, quantity: LimitedQuantity, field_name: str, prefix: str = "it takes more than"
    ) -> LimitError:
        setting = f" ({self.setting_names[quantity]})" if quantity in self.setting_names else ""
        problem = f"{quantity}: {prefix} the limit of {self.maximums[quantity]:,.0f}{setting}"
        return LimitError(field_name, problem)

    def check_json(self, text: bytes) -> None:
        """Check the nesting depth, container count and parsing memory of unparsed JSON."""
        if not self.maximums:
            return
        plain_text = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
        structure = np.frombuffer(plain_text.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
        n_quotes = depth = n_containers = 0
        for start in range(0, len(structure), _CHUNK_BYTES):
            tokens = structure[start : start + _CHUNK_BYTES]
            quote_counts = n_quotes + np.cumsum(tokens == ord('"'))
            is_unquoted = quote_counts % 2 == 0
            is_open = is_unquoted & ((tokens == ord("[")) | (tokens == ord("{")))
            is_close = is_unquoted & ((tokens == ord("]")) | (tokens == ord("}")))
            depths = depth + np.cumsum(is_open.astype(int) - is_close)
            n_quotes, depth = int(quote_counts[-1]), int(depths[-1])
            n_containers += int(is_open.sum())
            self.check("nesting", depths.max(), "")
        n_strings, n_values = n_quotes // 2, text.count(b",") + 1
        self.check("containers", n_containers + n_strings, "")
        # Each value costs a pointer and an array element, and an object unless it is one digit.
        n_objects = min(n_values, max(0, len(text) - text.count(b" ") - 2 * n_values))
        object_bytes = 32 * n_objects + 150 * n_containers + 60 * n_strings
        self.check("memory", 2 * len(text) + 18 * n_values + object_bytes, "")


UNLIMITED = Limits()


@cache
def count_usable_cores() -> int:
    """Count the cores that the process's CPU affinity and cgroup quota allow."""
    return int(cpu_count())


def detect_usable_memory(root: Path = Path("/")) -> int:
    """Return the minimum, in bytes, of physical memory, the cgroup limits and the rlimits."""
    limits = [int(psutil.virtual_memory().total), *_read_cgroup_limits(root)]
    if sys.platform != "win32":
        kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA
        limits += {resource.getrlimit(kind)[0] for kind in kinds} - {resource.RLIM_INFINITY}
    return min(limits)


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of the process's cgroups and their ancestors, which apply too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)  # cgroup v2 has no controller name
            name = "memory.limit_in_bytes" if controller else "memory.max"
            path = Path(group.lstrip("/"))
            for directory in (path, *path.parents):
                with suppress(OSError, ValueError):  # not mounted, or the value is "max"
                    yield int((root / "sys/fs/cgroup" / controller / directory / name).read_text())

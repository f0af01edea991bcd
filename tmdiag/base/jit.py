"""The numba compilation options and on-disk cache of all kernels."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching

# Kernels allocate nothing, so numba's reference counting (NRT) is disabled. It would cost two
# atomic operations for each array argument of each call.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# Importing tmu sets the root logger to DEBUG, at which numba prints megabytes as it compiles.
if not logging.getLogger("numba").level:
    logging.getLogger("numba").setLevel(logging.WARNING)


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """JIT-compile a function that Python calls, and cache its machine code on disk.

    It may call functions of its own file and of `machine/kernels`, whose hashes key the cache.
    """
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is available, so each process compiles
        dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """JIT-compile a function that only kernels call, to be inlined into them."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


class _ReadOnlyLocator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """The fallback locator: uses NUMBA_CACHE_DIR even if it is read-only, as in a container."""

    def ensure_cache_path(self) -> None:
        pass


class _KernelCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (*caching.CompileResultCacheImpl._locator_classes, _ReadOnlyLocator)


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Extends numba's cache to detect changes in functions that are inlined from other files."""

    _impl_class = _KernelCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _hash_values(self._impl.locator.get_source_stamp(), _hash_shared_sources())
        self._cache_file = _HashedCacheFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # the directory is read-only, or the disk is full
            super().save_overload(signature, compiled)


class _HashedCacheFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Cache files named by a hash of their key. numba's numbered files and shared index race:
    concurrent compilations can store one signature's code under another signature's number.
    """

    def load(self, key: Any) -> Any:
        try:
            return self._load_data(self._format_key(key))
        except OSError:
            return None

    def save(self, key: Any, data: Any) -> None:
        for path in Path(self._cache_path).glob(self._format_name("*")):
            if self._source_stamp not in path.name:
                path.unlink(missing_ok=True)
        self._save_data(self._format_key(key), data)

    def _format_key(self, key: Any) -> str:
        return self._format_name(f"{self._source_stamp}.{_hash_values(self._version, key)}")

    def _format_name(self, infix: str) -> str:
        return f"{self._index_name.removesuffix('.nbi')}.{infix}.nbc"


@cache
def _hash_shared_sources() -> str:
    paths = [Path(__file__), *sorted(Path(__file__).parents[1].glob("machine/kernels/*.py"))]
    return _hash_values(*(path.read_bytes() for path in paths))


def _hash_values(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

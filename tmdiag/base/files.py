"""Atomic writes, and reading compressed, zip and npz files with size checks and no unpickling."""

import bz2
import gzip
import io
import lzma
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from numpy.lib import format as npy

from tmdiag.base.arrays import Array
from tmdiag.base.errors import InputError
from tmdiag.base.limits import UNLIMITED, Limits

ZIP_MAGIC = b"PK"

_CODECS: dict[bytes, tuple[str, Callable[[io.BytesIO], Any]]] = {
    rb"\x1f\x8b": ("gzip", gzip.open),
    rb"BZh\d1AY&SY": ("bzip2", bz2.open),
    rb"\xfd7zXZ\0": ("xz", lzma.open),
}
_CHUNK_BYTES = 2**20
_MAX_MEMBERS = 100_000
# zipfile raises RuntimeError for an encrypted archive or an unsupported version.
_ARCHIVE_ERRORS = BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError
_HEADER_ERRORS = TokenError, OverflowError, SyntaxError, TypeError, ValueError


def write_atomically(path: Path, content: bytes) -> None:
    """Write to a temporary file and rename it, so that a failed write leaves `path` intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_zip(data: bytes) -> bool:
    return data.startswith(ZIP_MAGIC) and data[2:3] < b"\x09"


def decompress_file(data: bytes, limits: Limits = UNLIMITED) -> bytes:
    """Decompress gzip, bzip2, xz or a zip of one file. Other data is returned unchanged."""
    for magic, (name, open_file) in _CODECS.items():
        if re.match(magic, data):
            with _translate_read_errors(name), open_file(io.BytesIO(data)) as file:
                # A first pass only measures, so that an oversized file is never held in memory.
                while limits.maximums and file.read(_CHUNK_BYTES):
                    _check_size(file.tell(), limits)
                file.seek(0)
                return bytes(file.read())
    sizes = read_zip_sizes(data, limits) if is_zip(data) else {}
    names = [name for name in sizes if not re.search(r"/$|^__MACOSX/", name)]
    if len(names) == 1 and not names[0].endswith(".npy"):
        with _translate_read_errors("zip"), ZipFile(io.BytesIO(data)) as archive:
            return archive.open(names[0]).read(sizes[names[0]])
    return data


def read_zip_sizes(data: bytes, limits: Limits) -> dict[str, int]:
    """Return each member's declared size, which zipfile enforces, after checking the total."""
    with _translate_read_errors("zip, npz or xlsx"), ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
    if len(members) > _MAX_MEMBERS:
        raise InputError("", f"is a zip of more than {_MAX_MEMBERS:,} files")
    # zipfile does not bound the output size of the other compression methods.
    if {member.compress_type for member in members} - {ZIP_STORED, ZIP_DEFLATED}:
        raise InputError("", "is a zip file with a compression other than deflate; unpack it")
    _check_size(sum(member.file_size for member in members), limits)
    return {member.filename: member.file_size for member in members}


def read_npz(data: bytes, limits: Limits = UNLIMITED) -> dict[str, Array]:
    """Read the arrays of an npz file by name, rejecting object arrays and oversized shapes."""
    if not all(name.endswith(".npy") for name in read_zip_sizes(data, limits)):
        raise InputError("", "is a zip of several files, and neither npz nor xlsx; unpack it")
    with _translate_read_errors("npz"), ZipFile(io.BytesIO(data)) as archive:
        return {member.filename[:-4]: _read_npy(archive, member) for member in archive.infolist()}


def _check_size(n_bytes: int, limits: Limits) -> None:
    limits.check("bytes", n_bytes, "")
    limits.check("memory", 2 * n_bytes, "")


@contextmanager
def _translate_read_errors(format_name: str) -> Iterator[None]:
    """Re-raise the exceptions that a corrupt file causes as `InputError`."""
    try:
        yield
    except InputError:
        raise
    except _ARCHIVE_ERRORS + _HEADER_ERRORS as error:
        raise InputError("", f"is a damaged {format_name} file: {error}") from None


def _read_npy(archive: ZipFile, member: ZipInfo) -> Array:
    """Read one npy member after validating its header. Byte strings are decoded to str."""
    name, size = member.filename[:-4], member.file_size
    with archive.open(member) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            problem = "holds pickled objects, which are never loaded; save numbers or strings"
            raise InputError(name, problem)
        if dtype.kind not in "biufUSM" or not dtype.itemsize:
            raise InputError(name, f"has dtype {dtype}, not numbers, strings or dates")
        # An axis of length 0 counts as 1, or an empty array could declare any number of rows.
        if math.prod(max(1, length) for length in shape) * dtype.itemsize > max(size, 2**16):
            raise InputError(name, f"claims the shape {shape}, but has {size} bytes")
        file.seek(0)
        array: Array = npy.read_array(file, allow_pickle=False)
    return array.astype(str) if dtype.kind == "S" else array

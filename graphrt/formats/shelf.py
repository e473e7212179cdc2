"""Large weights, kept out of memory until something reads them.

A mapping of the user's own file would change with that file, and crash the process if it were cut short. So the bytes
are copied to a temporary file that has no name, and that is mapped. Its pages count as the process's memory only from
when they are read until `let_go`. Where there is no disk with room for it, the weights are read into memory. Those of a
model that was given as bytes stay there, since it may have been decrypted.
"""

import mmap
import os
import weakref
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from graphrt.forks import Lock
from graphrt.formats.buffers import ALIGNMENT, aligned_empty, freeze, frozen_copy, vouch_for
from graphrt.formats.system import KEEPS_MAPPINGS, is_on_disk, read_at

SMALLEST_MODEL = 16 * 2**20
_SMALLEST_TENSOR = 2**14
_WORTH_ALIGNING = 2**12  # Bytes. JAX shares an aligned array, but may as well copy a small one.
_SMALLEST_FILE = 256 * 2**20  # It takes room on the disk only as it is filled.
_LEFT_FREE = 2**30
CHUNK = 512 * 1024  # Small enough to be hashed and written while it is still in the CPU's cache.
_MAPPED_TOGETHER = 2 * 2**20  # Reading one page may map its neighbours, up to a huge page.


class _File(mmap.mmap):
    """It lives as long as any array in it does."""

    descriptor: int
    inode: int
    address: int


class Place(NamedTuple):
    """Where a shelved array starts."""

    descriptor: int
    inode: int
    offset: int


class Shelf:
    """Where one model's tensors are put while it is read. Several threads may fill it."""

    def __init__(self, is_open: bool = True) -> None:
        self._lock = Lock()
        self._bytes: Any = None  # All of the latest file.
        self._used = self._total = 0
        self._is_open = is_open

    def read(self, file: BinaryIO, start: int, length: int, hasher: Any = None) -> np.ndarray | None:
        """These bytes as an array that can never change, or None if the file ends before them."""
        if length < _WORTH_ALIGNING:
            data = bytearray(length)
            return np.frombuffer(bytes(data), np.uint8) if _fill(memoryview(data), file, start, hasher) else None
        if (room := self._room(length, os.fstat(file.fileno()).st_size)) is not None:
            buffer = np.empty(min(length, CHUNK), np.uint8).data
            for offset in range(0, length, CHUNK):
                if not _fill(chunk := buffer[: length - offset], file, start + offset, hasher):
                    return None
                if not self._write(chunk, room[offset:]):
                    break
            else:
                return room
            if hasher:
                hasher.reset()
        array = read_bytes(file, start, length, hasher)
        return None if array is None else freeze(array)

    def keep(self, data: np.ndarray) -> np.ndarray:
        """The same for a dense vector of bytes that is in memory."""
        if len(data) < _WORTH_ALIGNING:
            return np.frombuffer(data.tobytes(), np.uint8)
        room = self._room(len(data), 0)
        return room if room is not None and self._write(data.data, room) else frozen_copy(data)

    def _room(self, length: int, source_size: int) -> np.ndarray | None:
        if not self._is_open or length < _SMALLEST_TENSOR:
            return None
        with self._lock():
            self._total += length
            if self._bytes is None and max(self._total, source_size) < SMALLEST_MODEL:
                return None
            if self._bytes is None or self._used + length > len(self._bytes):
                self._bytes, self._used = _new_file(max(self._total, _SMALLEST_FILE)), 0
                if self._bytes is None:
                    self._is_open = False
                    return None
            start = self._used
            self._used += length + -length % ALIGNMENT
            return self._bytes[start : start + length]

    def _write(self, data: memoryview, room: np.ndarray) -> bool:
        """Not through the mapping, where a full disk would be a crash."""
        with suppress(OSError):
            if (place := place_of(room)) and os.pwrite(place.descriptor, data, place.offset) == len(data):
                return True
        self._is_open = False
        return False


NO_SHELF = Shelf(is_open=False)
"""It reads into memory."""


def read_bytes(file: BinaryIO, start: int, length: int, hasher: Any = None) -> np.ndarray | None:
    """These bytes as an aligned array in memory, or None if the file ends before them."""
    array = aligned_empty([length], np.uint8)
    filled = (_fill(array.data[at : at + CHUNK], file, start + at, hasher) for at in range(0, length, CHUNK))
    return array if all(filled) else None


def _fill(chunk: memoryview, file: BinaryIO, start: int, hasher: Any) -> bool:
    is_whole = read_at(file, start, chunk) == len(chunk)
    if hasher:
        hasher.update(chunk)
    return is_whole


def place_of(array: Any) -> Place | None:
    if (file := _file_of(array)) is None:
        return None
    return Place(file.descriptor, file.inode, array.__array_interface__["data"][0] - file.address)


def let_go(array: Any) -> None:
    """Give back the memory that reading `array` has taken, if it is shelved. Its values stay."""
    if (file := _file_of(array)) is not None and array.size:
        low, high = np.lib.array_utils.byte_bounds(array)
        start = max(low - _MAPPED_TOGETHER - file.address, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        with suppress(OSError):  # The application may have locked its pages.
            file.madvise(mmap.MADV_DONTNEED, start, high + _MAPPED_TOGETHER - file.address - start)


def _file_of(value: Any) -> _File | None:
    while type(value) is np.ndarray:
        value = value.base
    return value if type(value) is _File else None


def _new_file(size: int) -> np.ndarray | None:
    import shutil

    chosen = os.environ.get("GRAPHRT_WEIGHTS_DIR")
    if chosen == "off" or not KEEPS_MAPPINGS:
        return None
    for folder in [chosen] if chosen else [os.environ.get("TMPDIR") or "/tmp", "/var/tmp"]:
        with suppress(OSError):
            if is_on_disk(folder) and shutil.disk_usage(folder).free >= size + _LEFT_FREE:
                return _mapped(folder, size)
    return None


def _mapped(folder: str, size: int) -> np.ndarray | None:
    import tempfile

    with tempfile.TemporaryFile(dir=folder, buffering=0) as temporary:
        if 0 <= os.sysconf("SC_OPEN_MAX") // 2 < temporary.fileno():  # The rest are the application's.
            return None
        temporary.truncate(size)
        file = _File(temporary.fileno(), size, access=mmap.ACCESS_READ)
        file.descriptor, file.inode = os.dup(temporary.fileno()), os.fstat(temporary.fileno()).st_ino
    weakref.finalize(file, os.close, file.descriptor).atexit = False
    whole = np.ndarray(size, np.uint8, file)
    file.address = whole.__array_interface__["data"][0]
    return vouch_for(whole)

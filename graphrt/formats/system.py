"""All that differs between Linux, macOS and Windows about files: opening, locking, syncing, replacing and mapping."""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

KEEPS_MAPPINGS = sys.platform != "win32"
"""Whether a file may stay mapped. On Windows that would keep anybody from replacing or removing it."""

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    from graphrt.forks import Lock

    _READ, _WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000  # Kinds of access.
    _SHARED, _ALONE = 7, 0  # Others may read, write, rename and remove the file; or may not even open it.
    _NEW, _EXISTING, _EITHER = 1, 3, 4
    _DELETE_ON_CLOSE, _DENIED, _IN_USE = 0x04000000, 5, 32
    _PATIENCE = 5  # Seconds. Virus scanners and indexers hold a new file for a moment.

    _kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
    _kernel.CreateFileW.restype = wintypes.HANDLE
    _position = Lock()

    def _checked(succeeded: object, path: Path) -> None:
        if not succeeded:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code).strip(". \r\n"), str(path), code)

    def _open(path: Path, access: int, sharing: int, which: int, flags: int = 0) -> int:
        handle = _kernel.CreateFileW(str(path), wintypes.DWORD(access), sharing, None, which, flags, None)
        _checked(handle != wintypes.HANDLE(-1).value, path)
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def open_file(path: Path) -> BinaryIO:
        return open(path, "rb", opener=lambda *_: _open(path, _READ, _SHARED, _EXISTING))

    def create(path: Path) -> BinaryIO:
        return open(path, "xb", opener=lambda *_: _open(path, _WRITE, _SHARED, _NEW))

    def hold(file: BinaryIO) -> None:
        """Being open is enough."""

    def remove_unless_held(path: Path) -> None:
        os.close(_open(path, _DELETE, _ALONE, _EXISTING, _DELETE_ON_CLOSE))

    @contextmanager
    def folder_lock(folder: Path) -> Iterator[bool]:
        """A folder cannot be locked, so the lock is a file that nobody else can open, and that goes with its owner."""
        descriptor, denials = None, 0
        while descriptor is None and denials < 20:  # A file that is being removed is denied too, for a moment.
            try:
                descriptor = _open(folder / ".graphrt-lock.tmp", _WRITE, _ALONE, _EITHER, _DELETE_ON_CLOSE)
            except OSError as error:
                denials = 0 if error.winerror == _IN_USE else denials + 1
                time.sleep(0.01)
        try:
            yield descriptor is not None
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def replace(source: Path, target: Path) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not _kernel.MoveFileExW(str(source), str(target), 9):  # Replace the target, and write through.
            if ctypes.get_last_error() not in (_DENIED, _IN_USE):
                _checked(False, target)
            if _replace_open_file(source, target):
                return
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "a program has it open or mapped", str(target))
            time.sleep(0.01)

    def _replace_open_file(source: Path, target: Path) -> bool:
        """NTFS can do as POSIX does, if all who have the target open allow its removal, as graphrt does."""
        name = os.path.abspath(target).encode("utf-16-le", "surrogatepass")
        request = (3).to_bytes(16, "little") + len(name).to_bytes(4, "little") + name + bytes(4)  # FILE_RENAME_INFO
        with suppress(OSError), open(_open(source, _DELETE, _SHARED, _EXISTING), "rb", buffering=0) as file:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
            return bool(_kernel.SetFileInformationByHandle(handle, 22, request, len(request)))
        return False

    def sync(descriptor: int) -> None:
        os.fsync(descriptor)

    def sync_folder(folder: Path) -> None:
        """`replace` has written through."""

    def copy_permissions(source: Path, file: BinaryIO, path: Path) -> None:
        access_list, size = 4, wintypes.DWORD(2**17)
        description = ctypes.create_string_buffer(size.value)
        if _security.GetFileSecurityW(str(source), access_list, description, size, ctypes.byref(size)):
            _security.SetFileSecurityW(str(path), access_list, description)

    def read_at(file: BinaryIO, start: int, room: memoryview) -> int:
        with _position():
            before = os.lseek(file.fileno(), 0, os.SEEK_CUR)
            try:
                with open(file.fileno(), "rb", buffering=0, closefd=False) as raw:
                    raw.seek(start)
                    return raw.readinto(room) or 0
            finally:
                os.lseek(file.fileno(), before, os.SEEK_SET)

    def is_private(folder: Path) -> bool:
        return folder.resolve().is_relative_to(Path.home().resolve())  # A user's profile is closed to the others.

else:
    import fcntl

    def open_file(path: Path) -> BinaryIO:
        """For reading, in a way that lets others replace the file meanwhile."""
        return path.open("rb")

    def create(path: Path) -> BinaryIO:
        """A new file, which can be renamed and removed while it is open."""
        return path.open("xb")

    def hold(file: BinaryIO) -> None:
        """Mark the file as in use, until it is closed or the process ends."""
        _lock(file.fileno())

    def remove_unless_held(path: Path) -> None:
        with _opened(path, os.O_WRONLY | os.O_NONBLOCK) as descriptor:
            if _lock(descriptor, fcntl.LOCK_NB):
                path.unlink()

    @contextmanager
    def folder_lock(folder: Path) -> Iterator[bool]:
        """Keep out other threads and processes that ask for this lock. Yields False where the file system has none."""
        with _opened(folder) as descriptor:
            locked = _lock(descriptor)
            try:
                yield locked
            finally:
                if locked:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough once a child has been forked.

    def replace(source: Path, target: Path) -> None:
        """Rename in one step. Whoever has the target open goes on reading the old file."""
        os.replace(source, target)

    def sync(descriptor: int) -> None:
        if sys.platform == "darwin":  # Its fsync stops at the drive's cache. Not every file system has the full one.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)

    def sync_folder(folder: Path) -> None:
        with _opened(folder) as descriptor:
            try:
                sync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts cannot sync a folder.
                    raise

    def copy_permissions(source: Path, file: BinaryIO, path: Path) -> None:
        """Give `file`, at `path`, the mode and owner of `source`, if that exists and as far as that is allowed."""
        with suppress(OSError):
            status = source.stat()
            with suppress(OSError):
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))

    def read_at(file: BinaryIO, start: int, room: memoryview) -> int:
        """Read into `room`, and leave the file's position. Several threads may do so at once."""
        return os.preadv(file.fileno(), [room], start)

    def is_private(folder: Path) -> bool:
        """Whether no other user can write there."""
        status = folder.stat()
        return status.st_uid == os.getuid() and not status.st_mode & 0o022

    def _lock(descriptor: int, flags: int = 0) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        except OSError:
            return False
        return True

    @contextmanager
    def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
        descriptor = os.open(path, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def is_on_disk(folder: str) -> bool:
    """Whether the folder is neither in memory nor on a server, as far as the system says."""
    device, mounts = os.stat(folder).st_dev, Path("/proc/self/mountinfo")
    lines = mounts.read_text(errors="replace").splitlines() if mounts.exists() else []
    kinds = {line.split()[2]: line.partition(" - ")[2] for line in lines}
    kind = kinds.get(f"{os.major(device)}:{os.minor(device)}", "") if kinds else ""
    return not kind.startswith(("tmpfs", "ramfs", "nfs", "cifs", "smb", "fuse"))


def processor_features() -> str:
    """What machine code depends on: the processor's instructions where the system lists them, else the host's name."""
    import platform

    with suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="utf-8") as lines:
        return next(line for line in lines if line.startswith(("flags", "Features")))
    return f"{platform.node()} {platform.processor()}"

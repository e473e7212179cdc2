"""Writes that happen wholly or not at all: a sibling file, fsync, rename, then fsync of the folder."""

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats.neighbours import format_at, users_of
from graphrt.formats.reading import PathLike, as_path

_ADVICE = {
    errno.ENOENT: " Create its folder first.",
    errno.ENOSPC: " Free some space, or choose another disk.",
    errno.EDQUOT: " Free some space, or choose another disk.",
}


class Draft(NamedTuple):
    """A hidden file that is being written. It stays locked while its writer lives."""

    file: BinaryIO
    path: Path

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self, target: Path) -> None:
        """Give the synced draft its name, in the same folder."""
        os.replace(self.path, target)
        sync_folder(target.parent)


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A seekable file that replaces `path` if the block ends without an exception. Else `path` is untouched."""
    with drafting(path) as draft:
        yield draft.file
        draft.sync()
        draft.publish(target_of(path))


def write_bytes(path: PathLike, data: bytes) -> None:
    with writing(path) as file:
        file.write(data)


def refuse_replacing(path: PathLike, suffix: str) -> None:
    """Before a file of the format `suffix` is written: a slip in its name must not cost a model or its weights."""
    target = target_of(path)
    if not os.path.isfile(target):
        return
    found = format_at(as_path(path))
    if found not in (None, suffix):
        raise GraphrtError(
            f"Cannot write a {suffix} file to {path}: that would replace a {found} file. Choose another name."
        )
    names = {target, target_of(as_path(path).parent) / as_path(path).name} if found is None else ()
    for name in names:
        for _, model in users_of([name]):
            raise GraphrtError(f"Cannot write a {suffix} file to {path}: it belongs to {model}. Choose another name.")


def target_of(path: PathLike) -> Path:
    """The file that a write to `path` changes. A symbolic link is followed, and stays a link."""
    return Path(os.path.realpath(as_path(path)))


@contextmanager
def drafting(path: PathLike) -> Iterator[Draft]:
    """A draft beside `path`, with its permissions. It is removed unless published. OSError becomes GraphrtError."""
    target = target_of(path)
    try:
        check_replaceable(path, target)
        prefix = f".graphrt-{xxhash.xxh32_hexdigest(os.fsencode(target.name))}-"
        _remove_abandoned(target.parent, prefix)
        draft = _create(target.parent, prefix)
        try:
            copy_permissions(target, draft)
            yield draft
        finally:
            with suppress(OSError):
                draft.path.unlink()
            with suppress(OSError):  # Closing flushes again what a full disk has just refused.
                draft.file.close()
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "")
        raise GraphrtError(f"Cannot write {path}: {error.strerror or error}.{advice}") from error


def copy_permissions(source: Path, draft: Draft) -> None:
    """Give the draft the mode and owner of `source`, if that exists and as far as the file system allows."""
    with suppress(OSError):
        status = source.stat()
        with suppress(OSError):
            os.fchown(draft.file.fileno(), status.st_uid, status.st_gid)
        os.fchmod(draft.file.fileno(), stat.S_IMODE(status.st_mode))


def sync_folder(folder: Path) -> None:
    with _opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts cannot sync a folder.
                raise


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


def check_replaceable(path: PathLike, target: Path) -> None:
    if target.is_dir():
        raise GraphrtError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise GraphrtError(f"Cannot write {path}: it is a device or a pipe. Give the name of a regular file.")
    if target.exists() and not os.access(target, os.W_OK):
        raise GraphrtError(f"Cannot write {path}: it is read-only. Change its permissions, or choose another name.")


def _create(folder: Path, prefix: str) -> Draft:
    while True:
        path = folder / f"{prefix}{secrets.token_hex(6)}.tmp"
        file = path.open("xb")
        _lock(file.fileno())
        if path.exists():  # Until it was locked, another writer could take it for abandoned.
            return Draft(file, path)
        file.close()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove the drafts of writers that were killed: the lock goes with the process."""
    for name in os.listdir(folder):
        if name.startswith(prefix) and name.endswith(".tmp"):
            with suppress(OSError), _opened(folder / name, os.O_WRONLY | os.O_NONBLOCK) as descriptor:
                if _lock(descriptor, fcntl.LOCK_NB):
                    (folder / name).unlink()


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

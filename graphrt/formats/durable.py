"""Writes that happen wholly or not at all: a sibling file, fsync, rename, then fsync of the folder."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats import system
from graphrt.formats.neighbours import format_at, users_of
from graphrt.formats.reading import PathLike, as_path, target_of

_ADVICE = {
    errno.ENOENT: " Create its folder first.",
    errno.EBUSY: " Close that program, or choose another name.",
    errno.ENOSPC: " Free some space, or choose another disk.",
    errno.EDQUOT: " Free some space, or choose another disk.",
}


class Draft(NamedTuple):
    """A hidden file that is being written. It stays locked while its writer lives."""

    file: BinaryIO
    path: Path

    def sync(self) -> None:
        self.file.flush()
        system.sync(self.file.fileno())

    def publish(self, target: Path) -> None:
        """Give the synced draft its name, in the same folder."""
        system.replace(self.path, target)
        system.sync_folder(target.parent)

    def discard(self) -> None:
        """Remove it, unless it was published. Windows may list it until it is closed."""
        with suppress(OSError):
            self.path.unlink()
        with suppress(OSError):  # Closing flushes again what a full disk has just refused.
            self.file.close()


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
            system.copy_permissions(target, *draft)
            yield draft
        finally:
            draft.discard()
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "")
        raise GraphrtError(f"Cannot write {path}: {error.strerror or error}.{advice}") from error


def check_replaceable(path: PathLike, target: Path) -> None:
    if target.is_dir():
        raise GraphrtError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise GraphrtError(f"Cannot write {path}: it is a device or a pipe. Give the name of a regular file.")
    if target.exists() and not os.access(target, os.W_OK):
        raise GraphrtError(f"Cannot write {path}: it is read-only. Change its permissions, or choose another name.")


def _create(folder: Path, prefix: str) -> Draft:
    while True:
        path = folder / f"{prefix}{os.urandom(6).hex()}.tmp"
        file = system.create(path)
        system.hold(file)
        if path.exists():  # Until it was locked, another writer could take it for abandoned.
            return Draft(file, path)
        file.close()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove the drafts of writers that were killed: the lock goes with the process."""
    for name in os.listdir(folder):
        if name.startswith(prefix) and name.endswith(".tmp"):
            with suppress(OSError):
                system.remove_unless_held(folder / name)

"""Opening a file for reading, and saying what it is when it is not what was asked for."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

from graphrt.errors import GraphrtError
from graphrt.formats.system import folder_lock, open_file

PathLike: TypeAlias = str | os.PathLike[str]
T = TypeVar("T")

HEAD = 1024
"""How many of a file's first bytes tell its kind."""

INTERRUPTED = b"graphrt: this model was being replaced, and that did not finish."
"""How the notice starts that stands for a model while its files change. Neither protobuf nor JSON can start so."""

# A kind of file: the pattern that its first bytes match, and what to tell someone who gave it by mistake.
_KINDS = {
    "empty": (rb"\Z", "an empty file. Copy or download it again"),
    "interrupted": (re.escape(INTERRUPTED), "the notice of an export that was interrupted. Export the model again"),
    "program": (rb".\xa6format\xa7graphrt\xa7version", "a graphrt program. Open it with graphrt.load"),
    "checkpoint": (
        rb'....\0\0\0\0(\s*\{\s*["}]|[\s{]{1000})',
        "a checkpoint, which holds weights but no program. Give the model's file, or read it with graphrt.load_combine",
    ),
    "lfs": (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "a Git LFS pointer, not the file that it stands for. Run `git lfs pull`, or download the file itself",
    ),
    "openvino": (
        rb"(\xef\xbb\xbf)?(\s*<[?!][^>]*>)*\s*<net\s",
        "an OpenVINO model. Give the ONNX or Paddle model that it was made from",
    ),
    "pmml": (rb"(\xef\xbb\xbf)?(\s*<[?!][^>]*>)*\s*<PMML\s", "a PMML model. Export the model to ONNX"),
    "html": (
        rb"(\xef\xbb\xbf)?(\s*<[?!][^>]*>)*\s*(?i:<!doctype html|<html|<head|<body|<error)",
        "an HTML or XML page. The download saved a web page: use the link to the raw file",
    ),
    "xml": (rb"(\xef\xbb\xbf)?\s*<(\?xml|!--|!DOCTYPE)", "an XML file, and no format of graphrt's is XML"),
    "pytorch": (
        rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|code/|\.data/|archive_format|models/)|\x80\x02\x8a\x0a\x6c\xfc\x9c\x46",
        "a PyTorch file, which needs PyTorch's code to run. Export the model with torch.onnx.export, and give that",
    ),
    "numpy": (rb"\x93NUMPY|PK\x03\x04.{26}[^\0]{1,255}?\.npy", "a NumPy file, which holds arrays but no program"),
    "archive": (
        rb"PK\x03\x04|\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|.{257}ustar(\x0000|  \0)",
        "an archive. Unpack it, and give the model inside",
    ),
    "pickle": (
        rb"\x80[\x02-\x05][\x95}c(\]]",
        "a pickle, such as a .pdparams file, which holds weights but no program. Give the exported inference model, "
        "or make a checkpoint of a .pdparams file with `graphrt convert`",
    ),
    "gguf": (rb"GGUF", "a GGUF file, which holds weights but no program. Export the model to ONNX"),
    "hdf5": (rb"\x89HDF\r\n", "an HDF5 file, as Keras writes. Export the model to ONNX"),
    "tflite": (rb"....TFL3", "a TensorFlow Lite model. Convert it to ONNX"),
    "ort": (rb"....ORTM", "a model in ONNX Runtime's own .ort format. Give the .onnx file that it was made from"),
}


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise GraphrtError(f"Expected a path, as a str or a Path, but got a {type(path).__name__}.")
    if not os.fspath(path) or "\0" in os.fsdecode(path):
        raise GraphrtError(f"{os.fspath(path)!r} is not a path. Give the name of a file.")
    return Path(os.fsdecode(path))


def target_of(path: PathLike) -> Path:
    """The file that a write to `path` changes. A symbolic link is followed, and stays a link."""
    return Path(os.path.realpath(as_path(path)))


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """Open a regular file. An OSError or MemoryError in the block becomes a GraphrtError that names the file."""
    try:
        mode = as_path(path).stat().st_mode
        if not stat.S_ISREG(mode):  # Reading a pipe or a device may never end.
            found = "a folder" if stat.S_ISDIR(mode) else "a device or a pipe"
            raise GraphrtError(f"Cannot read {path}: it is {found}. Give the name of a regular file.")
        with open_file(as_path(path)) as file:
            yield file
    except OSError as error:
        raise GraphrtError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise GraphrtError(f"Cannot read {path}: it needs more memory than this process can get.") from error


def read_head(path: PathLike) -> bytes:
    with reading(path) as file:
        return file.read(HEAD)


def kind_of(head: bytes) -> str | None:
    """The kind of file that starts with these bytes, where they tell."""
    return next((kind for kind, (pattern, _) in _KINDS.items() if re.match(pattern, head, re.DOTALL)), None)


def kind_at(path: PathLike) -> str | None:
    """The same for a path, which need not be a file's."""
    return kind_of(read_head(path)) if os.path.isfile(path) else None


def read_whole(program: Path, read: Callable[[], T]) -> T:
    """What `read` makes of a model's files, with no replacement of the model between the first and the last."""
    before = identity(program)
    try:
        result = read()
        if identity(program) == before:
            return result
        del result
    except GraphrtError:
        if kind_at(program) != "interrupted" and identity(program) == before:
            raise
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(folder_lock(target_of(program).parent))  # Waits for a writer that is still alive.
        return read()


def identity(path: PathLike) -> tuple[int, ...] | None:
    """What changes when the file is replaced."""
    try:
        status = as_path(path).stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns


def old_model_folder(program: Path) -> Path:
    """Where a model of several files is kept while it is replaced."""
    return program.with_name(os.fsdecode(os.fsencode(program.name)[-240:]) + ".graphrt-old")


def wrong_kind(path: PathLike, head: bytes, wanted: str) -> GraphrtError:
    """The error for a file that is not `wanted`, such as "a checkpoint"."""
    if kind := kind_of(head):
        old = old_model_folder(real := Path(os.path.realpath(path))) / real.name
        more = f" The model from before is whole at {old}." if kind == "interrupted" and old.exists() else ""
        return GraphrtError(f"{path} is {_KINDS[kind][1]}.{more}")
    return GraphrtError(f"{path} is not {wanted}, or its start is damaged: it begins with {head[:16]!r}.")


def damaged(path: PathLike, finding: str) -> GraphrtError:
    return GraphrtError(f"{path} is damaged: {finding}. Copy or download it again, or restore it from a backup.")


def too_new(path: PathLike, found: object, supported: int) -> GraphrtError:
    return GraphrtError(
        f"{path} has format version {found}, which is newer than the version {supported} that this graphrt reads. "
        "Upgrade graphrt."
    )

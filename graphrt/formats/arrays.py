"""NumPy's .npy and .npz files. `np.savez` cannot take every name, and neither it nor `np.load` knows bfloat16."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.formats.durable import refuse_replacing, writing
from graphrt.formats.reading import HEAD, PathLike, kind_of, reading, wrong_kind
from graphrt.ir import dtype_name, is_float


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    with _opened(path, b"PK", "an .npz") as file, zipfile.ZipFile(file) as archive:
        return {item.filename.removesuffix(".npy"): _read(archive.open(item)) for item in archive.infolist()}


def read_npy(path: PathLike) -> np.ndarray:
    with _opened(path, b"\x93NUMPY", "an .npy") as file:
        return _read(file)


def write_npz(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """An array of a dtype that NumPy lacks is widened, which changes no value."""
    refuse_replacing(path, ".npz")
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name or len(name.encode()) > 65_000:
                raise GraphrtError(f"An .npz file cannot hold the name {name[:80]!r}. Run this model from Python.")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(
                    entry, array.astype(str if array.dtype.kind == "O" else storable(array.dtype), copy=False)
                )


def storable(dtype: Any) -> np.dtype:
    """The dtype that stands for `dtype` in NumPy's files."""
    if np.dtype(dtype).type.__module__ == "numpy":
        return np.dtype(dtype)
    return np.dtype("float32" if is_float(dtype) else "uint8" if dtype_name(dtype).startswith("u") else "int8")


def _read(file: IO[bytes]) -> np.ndarray:
    return np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def _opened(path: PathLike, magic: bytes, wanted: str) -> Iterator[IO[bytes]]:
    with reading(path) as file:
        head = file.read(HEAD)
        if kind_of(head) in ("empty", "lfs", "html", "xml"):
            raise wrong_kind(path, head, wanted)
        if not head.startswith(magic) or kind_of(head) == "pytorch":
            raise GraphrtError(
                f"{path} is not {wanted} file. Save named arrays with np.savez, or one array with np.save."
            )
        file.seek(0)
        try:
            yield file
        except Exception as error:  # Between them, zipfile, zlib and NumPy raise a dozen kinds.
            if "allow_pickle" in str(error):
                raise GraphrtError(
                    f"{path} holds Python objects, which are never read, because a pickle can run code. "
                    "Save arrays of numbers: np.savez(path, **arrays), not np.savez(path, arrays)."
                ) from error
            raise GraphrtError(f"{path} is cut short, damaged, or not {wanted} file ({error}).") from error

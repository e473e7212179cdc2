"""Named tensors in one file, in the safetensors layout, each with a checksum."""

import mmap as mmap_module
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, BinaryIO

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats.buffers import ALIGNMENT, freeze, frozen_copy
from graphrt.formats.checkpoint_header import (
    METADATA,
    RESERVED,
    Entry,
    Header,
    encode_header,
    make_header,
    mismatch,
    parse_header,
    room_for,
    unreadable_tensor,
)
from graphrt.formats.durable import refuse_replacing, writing
from graphrt.formats.program_file import binding_in
from graphrt.formats.reading import PathLike, damaged, read_head, reading, target_of
from graphrt.formats.shelf import CHUNK, Shelf, read_bytes
from graphrt.formats.system import KEEPS_MAPPINGS
from graphrt.ir import DTYPES, dtype_name
from graphrt.ir.verify import MAX_RANK

Place = Callable[[str, np.ndarray], Any]

_MOST_HELD = 64 * 2**20  # Bytes of tensors that wait to be written or placed.
_READERS, _WORTH_THREADS = 4, 16 * 2**20


def save_combine(params: Mapping[str, Any], path: PathLike, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write named arrays to one file, atomically and durably. Each is taken from `params` once, in order."""
    refuse_replacing(path, ".safetensors")
    with writing(path) as file:
        _refuse_replacing_a_models_weights(path)
        write_tensors(file, params, metadata, path)


def _refuse_replacing_a_models_weights(path: PathLike) -> None:
    """A saved model accepts no other weights than its own, so it would be lost with them."""
    target = target_of(path)
    for model in target.parent.glob("*.[gG][rR][tT]") if target.exists() else ():
        binding = binding_in(read_head(model)) if model.is_file() and os.access(model, os.R_OK) else None
        if binding is not None and binding.file == target.name:
            raise GraphrtError(
                f"Cannot write {path}: it holds the weights of {model}. Choose another name, or replace both with "
                "graphrt.Model(program, params).save(model)."
            )


def read_checkpoint(
    path: PathLike, names: Iterable[str] | None = None, *, mmap: bool = False, place: Place | None = None
) -> dict[str, Any]:
    """The verified tensors, in the saved order or that of `names`, as 64-byte-aligned NumPy arrays.

    With `mmap` they are read-only, and views of the file but on Windows.
    `place(name, array)` replaces each as soon as it is verified.
    """
    with reading(path) as file:
        return read_tensors(file, parse_header(file, path), path, names, mmap=mmap, place=place)


def read_header(path: PathLike) -> Header:
    """A checkpoint's names, types and metadata, without its data."""
    with reading(path) as file:
        return parse_header(file, path)


def write_tensors(
    file: BinaryIO, params: Mapping[str, Any], metadata: Mapping[str, str] | None, path: PathLike
) -> Header:
    """Write the data, then go back for the header."""
    names, metadata = _checked_names(params, path), _checked_metadata(metadata, path)
    start = file.seek(room_for(names, metadata))
    entries: dict[str, Entry] = {}

    def write(name: str, array: np.ndarray) -> None:
        data = _bytes_of(array)
        entries[name] = Entry(dtype_name(array.dtype), array.shape, file.tell() - start, xxhash.xxh3_64_hexdigest(data))
        file.write(data)

    # The layout allows no gaps, so a tensor of an odd size would misalign all after it. Those go last, memory allowing.
    held: dict[str, np.ndarray] = {}
    held_bytes = 0
    for name in names:
        array = _as_array(name, params[name], path)
        if array.nbytes % ALIGNMENT and held_bytes + array.nbytes <= _MOST_HELD:
            held[name] = array.copy()  # A mapping that makes its values on demand may reuse its buffer.
            held_bytes += array.nbytes
        else:
            write(name, array)
        del array
    for name in sorted(held, key=lambda name: -held[name].itemsize):
        write(name, held[name])
    header = make_header({name: entries[name] for name in names}, metadata, start)
    file.seek(0)
    file.write(encode_header(header, path))
    return header


def read_tensors(
    file: BinaryIO,
    header: Header,
    path: PathLike,
    names: Iterable[str] | None = None,
    *,
    mmap: bool = False,
    place: Place | None = None,
    shelf: Shelf | None = None,
) -> dict[str, Any]:
    wanted = _selected(header, names, path)
    mapping = mmap_module.mmap(file.fileno(), 0, access=mmap_module.ACCESS_READ) if mmap and KEEPS_MAPPINGS else None

    def load(name: str) -> np.ndarray:
        entry = header.tensors[name]
        start = header.size + entry.offset
        array, checksum = _read(file, start, entry, path, shelf) if mapping is None else _view(mapping, start, entry)
        if entry.checksum not in (None, checksum):
            raise mismatch(path, f"the data of tensor {name!r} does not match its checksum", header.resaved)
        return freeze(array) if mmap and mapping is None else array

    tensors = {}
    with _readers(sum(header.tensors[name].nbytes for name in wanted)) as pool:
        for batch in _batches(header, wanted):
            started = {name: pool.submit(load, name) for name in batch if pool and header.tensors[name].nbytes >= CHUNK}
            for name in batch:
                array = started.pop(name).result() if name in started else load(name)
                tensors[name] = array if place is None else place(name, array)
                del array
    return tensors


def _readers(size: int) -> Any:
    """New memory's page faults take most time, and threads share them, if that saves more than importing the pool."""
    if size < _WORTH_THREADS:
        return nullcontext()
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(min(_READERS, os.cpu_count() or 1))


def _batches(header: Header, names: list[str]) -> Iterator[list[str]]:
    """Runs of names that may be in memory together. A larger tensor is a run of its own."""
    batch: list[str] = []
    size = 0
    for name in names:
        size += (nbytes := header.tensors[name].nbytes)
        if size > _MOST_HELD:
            yield batch
            batch, size = [], nbytes
        batch.append(name)
    yield batch


def _read(file: BinaryIO, start: int, entry: Entry, path: PathLike, shelf: Shelf | None) -> tuple[np.ndarray, str]:
    """Without a shelf, the array is the caller's to write to."""
    hasher = xxhash.xxh3_64()
    if (raw := (shelf.read if shelf else read_bytes)(file, start, entry.nbytes, hasher)) is None:
        raise damaged(path, "it was truncated while it was being read")
    return raw.view(DTYPES[entry.dtype]).reshape(entry.shape), hasher.hexdigest()


def _view(mapping: mmap_module.mmap, start: int, entry: Entry) -> tuple[np.ndarray, str | None]:
    data = np.frombuffer(mapping, np.uint8, entry.nbytes, start)
    array = data.view(DTYPES[entry.dtype]).reshape(entry.shape)
    checksum = None if entry.checksum is None else xxhash.xxh3_64_hexdigest(data.data)
    return frozen_copy(array) if start % ALIGNMENT else array, checksum


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _selected(header: Header, names: Iterable[str] | None, path: PathLike) -> list[str]:
    names = [*header.tensors, *header.unreadable] if names is None else names
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in wanted:
        if isinstance(name, str) and name in header.unreadable:
            raise unreadable_tensor(path, name, header.unreadable[name])
    if missing := [name for name in wanted if not isinstance(name, str) or name not in header.tensors]:
        import difflib

        close = difflib.get_close_matches(str(missing[0]), header.tensors, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "`graphrt inspect` lists what it holds."
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise GraphrtError(f"{path} has no tensor named {', '.join(map(repr, missing[:5]))}{more}. {advice}")
    return list(dict.fromkeys(map(str, wanted)))


def _checked_names(params: Mapping[str, Any], path: PathLike) -> list[str]:
    if not isinstance(params, Mapping):
        raise GraphrtError(f"Cannot write {path}: expected {{name: array}}, but got a {type(params).__name__}.")
    names = list(params)
    for name in names:
        if not _is_text(name) or name == METADATA:
            raise GraphrtError(f"Cannot write {path}: {name!r} cannot name a tensor. Use any text but {METADATA!r}.")
    return names


def _checked_metadata(metadata: Mapping[str, str] | None, path: PathLike) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise GraphrtError(f"Cannot write {path}: metadata is {{str: str}}, but got a {type(metadata).__name__}.")
    for key, value in (metadata or {}).items():
        if not _is_text(key) or not _is_text(value) or key.startswith(RESERVED):
            raise GraphrtError(
                f"Cannot write {path}: the metadata has {key!r}: {value!r}. "
                f"Keys and values must be strings, and keys that start with {RESERVED!r} are reserved."
            )
    return dict(sorted((metadata or {}).items()))


def _is_text(value: Any) -> bool:
    """Whether `value` is a string that UTF-8 can hold."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _as_array(name: str, value: Any, path: PathLike) -> np.ndarray:
    """`value` as a row-major array in the machine's byte order."""
    try:
        array = np.asarray(value)
        if array.ndim > MAX_RANK:
            raise GraphrtError(f"Its rank is {array.ndim}, and the limit is {MAX_RANK}.")
        if array.dtype.kind == "O":
            raise GraphrtError("A checkpoint holds numbers, not strings or other objects.")
        return np.asarray(array, DTYPES[dtype_name(array.dtype)], order="C")
    except (GraphrtError, ValueError, TypeError, RuntimeError) as error:
        raise GraphrtError(
            f"Cannot write {path}: {name!r} is a {type(value).__name__} that cannot be saved as a tensor. {error}"
        ) from error

"""The JSON header of a checkpoint: the safetensors layout, with checksums in its metadata. See docs/formats.md."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats.buffers import ALIGNMENT
from graphrt.formats.reading import HEAD, PathLike, damaged, kind_of, too_new, wrong_kind
from graphrt.ir import DTYPES, TensorType
from graphrt.ir.verify import MAX_RANK

VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
MAX_CONTAINERS = 3_000_000  # Bounds the memory that parsing takes. A tensor has three.
METADATA = "__metadata__"
RESERVED = "graphrt."

_CODES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int  # From the end of the header.
    checksum: str | None  # None in a plain safetensors file.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


class Header(NamedTuple):
    tensors: dict[str, Entry]  # In the saved order.
    metadata: dict[str, str]  # The saver's own.
    checksum: str | None  # Of the two above, and so of the whole content. None in a plain safetensors file.
    size: int  # In bytes, with the length before it: where the data starts.


def room_for(names: Iterable[str], metadata: Mapping[str, str]) -> int:
    """A header size that is enough whatever the tensors are, so that they can be written as they come."""
    longest_shape = 2 * MAX_RANK + 20  # The sizes multiply to less than 2**63.
    per_tensor = len(':{"dtype":"F8_E4M3FNUZ","shape":[],"data_offsets":[,]},') + longest_shape + 2 * 16 + 32
    size = 160 + len(_dump(metadata)) + sum(len(_dump(name)) + per_tensor for name in names)
    return min(size + -size % ALIGNMENT, MAX_HEADER_BYTES)


def make_header(tensors: dict[str, Entry], metadata: dict[str, str], size: int) -> Header:
    content = [
        [[name, entry.dtype, entry.shape, entry.checksum] for name, entry in sorted(tensors.items())],
        sorted(metadata.items()),
    ]
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":")).encode())
    return Header(tensors, metadata, checksum, size)


def encode_header(header: Header, path: PathLike) -> bytes:
    marks = [
        f"{entry.checksum}" if entry.dtype in _CODES else f"{entry.checksum}:{entry.dtype}"
        for _, entry in sorted(header.tensors.items())
    ]
    ours = {"version": str(VERSION), "checksum": header.checksum, "tensors": " ".join(marks)}
    fields: dict[str, Any] = {METADATA: {RESERVED + key: value for key, value in ours.items()} | header.metadata}
    for name, entry in header.tensors.items():
        code, shape = _stored_as(entry.dtype, entry.shape)
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": (entry.offset, entry.offset + entry.nbytes)}
    text = _dump(fields)
    if len(text) + 8 > header.size or _containers(text) > MAX_CONTAINERS:
        raise GraphrtError(
            f"Cannot write {path}: its names and metadata pass the header's limits of {MAX_HEADER_BYTES:,} bytes and "
            f"{MAX_CONTAINERS:,} brackets. Split the tensors over several files."
        )
    return (header.size - 8).to_bytes(8, "little") + text.ljust(header.size - 8)


def parse_header(file: BinaryIO, path: PathLike) -> Header:
    """Read the header, and check it against its checksum and the file's size."""
    total = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(HEAD)
    if kind_of(head) != "checkpoint":
        raise wrong_kind(path, head, "a checkpoint")
    size = 8 + int.from_bytes(head[:8], "little")
    if size > total:
        raise damaged(path, f"it is truncated, with {total:,} bytes where its header alone needs {size:,}")
    if size - 8 > MAX_HEADER_BYTES:
        raise GraphrtError(f"{path} has a header of {size - 8:,} bytes, and the limit is {MAX_HEADER_BYTES:,}.")
    file.seek(8)
    fields = _load(file.read(size - 8), path)
    metadata = fields.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged(path, "its metadata is not a map of strings")
    ours = {key.removeprefix(RESERVED): metadata.pop(key) for key in list(metadata) if key.startswith(RESERVED)}
    if ours:
        _check_version(ours.get("version", ""), path)
    tensors = {name: _entry(name, field, path) for name, field in fields.items()}
    _check_layout(tensors, total - size, path)
    if not ours:  # We write three such keys, so no flipped bit makes one of our files a plain one.
        return Header(tensors, metadata, None, size)
    header = make_header(_with_marks(tensors, ours.get("tensors", "").split(), path), metadata, size)
    if header.checksum != ours.get("checksum"):
        raise damaged(path, "its names, shapes, dtypes or metadata do not match their checksum")
    return header


def _stored_as(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """A dtype that safetensors lacks is listed as one that it has, so that the library still opens the file."""
    if dtype == "complex128":
        return "F64", (*shape, 2)
    return _CODES.get(dtype, "U8"), shape


def _dump(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _load(text: bytes, path: PathLike) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {}
        for key, value in pairs:
            if key in fields:
                raise damaged(path, f"its header lists {key!r} twice")
            fields[key] = value
        return fields

    if _containers(text) > MAX_CONTAINERS:
        raise GraphrtError(f"{path} has more than the limit of {MAX_CONTAINERS:,} brackets in its header.")
    try:
        return json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its header is not valid JSON ({error})") from error


def _check_version(version: str, path: PathLike) -> None:
    if version.isdecimal() and len(version) < 10 and int(version) > VERSION:
        raise too_new(path, version, VERSION)
    if version != str(VERSION):
        raise damaged(path, "it has no format version")


def _entry(name: str, field: Any, path: PathLike) -> Entry:
    if not isinstance(field, dict) or not isinstance(field.get("dtype"), str):
        raise damaged(path, f"tensor {name!r} has no dtype")
    code, shape, offsets = field["dtype"], field.get("shape", ""), field.get("data_offsets", "")
    if code not in _DTYPES:
        raise GraphrtError(f"{path} gives tensor {name!r} the dtype {code!r}. graphrt reads {', '.join(_DTYPES)}.")
    if not (_are_sizes(shape, MAX_RANK + 1) and _are_sizes(offsets, 2) and len(offsets) == 2):
        raise damaged(path, f"tensor {name!r} has no valid shape and offsets")
    entry = Entry(_DTYPES[code], tuple(shape), offsets[0], None)
    if entry.nbytes != offsets[1] - offsets[0] or math.prod(filter(None, shape)) >= 2**59:
        raise damaged(path, f"tensor {name!r} is {entry.type}, but is given {offsets[1] - offsets[0]:,} bytes")
    return entry


def _are_sizes(values: Any, most: int) -> bool:
    return isinstance(values, list) and len(values) <= most and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _check_layout(tensors: dict[str, Entry], available: int, path: PathLike) -> None:
    end = 0
    for offset, nbytes, name in sorted((entry.offset, entry.nbytes, name) for name, entry in tensors.items()):
        if offset != end:
            raise damaged(path, f"tensor {name!r} starts at byte {offset:,}, but the one before it ends at {end:,}")
        end += nbytes
        if end > available:
            raise damaged(path, f"it is truncated, and ends {end - available:,} bytes short of the end of {name!r}")
    if end != available:
        raise damaged(path, f"it has {available - end:,} bytes after its last tensor")


def _with_marks(tensors: dict[str, Entry], marks: list[str], path: PathLike) -> dict[str, Entry]:
    """Give each tensor its checksum, and its true dtype."""
    if len(marks) != len(tensors):
        raise damaged(path, f"it has {len(tensors)} tensors but {len(marks)} checksums")
    marked = dict(tensors)
    for (name, stored), mark in zip(sorted(tensors.items()), marks, strict=True):
        checksum, _, dtype = mark.partition(":")
        dtype = dtype or stored.dtype
        shape = stored.shape[:-1] if dtype == "complex128" else stored.shape
        if dtype not in DTYPES or _stored_as(dtype, shape) != (_CODES[stored.dtype], stored.shape):
            raise damaged(path, f"tensor {name!r} is marked as {dtype!r}, but stored as {stored.type}")
        marked[name] = Entry(dtype, shape, stored.offset, checksum)
    return marked

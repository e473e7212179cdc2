"""The JSON header of a checkpoint: the safetensors layout, with checksums in its metadata. See docs/formats.md."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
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
    unreadable: Mapping[str, str] = MappingProxyType({})  # Tensors of a dtype that graphrt lacks, with its code.
    resaved: bool = False  # Whether another program wrote the file, and carried our checksums over.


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
    fields = _load(text := file.read(size - 8), path)
    metadata = fields.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged(path, "its metadata is not a map of strings")
    ours = {key.removeprefix(RESERVED): metadata.pop(key) for key in list(metadata) if key.startswith(RESERVED)}
    if "version" in ours:
        _refuse_newer(ours["version"], path)
    spans = {name: _span(name, field, path) for name, field in fields.items()}
    unreadable = {name: field["dtype"] for name, field in fields.items() if field["dtype"] not in _DTYPES}
    tensors = {name: _entry(name, field, path) for name, field in fields.items() if name not in unreadable}
    _check_layout(spans, total - size, path)
    if not ours:  # We write three such keys, so no flipped bit makes one of our files a plain one.
        return Header(tensors, metadata, None, size, unreadable)
    resaved = not text.endswith(b" " * 8)  # The library pads to a multiple of 8, and `room_for` always leaves more.
    if ours.get("version") != str(VERSION):
        raise mismatch(path, "it has no format version", resaved)
    if unreadable:
        raise mismatch(path, f"tensor {min(unreadable)!r} has a dtype that graphrt never writes", resaved)
    header = make_header(_with_marks(tensors, ours.get("tensors", "").split(), path, resaved), metadata, size)
    if header.checksum != ours.get("checksum"):
        raise mismatch(path, "its names, shapes, dtypes or metadata do not match their checksum", resaved)
    return header._replace(resaved=resaved)


def mismatch(path: PathLike, finding: str, resaved: bool) -> GraphrtError:
    """The error for content that is not what the checksums were made from."""
    if not resaved:
        return damaged(path, finding)
    return GraphrtError(
        f"{path} was saved again by another program, such as the safetensors library, which kept graphrt's checksums "
        f"of the earlier content: {finding}. If that change is meant, save it without the metadata keys that start "
        f"with {RESERVED!r}, as in safetensors.numpy.save_file(safetensors.numpy.load_file(path), new_path)."
    )


def unreadable_tensor(path: PathLike, name: str, code: str) -> GraphrtError:
    return GraphrtError(
        f"{path} gives tensor {name!r} the dtype {code!r}. graphrt reads {', '.join(_DTYPES)}. "
        "To read the other tensors, give their names: load_combine(path, names)."
    )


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


def _refuse_newer(version: str, path: PathLike) -> None:
    if version.isdecimal() and len(version) < 10 and int(version) > VERSION:
        raise too_new(path, version, VERSION)


def _span(name: str, field: Any, path: PathLike) -> tuple[int, int]:
    """Where a tensor of any dtype starts and ends. Checks the form of its whole field."""
    if not isinstance(field, dict) or not isinstance(field.get("dtype"), str):
        raise damaged(path, f"tensor {name!r} has no dtype")
    shape, offsets = field.get("shape", ""), field.get("data_offsets", "")
    if (
        not (_are_sizes(shape, MAX_RANK + 1) and _are_sizes(offsets, 2) and len(offsets) == 2)
        or offsets[0] > offsets[1]
    ):
        raise damaged(path, f"tensor {name!r} has no valid shape and offsets")
    return offsets[0], offsets[1]


def _entry(name: str, field: dict[str, Any], path: PathLike) -> Entry:
    shape, (start, end) = field["shape"], field["data_offsets"]
    entry = Entry(_DTYPES[field["dtype"]], tuple(shape), start, None)
    if entry.nbytes != end - start or math.prod(filter(None, shape)) >= 2**59:
        raise damaged(path, f"tensor {name!r} is {entry.type}, but is given {end - start:,} bytes")
    return entry


def _are_sizes(values: Any, most: int) -> bool:
    return isinstance(values, list) and len(values) <= most and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _check_layout(spans: dict[str, tuple[int, int]], available: int, path: PathLike) -> None:
    end = 0
    for (offset, stop), name in sorted((span, name) for name, span in spans.items()):
        if offset != end:
            raise damaged(path, f"tensor {name!r} starts at byte {offset:,}, but the one before it ends at {end:,}")
        end = stop
        if end > available:
            raise damaged(path, f"it is truncated, and ends {end - available:,} bytes short of the end of {name!r}")
    if end != available:
        raise damaged(path, f"it has {available - end:,} bytes after its last tensor")


def _with_marks(tensors: dict[str, Entry], marks: list[str], path: PathLike, resaved: bool) -> dict[str, Entry]:
    """Give each tensor its checksum, and its true dtype."""
    if len(marks) != len(tensors):
        raise mismatch(path, f"it has {len(tensors)} tensors but {len(marks)} checksums", resaved)
    marked = dict(tensors)
    for (name, stored), mark in zip(sorted(tensors.items()), marks, strict=True):
        checksum, _, dtype = mark.partition(":")
        dtype = dtype or stored.dtype
        shape = stored.shape[:-1] if dtype == "complex128" else stored.shape
        if dtype not in DTYPES or dtype == "string" or _stored_as(dtype, shape) != (_CODES[stored.dtype], stored.shape):
            raise mismatch(path, f"tensor {name!r} is marked as {dtype!r}, but stored as {stored.type}", resaved)
        marked[name] = Entry(dtype, shape, stored.offset, checksum)
    return marked

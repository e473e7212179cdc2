"""Paddle's parameter files: tensor records back to back, without names, in the order of the sorted names."""

import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from graphrt.convert.paddle import proto
from graphrt.errors import GraphrtError
from graphrt.formats.reading import kind_of, read_head, reading, wrong_kind
from graphrt.formats.shelf import NO_SHELF, Shelf
from graphrt.ir import DTYPES, TensorType

_MAX_DESCRIPTION_BYTES = 1024


class Record(NamedTuple):
    """Where a tensor's data lies in its file."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    start: int = 0  # Of its header.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def index_records(path: Path, types: Mapping[str, TensorType]) -> list[Record]:
    """Check that the file holds exactly these tensors, without reading their data."""
    records: list[Record] = []
    with reading(path) as file:
        end = os.fstat(file.fileno()).st_size
        for name in sorted(types):
            try:
                records.append(_next_record(file, end, name, types[name]))
            except GraphrtError as error:
                if not records and kind_of(head := read_head(path)):
                    raise wrong_kind(path, head, "a Paddle weights file") from error
                raise GraphrtError(
                    f"{path} fails at the tensor {name!r} ({len(records) + 1} of {len(types)}). {error} "
                    "Use the complete weights file that was exported with this program."
                ) from error
        if file.tell() != end:
            last = f"its last tensor, {records[-1].name!r}" if records else "none"
            raise GraphrtError(
                f"{path} holds {end - file.tell():,} bytes more than the program needs, after {last}. "
                "Use the weights file that was exported with this program."
            )
    return records


def read_records(path: Path, records: Iterable[Record], shelf: Shelf = NO_SHELF) -> dict[str, np.ndarray]:
    """Read each tensor straight into a read-only buffer that JAX can share."""
    arrays = {}
    with reading(path) as file:
        for record in records:
            if (raw := shelf.read(file, record.offset, record.size)) is None:
                raise GraphrtError(f"{path} changed while the tensor {record.name!r} was being read. Try again.")
            arrays[record.name] = raw.view(record.dtype).reshape(record.shape)
    return arrays


def _next_record(file: BinaryIO, end: int, name: str, expected: TensorType) -> Record:
    def skip(count: int) -> int:
        start = file.tell()
        if count > end - start:
            raise GraphrtError(f"The file ends {count - (end - start):,} bytes too early for it.")
        file.seek(start + count)
        return start

    def read(count: int) -> bytes:
        file.seek(skip(count))
        return file.read(count)

    first = file.tell()
    version, levels = struct.unpack("<IQ", read(12))
    if version or levels > 8:
        raise GraphrtError(f"No tensor record starts at byte {file.tell() - 12:,}.")
    for _ in range(levels):  # Sequence offsets, which mean nothing for a weight.
        skip(*struct.unpack("<Q", read(8)))
    version, length = struct.unpack("<II", read(8))
    if version or not 0 < length <= _MAX_DESCRIPTION_BYTES:
        raise GraphrtError(f"The record's header is damaged at byte {file.tell() - 8:,}.")
    found = proto.tensor_type(proto.parse("TensorDesc", read(length)))
    shape = tuple(n for n in found.shape or () if isinstance(n, int))
    if found.dtype is None or shape != found.shape or not _fits(found, expected):
        raise GraphrtError(f"The file holds {found}, but the program needs {expected}.")
    record = Record(name, DTYPES[found.dtype], shape, file.tell(), first)
    skip(record.size)
    return record


def _fits(found: TensorType, expected: TensorType) -> bool:
    is_quantized = expected.dtype == "float32" and found.dtype == "int8"  # PaddleSlim leaves the declaration as it was.
    if expected.dtype not in (None, found.dtype) and not is_quantized:
        return False
    if expected.shape is None or {found.shape, expected.shape} == {(), (1,)}:  # Before 2.5, a scalar had shape [1].
        return True
    shape = found.shape or ()
    if len(expected.shape) == 1 and shape == (1, *expected.shape):  # PaddleSlim's scales are a row, declared a vector.
        return True
    return len(shape) == len(expected.shape) and all(m in (None, n) for n, m in zip(shape, expected.shape, strict=True))

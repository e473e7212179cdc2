"""The data of the tensors that an ONNX file stores."""

from __future__ import annotations

import math
import os
import stat
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from graphrt.convert.onnx.messages import EXTERNAL, is_message
from graphrt.convert.onnx.types import dtype_of
from graphrt.convert.onnx.wire import OnDisk
from graphrt.errors import GraphrtError
from graphrt.formats.buffers import aligned_empty, freeze, frozen_copy
from graphrt.formats.reading import kind_of, read_head, reading, wrong_kind
from graphrt.formats.shelf import NO_SHELF, Shelf, let_go
from graphrt.ir import DTYPES
from graphrt.ir.strings import as_strings
from graphrt.ir.verify import MAX_RANK

if TYPE_CHECKING:
    import onnx

MAX_SPARSE_BYTES = 2**30
PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_FIELDS = {
    **dict.fromkeys(("float32", "complex64"), ("float_data", "float32")),
    **dict.fromkeys(("float64", "complex128"), ("double_data", "float64")),
    **dict.fromkeys(("uint32", "uint64"), ("uint64_data", "uint64")),
    "int64": ("int64_data", "int64"),
}


class Extent(NamedTuple):
    """Where a tensor's external data is."""

    path: Path
    offset: int
    length: int


def shape_of(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> tuple[int, ...]:
    shape = tuple(tensor.dims[:])
    if shape and (len(shape) > MAX_RANK or min(shape) < 0 or math.prod(filter(None, shape)) >= 2**56):
        raise GraphrtError(f"It declares the impossible shape {list(shape)[: MAX_RANK + 1]}.")
    return shape


def stored_size(tensor: onnx.TensorProto) -> int:
    """How many bytes the tensor takes as raw data."""
    return _size(dtype_of(tensor.data_type), shape_of(tensor))


def _size(dtype: str, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * PACKED_BITS.get(dtype, 8 * DTYPES[dtype].itemsize) // 8)


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == EXTERNAL


def plain_bytes(tensor: Any, dtype: str, count: int) -> bytes | None:
    """The tensor's data, if that is in the message, and is just the bytes of its `count` elements."""
    if dtype in (*PACKED_BITS, "bool", "string") or not is_message(tensor, "TensorProto") or is_external(tensor):
        return None
    data = _data_of(tensor, dtype)
    return data if type(data) is bytes and len(data) == count * DTYPES[dtype].itemsize else None


def read_tensor(tensor: Any, source_file: Path | None, shelf: Shelf = NO_SHELF) -> np.ndarray:
    """The tensor as a read-only array. Nothing is allocated before its size is known to be true."""
    if is_message(tensor, "SparseTensorProto"):
        return _read_sparse(tensor, source_file)
    dtype, shape = dtype_of(tensor.data_type), shape_of(tensor)
    if dtype == "string":
        if len(tensor.string_data) != math.prod(shape):
            raise GraphrtError(f"It holds {len(tensor.string_data):,} strings, but has the shape {list(shape)}.")
        return as_strings(tensor.string_data[:]).reshape(shape)
    if is_external(tensor):
        raw = read_extent(extent_of(tensor, source_file), shelf)
    elif isinstance(data := _data_of(tensor, dtype), OnDisk):
        raw = _read(shelf, *data)
    else:
        raw = shelf.keep(np.frombuffer(data, np.uint8))
    if raw.size != (size := _size(dtype, shape)):
        raise GraphrtError(f"It holds {raw.size:,} bytes, but {dtype}{list(shape)} takes {size:,}.")
    if dtype in PACKED_BITS:
        bits = PACKED_BITS[dtype]
        codes = raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
        codes &= np.uint8(2**bits - 1)
        let_go(raw)
        raw = shelf.keep(codes.reshape(-1)[: math.prod(shape)])
    elif dtype == "bool" and raw.max(initial=0) > 1:
        raw = frozen_copy(raw != 0)
    return raw.view(DTYPES[dtype]).reshape(shape)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The array as ONNX stores raw data."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (bits := PACKED_BITS.get(array.dtype.name)) is None:
        return raw
    codes = np.pad(raw & np.uint8(2**bits - 1), (0, -raw.size % (8 // bits))).reshape(-1, 8 // bits)
    return (codes << np.arange(0, 8, bits, dtype=np.uint8)).sum(1, np.uint8)


def extent_of(tensor: onnx.TensorProto, source_file: Path | None) -> Extent:
    """The checked place of external data. It is relative to the folder of the model's file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    written = PureWindowsPath(location if isinstance(location, str) else "")  # Knows drives and both separators.
    if not written.parts or written.anchor or ".." in written.parts or "\0" in location:
        raise GraphrtError(
            f"Its external data is at {location!r}. A location must be a relative path inside the model's folder."
        )
    if source_file is None:
        raise GraphrtError(
            f"Its data is in {location!r}, and a model in memory does not say which folder that is in. "
            "Pass the model's path, or use `onnx.load(path)`, which reads the external data."
        )
    path, size = source_file.parent.joinpath(*written.parts), stored_size(tensor)
    try:
        status = path.stat()
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
    except OSError as error:
        raise GraphrtError(
            f"Its weights file {str(path)!r} cannot be read: {error.strerror}. Keep {location!r} beside the model."
        ) from error
    except ValueError as error:
        raise GraphrtError(f"The offset or length of its external data is not a number: {entries}.") from error
    _check_links(path, source_file)
    if length != size:
        raise GraphrtError(f"Its external data is {length:,} bytes long, but its shape and type take {size:,}.")
    if not stat.S_ISREG(status.st_mode):
        raise GraphrtError(f"Its weights file {str(path)!r} is not a regular file.")
    if status.st_size < 2**20 and kind_of(head := read_head(path)) in ("lfs", "html", "xml"):
        raise wrong_kind(path, head, "a weights file")
    if not 0 <= offset <= status.st_size - length:
        raise GraphrtError(
            f"It needs {length:,} bytes at offset {offset:,} of {str(path)!r}, which has {status.st_size:,}. "
            "That file is cut short, or belongs to another model. Fetch it again."
        )
    return Extent(path, offset, length)


def _check_links(path: Path, source_file: Path) -> None:
    """A link may lead to where the model really is, or into the `blobs` folders of a Hugging Face cache above it."""
    real, folder = Path(os.path.realpath(path)), Path(os.path.realpath(source_file.parent))
    roots = [folder, Path(os.path.realpath(source_file)).parent, *(above / "blobs" for above in folder.parents)]
    if not any(map(real.is_relative_to, roots)):
        raise GraphrtError(
            f"Its weights file {str(path)!r} is a link to {str(real)!r}, outside the model's folder. "
            "If you trust that file, put it beside the model."
        )


def read_extent(extent: Extent, shelf: Shelf = NO_SHELF) -> np.ndarray:
    with reading(extent.path) as file:
        return _read(shelf, file, extent.offset, extent.length)


def _read(shelf: Shelf, file: BinaryIO, offset: int, length: int) -> np.ndarray:
    if (raw := shelf.read(file, offset, length)) is None:
        raise GraphrtError("Its file shrank while it was being read.")
    return raw


def _data_of(tensor: Any, dtype: str) -> Any:
    """What the message holds, as raw data. It may be in the typed fields, such as `float_data`."""
    if tensor.HasField("raw_data"):
        return tensor.raw_data
    if tensor.HasField("segment"):
        raise GraphrtError("It is stored in segments, which is not supported.")
    field, stored = _FIELDS.get(dtype, ("int32_data", "int64"))
    numbers = np.asarray(getattr(tensor, field), stored)
    if field in ("int32_data", "uint64_data"):  # Each number has the bits of one element, or of a byte of packed ones.
        numbers = numbers != 0 if dtype == "bool" else numbers.astype(f"u{DTYPES[dtype].itemsize}")
    return numbers.tobytes()


def _read_sparse(tensor: onnx.SparseTensorProto, source_file: Path | None) -> np.ndarray:
    shape, values, indices = (
        shape_of(tensor),
        read_tensor(tensor.values, source_file),
        read_tensor(tensor.indices, source_file),
    )
    if math.prod(shape) * values.itemsize > MAX_SPARSE_BYTES:
        raise GraphrtError(
            f"It is sparse with shape {list(shape)}. The limit is {MAX_SPARSE_BYTES:,} bytes when dense."
        )
    if values.dtype.kind == "O":
        raise GraphrtError("A sparse tensor of strings is not supported.")
    dense = aligned_empty(shape, values.dtype)
    dense[...] = 0
    try:
        flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
        if flat.shape != values.shape or np.any(flat < 0):
            raise ValueError("each value needs one index that is not negative")
        dense.reshape(-1)[flat] = values
    except (ValueError, TypeError, IndexError) as error:
        raise GraphrtError(f"Its sparse indices do not fit its shape {list(shape)}: {error}.") from error
    return freeze(dense)

"""ONNX's element and value types as ours."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from graphrt.convert.onnx.messages import ELEMENT_TYPES
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Dim, TensorType
from graphrt.ir.verify import MAX_RANK

if TYPE_CHECKING:
    import onnx

_SPELLINGS = {name.replace("_", "").upper(): name for name in DTYPES}
_SPELLINGS |= {"FLOAT": "float32", "DOUBLE": "float64", "FLOAT8E8M0": "float8_e8m0fnu", "FLOAT4E2M1": "float4_e2m1fn"}
_DTYPES = {code: _SPELLINGS[name] for code, name in enumerate(ELEMENT_TYPES) if name in _SPELLINGS}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_OTHER_TYPES = ("sequence_type", "optional_type", "map_type", "sparse_tensor_type", "opaque_type")
_PLACEHOLDER = re.compile(r"[\W\d_]*|none|null|unk|unknown|dynamic|any", re.IGNORECASE)  # Such as "?" and "-1".


def dtype_of(code: int) -> str:
    """Our name for a `TensorProto.DataType`."""
    if code not in _DTYPES:
        raise GraphrtError(f"The element type {dict(enumerate(ELEMENT_TYPES)).get(code, code)} is not supported.")
    return _DTYPES[code]


def code_of(dtype: str) -> int:
    """The `TensorProto.DataType` of one of our dtypes."""
    return _CODES[dtype]


def input_type(value: onnx.ValueInfoProto) -> TensorType:
    """The type that a caller's data must have. A name that a shape repeats is the exporter's word for "any"."""
    try:
        found = _type(value.type)
    except GraphrtError as error:
        raise GraphrtError(f"Input {value.name!r}: {error}") from error
    if (shape := found.shape) is None:
        return found
    loose = [isinstance(n, str) and (found.sequence or shape.count(n) > 1) for n in shape]
    return replace(found, shape=tuple(None if drop else n for n, drop in zip(shape, loose, strict=True)))


def declared_type(value: onnx.ValueInfoProto) -> TensorType:
    """What the file claims about an output. It is often wrong, so it only informs readers."""
    try:
        return _type(value.type)
    except GraphrtError as error:
        raise GraphrtError(f"Output {value.name!r}: {error}") from error


def dropped_dim_names(value: onnx.ValueInfoProto) -> list[str] | None:
    """The file's name for each dim of a tensor, or "", if its type leaves any of them out."""
    names = [dim.dim_param if isinstance(dim.dim_param, str) else "" for dim in value.type.tensor_type.shape.dim]
    given = list(filter(None, names))
    return names if len(set(given)) < len(given) or any(map(_PLACEHOLDER.fullmatch, given)) else None


def _type(proto: onnx.TypeProto) -> TensorType:
    optional = proto.HasField("optional_type")
    proto = proto.optional_type.elem_type if optional else proto
    sequence = proto.HasField("sequence_type")
    proto = proto.sequence_type.elem_type if sequence else proto
    keys = dtype_of(proto.map_type.key_type) if proto.HasField("map_type") else None
    proto = proto.map_type.value_type if keys else proto
    if kind := next(filter(proto.HasField, _OTHER_TYPES), None):
        raise GraphrtError(f"A {kind} is not supported here. Values are tensors, maps, sequences, or optionals.")
    tensor = proto.tensor_type
    if keys:
        return TensorType(None, dtype_of(tensor.elem_type), sequence, optional, keys)
    shape = tuple(map(_dim, tensor.shape.dim[: MAX_RANK + 1])) if tensor.HasField("shape") else None
    return TensorType(shape, dtype_of(tensor.elem_type) if tensor.elem_type else None, sequence, optional)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = dim.dim_param
    return name if isinstance(name, str) and not _PLACEHOLDER.fullmatch(name) else None

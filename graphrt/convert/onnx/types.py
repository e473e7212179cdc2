"""ONNX's element and value types as ours."""

import onnx

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Dim, TensorType

_CODES = onnx.TensorProto.DataType
_SPELLINGS = {"FLOAT": "float32", "DOUBLE": "float64"} | {name.replace("_", "").upper(): name for name in DTYPES}
_DTYPES = {code: _SPELLINGS[name] for name, code in _CODES.items() if name in _SPELLINGS}
_DTYPES |= {onnx.TensorProto.FLOAT8E8M0: "float8_e8m0fnu", onnx.TensorProto.FLOAT4E2M1: "float4_e2m1fn"}


def dtype_of(code: int) -> str:
    """Our name for a `TensorProto.DataType`."""
    if code not in _DTYPES:
        raise GraphrtError(
            f"The element type {_CODES.Name(code) if code in _CODES.values() else code} is not supported."
        )
    return _DTYPES[code]


def type_of(proto: onnx.TypeProto) -> TensorType:
    optional = proto.HasField("optional_type")
    proto = proto.optional_type.elem_type if optional else proto
    sequence = proto.HasField("sequence_type")
    proto = proto.sequence_type.elem_type if sequence else proto
    if (kind := proto.WhichOneof("value")) not in (None, "tensor_type"):
        raise GraphrtError(f"A {kind} is not supported here. Values are tensors, sequences of them, or optionals.")
    tensor = proto.tensor_type
    shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorType(shape, dtype_of(tensor.elem_type) if tensor.elem_type else None, sequence, optional)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param or None

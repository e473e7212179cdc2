"""The protobuf messages of Paddle's legacy format, with the fields that graphrt reads."""

import functools
from typing import Any

from graphrt.convert.paddle.protobuf import message_classes
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import TensorType

DTYPE_CODES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
    32: "float8_e4m3fn",
    33: "float8_e5m2",
    36: "uint16",
    37: "uint32",
    38: "uint64",
}

_MESSAGES = {
    "Program": "1 *Block blocks",
    "Block": "3 *Var vars, 4 *Op ops",
    "Var": "1 string name, 2 VarType type, 3 bool persistable, 5 bool is_parameter",
    "VarType": "1 int32 kind, 3 Dense dense, 4 Dense array",
    "Dense": "1 TensorDesc tensor, 2 int32 lod_level",
    "TensorDesc": "1 int32 dtype, 2 *int64 dims",
    "Op": "1 *Slot inputs, 2 *Slot outputs, 3 string type, 4 *Attr attrs",
    "Slot": "1 string name, 2 *string variables",
    "Attr": "1 string name, 2 int32 type, 3 int32 i, 4 float f, 5 bytes s, 6 *int32 ints, 7 *float floats, "
    "8 *bytes strings, 10 bool b, 11 *bool bools, 12 int32 block, 13 int64 l, 14 *int32 blocks, 15 *int64 longs, "
    "16 *double doubles, 17 string var, 18 *string vars, 19 double d, 20 Scalar scalar, 21 *Scalar scalars",
    "Scalar": "1 int32 kind, 2 bool b, 3 int64 i, 4 double r, 5 Complex c",
    "Complex": "1 double real, 2 double imag",
}


def parse(message: str, data: bytes) -> Any:
    """Decode `data` as one of the messages above."""
    parsed = _classes()[message]()
    try:
        parsed.ParseFromString(data)
    except require("google.protobuf.message", extra="convert").DecodeError as error:
        raise GraphrtError("Its protobuf data is damaged or cut short.") from error
    return parsed


def tensor_type(desc: Any, *, sequence: bool = False) -> TensorType:
    """The type in a TensorDesc. A dtype that graphrt lacks, such as Paddle's string, is left open."""
    return TensorType(tuple(None if n < 0 else n for n in desc.dims), DTYPE_CODES.get(desc.dtype), sequence)


@functools.cache
def _classes() -> dict[str, type]:
    return message_classes("paddle", _MESSAGES)

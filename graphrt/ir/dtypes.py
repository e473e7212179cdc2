"""Element types. A program names them with the strings below."""

from typing import Any

import ml_dtypes
import numpy as np

from graphrt.errors import GraphrtError

_NUMPY = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_NARROW = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn "
    "int4 uint4 int2 uint2"
)

DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _NUMPY.split()} | {
    name: np.dtype(getattr(ml_dtypes, name)) for name in _NARROW.split()
}
DTYPES["string"] = np.dtype(object)
_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # `dtype.name` takes microseconds.


def dtype_name(dtype: Any) -> str:
    """The program's name for `dtype`, which may be a name, a NumPy dtype or a scalar type."""
    if isinstance(dtype, str):
        if dtype in DTYPES:
            return dtype
    elif dtype is not None:
        try:
            return _NAMES.get(dtype) or _NAMES[np.dtype(dtype).newbyteorder("=")]
        except (KeyError, TypeError):
            pass
    raise GraphrtError(f"{dtype!r} is not a supported dtype. Use one of: {', '.join(DTYPES)}.")


def is_float(dtype: Any) -> bool:
    return "float" in dtype_name(dtype)


def is_inexact(dtype: Any) -> bool:
    """Whether values of this dtype have gradients: the floats and the complex types."""
    return is_float(dtype) or dtype_name(dtype).startswith("complex")


def is_integer(dtype: Any) -> bool:
    return "int" in dtype_name(dtype)

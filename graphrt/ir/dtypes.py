"""Element types. A program names them with the strings below."""

import functools
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError

_NUMPY = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_NARROW = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn "
    "int4 uint4 int2 uint2"
)
HALVES = ("float16", "bfloat16")
_KNOWN = dict.fromkeys([*_NUMPY.split(), *_NARROW.split(), "string"])
_NAMES = {np.dtype(name): name for name in _NUMPY.split()} | {np.dtype(object): "string"}  # `dtype.name` is slow.


@functools.cache
def _dtype(name: str) -> np.dtype:
    if name not in _KNOWN:
        raise KeyError(name)
    if name in _NARROW.split():
        _NAMES[np.dtype(getattr(import_module("ml_dtypes"), name))] = name
    return np.dtype(object if name == "string" else name)


class _DTypes(Mapping[str, np.dtype]):
    """Looking up one that NumPy lacks imports ml_dtypes. Going through the names does not."""

    __getitem__ = staticmethod(_dtype)  # type: ignore[assignment]

    def __contains__(self, name: object) -> bool:
        return name in _KNOWN

    def __iter__(self) -> Iterator[str]:
        return iter(_KNOWN)

    def __len__(self) -> int:
        return len(_KNOWN)


DTYPES: Mapping[str, np.dtype] = _DTypes()


def dtype_name(dtype: Any) -> str:
    """The program's name for `dtype`, which may be a name, a NumPy dtype or a scalar type."""
    if isinstance(dtype, str):
        if dtype in _KNOWN:
            return dtype
    elif dtype is not None:
        try:
            if name := _NAMES.get(dtype):
                return name
            native = np.dtype(dtype).newbyteorder("=")
            return _NAMES.get(native) or _NAMES[_dtype(native.name)]
        except (KeyError, TypeError):
            pass
    raise GraphrtError(f"{dtype!r} is not a supported dtype. Use one of: {', '.join(DTYPES)}.")


def limits(dtype: Any) -> Any:
    """NumPy's `iinfo` or `finfo`, for the narrow types too."""
    name = dtype_name(dtype)
    library = import_module("ml_dtypes") if name in _NARROW.split() else np
    return (library.iinfo if is_integer(name) else library.finfo)(DTYPES[name])


def is_float(dtype: Any) -> bool:
    return "float" in dtype_name(dtype)


def is_inexact(dtype: Any) -> bool:
    """Whether values of this dtype have gradients: the floats and the complex types."""
    return is_float(dtype) or dtype_name(dtype).startswith("complex")


def is_integer(dtype: Any) -> bool:
    return "int" in dtype_name(dtype)

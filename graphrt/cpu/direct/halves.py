"""Floats of 16 bits: casts, and the formats that products keep their weights in."""

import functools
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import Call, Operand
from graphrt.ir import DTYPES, dtype_name
from graphrt.kernels.table import ANY, native_kernel
from graphrt.native import kernels


def format_of(weights: str) -> Any:
    """For the attribute of `_fused`."""
    return kernels.rounded_format() if weights == "rounded" else kernels.Format[weights]


@functools.cache
def _caster(half: str, widens: bool) -> Call:
    return functools.partial(kernels.cast_halves, format_of(half), np.zeros(1, DTYPES[half]), widens)


def _widen(x: np.ndarray) -> Any:
    return _caster(name, True)(x) if (name := dtype_name(x.dtype)) in ("float16", "bfloat16") else NotImplemented


def as_float32(w: np.ndarray, weights: str) -> np.ndarray:
    """Weights of that form as they are packed. Those of a dtype that it does not allow are left to be refused."""
    return w if weights == "float32" or (wide := _widen(w)) is NotImplemented else wide


@native_kernel("cast", ANY)
def cast(x: Operand, *, dtype: str) -> Call | None:
    return _widen if dtype == "float32" else _caster(dtype, False) if dtype in ("float16", "bfloat16") else None

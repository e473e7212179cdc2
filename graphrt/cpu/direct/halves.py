"""The formats that products keep their weights in, and casts of 16-bit floats."""

import functools
from typing import Any, NamedTuple

import numpy as np

from graphrt.cpu.direct.binding import Call, Operand
from graphrt.ir import DTYPES, dtype_name
from graphrt.kernels.table import ANY, native_kernel
from graphrt.native import kernels

_CACHED = 1 << 16  # So many weights stay in the cache, where a narrow form saves nothing.


class Form(NamedTuple):
    """The attributes of `_fused` that bear on a product."""

    inner: bool = False
    weights: str = "float32"
    rounds: bool = False
    narrows: bool = False

    def format(self, w: np.ndarray) -> Any:
        """The fastest way to pack `w`."""
        formats, is_large = kernels.Format, w.size > _CACHED
        if self.rounds and (rounded := kernels.rounded_format()) != formats.float32:
            return rounded
        if self.rounds and self.weights == "float32" and is_large:
            return formats.bfloat16
        return formats.float32 if self.weights == "int8" and not is_large else formats[self.weights]

    def has_room_for_factors(self, format: Any) -> bool:
        return format != kernels.Format.float16 and (self.rounds or format != kernels.Format.bfloat16)

    def as_float32(self, w: np.ndarray) -> np.ndarray:
        """The weights as they are packed. Those of another dtype are left to be refused."""
        if self.weights == "float32" or dtype_name(w.dtype) != self.weights:
            return w
        return w if (wide := _widen(w)) is NotImplemented else wide

    def chain(self, chain: Any) -> Any:
        if self.narrows:
            chain.allow_rounding(np.zeros(1, DTYPES["bfloat16"]))
        return chain


@functools.cache
def _caster(half: str, widens: bool) -> Call:
    return functools.partial(kernels.cast_halves, kernels.Format[half], np.zeros(1, DTYPES[half]), widens)


def _widen(x: np.ndarray) -> Any:
    if x.dtype.kind in "biu":
        return x.astype(np.float32)
    return _caster(name, True)(x) if (name := dtype_name(x.dtype)) in ("float16", "bfloat16") else NotImplemented


def widened(x: np.ndarray) -> np.ndarray:
    """A value that may have been stored as bfloat16, as float32."""
    return x if (wide := _widen(x)) is NotImplemented else wide


@native_kernel("cast", ANY)
def cast(x: Operand, *, dtype: str) -> Call | None:
    return _widen if dtype == "float32" else _caster(dtype, False) if dtype in ("float16", "bfloat16") else None

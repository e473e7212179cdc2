"""What many kernels do with an operand first: settle its dtype, its place, its integers or its axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, dtype_name, is_float
from graphrt.ir.strings import holds_text
from graphrt.kernels.arrays import ON_NUMPY, jax
from graphrt.kernels.base import Array, NeedsValue, Value


def dtype_for(name: Any) -> np.dtype:
    """The dtype to compute `name` in. With the caller's x64 flag off, JAX narrows integers, and floats are refused."""
    dtype = DTYPES[dtype_name(name)]
    if dtype.itemsize < 8 or ON_NUMPY.get() or jax.enable_x64.value:
        return dtype
    if dtype in (np.float64, np.complex128):
        raise GraphrtError(
            f"The program computes in {dtype}, but JAX's 64-bit mode is off. "
            "Call `apply` inside `with jax.enable_x64():`, or use `run`, which is always exact."
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def on_device(value: Value) -> Value:
    """`value` with each NumPy array in it as a JAX array. Where x64 is off, integers are narrowed only if they fit."""
    if ON_NUMPY.get():
        return value
    if isinstance(value, list | tuple):
        return type(value)(on_device(item) for item in value)
    if holds_text(value):
        raise NeedsValue("Strings and dicts stay on the host.")
    if not isinstance(value, np.ndarray | np.generic):
        return value
    narrowed = value.astype(dtype_for(value.dtype), copy=False)
    if narrowed.dtype != value.dtype and not np.array_equal(narrowed, value):
        raise GraphrtError(
            f"The {value.dtype} value {np.extract(narrowed != value, value)[0]} does not fit {narrowed.dtype}, "
            "and JAX's 64-bit mode is off. Call `apply` inside `with jax.enable_x64():`, "
            "or use `run`, which is always exact."
        )
    return jax.numpy.asarray(narrowed)


def ints(value: np.ndarray) -> list[int]:
    """A Static operand as a flat list of Python integers."""
    listed = value.tolist() if value.ndim == 1 else value.ravel().tolist()
    return listed if value.dtype.kind == "i" else [int(n) for n in listed]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphrtError(f"Axis {axis} is out of range for a tensor of rank {rank}.")
    return axis % rank


def widened(x: Array) -> Array:
    """`x` as float32 if it is a narrower float. Sums and exponentials overflow or lose too much in 16 bits."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 and is_float(x.dtype) else x

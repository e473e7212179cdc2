"""The functions of jax.numpy that NumPy lacks, means otherwise, or is slow at."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphrt.formats.shelf import place_of
from graphrt.ir import is_float
from graphrt.native import kernels

__all__ = [
    *("argsort", "astype", "broadcast_to", "einsum", "linalg", "matmul", "mean", "moveaxis", "pad", "split"),
    *("stack", "sum", "take", "unstack", "where"),
]

FEW = 16  # Python goes through so many numbers sooner than NumPy starts a reduction.
_ALL = slice(None)
_NUMBERS = (int, float)
_COPY_LIMIT = 1024  # Filling so few elements is quicker than making a view that repeats them.
_SHORT_SUM = 256
_LARGE_TABLE = 4 * 2**20  # Bytes.
_WIDE_ROW = 1024  # Bytes. Copying so many takes as long as a system call.
_FEW_ROWS = 256


def wide(x: np.ndarray) -> np.ndarray:
    """`x` as float32 if it is a narrower float, for which NumPy has slow loops or none."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 and is_float(x.dtype) else x


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """An index that applies `index` to one axis, and never gives a scalar."""
    return (*(_ALL,) * axis, index, ...) if axis >= 0 else (..., index, *(_ALL,) * (-1 - axis))


def astype(x: np.ndarray, dtype: Any) -> np.ndarray:
    """Never a needless copy. A float that an integer cannot hold becomes the nearest that it can, and NaN becomes 0."""
    if x.dtype == dtype:
        return x
    dtype = np.dtype(dtype)
    if x.dtype.isbuiltin == 2:  # ml_dtypes lacks some casts between its own types. float32 holds them all.
        x = x.astype(np.float32 if is_float(x.dtype) or (dtype.itemsize < 4 and is_float(dtype)) else np.int8)
    if dtype.kind not in "iu" or x.dtype.kind != "f":
        return x.astype(dtype, copy=False)
    x, bits = wide(x), 8 * dtype.itemsize
    low, end = (0, 1 << bits) if dtype.kind == "u" else (-1 << bits - 1, 1 << bits - 1)
    extremes = x.ravel().tolist() if x.size <= FEW else [x.min().item(), x.max().item()]
    if all(low <= value < end for value in extremes):
        return x.astype(dtype)
    inside = np.where((x >= float(low)) & (x < float(end)), x, 0).astype(dtype)
    return np.where(x >= float(end), end - 1, np.where(x < float(low), low, inside))


def where(condition: Any, x: Any, y: Any) -> np.ndarray:
    """A Python number takes the dtype of the other operand, even if that is not one of NumPy's own."""
    if type(x) in _NUMBERS and type(y) not in _NUMBERS and y.dtype.isbuiltin == 2:
        x = y.dtype.type(x)
    elif type(y) in _NUMBERS and type(x) not in _NUMBERS and x.dtype.isbuiltin == 2:
        y = x.dtype.type(y)
    return np.where(condition, x, y)


def broadcast_to(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if x.shape == shape:
        return x
    size = 1
    for n in shape:
        size *= n
    if not 0 < size <= _COPY_LIMIT or x.ndim > len(shape):
        return np.broadcast_to(x, shape)
    y = np.empty(shape, x.dtype)
    y[...] = x
    return y


def moveaxis(x: np.ndarray, source: int, destination: int) -> np.ndarray:
    order = list(range(x.ndim))
    place = order[destination]
    order.insert(place, order.pop(source))
    return x.transpose(order)


def stack(parts: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    if not parts or not -parts[0].ndim - 1 <= axis <= parts[0].ndim:
        return np.stack(parts, axis)  # Which words the error.
    index = along(axis, None)
    return np.concatenate([part[index] for part in parts], axis)


def unstack(x: np.ndarray, *, axis: int = 0) -> tuple[np.ndarray, ...]:
    return tuple(x[along(axis, i)] for i in range(x.shape[axis]))


def split(x: np.ndarray, cuts: int | Sequence[int], axis: int = 0) -> list[np.ndarray]:
    size = x.shape[axis]
    if isinstance(cuts, int):
        if size % cuts:
            raise ValueError(f"An axis of size {size} does not split into {cuts} equal parts.")
        cuts = [i * size // cuts for i in range(1, cuts)]
    before, parts, start = (_ALL,) * (axis % x.ndim), [], 0
    for end in (*cuts, size):
        parts.append(x[(*before, slice(start, end))])
        start = end
    return parts


def take(x: np.ndarray, indices: np.ndarray, axis: int | None = None, mode: Any = "raise") -> np.ndarray:
    """`ndarray.take` first copies all of an operand that is not contiguous."""
    if axis is not None and mode == "raise":
        if not indices.ndim:
            return x[along(axis, int(indices))]
        if not x.flags.c_contiguous:
            return x[along(axis, indices)]
        if axis == 0 and x.nbytes >= _LARGE_TABLE and (rows := _read_rows(x, indices)) is not NotImplemented:
            return rows.reshape(indices.shape + x.shape[1:])
    return x.take(indices, axis, None, mode)


def _read_rows(table: np.ndarray, indices: np.ndarray) -> Any:
    """Look rows up without bringing a shelved table into memory, unless many narrow ones would make that slow."""
    is_quick = indices.size <= _FEW_ROWS or table.strides[0] >= _WIDE_ROW
    if not (kernels and is_quick and (place := place_of(table))):
        return NotImplemented
    return kernels.read_rows(table.reshape(len(table), -1), indices.astype(np.int64).ravel(), *place)


def pad(x: np.ndarray, widths: Sequence[Any], mode: str = "constant", constant_values: Any = 0) -> np.ndarray:
    if mode == "constant":
        return framed(x, constant_values, widths)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            size = x.shape[axis]
            if mode == "reflect" and max(before, after) < size:
                first, last = slice(before, 0, -1), slice(-2, -2 - after, -1)
                x = np.concatenate([x[along(axis, first)], x, x[along(axis, last)]], axis)
            else:
                x = x.take(np.pad(np.arange(size), (before, after), mode), axis)  # type: ignore[call-overload]
    return x


def framed(x: np.ndarray, fill: Any, widths: Sequence[Any]) -> np.ndarray:
    """`x` with `fill` before and after each axis. A negative width crops."""
    shape, inside = [], []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        shape.append(total := before + size + after)
        if before < 0 or after < 0:
            x = x[along(axis, slice(max(-before, 0), max(size + min(after, 0), 0)))]
            before, size = max(before, 0), x.shape[axis]
        inside.append(_ALL if size == total else slice(before, before + size))
    if x.shape == tuple(shape):
        return x
    y = np.empty(shape, x.dtype)
    y[...] = fill
    y[tuple(inside)] = x
    return y


def argsort(x: np.ndarray, axis: int = -1, *, stable: bool = True, descending: bool = False) -> np.ndarray:
    """Always stable. NaN counts as the largest number."""
    keys = x.astype(np.float32) if x.dtype.isbuiltin == 2 else x
    if not descending:
        return keys.argsort(axis, "stable")
    return x.shape[axis] - 1 - np.flip(np.flip(keys, axis).argsort(axis, "stable"), axis)


def sum(x: np.ndarray, axis: int | tuple[int, ...] | None = None, *, keepdims: Any = False) -> np.ndarray:
    """NumPy adds in pairs only along memory. Across it a long float32 sum would drift, so it gets 64 bits."""
    if x.dtype == np.float32 and x.size > _SHORT_SUM:
        axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        count = math.prod(x.shape[at] for at in axes)
        trailing = x.flags.c_contiguous and count == math.prod(x.shape[min((at % x.ndim for at in axes), default=0) :])
        if count > _SHORT_SUM and not trailing:
            return np.add.reduce(x, axis, np.float64, keepdims=keepdims).astype(np.float32)
    return np.add.reduce(x, axis, keepdims=keepdims)


def mean(x: np.ndarray, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> np.ndarray:
    """That of no elements is NaN, without a warning."""
    total = sum(x, axis, keepdims=keepdims)
    return total / (x.size // max(total.size, 1))


def matmul(a: np.ndarray, b: np.ndarray, *, preferred_element_type: Any = None) -> np.ndarray:
    """By BLAS wherever a float that it takes holds the sums."""
    dtype = preferred_element_type or np.promote_types(a.dtype, b.dtype)
    if a.dtype.kind in "iu" and a.itemsize == b.itemsize == 1:
        exact = np.float32 if a.shape[-1] <= 256 else np.float64
        return matmul(a.astype(exact), b.astype(exact)).astype(np.int64).astype(dtype)
    if a.ndim > 2 and b.ndim == 2 and a.size:  # One large product, not one for each item of the batch.
        return astype(wide(a).reshape(-1, a.shape[-1]) @ wide(b), dtype).reshape(*a.shape[:-1], b.shape[1])
    return astype(wide(a) @ wide(b), dtype)


def einsum(equation: str, *operands: np.ndarray) -> np.ndarray:
    result = np.einsum(equation, *map(wide, operands), optimize=len(operands) > 1)
    return astype(result, np.result_type(*operands))


def _inverse(x: np.ndarray) -> np.ndarray:
    """A singular matrix gives NaN, and spares the others of its batch."""
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise
        return np.stack([_inverse(item) for item in x]) if x.ndim > 2 else x * np.nan


linalg = SimpleNamespace(det=np.linalg.det, inv=_inverse)

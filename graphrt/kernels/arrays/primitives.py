"""The elementwise, slicing and ranking functions of jax.lax, on NumPy."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np

from graphrt.ir import limits
from graphrt.kernels.arrays.basics import along, astype, framed, wide

__all__ = [
    *("RoundingMethod", "add", "bitcast_convert_type", "complex", "cumlogsumexp", "cumprod", "cumsum", "div"),
    *("dynamic_update_slice_in_dim", "max", "pad", "round", "rsqrt", "slice_in_dim", "stop_gradient", "top_k"),
]

add, max = np.add, np.maximum


class RoundingMethod(Enum):
    AWAY_FROM_ZERO, TO_NEAREST_EVEN = 0, 1


def stop_gradient(x: Any) -> Any:
    return x


def rsqrt(x: np.ndarray) -> np.ndarray:
    return np.reciprocal(np.sqrt(x))


def div(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of integers, rounded toward zero."""
    return (x - np.fmod(x, y)) // y


def round(x: np.ndarray, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> np.ndarray:
    y = wide(x)
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return astype(np.rint(y), x.dtype)
    whole = np.trunc(y)
    return astype(np.copysign(np.abs(whole) + (np.abs(y - whole) >= 0.5), y), x.dtype)


def complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    if real.dtype != imag.dtype or real.dtype not in (np.float32, np.float64):
        raise TypeError(f"The parts must both be float32 or float64, but are {real.dtype} and {imag.dtype}.")
    y = np.empty(real.shape, np.promote_types(real.dtype, np.complex64))
    y.real, y.imag = real, imag
    return y


def bitcast_convert_type(x: np.ndarray, dtype: Any) -> np.ndarray:
    """A wider dtype takes in the last axis, and a narrower one adds an axis."""
    old, new = (limits(d).bits if d.isbuiltin == 2 else 8 * d.itemsize for d in (x.dtype, np.dtype(dtype)))
    if old == new:
        return x.view(dtype)
    if min(old, new) < 8 or (new > old and x.shape[-1:] != (new // old,)):
        raise TypeError(f"The bits of {x.dtype}{list(x.shape)} cannot be read as {np.dtype(dtype)}.")
    return np.ascontiguousarray(x).view(dtype)[..., 0] if new > old else x[..., None].view(dtype)


def pad(x: np.ndarray, fill: Any, config: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """`config` has the amounts before, after and between the elements of each axis."""
    for axis, (_, _, between) in enumerate(config):
        if between and x.shape[axis] > 1:
            size = (x.shape[axis] - 1) * (between + 1) + 1
            spread = np.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill, x.dtype)
            spread[along(axis, slice(None, None, between + 1))] = x
            x = spread
    return framed(x, fill, [amounts[:2] for amounts in config])


def slice_in_dim(x: np.ndarray, start: int, end: int, *, axis: int = 0) -> np.ndarray:
    return x[along(axis, slice(start, end))]


def dynamic_update_slice_in_dim(x: np.ndarray, update: np.ndarray, start: Any, axis: int) -> np.ndarray:
    y = x.copy()
    y[along(axis, slice(int(start), int(start) + update.shape[axis]))] = update
    return y


def _running(ufunc: np.ufunc, x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    """NumPy adds one term at a time, so in float32 a long total would drift."""
    order = along(axis, slice(None, None, -1 if reverse else 1))
    return astype(ufunc.accumulate(x[order], axis, np.float64 if x.dtype == np.float32 else x.dtype), x.dtype)[order]


def cumsum(x: np.ndarray, axis: int = 0, reverse: bool = False) -> np.ndarray:
    return _running(np.add, x, axis, reverse)


def cumprod(x: np.ndarray, axis: int = 0, reverse: bool = False) -> np.ndarray:
    return _running(np.multiply, x, axis, reverse)


def cumlogsumexp(x: np.ndarray, axis: int = 0, reverse: bool = False) -> np.ndarray:
    return _running(np.logaddexp, x, axis, reverse)


def top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Of equal values the earlier comes first. NaN lies beyond the infinity of its sign."""
    keys = ~_ordinals(x)
    if 0 < 4 * k < x.shape[-1] and x.size:  # Only the best need sorting.
        last = np.partition(keys, k - 1)[..., k - 1 : k]
        chosen = keys <= last
        if np.count_nonzero(chosen) > k * last.size:
            better, tied = keys < last, keys == last
            chosen = better | (tied & (tied.cumsum(-1) <= k - better.sum(-1, keepdims=True)))
        places = (np.flatnonzero(chosen) % x.shape[-1]).reshape(*x.shape[:-1], k)
        order = np.take_along_axis(places, np.take_along_axis(keys, places, -1).argsort(-1, "stable"), -1)
    else:
        order = keys.argsort(-1, "stable")[..., :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


def _ordinals(x: np.ndarray) -> np.ndarray:
    """Integers in the same order as `x`."""
    x = wide(x)
    if x.dtype.kind != "f":
        return x.astype(np.int8) if x.dtype.kind == "V" else x
    bits = x.view(f"i{x.itemsize}")
    return bits ^ ((bits >> 8 * x.itemsize - 1) & np.iinfo(bits.dtype).max)

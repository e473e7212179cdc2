"""Changes of dtype."""

from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, dtype_name, is_float, is_integer, limits
from graphrt.ir.facts import FLOATS, Fact, fitted
from graphrt.ir.strings import strings
from graphrt.kernels.arrays import ON_NUMPY, jax, lax, transformed, xp
from graphrt.kernels.base import Array, DType, Shaped
from graphrt.kernels.operands import dtype_for, widened
from graphrt.kernels.table import op

_STEP = 2.0**-149  # A subnormal float32 is this times the integer in its low 23 bits.
_SMALLEST_NORMAL = 2.0**-126
_NOT_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def cast_type(x: Fact, *, dtype: str | None) -> Fact:
    if dtype == "string":
        return Fact(dtype, x.shape)
    if x.values is None or dtype is None or x.dtype == dtype:
        return Fact(dtype, x.shape, x.values if dtype else None)
    return Fact(dtype, x.shape, tuple([fitted(number, dtype) for number in x.values]))


@op(folds=True, converts=True, elementwise=True, types=cast_type)
def cast(x: Array, *, dtype: DType) -> Array:
    """Floats truncate toward zero, integers wrap, and a complex number gives its real part.

    A float beyond an integer's range gives the nearest end of it, but wraps into one of under 8 bits. NaN gives 0.
    """
    target = dtype_for(dtype)
    if x.dtype == target:
        return x
    if "O" in (x.dtype.kind, target.kind):
        return _to_strings(x) if target.kind == "O" else _from_strings(x, target)
    if x.dtype.kind == "c" and target.kind not in "bc":
        x = x.real
    if target.kind == "V" and is_integer(target) and is_float(x.dtype):
        whole, ends = xp.trunc(widened(x)), limits(target)
        steps = xp.where(xp.abs(whole) < 2**31, whole, 0).astype(np.int32) - int(ends.min)
        return ((steps & (int(ends.max) - int(ends.min))) + int(ends.min)).astype(target)
    return xp.astype(x, target) if ON_NUMPY.get() else _cast_in_xla(x, target)


def _to_strings(x: Any) -> Any:
    """Floats get eight digits, and booleans are 0 and 1."""
    if not is_float(x.dtype):
        return strings([str(int(n)) for n in x.flat], x.shape)
    words = (f"{n:.8g}" for n in x.astype(np.float64).flat)
    return strings([_NOT_FINITE.get(word, word) for word in words], x.shape)


def _from_strings(x: Any, target: np.dtype) -> Any:
    try:
        if is_float(target):
            return cast(x.astype(np.float64), dtype=dtype_name(target))
        wholes = [int(text.partition(".")[0]) for text in x.flat]
        return np.array(wholes, np.uint64 if target == np.uint64 else np.int64).reshape(x.shape).astype(target)
    except (ValueError, OverflowError) as error:
        raise GraphrtError(f"A string is not a number that {target} can take: {error}.") from error


def _cast_in_xla(x: Array, target: np.dtype) -> Array:
    if target.kind == "b":
        return _is_nonzero(x)
    if target.kind == "c":
        parts = (cast(part, dtype=np.finfo(target).dtype.name) for part in (x.real, x.imag))
        return lax.complex(*parts)
    names = {x.dtype.name, target.name}
    if "float64" in names and names & {"float32", "bfloat16", "float16"}:
        return _to_or_from_float64(x, target)
    if target.kind in "iu" and target.itemsize == 1 and is_float(x.dtype):
        x = xp.trunc(x)  # Next to a reduction, XLA's CPU back end hands this cast to a library that rounds.
    return x.astype(target)


def _limit_type(like: Fact, *, lowest: bool) -> Fact:
    values = (float(limits(like.dtype).max) * (-1 if lowest else 1),) if like.dtype in FLOATS else None
    return Fact(like.dtype, (), values)


@op(folds=True, converts=True, types=_limit_type)
def finite_limit(like: Shaped, *, lowest: bool = False) -> Array:
    """The largest finite number of the dtype of `like`, or the `lowest`."""
    return xp.asarray(np.asarray(limits(like.dtype).min if lowest else limits(like.dtype).max, like.dtype))


def cast_like_type(x: Fact, like: Fact) -> Fact:
    return cast_type(x, dtype=like.dtype)


@op(folds=True, converts=True, elementwise=True, types=cast_like_type)
def cast_like(x: Array, like: Shaped) -> Array:
    return cast(x, dtype=dtype_name(like.dtype))


@op(
    folds=True,
    converts=True,
    elementwise=True,
    types=lambda x: Fact(x.dtype and ("float64" if x.dtype == "float64" else "float32"), x.shape),
)
def as_float(x: Array) -> Array:
    """float64 stays, and all else becomes float32."""
    return x if x.dtype == np.float64 else cast(x, dtype="float32")


def _bitcast_type(x: Fact, *, dtype: str) -> Fact:
    same_width = x.dtype is not None and DTYPES[x.dtype].itemsize == DTYPES[dtype].itemsize
    return Fact(dtype, x.shape if same_width else None)


@op(converts=True, types=_bitcast_type)
def bitcast(x: Array, *, dtype: DType) -> Array:
    """The same bits, read as another dtype of the same width."""
    if dtype == "string" or x.dtype.kind == "O":
        raise GraphrtError("Strings have no fixed width.")
    return (
        x.view(dtype_for(dtype)) if "bool" in (dtype, x.dtype.name) else lax.bitcast_convert_type(x, dtype_for(dtype))
    )


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _is_nonzero(x: Array) -> Array:
    """XLA's CPU back end compares a subnormal number equal to 0, so this reads the bits."""
    if x.dtype.kind == "c":
        return _is_nonzero(x.real) | _is_nonzero(x.imag)
    return _bits(x) << 1 != 0 if x.dtype.name in ("bfloat16", "float32", "float64") else x != 0


def _with_slope_of_one(convert: Any) -> Any:
    custom = jax.custom_jvp(convert, nondiff_argnums=(1,))
    custom.defjvp(lambda target, x, dx: (custom(x[0], target), dx[0].astype(target)))
    return custom


@transformed(_with_slope_of_one)
def _to_or_from_float64(x: Array, target: Any) -> Array:
    """XLA's CPU back end flushes subnormal float32 values to 0, and rounds twice on the way to float16."""
    if target == np.float64:
        single = x.astype(np.float32)
        magnitude = _bits(single) & 0x7FFFFFFF
        tiny = xp.where(_bits(single) >> 31, -_STEP, _STEP) * magnitude.astype(target)
        return xp.where(magnitude < 1 << 23, tiny, single.astype(target))
    bits = _bits(x.astype(np.float32))
    if target == np.float16:  # Round to odd first: the last bit then remembers that something was cut off.
        rounded = lax.bitcast_convert_type(bits, np.float32).astype(x.dtype)
        bits = (bits - (xp.abs(rounded) > xp.abs(x))) | (rounded != x)
    else:
        tiny = (bits >> 31 << 31) | xp.round(xp.abs(x) / _STEP).astype(np.uint32)
        bits = xp.where(xp.abs(x) < _SMALLEST_NORMAL, tiny, bits)
    return lax.bitcast_convert_type(bits, np.float32).astype(target)

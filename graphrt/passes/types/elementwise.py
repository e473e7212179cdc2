"""Rules for elementwise ops. They also compute the elements of small tensors, which is how shapes are worked out."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrt.ir import DTYPES
from graphrt.ir.facts import RULES, Fact, Shape, broadcast, rule
from graphrt.ir.sizes import Symbol, derived, is_natural, plus, product, quotient

INTEGERS = {"int32": 2**31, "int64": 2**63}
FLOATS = {"float16": (6.2e-5, 65504.0), "float32": (1.2e-38, 3.4e38), "float64": (2.3e-308, 1.7e308)}
"""The dtypes whose elements are followed, besides bool, with the ranges in which all executors agree."""
_REAL_PARTS = {"complex64": "float32", "complex128": "float64"}


def fitted(number: Any, dtype: str | None) -> Any:
    """`number` as an element of `dtype`, or None if that is not certain."""
    if type(number) is Symbol:
        return number if dtype in INTEGERS else None
    if number is None or number != number:
        return None
    if dtype == "bool":
        return bool(number) if number == 0 or abs(number) > 1e-4 else None
    if dtype in INTEGERS:
        return int(number) if -INTEGERS[dtype] <= number < INTEGERS[dtype] else None
    if dtype in FLOATS and (abs(number) in (0, math.inf) or FLOATS[dtype][0] <= abs(number) <= FLOATS[dtype][1]):
        return None if type(number) is int and abs(number) > 2**53 else float(DTYPES[dtype].type(number))
    return None


def _computed(dtype: str | None, shape: Shape, function: Callable[..., Any] | None, *operands: Fact) -> Fact:
    """The result's fact, with `function` of the operands' elements where each has all of them, or only one."""
    if operands[0].values is None or function is None or shape is None or any(x.values is None for x in operands):
        return Fact(dtype, shape)
    count, columns = math.prod(shape), [x.values or () for x in operands]
    if any(len(column) not in (1, count) for column in columns):
        return Fact(dtype, shape)
    rows = zip(*(column if len(column) == count else column * count for column in columns), strict=True)
    return Fact(dtype, shape, tuple([None if None in row else fitted(function(*row), dtype) for row in rows]))


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *row: None if Symbol in map(type, row) else function(*row)


def _times(a: Any, b: Any) -> Any:
    return product((a, b)) if Symbol in (type(a), type(b)) else a * b


def _minus(a: Any, b: Any) -> Any:
    return plus(a, _times(b, -1)) if a is not b or type(a) is not Symbol else 0


def _over(a: Any, b: Any) -> Any:
    if b == 0:
        return None
    if Symbol in (type(a), type(b)):
        exact = quotient([a], [b])
        return derived("div", a, b, natural=is_natural(a) and is_natural(b)) if exact is None else exact
    return a / b if type(a) is float else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _floor_over(a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int and b:
        return a // b
    return _over(a, b) if type(a) is not float and is_natural(a) and is_natural(b) else None


def _equal(a: Any, b: Any) -> Any:
    if Symbol not in (type(a), type(b)):
        return a == b
    negative = any(type(m) is int and m < 0 and is_natural(n) for m, n in ((a, b), (b, a)))
    return True if a is b else False if negative else None


def _aligned(x: Shape, y: Shape, axis: int) -> Shape:
    if axis == -1 or x is None or y is None or (axis == 0 and len(x) == len(y)):
        return broadcast(x, y)
    x, y = (y, x) if len(x) < len(y) else (x, y)
    return broadcast(x, (y + (1,) * len(x))[: len(x) - axis])


def _binary(function: Callable[..., Any] | None, result: Callable[[Any], str | None]) -> Callable[..., Fact]:
    def binary(x: Fact, y: Fact, *, axis: int = -1) -> Fact:
        dtype, shape = result(x.dtype or y.dtype), _aligned(x.shape, y.shape, axis)
        return Fact(dtype, shape) if x.dtype != y.dtype else _computed(dtype, shape, function, x, y)

    return binary


def _unary(function: Callable[..., Any] | None, result: Callable[[Any], str | None]) -> Callable[..., Fact]:
    def unary(x: Fact, **_: Any) -> Fact:
        dtype = result(x.dtype)
        return Fact(dtype, x.shape) if x.values is None else _computed(dtype, x.shape, function, x)

    return unary


def _same(dtype: str | None) -> str | None:
    return dtype


def _boolean(dtype: str | None) -> str:
    return "bool"


def _number(dtype: str | None) -> str | None:
    """Booleans are promoted."""
    return None if dtype == "bool" else dtype


def _float(dtype: str | None) -> str | None:
    """Integers are promoted."""
    return dtype if dtype and "float" in dtype else None


def _real(dtype: str | None) -> str | None:
    return _REAL_PARTS.get(dtype or "", dtype)


RULES.update(
    add=_binary(plus, _same),
    grad_add=_binary(None, _same),
    sub=_binary(_minus, _same),
    mul=_binary(_times, _same),
    div=_binary(_over, _number),
    floor_div=_binary(_floor_over, _number),
    mod=_binary(_on_numbers(lambda a, b: a % b if type(a) is int and b else None), _number),
    maximum=_binary(_on_numbers(max), _same),
    minimum=_binary(_on_numbers(min), _same),
    atan2=_binary(None, _float),
    equal=_binary(_equal, _boolean),
    not_equal=_binary(lambda a, b: None if (same := _equal(a, b)) is None else not same, _boolean),
    less=_binary(_on_numbers(operator.lt), _boolean),
    less_equal=_binary(_on_numbers(operator.le), _boolean),
    greater=_binary(_on_numbers(operator.gt), _boolean),
    greater_equal=_binary(_on_numbers(operator.ge), _boolean),
    logical_and=_binary(_on_numbers(lambda a, b: bool(a and b)), _boolean),
    logical_or=_binary(_on_numbers(lambda a, b: bool(a or b)), _boolean),
    logical_xor=_binary(None, _boolean),
    complex=_binary(None, {"float32": "complex64", "float64": "complex128"}.get),
    logical_not=_unary(_on_numbers(operator.not_), _boolean),
    neg=_unary(lambda a: _times(a, -1), _same),
    abs=_unary(_on_numbers(abs), _real),
    floor=_unary(_on_numbers(np.floor), _same),
    ceil=_unary(_on_numbers(np.ceil), _same),
    sqrt=_unary(_on_numbers(lambda a: math.sqrt(a) if a >= 0 else None), _same),
    reciprocal=_unary(_on_numbers(lambda a: 1 / a if a and type(a) is float else None), _same),
    relu=_unary(None, _number),
    conj=_unary(None, _number),
)
rule("fmax", "fmin", "bitwise_and", "bitwise_or", "bitwise_xor")(_binary(None, _same))
rule("fmod", "left_shift", "right_shift")(_binary(None, _number))
rule("isnan", "isinf", "isfinite")(_unary(None, _boolean))
rule("real", "imag")(_unary(None, _real))
rule("leaky_relu", "elu", "celu", "hard_sigmoid", "hard_swish")(_unary(None, _float))
rule(
    *("bitwise_not", "sign", "trunc", "round", "exp", "expm1", "log", "log1p", "log2", "log10", "rsqrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfinv"),
    *("lgamma", "digamma", "sigmoid", "log_sigmoid", "softplus", "softsign", "silu", "mish", "gelu", "stop_gradient"),
)(_unary(None, _same))


@rule()
def pow_(x: Fact, y: Fact, *, axis: int) -> Fact:
    return Fact(_number(x.dtype), _aligned(x.shape, y.shape, axis))


@rule()
def affine(x: Fact, *, scale: float, shift: float) -> Fact:
    if x.values is not None and x.dtype in INTEGERS and scale == int(scale) and shift == int(shift):
        return _computed(x.dtype, x.shape, lambda n: plus(_times(n, int(scale)), int(shift)), x)
    return Fact(x.dtype, x.shape, x.values if (scale, shift) == (1, 0) else None)


@rule()
def where(condition: Fact, x: Fact, y: Fact) -> Fact:
    shape = broadcast(condition.shape, broadcast(x.shape, y.shape))
    if x.dtype != y.dtype:
        return Fact(x.dtype or y.dtype, shape)
    return _computed(
        x.dtype or y.dtype, shape, lambda c, a, b: None if type(c) is Symbol else a if c else b, condition, x, y
    )


@rule()
def clip(x: Fact, low: Fact | None, high: Fact | None) -> Fact:
    """A bound of one element is a scalar, whatever its rank."""
    shape = x.shape
    for bound in (low, high):
        if bound is not None and (bound.shape is None or product(bound.shape) != 1):
            fits = shape is not None and bound.shape is not None and len(bound.shape) <= len(shape)
            shape = broadcast(shape, bound.shape) if fits else None
    return Fact(x.dtype, shape)


@rule()
def prelu(x: Fact, slope: Fact) -> Fact:
    return Fact(x.dtype if x.dtype == slope.dtype else None, broadcast(x.shape, slope.shape))


@rule()
def cast(x: Fact, *, dtype: str | None) -> Fact:
    if dtype == "string":
        return Fact(dtype, x.shape)
    if x.values is None or dtype is None or x.dtype == dtype:
        return Fact(dtype, x.shape, x.values if dtype else None)
    return Fact(dtype, x.shape, tuple([fitted(number, dtype) for number in x.values]))


@rule("cast_like", "saturating_cast")
def cast_like(x: Fact, like: Fact, **_: Any) -> Fact:
    return cast(x, dtype=like.dtype)


@rule()
def finite_limit(like: Fact, *, lowest: bool) -> Fact:
    if like.dtype not in ("float16", "float32", "float64"):
        return Fact(like.dtype, ())
    return Fact(like.dtype, (), (float(np.finfo(like.dtype).max) * (-1 if lowest else 1),))


@rule("_graft")
def graft(x: Fact, _: Fact) -> Fact:
    return Fact(x.dtype, x.shape)


@rule()
def bitcast(x: Fact, *, dtype: str) -> Fact:
    same_width = x.dtype is not None and DTYPES[x.dtype].itemsize == DTYPES[dtype].itemsize
    return Fact(dtype, x.shape if same_width else None)

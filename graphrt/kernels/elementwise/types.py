"""The type rules that elementwise ops share. They compute small tensors too, which is how shapes are worked out."""

import math
from collections.abc import Callable
from typing import Any

from graphrt.ir.facts import Fact, Shape, broadcast, fitted
from graphrt.ir.schema import Rule
from graphrt.ir.sizes import Symbol, derived, is_natural, plus, product, quotient

OnElements = Callable[..., Any] | None
"""A function of numbers and symbols, which gives None where it does not know."""


def computed(dtype: str | None, shape: Shape, function: OnElements, *operands: Fact) -> Fact:
    """The result's fact, with `function` of the operands' elements where each has all of them, or only one."""
    if operands[0].values is None or function is None or shape is None or any(x.values is None for x in operands):
        return Fact(dtype, shape)
    count, columns = math.prod(shape), [x.values or () for x in operands]
    if any(len(column) not in (1, count) for column in columns):
        return Fact(dtype, shape)
    rows = zip(*(column if len(column) == count else column * count for column in columns), strict=True)
    return Fact(dtype, shape, tuple([None if None in row else fitted(function(*row), dtype) for row in rows]))


def on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *row: None if Symbol in map(type, row) else function(*row)


def times(a: Any, b: Any) -> Any:
    return product((a, b)) if Symbol in (type(a), type(b)) else a * b


def minus(a: Any, b: Any) -> Any:
    return plus(a, times(b, -1)) if a is not b or type(a) is not Symbol else 0


def over(a: Any, b: Any) -> Any:
    if b == 0:
        return None
    if Symbol in (type(a), type(b)):
        exact = quotient([a], [b])
        return derived("div", a, b, natural=is_natural(a) and is_natural(b)) if exact is None else exact
    return a / b if type(a) is float else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def floor_over(a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int and b:
        return a // b
    return over(a, b) if type(a) is not float and is_natural(a) and is_natural(b) else None


def equal(a: Any, b: Any) -> Any:
    if Symbol not in (type(a), type(b)):
        return a == b
    negative = any(type(m) is int and m < 0 and is_natural(n) for m, n in ((a, b), (b, a)))
    return True if a is b else False if negative else None


def aligned_shape(x: Shape, y: Shape, axis: int) -> Shape:
    if axis == -1 or x is None or y is None or (axis == 0 and len(x) == len(y)):
        return broadcast(x, y)
    x, y = (y, x) if len(x) < len(y) else (x, y)
    return broadcast(x, (y + (1,) * len(x))[: len(x) - axis])


def same(dtype: str | None) -> str | None:
    return dtype


def boolean(dtype: str | None) -> str:
    return "bool"


def number(dtype: str | None) -> str | None:
    """Booleans are promoted."""
    return None if dtype == "bool" else dtype


def floating(dtype: str | None) -> str | None:
    """Integers are promoted."""
    return dtype if dtype and "float" in dtype else None


def real_part(dtype: str | None) -> str | None:
    return {"complex64": "float32", "complex128": "float64"}.get(dtype or "", dtype)


def unary_type(function: OnElements = None, dtype: Callable[[Any], str | None] = same) -> Rule:
    return lambda x: computed(dtype(x.dtype), x.shape, function, x)


def binary_type(function: OnElements = None, dtype: Callable[[Any], str | None] = same) -> Rule:
    def rule(x: Fact, y: Fact, *, axis: int = -1) -> Fact:
        shape = aligned_shape(x.shape, y.shape, axis)
        return computed(dtype(x.dtype or y.dtype), shape, function if x.dtype == y.dtype else None, x, y)

    return rule


same_float, same_number = unary_type(dtype=floating), unary_type(dtype=number)

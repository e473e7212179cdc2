"""How a native kernel is bound.

Its row of the table is called once per op, with the op's attributes and an item for each operand: the array if it is a
constant, None if it is omitted, and else LATER. It returns None if it does not suit them. Otherwise it returns what
each run calls with all the operands, which may in turn return NotImplemented. The op's body then takes over, so it
alone words the errors and knows the rare cases. A row imports what it needs of an op's family when it is called, so
that only the families that a program names are ever imported.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError

Call = Callable[..., Any]
Operand = Any
"""An array, None or LATER."""

LATER: Any = type("Later", (), {"__repr__": lambda _: "LATER"})()
UNSUITABLE = (ArithmeticError, LookupError, TypeError, ValueError, GraphrtError)
"""What attributes and constants that make no sense raise while a kernel is bound."""


class Absorbing(NamedTuple):
    """A kernel that keeps what it needs of the constant operands, and is called only with the others."""

    call: Call


def is_float32(operand: Operand) -> bool:
    """Whether the operand is a float32 constant."""
    return isinstance(operand, np.ndarray) and operand.dtype == np.float32


def flat(operand: Operand) -> np.ndarray | None:
    """A constant as a dense vector."""
    return None if operand is None else np.ascontiguousarray(operand.reshape(-1))


def with_constants(call: Call, operands: Sequence[Operand]) -> Call:
    """`call(*operands, *more)`, as a function of those that come LATER and of any more."""
    if all(operand is LATER for operand in operands):
        return call

    def filled(*args: Any) -> Any:
        given = iter(args)
        return call(*[next(given) if operand is LATER else operand for operand in operands], *given)

    return filled


def packing(bind: Callable[..., Call | None], x: Operand, weights: Sequence[Operand]) -> Call | None:
    """The kernel `bind(*weights)` of `x`. Weights that are computed in each run are also packed in each."""
    if not any(operand is LATER for operand in weights):
        kernel = bind(*weights)
        return kernel and with_constants(kernel, [x])

    def packed_now(x: Any, *args: Any) -> Any:
        try:
            kernel = bind(*args[: len(weights)])
        except UNSUITABLE:
            return NotImplemented
        return NotImplemented if kernel is None else kernel(x, *args[len(weights) :])

    return with_constants(packed_now, [x, *weights])


def channels_first(call: Call, layout: str) -> Call:
    """`call`, which takes and gives [batch, channels, *space], for an op of that layout. Only views are made."""
    if layout == "nchw":
        return call

    def moved(x: np.ndarray, *args: Any) -> Any:
        y = call(np.moveaxis(x, -1, 1), *args) if x.ndim > 2 else NotImplemented
        return y if y is NotImplemented else np.moveaxis(y, 1, -1)

    return moved


def planned(plan: Callable[..., Call | None]) -> Call:
    """A kernel whose geometry is worked out in Python, by `plan(shape, *static operands)`, for a few recent shapes."""
    plans: dict[Any, Call | None] = {}

    def call(x: np.ndarray, *statics: np.ndarray | None) -> Any:
        key = x.shape, *[item if item is None else (item.tobytes(), item.shape) for item in statics]
        if (kernel := plans.get(key, LATER)) is LATER:
            if len(plans) >= 8:
                plans.clear()
            kernel = plans[key] = _or_none(plan, x.shape, *statics) if x.size else None
        return NotImplemented if kernel is None else kernel(x)

    return call


def _or_none(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except UNSUITABLE:
        return None


@functools.lru_cache(64)
def stand_in(shape: tuple[int, ...]) -> Any:
    """An array that takes no memory, for the functions that read only a shape."""
    return np.broadcast_to(np.float32(0), shape)

"""Elementwise ops of two or more operands."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.ir import DTYPES, is_float, limits

_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "PRelu")} | {
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}
_NODES = {name.lower(): name for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater")} | {
    "grad_add": "Add",
    "maximum": "Max",
    "minimum": "Min",
}


@lowers(*_BINARY)
def read_binary(node: Node, x: str, y: str) -> str:
    return node.b.op(_BINARY[node.op_type], x, y)


@lowers(*_VARIADIC)
def read_variadic(node: Node, first: str, *others: str) -> str:
    y = functools.reduce(functools.partial(node.b.op, _VARIADIC[node.op_type]), others, first)
    return node.b.op("div", y, node.b.scalar(1 + len(others), y)) if node.op_type == "Mean" else y


@lowers("Pow")
def read_power(node: Node, x: str, exponent: str) -> str:
    node.untrainable(exponent)
    return node.b.op("pow", x, exponent)


@lowers("Mod")
def read_mod(node: Node, x: str, y: str, *, fmod: Literal[0, 1] = 0) -> str:
    node.untrainable(y)
    return node.b.op("fmod" if fmod else "mod", x, y)


@lowers("BitShift")
def read_bit_shift(node: Node, x: str, y: str, *, direction: Literal["LEFT", "RIGHT"]) -> str:
    return node.b.op(f"{direction.lower()}_shift", x, y)


@lowers("Where")
def read_where(node: Node, condition: str, x: str, y: str) -> str:
    return node.b.op("where", condition, x, y)


@writes("where")
def write_where(g: Writer, condition: Value, x: Value, y: Value) -> Value:
    return g.node("Where", condition.cast("bool"), x, y)


@lowers("Clip")
def read_clip_1(node: Node, x: str, *, min: float | None = None, max: float | None = None) -> str:
    return read_clip(node, x, *(None if bound is None else node.b.scalar(bound, x) for bound in (min, max)))


@lowers("Clip", since=11)
def read_clip(node: Node, x: str, low: str | None = None, high: str | None = None) -> str:
    """A missing bound is the dtype's last finite number, and so clips an infinity."""
    node.untrainable(low, high)
    like = low or high or x
    low, high = low or node.b.op("finite_limit", like, lowest=True), high or node.b.op("finite_limit", like)
    return node.b.op("clip", x, low, high)


@writes("finite_limit")
def write_finite_limit(g: Writer, like: Value, *, lowest: bool = False) -> Value:
    dtype = DTYPES[like.dtype]
    ends = limits(dtype)
    return g.constant(np.asarray(ends.min if lowest else ends.max, dtype))


@writes("clip")
def write_clip(g: Writer, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    low, high = (bound and x.like(bound.scalar() if _is_single(bound) else bound) for bound in (low, high))
    if low and high and low.has_rank(0) and high.has_rank(0) and (g.opset > 11 or x.dtype != "float64"):
        return g.node("Clip", x, low, high)
    x = x.apply("maximum", low) if low else x  # Clip's missing bound would be finite.
    return x.apply("minimum", high) if high else x


def _is_single(x: Value) -> bool:
    return (dims := x.fixed()) is not None and set(dims) <= {1}


def aligned(x: Value, y: Value, axis: int) -> tuple[Value, Value]:
    """With axis k >= 0, the operand of lower rank starts at dim k of the other."""
    if axis == -1:
        return x, y
    if x.rank < y.rank:
        return aligned(y, x, axis)[::-1]
    rank = x.rank - axis
    if not y.rank:
        return x, y
    return x, y.unsqueeze(*range(y.rank, rank)) if y.rank < rank else y.squeeze(*range(rank, y.rank))


def binary(*kinds: str) -> Callable[[Callable[..., Value]], None]:
    """Register `function(g, x, y, kind)` for operands that NumPy's rule broadcasts."""

    def register(function: Callable[..., Value]) -> None:
        @writes(*kinds)
        def form(g: Writer, x: Value, y: Value, *, kind: str, axis: int = -1) -> Value:
            return function(g, *aligned(x, y, axis), kind)

    return register


@binary(*_NODES)
def plain(g: Writer, x: Value, y: Value, kind: str) -> Value:
    return g.node(_NODES[kind], x, y)


@binary("not_equal")
def not_equal(g: Writer, x: Value, y: Value, kind: str) -> Value:
    return ~x.equals(y)


@binary("less_equal", "greater_equal")
def or_equal(g: Writer, x: Value, y: Value, kind: str) -> Value:
    strict = kind.removesuffix("_equal")
    if g.opset >= 16:
        return g.node(f"{strict.title()}OrEqual", x, y)
    return x.apply(strict, y) | x.equals(y)


@binary("logical_and", "logical_or", "logical_xor")
def logical(g: Writer, x: Value, y: Value, kind: str) -> Value:
    return g.node(kind.removeprefix("logical_").title(), x.cast("bool"), y.cast("bool"))


@binary("bitwise_and", "bitwise_or", "bitwise_xor")
def bitwise(g: Writer, x: Value, y: Value, kind: str) -> Value:
    name = kind.removeprefix("bitwise_").title()
    return g.node(name if x.dtype == "bool" else f"Bitwise{name}", x, y)


@binary("left_shift", "right_shift")
def shift(g: Writer, x: Value, y: Value, kind: str) -> Value:
    """Shifting by the width or more leaves only the sign. The CPU's own instruction would wrap around."""
    bits, direction = 8 * DTYPES[x.dtype].itemsize, kind.removesuffix("_shift").upper()
    is_signed = x.dtype.startswith("int")
    if is_signed and direction == "RIGHT":  # -1 - x has the bits of x, inverted.
        negative = x < 0
        shifted = negative.choose(-1 - x, x).cast("uint64").apply(kind, y.cast("uint64")).cast(x.dtype)
        return negative.choose(-1 - shifted, shifted)
    dtype = "uint64" if bits == 64 else "uint32"
    x_bits, count = x.cast(dtype), y.cast(dtype)
    return (g.node("BitShift", x_bits, count % bits, direction=direction) * (count < bits).cast(dtype)).cast(x.dtype)


@binary("fmax", "fmin")
def ignoring_nan(g: Writer, x: Value, y: Value, kind: str) -> Value:
    chosen = x.apply("maximum" if kind == "fmax" else "minimum", y)
    return x.apply("isnan").choose(y, y.apply("isnan").choose(x, chosen)) if is_float(x.dtype) else chosen


@binary("fmod")
def fmod(g: Writer, x: Value, y: Value, kind: str) -> Value:
    """onnxruntime takes the C remainder of integers through float64."""
    return g.node("Mod", x, y, fmod=1) if is_float(x.dtype) else x - x / y * y


@binary("mod")
def mod(g: Writer, x: Value, y: Value, kind: str) -> Value:
    if not is_float(x.dtype):
        return g.node("Mod", x, y)
    rest = x.apply("fmod", y)
    return (((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))).choose(rest + y, rest)


@binary("floor_div")
def floor_div(g: Writer, x: Value, y: Value, kind: str) -> Value:
    rest = x.apply("fmod", y)
    below = (((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))).cast(x.dtype)
    if not is_float(x.dtype):
        return x / y - below
    return y.equals(0).choose(x / y, ((x - rest) / y).apply("round") - below)


@binary("pow")
def power(g: Writer, x: Value, y: Value, kind: str) -> Value:
    return g.node("Pow", x, x.like(y) if is_float(x.dtype) else y)


@binary("atan2")
def atan2(g: Writer, y: Value, x: Value, kind: str) -> Value:
    """1 / 0 has the sign of the zero."""
    left, below = (x < 0) | (1 / x < 0), (y < 0) | (1 / y < 0)
    both_infinite = x.apply("isinf") & y.apply("isinf")
    ratio = both_infinite.choose(y.apply("sign") * x.apply("sign"), (x.equals(0) & y.equals(0)).choose(y, y / x))
    angle = ratio.apply("atan")
    return left.choose(angle + below.choose(x.like(-math.pi), math.pi), angle)

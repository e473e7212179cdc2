"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from typing import Literal

import numpy as np

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.convert.onnx.types import dtype_of
from graphrt.ir import DTYPES

_UNARY = {
    name: name.lower()
    for name in (
        *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "IsNaN"),
        *("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "Identity"),
    )
} | {"Not": "logical_not", "BitwiseNot": "bitwise_not", "HardSwish": "hard_swish"}
_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "PRelu")} | {
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}

Rounding = Literal["up", "down", "nearest"]


@lowers(*_UNARY)
def unary(node: Node, x: str) -> str:
    return node.b.op(_UNARY[node.op_type], x)


@lowers(*_BINARY)
def binary(node: Node, x: str, y: str) -> str:
    return node.b.op(_BINARY[node.op_type], x, y)


@lowers(*_VARIADIC)
def variadic(node: Node, first: str, *others: str) -> str:
    y = functools.reduce(functools.partial(node.b.op, _VARIADIC[node.op_type]), others, first)
    return node.b.op("div", y, node.b.scalar(1 + len(others), y)) if node.op_type == "Mean" else y


@lowers("Pow")
def power(node: Node, x: str, exponent: str) -> str:
    node.untrainable(exponent)
    return node.b.op("pow", x, exponent)


@lowers("Mod")
def mod(node: Node, x: str, y: str, *, fmod: Literal[0, 1] = 0) -> str:
    node.untrainable(y)
    return node.b.op("fmod" if fmod else "mod", x, y)


@lowers("BitShift")
def bit_shift(node: Node, x: str, y: str, *, direction: Literal["LEFT", "RIGHT"]) -> str:
    return node.b.op(f"{direction.lower()}_shift", x, y)


@lowers("Where")
def where(node: Node, condition: str, x: str, y: str) -> str:
    return node.b.op("where", condition, x, y)


@lowers("IsInf")
def is_inf(node: Node, x: str, *, detect_negative: int = 1, detect_positive: int = 1) -> str:
    b = node.b
    if detect_negative and detect_positive:
        return b.op("isinf", x)
    wanted = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return b.op("equal", x, b.scalar(wanted, x))


@lowers("Clip")
def clip_1(node: Node, x: str, *, min: float | None = None, max: float | None = None) -> str:
    return clip(node, x, *(None if bound is None else node.b.scalar(bound, x) for bound in (min, max)))


@lowers("Clip", since=11)
def clip(node: Node, x: str, low: str | None = None, high: str | None = None) -> str:
    """A missing bound is the dtype's last finite number, and so clips an infinity."""
    node.untrainable(low, high)
    like = low or high or x
    low, high = low or node.b.op("finite_limit", like, lowest=True), high or node.b.op("finite_limit", like)
    return node.b.op("clip", x, low, high)


@lowers("LeakyRelu")
def leaky_relu(node: Node, x: str, *, alpha: float = 0.01) -> str:
    return node.b.op("leaky_relu", x, alpha=alpha)


@lowers("Elu", "Celu")
def elu(node: Node, x: str, *, alpha: float = 1.0) -> str:
    return node.b.op(node.op_type.lower(), x, alpha=alpha)


@lowers("Selu")
def selu(node: Node, x: str, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> str:
    return node.b.op("affine", node.b.op("elu", x, alpha=alpha), scale=gamma)


@lowers("HardSigmoid")
def hard_sigmoid(node: Node, x: str, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    return node.b.op("hard_sigmoid", x, alpha=alpha, beta=beta)


@lowers("ThresholdedRelu")
def thresholded_relu(node: Node, x: str, *, alpha: float = 1.0) -> str:
    b = node.b
    return b.op("where", b.op("greater", x, b.scalar(alpha, x)), x, b.scalar(0, x))


@lowers("Shrink")
def shrink(node: Node, x: str, *, bias: float = 0.0, lambd: float = 0.5) -> str:
    b = node.b
    above = b.op("where", b.op("greater", x, b.scalar(lambd, x)), b.op("affine", x, shift=-bias), b.scalar(0, x))
    below = b.op("less", b.op("cast", x, dtype="float32"), np.float32(-lambd))  # `x` may be unsigned.
    return b.op("where", below, b.op("affine", x, shift=bias), above)


@lowers("Gelu")
def gelu(node: Node, x: str, *, approximate: Literal["none", "tanh"] = "none") -> str:
    return node.b.op("gelu", x, approximate=approximate == "tanh")


@lowers("GeGLU")
def geglu(node: Node, gate: str, x: str, *, approximate: Literal["none", "tanh"] = "none") -> str:
    return node.b.op("mul", gelu(node, gate, approximate=approximate), x)


@lowers("Swish")
def swish(node: Node, x: str, *, alpha: float = 1.0) -> str:
    b = node.b
    return b.op("silu", x) if alpha == 1 else b.op("mul", x, b.op("sigmoid", b.op("affine", x, scale=alpha)))


@lowers("SwiGLU")
def swiglu(node: Node, gate: str, x: str, *, alpha: float = 1.0) -> str:
    return node.b.op("mul", swish(node, gate, alpha=alpha), x)


@lowers("Cast")
def cast(node: Node, x: str, *, to: int, saturate: int = 1, round_mode: Rounding = "up") -> str:
    if not (dtype := dtype_of(to)).startswith("float8"):
        return node.b.op("cast", x, dtype=dtype)
    return cast_like(node, x, node.b.constant(np.ones((), DTYPES[dtype])), saturate=saturate, round_mode=round_mode)


@lowers("CastLike")
def cast_like_15(node: Node, x: str, like: str) -> str:
    return node.b.op("cast_like", x, like)


@lowers("CastLike", since=19)
def cast_like(node: Node, x: str, like: str, *, saturate: int = 1, round_mode: Rounding = "up") -> str:
    return node.b.op("saturating_cast", x, like, saturate=bool(saturate), rounding=round_mode)


@lowers("BitCast")
def bit_cast(node: Node, x: str, *, to: int) -> str:
    return node.b.op("bitcast", x, dtype=dtype_of(to))

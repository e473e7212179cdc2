"""Elementwise ops of one operand: mathematical functions and activations."""

import math
from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.ir import is_float

_UNARY = {
    name: name.lower()
    for name in (
        *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "IsNaN"),
        *("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "Identity"),
    )
} | {"Not": "logical_not", "BitwiseNot": "bitwise_not", "HardSwish": "hard_swish"}
_IN_FLOAT = {
    name.lower(): name
    for name in (
        *("Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sigmoid", "Softplus", "Softsign"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    )
}


@lowers(*_UNARY)
def read_unary(node: Node, x: str) -> str:
    return node.b.op(_UNARY[node.op_type], x)


@writes(*_IN_FLOAT)
def write_in_float(g: Writer, x: Value, *, kind: str) -> Value:
    return x.like(g.node(_IN_FLOAT[kind], x if is_float(x.dtype) else floating(x)))


def floating(x: Value) -> Value:
    """`x` in the dtype that its op computes in."""
    return x.widened() if is_float(x.dtype) else x.cast("float64")


@writes("logical_not")
def write_logical_not(g: Writer, x: Value) -> Value:
    return g.node("Not", x.cast("bool"))


@writes("bitwise_not")
def write_bitwise_not(g: Writer, x: Value) -> Value:
    return ~x if x.dtype == "bool" else -1 - x


@writes("hard_swish")
def write_hard_swish(g: Writer, x: Value, *, alpha: float, beta: float) -> Value:
    if g.opset >= 14 and x.dtype != "float64" and math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5:
        return g.node("HardSwish", x)
    return x * x.apply("hard_sigmoid", alpha=alpha, beta=beta)


@lowers("IsInf")
def read_is_inf(node: Node, x: str, *, detect_negative: int = 1, detect_positive: int = 1) -> str:
    b = node.b
    if detect_negative and detect_positive:
        return b.op("isinf", x)
    wanted = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return b.op("equal", x, b.scalar(wanted, x))


@writes("isnan", "isinf")
def write_is_special(g: Writer, x: Value, *, kind: str) -> Value:
    return g.node({"isnan": "IsNaN", "isinf": "IsInf"}[kind], x) if is_float(x.dtype) else x < x


@lowers("LeakyRelu")
def read_leaky_relu(node: Node, x: str, *, alpha: float = 0.01) -> str:
    return node.b.op("leaky_relu", x, alpha=alpha)


@lowers("Elu", "Celu")
def read_elu(node: Node, x: str, *, alpha: float = 1.0) -> str:
    return node.b.op(node.op_type.lower(), x, alpha=alpha)


@lowers("Selu")
def read_selu(node: Node, x: str, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> str:
    return node.b.op("affine", node.b.op("elu", x, alpha=alpha), scale=gamma)


@writes("leaky_relu", "elu")
def write_with_alpha(g: Writer, x: Value, *, kind: str, alpha: float) -> Value:
    if x.dtype == "float64":  # An attribute is a float32.
        return (x > 0).choose(x, (x if kind == "leaky_relu" else x.apply("expm1")) * alpha)
    return g.node({"leaky_relu": "LeakyRelu", "elu": "Elu"}[kind], x, alpha=alpha)


@lowers("HardSigmoid")
def read_hard_sigmoid(node: Node, x: str, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    return node.b.op("hard_sigmoid", x, alpha=alpha, beta=beta)


@writes("hard_sigmoid")
def write_hard_sigmoid(g: Writer, x: Value, *, alpha: float, beta: float) -> Value:
    if x.dtype == "float64":
        return (x * alpha + beta).apply("clip", 0, 1)
    return g.node("HardSigmoid", x, alpha=alpha, beta=beta)


@lowers("ThresholdedRelu")
def read_thresholded_relu(node: Node, x: str, *, alpha: float = 1.0) -> str:
    b = node.b
    return b.op("where", b.op("greater", x, b.scalar(alpha, x)), x, b.scalar(0, x))


@lowers("Shrink")
def read_shrink(node: Node, x: str, *, bias: float = 0.0, lambd: float = 0.5) -> str:
    b = node.b
    above = b.op("where", b.op("greater", x, b.scalar(lambd, x)), b.op("affine", x, shift=-bias), b.scalar(0, x))
    below = b.op("less", b.op("cast", x, dtype="float32"), np.float32(-lambd))  # `x` may be unsigned.
    return b.op("where", below, b.op("affine", x, shift=bias), above)


@lowers("Gelu")
def read_gelu(node: Node, x: str, *, approximate: Literal["none", "tanh"] = "none") -> str:
    return node.b.op("gelu", x, approximate=approximate == "tanh")


@writes("gelu")
def write_gelu(g: Writer, x: Value, *, approximate: bool) -> Value:
    """Before opset 20, in the order of operations that onnxruntime fuses."""
    if g.opset >= 20 and x.dtype != "float64":
        return g.node("Gelu", x, approximate="tanh" if approximate else None)
    y = x.widened()
    if approximate:
        return x.like(y * 0.5 * (((y + y**3 * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1))
    return x.like(y * ((y / math.sqrt(2)).apply("erf") + 1) * 0.5)


@lowers("GeGLU")
def read_geglu(node: Node, gate: str, x: str, *, approximate: Literal["none", "tanh"] = "none") -> str:
    return node.b.op("mul", read_gelu(node, gate, approximate=approximate), x)


@lowers("Swish")
def read_swish(node: Node, x: str, *, alpha: float = 1.0) -> str:
    b = node.b
    return b.op("silu", x) if alpha == 1 else b.op("mul", x, b.op("sigmoid", b.op("affine", x, scale=alpha)))


@writes("affine")
def write_affine(g: Writer, x: Value, *, scale: float, shift: float) -> Value:
    y = x if is_float(x.dtype) or (scale == int(scale) and shift == int(shift)) else x.cast("float64")
    y = y if scale == 1 else y * scale
    return x.like(y if shift == 0 else y + shift)


@writes("silu")
def write_silu(g: Writer, x: Value) -> Value:
    return x * x.apply("sigmoid")


@lowers("SwiGLU")
def read_swiglu(node: Node, gate: str, x: str, *, alpha: float = 1.0) -> str:
    return node.b.op("mul", read_swish(node, gate, alpha=alpha), x)


@writes("abs", "sign", "relu")
def write_same_name(g: Writer, x: Value, *, kind: str) -> Value:
    if kind == "relu" and not is_float(x.dtype):
        return x.apply("maximum", 0)
    return g.node(kind.title(), x)


@writes("neg")
def write_neg(g: Writer, x: Value) -> Value:
    return 0 - x if x.dtype.startswith("uint") else g.node("Neg", x)


@writes("floor", "ceil")
def write_whole(g: Writer, x: Value, *, kind: str) -> Value:
    return g.node(kind.title(), x) if is_float(x.dtype) else x


@writes("trunc")
def write_trunc(g: Writer, x: Value) -> Value:
    """A choice between two roundings would lose the sign of a zero in onnxruntime."""
    return x.apply("abs").apply("floor") * x.apply("sign") if is_float(x.dtype) else x


@writes("round")
def write_round(g: Writer, x: Value, *, ties: str) -> Value:
    if not is_float(x.dtype):
        return x
    if ties == "even":
        return g.node("Round", x)
    size = x.apply("abs")
    below = size.apply("floor")
    return (below + x.like(size - below >= 0.5)) * x.apply("sign")


@writes("isfinite")
def write_isfinite(g: Writer, x: Value) -> Value:
    return ~(x.apply("isnan") | x.apply("isinf"))


@writes("rsqrt")
def write_rsqrt(g: Writer, x: Value) -> Value:
    return x.like(floating(x).apply("sqrt").apply("reciprocal"))


@writes("expm1")
def write_expm1(g: Writer, x: Value) -> Value:
    """exp(x) - 1 would cancel next to 0."""
    y = floating(x)
    grown = y.apply("exp")
    return x.like((y.apply("abs") < 0.5).choose((y * 0.5).apply("tanh") * (grown + 1), grown - 1))


@writes("log1p")
def write_log1p(g: Writer, x: Value) -> Value:
    """The factor undoes the rounding of 1 + x."""
    y = floating(x)
    total = y + 1
    return x.like((total.equals(1) | total.equals(math.inf)).choose(y, total.apply("log") * (y / (total - 1))))


@writes("log2", "log10")
def write_logarithm(g: Writer, x: Value, *, kind: str) -> Value:
    """In float64, so that the logarithm of a power is whole."""
    return x.like(x.cast("float64").apply("log") / math.log(int(kind.removeprefix("log"))))


@writes("log_sigmoid")
def write_log_sigmoid(g: Writer, x: Value) -> Value:
    return -(-x).apply("softplus")


@writes("mish")
def write_mish(g: Writer, x: Value) -> Value:
    return x * x.apply("softplus").apply("tanh")


@writes("celu")
def write_celu(g: Writer, x: Value, *, alpha: float) -> Value:
    if x.dtype != "float64" and alpha > 0 and g.opset >= 12:
        return x.like(g.node("Celu", x.widened(), alpha=alpha))
    return (x > 0).choose(x, (x / alpha).apply("expm1") * alpha)


@writes("prelu")
def write_prelu(g: Writer, x: Value, slope: Value) -> Value:
    if x.dtype == "float64" or not is_float(x.dtype):
        return (x > 0).choose(x, x * x.like(slope))
    return g.node("PRelu", x, x.like(slope))

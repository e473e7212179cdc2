"""Elementwise ops of one operand: mathematical functions, activations and casts."""

import math

from graphrt.convert.onnx.types import code_of
from graphrt.convert.onnx.writer.forms.complex import cast as complex_cast
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.opsets import opset_for
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.ir import Tensor, is_float

_IN_FLOAT = {
    name.lower(): name
    for name in (
        *("Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sigmoid", "Softplus", "Softsign"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    )
}


def floating(x: Value) -> Value:
    """`x` in the dtype that its op computes in."""
    return x.widened() if is_float(x.dtype) else x.cast("float64")


@writes("constant")
def constant(g: Graph, *, value: Tensor) -> Value:
    return g.constant(value.array)


@writes("identity", "stop_gradient")
def identity(g: Graph, x: Value, *, dropout: float = 0.0) -> Value:
    """Nothing is dropped outside training."""
    return x


@writes(*_IN_FLOAT)
def in_float(g: Graph, x: Value, *, kind: str) -> Value:
    return x.like(g.node(_IN_FLOAT[kind], x if is_float(x.dtype) else floating(x)))


@writes("abs", "sign", "relu")
def same_name(g: Graph, x: Value, *, kind: str) -> Value:
    if kind == "relu" and not is_float(x.dtype):
        return x.apply("maximum", 0)
    return g.node(kind.title(), x)


@writes("neg")
def neg(g: Graph, x: Value) -> Value:
    return 0 - x if x.dtype.startswith("uint") else g.node("Neg", x)


@writes("floor", "ceil")
def whole(g: Graph, x: Value, *, kind: str) -> Value:
    return g.node(kind.title(), x) if is_float(x.dtype) else x


@writes("trunc")
def trunc(g: Graph, x: Value) -> Value:
    """A choice between two roundings would lose the sign of a zero in onnxruntime."""
    return x.apply("abs").apply("floor") * x.apply("sign") if is_float(x.dtype) else x


@writes("round")
def round_(g: Graph, x: Value, *, ties: str) -> Value:
    if not is_float(x.dtype):
        return x
    if ties == "even":
        return g.node("Round", x)
    size = x.apply("abs")
    below = size.apply("floor")
    return (below + x.like(size - below >= 0.5)) * x.apply("sign")


@writes("logical_not")
def logical_not(g: Graph, x: Value) -> Value:
    return g.node("Not", x.cast("bool"))


@writes("bitwise_not")
def bitwise_not(g: Graph, x: Value) -> Value:
    return ~x if x.dtype == "bool" else -1 - x


@writes("isnan", "isinf")
def is_special(g: Graph, x: Value, *, kind: str) -> Value:
    return g.node({"isnan": "IsNaN", "isinf": "IsInf"}[kind], x) if is_float(x.dtype) else x < x


@writes("isfinite")
def isfinite(g: Graph, x: Value) -> Value:
    return ~(x.apply("isnan") | x.apply("isinf"))


@writes("rsqrt")
def rsqrt(g: Graph, x: Value) -> Value:
    return x.like(floating(x).apply("sqrt").apply("reciprocal"))


@writes("expm1")
def expm1(g: Graph, x: Value) -> Value:
    """exp(x) - 1 would cancel next to 0."""
    y = floating(x)
    grown = y.apply("exp")
    return x.like((y.apply("abs") < 0.5).choose((y * 0.5).apply("tanh") * (grown + 1), grown - 1))


@writes("log1p")
def log1p(g: Graph, x: Value) -> Value:
    """The factor undoes the rounding of 1 + x."""
    y = floating(x)
    total = y + 1
    return x.like((total.equals(1) | total.equals(math.inf)).choose(y, total.apply("log") * (y / (total - 1))))


@writes("log2", "log10")
def logarithm(g: Graph, x: Value, *, kind: str) -> Value:
    """In float64, so that the logarithm of a power is whole."""
    return x.like(x.cast("float64").apply("log") / math.log(int(kind.removeprefix("log"))))


@writes("affine")
def affine(g: Graph, x: Value, *, scale: float, shift: float) -> Value:
    y = x if is_float(x.dtype) or (scale == int(scale) and shift == int(shift)) else x.cast("float64")
    y = y if scale == 1 else y * scale
    return x.like(y if shift == 0 else y + shift)


@writes("log_sigmoid")
def log_sigmoid(g: Graph, x: Value) -> Value:
    return -(-x).apply("softplus")


@writes("silu")
def silu(g: Graph, x: Value) -> Value:
    return x * x.apply("sigmoid")


@writes("mish")
def mish(g: Graph, x: Value) -> Value:
    return x * x.apply("softplus").apply("tanh")


@writes("leaky_relu", "elu")
def with_alpha(g: Graph, x: Value, *, kind: str, alpha: float) -> Value:
    if x.dtype == "float64":  # An attribute is a float32.
        return (x > 0).choose(x, (x if kind == "leaky_relu" else x.apply("expm1")) * alpha)
    return g.node({"leaky_relu": "LeakyRelu", "elu": "Elu"}[kind], x, alpha=alpha)


@writes("celu")
def celu(g: Graph, x: Value, *, alpha: float) -> Value:
    if x.dtype != "float64" and alpha > 0 and g.opset >= 12:
        return x.like(g.node("Celu", x.widened(), alpha=alpha))
    return (x > 0).choose(x, (x / alpha).apply("expm1") * alpha)


@writes("prelu")
def prelu(g: Graph, x: Value, slope: Value) -> Value:
    if x.dtype == "float64" or not is_float(x.dtype):
        return (x > 0).choose(x, x * x.like(slope))
    return g.node("PRelu", x, x.like(slope))


@writes("hard_sigmoid")
def hard_sigmoid(g: Graph, x: Value, *, alpha: float, beta: float) -> Value:
    if x.dtype == "float64":
        return (x * alpha + beta).apply("clip", 0, 1)
    return g.node("HardSigmoid", x, alpha=alpha, beta=beta)


@writes("hard_swish")
def hard_swish(g: Graph, x: Value, *, alpha: float, beta: float) -> Value:
    if g.opset >= 14 and x.dtype != "float64" and math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5:
        return g.node("HardSwish", x)
    return x * x.apply("hard_sigmoid", alpha=alpha, beta=beta)


@writes("gelu")
def gelu(g: Graph, x: Value, *, approximate: bool) -> Value:
    """Before opset 20, in the order of operations that onnxruntime fuses."""
    if g.opset >= 20 and x.dtype != "float64":
        return g.node("Gelu", x, approximate="tanh" if approximate else None)
    y = x.widened()
    if approximate:
        return x.like(y * 0.5 * (((y + y**3 * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1))
    return x.like(y * ((y / math.sqrt(2)).apply("erf") + 1) * 0.5)


@writes("cast")
def cast(g: Graph, x: Value, *, dtype: str) -> Value:
    return _cast(g, x, dtype, saturate=False)


@writes("cast_like")
def cast_like(g: Graph, x: Value, like: Value) -> Value:
    return x.cast(like.dtype)


@writes("saturating_cast")
def saturating_cast(g: Graph, x: Value, like: Value, *, saturate: bool, rounding: str) -> Value:
    return _cast(g, x, like.dtype, saturate, rounding) if like.dtype.startswith("float8") else x.cast(like.dtype)


def _cast(g: Graph, x: Value, dtype: str, saturate: bool, rounding: str = "nearest") -> Value:
    if x.dtype == dtype:
        return x
    if x.is_complex or dtype.startswith("complex"):
        return complex_cast(x, dtype)
    g.require(opset_for(dtype), f"The dtype {dtype}")
    attrs = {"saturate": int(saturate)} if dtype.startswith("float8") else {}
    return g.node("Cast", x, to=code_of(dtype), round_mode=rounding if dtype == "float8_e8m0fnu" else None, **attrs)


@writes("bitcast")
def bitcast(g: Graph, x: Value, *, dtype: str) -> Value:
    return g.node("BitCast", x, to=code_of(dtype))

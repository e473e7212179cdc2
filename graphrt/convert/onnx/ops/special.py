"""Special functions that ONNX lacks, from their series."""

import math

from graphrt.convert.onnx.ops import Value, Writer, writes
from graphrt.convert.onnx.ops.unary import floating

_SHIFT = 10  # From here on, five terms of Stirling's series reach float64's precision to within three digits.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)


@writes("erfinv")
def write_erfinv(g: Writer, x: Value) -> Value:
    """Winitzki's approximation, then Newton's method."""
    y, a = floating(x), 0.147
    log = (-y * y).apply("log1p")
    middle = log * 0.5 + 2 / (math.pi * a)
    start = (-log / a / ((middle * middle - log / a).apply("sqrt") + middle)).apply("sqrt") * y.apply("sign")
    root = start
    for _ in range(3):
        root = root - (root.apply("erf") - y) * (root * root).apply("exp") * (math.sqrt(math.pi) / 2)
    # Where erf is all but 1, its rounding would move the root by more than the approximation is off.
    root = (y.apply("abs") > 1 - 1e-5).choose(start, root) if y.dtype == "float32" else root
    return x.like(y.apply("abs").equals(1).choose(y * math.inf, root))


def _reflected(x: Value) -> tuple[Value, Value, Value]:
    """In float64: whether x is below 1/2, then x or else 1 - x, and pi times the part of x that is not whole."""
    y = x.cast("float64")
    low = y < 0.5
    return low, low.choose(1 - y, y), (y - y.apply("round")) * math.pi


@writes("lgamma")
def write_lgamma(g: Writer, x: Value) -> Value:
    low, y, angle = _reflected(x)
    z = y + _SHIFT
    total = (z - 0.5) * z.apply("log") - z + math.log(2 * math.pi) / 2
    for k, number in enumerate(_BERNOULLI, 1):
        total = total + z.apply("pow", 1 - 2 * k) * (number / (2 * k * (2 * k - 1)))
    total = total - (y.unsqueeze(-1) + range(_SHIFT)).apply("log").reduce("sum", -1)
    total = low.choose(math.log(math.pi) - angle.apply("sin").apply("abs").apply("log") - total, total)
    return x.like(y.apply("isinf").choose(y, total))


@writes("digamma")
def write_digamma(g: Writer, x: Value) -> Value:
    low, y, angle = _reflected(x)
    z = y + _SHIFT
    total = z.apply("log") - 0.5 / z - (1 / (y.unsqueeze(-1) + range(_SHIFT))).reduce("sum", -1)
    for k, number in enumerate(_BERNOULLI, 1):
        total = total - z.apply("pow", -2 * k) * (number / (2 * k))
    cotangent = (angle + math.pi / 2).apply("sin") / angle.apply("sin")
    return x.like(low.choose(angle.equals(0).choose(math.nan, total - cotangent * math.pi), total))

"""Elementwise ops on `n` elements, and their edge cases."""

import math
import operator
from statistics import NormalDist

import ml_dtypes
import numpy as np

from tests.kernels.sweep.rows import between, flags, integers, normal, row, sigmoid

erf, lgamma = np.vectorize(math.erf), np.vectorize(math.lgamma)


def softplus(x):
    return np.log(1 + np.exp(x))


_ANYWHERE = {
    **{
        kind: getattr(np, kind)
        for kind in "abs sign floor ceil trunc round exp expm1 sin cos atan sinh cosh tanh asinh".split()  # noqa: SIM905
    },
    "neg": operator.neg,
    "erf": erf,
    "sigmoid": sigmoid,
    "log_sigmoid": lambda x: np.log(sigmoid(x)),
    "softplus": softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "relu": lambda x: x * (x > 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "gelu": lambda x: x * np.vectorize(NormalDist().cdf)(x),
}
_POSITIVE = {
    **{kind: getattr(np, kind) for kind in ("log", "log1p", "log2", "log10", "sqrt", "reciprocal")},
    "rsqrt": lambda x: x**-0.5,
}
_WITHIN_ONE = {
    **{kind: getattr(np, kind) for kind in ("tan", "asin", "acos", "atanh")},
    "erfinv": lambda x: np.vectorize(NormalDist().inv_cdf)((x + 1) / 2) / math.sqrt(2),
}


def unary(n):
    for low, high, functions in ((-3.5, 3.5, _ANYWHERE), (0.1, 9, _POSITIVE), (-0.99, 0.99, _WITHIN_ONE)):
        for kind, function in functions.items():
            yield row(kind, between(low, high, n), want=function)
    yield row("acosh", between(1.1, 9, n), want=np.acosh)
    yield row("lgamma", between(3, 9, n), want=lgamma)
    yield row("digamma", between(2, 9, n), want=lambda x: (lgamma(x + 1e-5) - lgamma(x - 1e-5)) / 2e-5)
    yield row("celu", normal(n), alpha=2.0, want=lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)))
    yield row(
        "gelu",
        normal(n),
        approximate=True,
        want=lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    )
    yield row("affine", between(1, 2, n), scale=2.5, shift=-1, want=lambda x: 2.5 * x - 1)
    for kind in ("isnan", "isinf", "isfinite"):
        yield row(kind, np.float32([np.nan, 1, np.inf, -np.inf])[integers(0, 4, n)], want=getattr(np, kind))
    for kind in ("real", "imag", "conj"):
        yield row(kind, normal(n) + 1j * normal(n), want=getattr(np, kind))
    yield row("logical_not", flags(n), want=operator.invert)
    yield row("bitwise_not", integers(-99, 99, n, dtype=np.int8), want=lambda x: -1 - x)
    yield row("cast", 50 * normal(n), dtype="int32", want=lambda x: np.trunc(x).astype(np.int32))
    yield row("cast_like", integers(-99, 99, n), normal(1), want=lambda x, _: x.astype(float))
    x = normal(n)
    yield row("bitcast", x, dtype="int32", want=np.frombuffer(x.tobytes(), np.int32))


def binary(n):
    ordinary = {"add": np.add, "grad_add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    ordinary |= {kind: getattr(np, kind) for kind in ("atan2", "maximum", "minimum", "fmax", "fmin")}
    for kind, function in ordinary.items():
        yield row(kind, normal(2, n), between(0.5, 2, n), want=function)
    for kind in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        yield row(kind, normal(n).round(), normal(n).round(), want=getattr(np, kind))
    for kind in ("logical_and", "logical_or", "logical_xor"):
        yield row(kind, flags(n), flags(n), want=getattr(np, kind))
    for kind in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"):
        yield row(kind, *(integers(0, end, n, dtype=np.uint32) for end in (2**32, 32)), want=getattr(np, kind))
    rounded = {"div": lambda x, y: np.trunc(x / y).astype(x.dtype), "floor_div": np.floor_divide}
    for kind, function in (rounded | {"mod": np.mod, "fmod": np.fmod}).items():
        yield row(kind, integers(-99, 99, n), 2 * integers(-5, 5, n) + 1, want=function)
    yield row("pow", between(0.5, 3, n), normal(n), want=np.power)
    yield row("add", normal(2, n, 3), normal(n), axis=1, want=lambda x, y: x + y[:, None])
    yield row("prelu", normal(n), normal(n), want=lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0))
    yield row("complex", normal(n), normal(n), want=lambda x, y: x + 1j * y)
    yield row("where", flags(n), normal(n), normal(n), want=np.where)
    yield row("finite_limit", normal(n), want=np.finfo(np.float32).max)
    yield row("finite_limit", integers(0, 9, n), lowest=True, want=lambda x, **_: x.dtype.type(np.iinfo(x.dtype).min))
    yield row("clip", normal(n), between(-1, 0), between(0, 1), want=np.clip)


def edges(n):
    """What docs/running.md promises under "Exactness". Each list is repeated to a length of `n`."""

    def of(dtype, *values):
        return np.resize(np.array(values, dtype), n)

    nan, inf = np.nan, np.inf
    for source in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
        for dtype in (np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64):
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            with np.errstate(over="ignore"):
                x = of(source, nan, inf, -inf, 2.0**70, -(2.0**70), float(high + 1), 2.75, -0.75)
            yield row("cast", x, dtype=dtype.__name__, want=of(dtype, 0, high, low, high, low, high, 2, 0))
    yield row("cast", of("f", nan, 9, -7.5, 3), dtype="int4", want=of(ml_dtypes.int4, 0, -7, -7, 3))
    yield row("cast", of("i", 300, -129, -1), dtype="int8", want=of("b", 44, 127, -1))
    yield row("cast", of("f", 1e-40, -0.0, nan), dtype="bool", want=of(bool, 1, 0, 1))
    yield row("left_shift", of("i", 1, -1, 5), of("i", 32, 40, -1), want=of("i", 0))
    yield row("right_shift", of("i", 9, -9, -9), of("i", 32, 40, -1), want=of("i", 0, -1, -1))
    yield row("right_shift", of("B", 255), of("B", 8, 200, 7), want=of("B", 0, 0, 1))
    yield row("add", of("b", 127, -128), of("b", 1, -1), want=of("b", -128, 127))
    yield row("mul", of("i", 2**30), of("i", 4, 2), want=of("i", 0, -(2**31)))
    yield row("div", of("i", -(2**31), -7), of("i", -1, 2), want=of("i", -(2**31), -3))
    yield row("pow", of("q", 2, 3, -1, 2), of("q", 64, 4, -3, -1), want=of("q", 0, 81, -1, 0))
    yield row("affine", of("B", 1, 200), scale=-1, shift=300, want=of("B", 43, 100))
    yield row("abs", of("b", -128, -3), want=of("b", -128, 3))
    yield row("round", of("f", 0.5, -2.5, 0.49999997, inf), ties="away", want=of("f", 1, -3, 0, inf))
    yield row("relu", of("f", nan, -inf, inf), want=of("f", nan, 0, inf))
    yield row("maximum", of("f", nan, 1, 2), of("f", 1, nan, 3), want=of("f", nan, nan, 3))
    yield row("clip", of("f", nan, 1, 5), np.array(nan, "f"), np.array(2, "f"), want=of("f", nan, 1, 2))
    x = np.ones((2, n), np.float32)
    x[0, n // 2] = nan
    yield row("reduce_max", x, [1], want=np.float32([nan, 1]))
    yield row("argmax", x, axis=1, want=np.array([n // 2, 0]))
    x = np.float32([0, nan, -inf, -0.0, -nan, inf, *[1] * n])
    for largest, order in ((True, [1, 4, 5, 6]), (False, [2, 0, 3, 6])):
        yield row("top_k", x, 4, largest=largest, want=(x[order], np.array(order)))
    order = [1, 4, 5, *range(6, 6 + n), 0, 3, 2]
    yield row("sort", x, descending=True, want=(x[order], np.array(order)))

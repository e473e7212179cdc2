"""Elementwise arithmetic, comparisons and casts."""

import math
from typing import Literal

import numpy as np

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import DType, Vars, lowers
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, is_inexact


def promoted(s: BlockBuilder, x: Var, y: Var) -> tuple[Var, Var]:
    """Both operands in the wider of their dtypes. Any float is wider than any integer."""
    if s.dtype(x) == s.dtype(y):
        return x, y
    wider = max(
        x, y, key=lambda v: (is_inexact(s.dtype(v)), DTYPES[s.dtype(v)].kind == "c", DTYPES[s.dtype(v)].itemsize)
    )
    return (x, s.op("cast_like", y, x)) if wider == x else (s.op("cast_like", x, y), y)


def _binary(kind: str, pir: str, *legacy: str) -> None:
    @lowers(pir, *legacy)
    def binary(s: BlockBuilder, x: Var, y: Var, *, axis: int = -1) -> Var:
        if axis != -1 and s.shape(x) == s.shape(y):  # Paddle then ignores it.
            axis = -1
        if kind in ("div", "atan2"):
            return s.op(kind, *(s.as_result(value) for value in promoted(s, x, y)), axis=axis)
        return s.op(kind, *promoted(s, x, y), axis=axis)


_binary("add", "add", "elementwise_add", "grad_add")
_binary("sub", "subtract", "elementwise_sub", "minus")
_binary("mul", "multiply", "elementwise_mul")
_binary("div", "divide", "elementwise_div")
_binary("floor_div", "floor_divide", "elementwise_floordiv")
_binary("mod", "remainder", "elementwise_mod")
_binary("pow", "elementwise_pow", "elementwise_pow")
_binary("maximum", "maximum", "elementwise_max")
_binary("minimum", "minimum", "elementwise_min")
_binary("fmax", "fmax", "elementwise_fmax")
_binary("fmin", "fmin", "elementwise_fmin")
_binary("atan2", "atan2", "atan2(X1, X2)")
_binary("less", "less_than", "less_than")
_binary("greater", "greater_than", "greater_than")
for _name in (
    *("equal", "not_equal", "less_equal", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
):
    _binary(_name, _name, _name)


def unary(kind: str, pir: str, *legacy: str) -> None:
    @lowers(pir, *legacy)
    def unary(s: BlockBuilder, x: Var) -> Var:
        if kind in ("exp", "expm1") and not is_inexact(s.dtype(x)):  # The file declares an integer result, wrongly.
            x = s.cast(x, "float32")
        return s.op(kind, s.as_result(x))


for _name in (
    *("abs", "sign", "floor", "ceil", "trunc", "reciprocal", "sqrt", "rsqrt", "exp", "expm1"),
    *("log", "log1p", "log2", "log10", "erf", "erfinv", "lgamma", "digamma", "real", "imag", "conj"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("logical_not", "bitwise_not"),
):
    unary(_name, _name, _name)
for _name in ("isnan", "isinf", "isfinite"):
    unary(_name, _name, f"{_name}_v2")
unary("round", "rint")
unary("lgamma", "gammaln")


@lowers("copysign")
def copysign(s: BlockBuilder, x: Var, y: Var) -> Var:
    """The reciprocal shows the sign of a zero."""
    x, y = promoted(s, x, y)
    is_negative = s.math("less", y, 0)
    if is_inexact(s.result.dtype or s.dtype(x)):
        is_negative = s.op("logical_or", is_negative, s.math("less", s.op("reciprocal", y), 0))
    return s.op("where", is_negative, s.op("neg", s.op("abs", x)), s.op("abs", x))


@lowers("trunc_divide")
def trunc_divide(s: BlockBuilder, x: Var, y: Var) -> Var:
    quotient = s.op("div", *promoted(s, x, y))
    return s.op("trunc", quotient) if is_inexact(s.result.dtype or s.dtype(x)) else quotient


@lowers("square", "square")
def square(s: BlockBuilder, x: Var) -> Var:
    return s.op("mul", x, x)


@lowers("round", "round")
def round_(s: BlockBuilder, x: Var, *, decimals: int = 0) -> Var:
    if decimals == 0:
        return s.op("round", x, ties="away" if s.is_legacy else "even")
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    return s.math(back, s.op("round", s.math(there, x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@lowers("pow", "pow(X, FactorTensor|factor)")
def pow_(s: BlockBuilder, x: Var, y: Var) -> Var:
    x = s.as_result(x)
    return s.op("mul", x, x) if y in s.constants and s.constants[y].item() == 2 else s.op("pow", x, s.like(y, x))


@lowers("scale", "scale(X, ScaleTensor|scale)")
def scale(s: BlockBuilder, x: Var, scale: Var, *, bias: float = 0.0, bias_after_scale: bool = True) -> Var:
    """Both numbers are first cast to the dtype of `x`."""
    number = float if is_inexact(s.dtype(x)) else int
    shift = number(bias)
    if shift and not bias_after_scale:
        x, shift = s.op("affine", x, shift=shift), 0
    if scale not in s.constants:
        return s.op("affine", s.op("mul", x, s.like(scale, x)), shift=shift)
    factor = number(s.constants[scale].item())
    return x if (factor, shift) == (1, 0) else s.op("affine", x, scale=factor, shift=shift)


@lowers("increment", "increment(X, value=step)")
def increment(s: BlockBuilder, x: Var, *, value: float = 1.0) -> Var:
    return s.math("add", x, value)


@lowers("add_n", "sum")
def add_n(s: BlockBuilder, parts: Vars) -> Var:
    total = parts[0]
    for part in parts[1:]:
        total = s.op("add", total, part)
    return total


@lowers("clip", "clip(X, Min|min, Max|max)")
def clip(s: BlockBuilder, x: Var, min: Var, max: Var) -> Var:
    return s.op("clip", x, _bound(s, min, x), _bound(s, max, x))


def _bound(s: BlockBuilder, bound: Var, x: Var) -> Var:
    """An open side is written as a float near the dtype's limit, and may lie just beyond it."""
    if bound not in s.constants or is_inexact(s.dtype(x)):
        return s.like(bound, x)
    limits = np.iinfo(DTYPES[s.dtype(x)])
    return s.like(int(max(limits.min, min(s.constants[bound].item(), limits.max))), x)


@lowers("where", "where(Condition, X, Y)")
def where(s: BlockBuilder, condition: Var, x: Var, y: Var) -> Var:
    return s.op("where", condition, *promoted(s, x, y))


@lowers("masked_fill")
def masked_fill(s: BlockBuilder, x: Var, mask: Var, value: Var) -> Var:
    return s.op("where", mask, s.op("cast_like", value, x), x)


@lowers("lerp", "lerp(X, Y, Weight)")
def lerp(s: BlockBuilder, x: Var, y: Var, weight: Var) -> Var:
    return s.op("add", x, s.op("mul", weight, s.op("sub", y, x)))


@lowers("heaviside", "elementwise_heaviside")
def heaviside(s: BlockBuilder, x: Var, y: Var, *, axis: int = -1) -> Var:
    if axis != -1:
        raise GraphrtError(f"Its attribute axis={axis} is not supported.")
    return s.op("where", s.math("equal", x, 0), y, s.op("cast_like", s.math("greater", x, 0), x))


@lowers("logit", "logit")
def logit(s: BlockBuilder, x: Var, *, eps: float = 1e-6) -> Var:
    p = s.op("clip", x, s.like(eps, x), s.like(1 - eps, x)) if eps else x
    return s.op("log", s.op("div", p, s.math("sub", 1, p)))


@lowers("isclose", "isclose(Input, Other, Rtol|rtol, Atol|atol)")
def isclose(s: BlockBuilder, x: Var, y: Var, rtol: Var, atol: Var, *, equal_nan: bool = False) -> Var:
    margin = s.op("add", s.like(atol, y), s.op("mul", s.like(rtol, y), s.op("abs", y)))
    gap = s.op("abs", s.op("sub", x, y))
    near = s.op("logical_and", s.op("less_equal", gap, margin), s.math("less", gap, math.inf))
    close = s.op("logical_or", near, s.op("equal", x, y))
    return s.op("logical_or", close, s.op("logical_and", s.op("isnan", x), s.op("isnan", y))) if equal_nan else close


@lowers("allclose", "allclose(Input, Other, Rtol|rtol, Atol|atol)")
def allclose(s: BlockBuilder, x: Var, y: Var, rtol: Var, atol: Var, *, equal_nan: bool = False) -> Var:
    return s.op("reduce_all", isclose(s, x, y, rtol, atol, equal_nan=equal_nan))


@lowers("cast", "cast(X, dtype=out_dtype)")
def cast(s: BlockBuilder, x: Var, *, dtype: DType) -> Var:
    result = s.cast(x, dtype)
    if x in s.pieces and dtype in ("int32", "int64"):
        s.pieces[result] = s.pieces[x]
    return result


@lowers("complex", "complex")
def complex_(s: BlockBuilder, real: Var, imag: Var) -> Var:
    return s.op("complex", real, imag)


@lowers("as_complex", "as_complex")
def as_complex(s: BlockBuilder, x: Var) -> Var:
    return s.op("complex", *s.ops("unstack", x, axis=-1, outputs=2))


@lowers("as_real", "as_real")
def as_real(s: BlockBuilder, x: Var) -> Var:
    return s.op("stack", s.op("real", x), s.op("imag", x), axis=-1)


@lowers("assign memcpy memcpy_d2h memcpy_h2d assign_array", "assign", "memcpy")
def assign(s: BlockBuilder, x: Var) -> Var:
    return x


@lowers("share_data", "share_data")
def detach(s: BlockBuilder, x: Var) -> Var:
    return s.op("stop_gradient", x) if is_inexact(s.dtype(x)) and not s.is_array(x) else x


@lowers("assign_out")
def assign_out(s: BlockBuilder, x: Var, output: Var) -> Var:
    return x


@lowers("print", "print(In)")
def print_(s: BlockBuilder, x: Var) -> Var:
    """Nothing is printed."""
    return x


@lowers("equal_all", "equal_all")
def equal_all(s: BlockBuilder, x: Var, y: Var) -> Var:
    """Tensors of different shapes are unequal."""
    common = s.op("minimum", s.op("size", x), s.op("size", y))
    same = s.op("reduce_all", s.op("equal", *(s.op("slice", s.reshape(v, -1), [0], common) for v in (x, y))))
    fits = s.op("reduce_all", s.op("equal", s.dims(x), s.dims(y))) if s.rank(x) == s.rank(y) else s.constant(False)
    return s.scalar_as_declared(s.op("logical_and", fits, same))


@lowers("angle", "angle")
def angle(s: BlockBuilder, x: Var) -> Var:
    return s.op("atan2", s.op("imag", x), s.op("real", x))


@lowers("bitwise_left_shift")
def left_shift(s: BlockBuilder, x: Var, y: Var, *, is_arithmetic: bool = True) -> Var:
    return s.op("left_shift", x, y)


@lowers("bitwise_right_shift")
def right_shift(s: BlockBuilder, x: Var, y: Var, *, is_arithmetic: Literal[True] = True) -> Var:
    return s.op("right_shift", x, y)

"""Reductions and running totals."""

import math

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import DType, Ints, lowers
from graphrt.ir import is_inexact


def _reduction(kind: str, pir: str, *legacy: str) -> None:
    @lowers(pir, *(f"{name}(X, AxisTensor|AxisTensorList|dim|axis)" for name in legacy), renames=_RENAMES)
    def reduction(
        s: BlockBuilder,
        x: Var,
        axis: Ints | None = None,
        *,
        keepdim: bool = False,
        reduce_all: bool = False,
        dtype: DType = None,
    ) -> Var:
        if kind in ("reduce_all", "reduce_any"):
            x = s.cast(x, "bool")
        elif dtype is not None or (not is_inexact(s.dtype(x)) and s.result.dtype != s.dtype(x)):
            x = s.cast(x, dtype or s.result.dtype)  # Since Paddle 2.4, small integers are summed as int64.
        return s.scalar_as_declared(s.op(kind, x, None if reduce_all else axis, keepdims=keepdim))


_RENAMES = {"keep_dim": "keepdim", "out_dtype": "dtype"}
_reduction("reduce_sum", "sum", "reduce_sum")
_reduction("reduce_mean", "mean mean_all", "reduce_mean", "mean")
_reduction("reduce_prod", "prod", "reduce_prod")
_reduction("reduce_max", "max amax", "reduce_max", "reduce_amax")
_reduction("reduce_min", "min amin", "reduce_min", "reduce_amin")
_reduction("reduce_all", "all", "reduce_all")
_reduction("reduce_any", "any", "reduce_any")
_reduction("reduce_logsumexp", "logsumexp", "logsumexp")
_reduction("reduce_l1", "l1_norm", "l1_norm")
_reduction("reduce_l2", "frobenius_norm", "frobenius_norm")


@lowers("nansum")
def nansum(s: BlockBuilder, x: Var, axis: Ints | None = None, *, keepdim: bool = False, dtype: DType = None) -> Var:
    numbers = s.op("where", s.op("isnan", x), s.like(0, x), x)
    return s.op("reduce_sum", s.cast(numbers, s.result.dtype), axis, keepdims=keepdim)


@lowers("var")
def var(
    s: BlockBuilder,
    x: Var,
    axis: Ints | None = None,
    *,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float = 1.0,
) -> Var:
    """Only Paddle's GPU builds export this op. `correction` already says what `unbiased` does."""
    centred = s.op("sub", x, s.op("reduce_mean", x, axis, keepdims=True))
    total = s.op("reduce_sum", s.op("mul", centred, centred), axis, keepdims=keepdim)
    count = s.cast(s.op("floor_div", s.op("size", x), s.math("maximum", s.op("size", total), 1)), "float32")
    return s.op("div", total, s.op("cast_like", s.math("maximum", s.math("sub", count, correction), 0), x))


@lowers("std")
def std(
    s: BlockBuilder,
    x: Var,
    axis: Ints | None = None,
    *,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float = 1.0,
) -> Var:
    return s.op("sqrt", var(s, x, axis, keepdim=keepdim, correction=correction))


@lowers("variance")
def variance(s: BlockBuilder, x: Var, axis: Ints | None = None, *, keepdim: bool = False) -> Var:
    return var(s, x, axis, keepdim=keepdim, correction=0)


@lowers("squared_l2_norm", "squared_l2_norm")
def squared_l2_norm(s: BlockBuilder, x: Var) -> Var:
    return s.scalar_as_declared(s.op("reduce_sum", s.op("mul", x, x)))


@lowers("p_norm", "p_norm")
def p_norm(
    s: BlockBuilder,
    x: Var,
    *,
    porder: float = 2.0,
    axis: int = -1,
    epsilon: float = 0.0,
    keepdim: bool = False,
    asvector: bool = False,
) -> Var:
    """`epsilon` only guards Paddle's gradient."""

    def reduce(kind: str, values: Var) -> Var:
        return s.scalar_as_declared(s.op(kind, values, None if asvector else [axis], keepdims=keepdim))

    if porder == 0:
        return reduce("reduce_sum", s.op("cast_like", s.math("not_equal", x, 0), x))
    if porder in (1, 2):
        return reduce(f"reduce_l{int(porder)}", x)
    if math.isinf(porder):
        return reduce("reduce_max" if porder > 0 else "reduce_min", s.op("abs", x))
    return s.math("pow", reduce("reduce_sum", s.math("pow", s.op("abs", x), porder)), 1 / porder)


@lowers("dist", "dist")
def dist(s: BlockBuilder, x: Var, y: Var, *, p: float = 2.0) -> Var:
    return p_norm(s, s.op("sub", x, y), porder=p, asvector=True)


def _search(kind: str, legacy: str) -> None:
    @lowers(kind, f"{legacy}(X, axis)")
    def search(
        s: BlockBuilder, x: Var, axis: Var, *, keepdims: bool = False, flatten: bool = False, dtype: DType = None
    ) -> Var:
        along = None if flatten or s.type(x).shape == () else s.number(axis, "axis")
        return s.scalar_as_declared(s.op(kind, x, axis=along, keepdims=keepdims, dtype=dtype or "int64"))


_search("argmax", "arg_max")
_search("argmin", "arg_min")


@lowers("cumsum", "cumsum(X, axis)")
def cumsum(
    s: BlockBuilder, x: Var, axis: Var, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Var:
    x = x if s.result.dtype in (None, s.dtype(x)) else s.cast(x, s.result.dtype)
    return s.op("cumsum", s.reshape(x, -1) if flatten else x, axis, exclusive=exclusive, reverse=reverse)


@lowers("logcumsumexp", "logcumsumexp")
def logcumsumexp(s: BlockBuilder, x: Var, *, axis: int = -1, flatten: bool = False) -> Var:
    return s.op("logcumsumexp", s.reshape(x, -1) if flatten else x, axis=axis)


@lowers("cumprod", "cumprod")
def cumprod(s: BlockBuilder, x: Var, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Var:
    return s.op("cumprod", x, dim, exclusive=exclusive, reverse=reverse)

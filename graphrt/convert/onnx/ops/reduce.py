"""Reductions and running totals."""

import math
from collections.abc import Callable

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints

_REDUCTIONS = {
    f"Reduce{name}": f"reduce_{name.lower()}" for name in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSumExp")
} | {"ReduceLogSum": "reduce_sum", "ReduceSumSquare": "reduce_sum"}
_REDUCE_NODES = {
    f"reduce_{name.lower()}": f"Reduce{name}" for name in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSumExp")
}


@lowers(*_REDUCTIONS)
def read_reduce(
    node: Node, x: str, listed: str | None = None, *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> str:
    """The axes moved from an attribute to an input: in opset 13 for ReduceSum, and in 18 for the others."""
    b = node.b
    if listed and axes:
        raise GraphrtError("It has axes both as an input and as an attribute.")
    if node.op_type == "ReduceSumSquare":
        x = b.op("mul", x, x)
    y = b.op(
        _REDUCTIONS[node.op_type],
        x,
        listed or (axes if axes or noop_with_empty_axes else None),
        keepdims=bool(keepdims),
        empty_axes="none" if noop_with_empty_axes else "all",
    )
    return b.op("log", y) if node.op_type == "ReduceLogSum" else y


@writes(*_REDUCE_NODES, "reduce_all", "reduce_any")
def write_reduce(
    g: Writer, x: Value, axes: Value | None = None, *, kind: str, keepdims: bool, empty_axes: str
) -> Value:
    if kind in ("reduce_all", "reduce_any") or (x.dtype == "bool" and kind in ("reduce_min", "reduce_max")):
        kind = "reduce_min" if kind in ("reduce_all", "reduce_min") else "reduce_max"
        return x.like(g.op(kind, x.cast("bool").cast("int32"), axes, keepdims=keepdims, empty_axes=empty_axes) > 0)
    axes, skips = axes and g.vector(axes), empty_axes == "none"
    if x.has_rank(0) or (axes is not None and axes.size(0) == 0 and skips):
        return x.apply("abs") if kind in ("reduce_l1", "reduce_l2") else x
    if axes is not None and axes.data is not None:
        listed = sorted({axis if x.type.shape is None else x.axis(axis) for axis in axes.data.tolist()})
        axes = g.vector(listed) if listed else None
    skips = skips and axes is not None and not axes.size(0)
    return g.node(_REDUCE_NODES[kind], x, axes=axes, keepdims=int(keepdims), noop_with_empty_axes=int(skips) or None)


@lowers("CumSum", "CumProd")
def read_running_total(node: Node, x: str, axis: str, *, exclusive: int = 0, reverse: int = 0) -> str:
    return node.b.op(node.op_type.lower(), x, axis, exclusive=bool(exclusive), reverse=bool(reverse))


@lowers("LogCumSumExp")
def read_log_cum_sum_exp(node: Node, x: str, *, axis: int = 0) -> str:
    return node.b.op("logcumsumexp", x, axis=axis)


@writes("logcumsumexp")
def write_logcumsumexp(g: Writer, x: Value, *, axis: int) -> Value:
    def combine(a: Value, b: Value) -> Value:
        gap = a.equals(b).choose(0, (a - b).apply("abs"))  # Infinities have no difference.
        return a.apply("maximum", b) + (-gap).apply("exp").apply("log1p")

    return _running(x, axis, combine, -math.inf)


def _running(x: Value, axis: int, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
    """Each round doubles the number of elements that every total covers."""
    g, length = x.g, x.dim(axis)

    def step(_: Value, totals: Value, covered: Value) -> list[Value]:
        return [covered * 2 < length, combine(_delayed(totals, axis, covered, neutral), totals), covered * 2]

    return x.like(g.loop(None, length > 1, [x.widened(), g.vector(1)], step)[0])


def _delayed(x: Value, axis: int, steps: Value, fill: float) -> Value:
    y = x.g.op("pad", x, x.g.vector(steps, 0), x.like(fill), [axis]).cut(axis, 0, x.dim(axis))
    y.refine(x.type)
    return y


@writes("cumsum")
def write_cumsum(g: Writer, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return g.node("CumSum", x, axis.scalar(), exclusive=int(exclusive), reverse=int(reverse))


@writes("cumprod")
def write_cumprod(g: Writer, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    if g.opset >= 26 or axis.data is None:
        return g.node("CumProd", x, axis.scalar(), exclusive=int(exclusive), reverse=int(reverse))
    along = axis.data.item()
    y = g.op("flip", x, axes=[along]) if reverse else x
    y = _running(_delayed(y, along, g.vector(1), 1) if exclusive else y, along, lambda a, b: a * b, 1)
    return g.op("flip", y, axes=[along]) if reverse else y

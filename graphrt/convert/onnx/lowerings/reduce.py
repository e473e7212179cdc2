"""Reductions, running totals and matrix products."""

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints

_REDUCTIONS = {
    f"Reduce{name}": f"reduce_{name.lower()}" for name in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSumExp")
} | {"ReduceLogSum": "reduce_sum", "ReduceSumSquare": "reduce_sum"}


@lowers(*_REDUCTIONS)
def reduce(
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


@lowers("CumSum", "CumProd")
def running_total(node: Node, x: str, axis: str, *, exclusive: int = 0, reverse: int = 0) -> str:
    return node.b.op(node.op_type.lower(), x, axis, exclusive=bool(exclusive), reverse=bool(reverse))


@lowers("LogCumSumExp")
def log_cum_sum_exp(node: Node, x: str, *, axis: int = 0) -> str:
    return node.b.op("logcumsumexp", x, axis=axis)


@lowers("MatMul")
def matmul(node: Node, a: str, b: str) -> str:
    return node.b.op("matmul", a, b)


@lowers("Gemm")
def gemm(
    node: Node,
    x: str,
    w: str,
    bias: str | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    def scaled(value: str, scale: float) -> str:
        return value if scale == 1 else node.b.op("affine", value, scale=scale)

    y = scaled(node.b.op("matmul", x, w, transpose_a=bool(transA), transpose_b=bool(transB)), alpha)
    return node.b.op("add", y, scaled(bias, beta)) if bias and beta else y


@lowers("GroupedMatMul")
def grouped_matmul(node: Node, x: str, weights: str, groups: str, bias: str | None = None, *, transB: int = 0) -> str:
    """Every group's product is computed and the chosen ones kept, which takes far less memory than choosing weights."""
    b = node.b
    products = b.op("einsum", x, weights, equation="mk,gnk->mgn" if transB else "mk,gkn->mgn")
    products = b.op("add", products, bias) if bias else products
    return b.op("gather_nd", products, b.op("unsqueeze", groups, [-1]), batch_dims=1)


@lowers("Einsum")
def einsum(node: Node, first: str, *others: str, equation: str) -> str:
    return node.b.op("einsum", first, *others, equation=equation)


@lowers("Det")
def det(node: Node, x: str) -> str:
    return node.b.op("det", x)


@lowers("com.microsoft.Inverse")
def inverse(node: Node, x: str) -> str:
    return node.b.op("inverse", x)

"""Gathers, scatters, sorts and searches."""

from collections.abc import Callable, Sequence
from typing import Literal

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.shape import dims_in
from graphrt.ir import TensorType, is_float

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@lowers("Gather")
def read_gather(node: Node, x: str, indices: str, *, axis: int = 0) -> str:
    return node.b.op("gather", x, indices, axis=axis)


@writes("gather")
def write_gather(g: Writer, x: Value, indices: Value, *, axis: int) -> Value:
    if (dims := dims_in(x)) and indices.data is not None:
        chosen = [dims[index] for index in indices.data.reshape(-1).tolist()]
        if all(isinstance(n, int) for n in chosen):
            return x.like(chosen).reshape(indices.dims())
    return g.node("Gather", x, _indices(indices), axis=axis)


def _indices(x: Value) -> Value:
    return x if x.dtype == "int32" else x.cast("int64")


@lowers("GatherElements")
def read_gather_elements(node: Node, x: str, indices: str, *, axis: int = 0) -> str:
    return node.b.op("gather_elements", x, indices, axis=axis)


@writes("gather_elements")
def write_gather_elements(g: Writer, x: Value, indices: Value, *, axis: int) -> Value:
    return g.node("GatherElements", x, _indices(indices), axis=axis)


@lowers("GatherND")
def read_gather_nd(node: Node, x: str, indices: str, *, batch_dims: int = 0) -> str:
    return node.b.op("gather_nd", x, indices, batch_dims=batch_dims)


@writes("gather_nd")
def write_gather_nd(g: Writer, x: Value, indices: Value, *, batch_dims: int) -> Value:
    if indices.size(-1) == 0 and not batch_dims:
        return x.expand(indices.dims(0, -1), x.dims())
    return g.node("GatherND", x, indices.cast("int64"), batch_dims=batch_dims or None)


@lowers("Scatter", "ScatterElements")
def read_scatter(
    node: Node, x: str, indices: str, updates: str, *, axis: int = 0, reduction: Reduction = "none"
) -> str:
    return node.b.op("scatter_elements", x, indices, updates, axis=axis, reduction=reduction)


@writes("scatter_elements")
def write_scatter_elements(g: Writer, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str) -> Value:
    updates = _broadcast(updates, indices.type.shape, indices.dims)
    return _scatter("ScatterElements", x, _indices(indices), updates, reduction, axis=axis)


def _broadcast(updates: Value, like: Sequence[object] | None, dims: Callable[[], Value]) -> Value:
    """The kernels broadcast the updates, and ONNX's scatters do not."""
    shape = updates.type.shape
    if shape is None or like is None:
        return updates
    if len(shape) == len(like) and not any(m == 1 != n for m, n in zip(shape, like, strict=True)):
        return updates
    return updates.expand(dims())


def _scatter(op_type: str, x: Value, indices: Value, updates: Value, reduction: str, **attrs: int) -> Value:
    g = x.g
    if reduction == "mean":  # Of the old value and its updates. Integers round down.
        wide = x.widened() if is_float(x.dtype) else x.cast("int64")
        total = _scatter(op_type, wide, indices, wide.like(updates), "add", **attrs)
        ones = wide.like(1).expand(x.dims()), wide.like(1).expand(updates.dims())
        count = _scatter(op_type, ones[0], indices, ones[1], "add", **attrs)
        return x.like(total.apply("div" if is_float(x.dtype) else "floor_div", count))
    if reduction in ("max", "min"):
        g.require(18, f"ONNX's {op_type} with reduction={reduction!r}")
    if reduction == "none":
        return g.node(op_type, x, indices, x.like(updates), **attrs)
    return x.like(g.node(op_type, x.widened(), indices, x.like(updates).widened(), reduction=reduction, **attrs))


@lowers("ScatterND")
def read_scatter_nd(node: Node, x: str, indices: str, updates: str, *, reduction: Reduction = "none") -> str:
    return node.b.op("scatter_nd", x, indices, updates, reduction=reduction)


@writes("scatter_nd")
def write_scatter_nd(g: Writer, x: Value, indices: Value, updates: Value, *, reduction: str) -> Value:
    if (depth := indices.size(-1)) is not None and x.type.shape is not None:
        like = (*indices.shape[:-1], *x.shape[depth:])
        updates = _broadcast(updates, like, lambda: g.vector(indices.dims(0, -1), x.dims(depth)))
    return _scatter("ScatterND", x, indices.cast("int64"), updates, reduction)


@lowers("OneHot")
def read_one_hot(node: Node, indices: str, depth: str, values: str, *, axis: int = -1) -> str:
    b = node.b
    node.untrainable(indices, values)
    return b.op(
        "where", b.op("one_hot", indices, depth, axis=axis), b.op("gather", values, 1), b.op("gather", values, 0)
    )


@writes("one_hot")
def write_one_hot(g: Writer, indices: Value, depth: Value, *, axis: int) -> Value:
    indices, depth = indices.cast("int64"), depth.scalar().cast("int64")
    hot = (indices < 0).choose(indices + depth, indices).unsqueeze(-1).equals(g.count(depth))
    return hot if axis == -1 else hot.move_axis(-1, axis)


@lowers("ArgMax", "ArgMin")
def read_arg_extreme(node: Node, x: str, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> str:
    return node.b.op(node.op_type.lower(), x, axis=axis, keepdims=bool(keepdims), last=bool(select_last_index))


@writes("argmax", "argmin")
def write_arg_extreme(
    g: Writer, x: Value, *, kind: str, axis: int | None, keepdims: bool, last: bool, dtype: str
) -> Value:
    op_type = {"argmax": "ArgMax", "argmin": "ArgMin"}[kind]
    if axis is not None:
        return g.node(op_type, x, axis=axis, keepdims=int(keepdims), select_last_index=int(last) or None).cast(dtype)
    y = g.op(kind, x.flat(), axis=0, last=last, dtype=dtype)
    return y.unsqueeze(*range(x.rank)) if keepdims else y


@lowers("TopK")
def read_top_k_1(node: Node, x: str, *, k: int, axis: int = -1) -> tuple[str, ...]:
    return read_top_k(node, x, node.b.constant(k), axis=axis)


@lowers("TopK", since=10)
def read_top_k(node: Node, x: str, k: str, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[str, ...]:
    return node.b.ops("top_k", x, k, axis=axis, largest=bool(largest), outputs=2)  # Unsorted allows any order.


@writes("top_k")
def write_top_k(g: Writer, x: Value, k: Value, *, axis: int, largest: bool) -> Sequence[Value]:
    return g.nodes("TopK", x, g.vector(k), axis=axis, largest=int(largest), outputs=2)


@lowers("NonZero")
def read_nonzero(node: Node, x: str) -> str:
    return node.b.op("nonzero", x)


@writes("nonzero")
def write_nonzero(g: Writer, x: Value) -> Value:
    x = x.flat() if x.has_rank(0) else x
    y = g.node("NonZero", x.cast("bool") if x.dtype in ("float64", "uint64") else x)
    y.refine(TensorType((None if x.type.shape is None else x.rank, None)))
    return y


@lowers("Compress")
def read_compress(node: Node, x: str, condition: str, *, axis: int | None = None) -> str:
    b = node.b
    positions = b.op("squeeze", b.op("nonzero", condition), [0])
    return b.op("gather", b.op("flatten", x) if axis is None else x, positions, axis=axis or 0)


@lowers("Unique")
def read_unique(node: Node, x: str, *, axis: int | None = None, sorted: int = 1) -> tuple[str, ...]:
    b = node.b
    first, inverse, counts = b.ops("unique", x, axis=axis, sorted=bool(sorted), outputs=3)
    return b.op("gather", b.op("flatten", x) if axis is None else x, first, axis=axis or 0), first, inverse, counts


@writes("unique")
def write_unique(g: Writer, x: Value, *, axis: int | None, sorted: bool) -> Sequence[Value]:
    return g.nodes("Unique", x, axis=axis, sorted=int(sorted), outputs=4)[1:]


@writes("sort")
def write_sort(g: Writer, x: Value, *, axis: int, descending: bool) -> Sequence[Value]:
    return g.ops("top_k", x, x.dim(axis), axis=axis, largest=descending, outputs=2)

"""Gathers, scatters, sorts and searches."""

from collections.abc import Callable, Sequence

from graphrt.convert.onnx.writer.forms.shape import dims_in
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.ir import TensorType, is_float


def _indices(x: Value) -> Value:
    return x if x.dtype == "int32" else x.cast("int64")


@writes("gather")
def gather(g: Graph, x: Value, indices: Value, *, axis: int) -> Value:
    if (dims := dims_in(x)) and indices.data is not None:
        chosen = [dims[index] for index in indices.data.reshape(-1).tolist()]
        if all(isinstance(n, int) for n in chosen):
            return x.like(chosen).reshape(indices.dims())
    return g.node("Gather", x, _indices(indices), axis=axis)


@writes("gather_elements")
def gather_elements(g: Graph, x: Value, indices: Value, *, axis: int) -> Value:
    return g.node("GatherElements", x, _indices(indices), axis=axis)


@writes("gather_nd")
def gather_nd(g: Graph, x: Value, indices: Value, *, batch_dims: int) -> Value:
    if indices.size(-1) == 0 and not batch_dims:
        return x.expand(indices.dims(0, -1), x.dims())
    return g.node("GatherND", x, indices.cast("int64"), batch_dims=batch_dims or None)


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


@writes("scatter_elements")
def scatter_elements(g: Graph, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str) -> Value:
    updates = _broadcast(updates, indices.type.shape, indices.dims)
    return _scatter("ScatterElements", x, _indices(indices), updates, reduction, axis=axis)


@writes("scatter_nd")
def scatter_nd(g: Graph, x: Value, indices: Value, updates: Value, *, reduction: str) -> Value:
    if (depth := indices.size(-1)) is not None and x.type.shape is not None:
        like = (*indices.shape[:-1], *x.shape[depth:])
        updates = _broadcast(updates, like, lambda: g.vector(indices.dims(0, -1), x.dims(depth)))
    return _scatter("ScatterND", x, indices.cast("int64"), updates, reduction)


@writes("one_hot")
def one_hot(g: Graph, indices: Value, depth: Value, *, axis: int) -> Value:
    indices, depth = indices.cast("int64"), depth.scalar().cast("int64")
    hot = (indices < 0).choose(indices + depth, indices).unsqueeze(-1).equals(g.count(depth))
    return hot if axis == -1 else hot.move_axis(-1, axis)


@writes("count_ngrams")
def count_ngrams(g: Graph, tokens: Value, ngrams: Value, *, max_skip: int) -> Value:
    pool, (count, length) = ngrams.known("the table of n-grams"), ngrams.fixed() or (0, 0)
    if not count:
        return g.constant(0, "float32").expand(tokens.dims(0, -1), [0])
    return g.node(
        "TfIdfVectorizer",
        tokens,
        mode="TF",
        min_gram_length=length,
        max_gram_length=length,
        max_skip_count=max_skip,
        ngram_counts=[0] * length,
        ngram_indexes=list(range(count)),
        pool_int64s=pool,
    )


@writes("top_k")
def top_k(g: Graph, x: Value, k: Value, *, axis: int, largest: bool) -> Sequence[Value]:
    return g.nodes("TopK", x, g.vector(k), axis=axis, largest=int(largest), outputs=2)


@writes("sort")
def sort(g: Graph, x: Value, *, axis: int, descending: bool) -> Sequence[Value]:
    return g.ops("top_k", x, x.dim(axis), axis=axis, largest=descending, outputs=2)


@writes("argmax", "argmin")
def arg_extreme(g: Graph, x: Value, *, kind: str, axis: int | None, keepdims: bool, last: bool, dtype: str) -> Value:
    op_type = {"argmax": "ArgMax", "argmin": "ArgMin"}[kind]
    if axis is not None:
        return g.node(op_type, x, axis=axis, keepdims=int(keepdims), select_last_index=int(last) or None).cast(dtype)
    y = g.op(kind, x.flat(), axis=0, last=last, dtype=dtype)
    return y.unsqueeze(*range(x.rank)) if keepdims else y


@writes("nonzero")
def nonzero(g: Graph, x: Value) -> Value:
    x = x.flat() if x.has_rank(0) else x
    y = g.node("NonZero", x.cast("bool") if x.dtype in ("float64", "uint64") else x)
    y.refine(TensorType((None if x.type.shape is None else x.rank, None)))
    return y


@writes("unique")
def unique(g: Graph, x: Value, *, axis: int | None, sorted: bool) -> Sequence[Value]:
    return g.nodes("Unique", x, axis=axis, sorted=int(sorted), outputs=4)[1:]

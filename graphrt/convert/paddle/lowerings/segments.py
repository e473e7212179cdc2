"""Pooling rows by an index: segments, messages along a graph's edges, and histograms."""

import math
from typing import Literal

import numpy as np

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import Ints, lowers
from graphrt.ir import is_inexact

Pool = Literal["SUM", "MEAN", "MAX", "MIN"]
Message = Literal["ADD", "MUL"]


def _pooled(s: BlockBuilder, rows: Var, ids: Var, size: Var, pool: Pool, rank: int) -> tuple[Var, Var]:
    """`size` rows, of which those that no id names are zeros; and how many rows each was made from."""

    def scattered(first: Var, shape: Var, updates: Var, reduction: str) -> Var:
        return s.op("scatter_nd", s.op("expand", first, shape), s.reshape(ids, -1, 1), updates, reduction=reduction)

    shape, zero = s.vector(size, s.dims(rows, 1)), s.like(0, rows)
    counts = scattered(s.constant(0, "int32"), size, s.constant(1, "int32"), "add")
    column = s.reshape(counts, size, [1] * (rank - 1))
    if pool in ("MAX", "MIN"):
        dtype = s.result.dtype or "float32"
        low, high = (-math.inf, math.inf) if is_inexact(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        extremes = scattered(s.like(low if pool == "MAX" else high, rows), shape, rows, pool.lower())
        return s.op("where", s.math("equal", column, 0), zero, extremes), counts
    totals = scattered(zero, shape, rows, "add")
    return totals if pool == "SUM" else s.op(
        "div", totals, s.op("cast_like", s.math("maximum", column, 1), rows)
    ), counts


@lowers("segment_pool", "segment_pool(X, SegmentIds)")
def segment_pool(s: BlockBuilder, x: Var, ids: Var, *, pooltype: Pool = "SUM") -> Var:
    size = s.math("maximum", s.math("add", s.vector(s.op("reduce_max", ids)), 1), 0)
    return _pooled(s, x, ids, size, pooltype, s.rank(x))[0]


def _node_count(s: BlockBuilder, x: Var, out_size: Var | None) -> Var:
    if out_size is None or s.is_empty(out_size):
        return s.dims(x, 0, 1)
    return s.op("where", s.math("greater", out_size, 0), out_size, s.dims(x, 0, 1))


def _combined(s: BlockBuilder, message: Message, first: Var, second: Var, ranks: tuple[int, int]) -> Var:
    """Both have a row for each edge, and their other axes broadcast."""
    lifted = (
        s.op("unsqueeze", part, list(range(1, 1 + max(ranks) - rank)))
        for part, rank in zip((first, second), ranks, strict=True)
    )
    return s.op(message.lower(), *lifted)


def _at(s: BlockBuilder, x: Var, nodes: Var) -> Var:
    return s.op("gather", x, s.reshape(nodes, -1))


@lowers(
    "send_u_recv",
    "graph_send_recv(X, Src_index, Dst_index, Out_size|out_size) -> Out, Dst_count",
    renames={"pool_type": "reduce_op"},
)
def send_nodes(
    s: BlockBuilder, x: Var, sources: Var, targets: Var, out_size: Ints | None = None, *, reduce_op: Pool = "SUM"
) -> tuple[Var, Var]:
    return _pooled(s, _at(s, x, sources), targets, _node_count(s, x, out_size), reduce_op, s.rank(x))


@lowers("send_ue_recv", "graph_send_ue_recv(X, Y, Src_index, Dst_index, Out_size|out_size) -> Out, Dst_count")
def send_nodes_and_edges(
    s: BlockBuilder,
    x: Var,
    edges: Var,
    sources: Var,
    targets: Var,
    out_size: Ints | None = None,
    *,
    message_op: Message = "ADD",
    reduce_op: Pool = "SUM",
) -> tuple[Var, Var]:
    ranks = s.rank(x), s.rank(edges)
    messages = _combined(s, message_op, _at(s, x, sources), edges, ranks)
    return _pooled(s, messages, targets, _node_count(s, x, out_size), reduce_op, max(ranks))


@lowers("send_uv", "graph_send_uv(x, y, src_index, dst_index) -> out")
def send_to_edges(s: BlockBuilder, x: Var, y: Var, sources: Var, targets: Var, *, message_op: Message = "ADD") -> Var:
    return _combined(s, message_op, _at(s, x, sources), _at(s, y, targets), (s.rank(x), s.rank(y)))


@lowers("histogram", "histogram(X)")
def histogram(
    s: BlockBuilder,
    x: Var,
    weights: Var | None = None,
    *,
    bins: int = 100,
    min: float = 0.0,
    max: float = 0.0,
    density: bool = False,
) -> Var:
    """Equal bounds stand for those of the data. The last bin includes the upper one."""
    values = s.reshape(s.op("stop_gradient", x), -1)
    if (min == max) if is_inexact(s.dtype(x)) else int(min) == int(max):
        low, high = s.op("reduce_min", values), s.op("reduce_max", values)
        margin = s.op("cast_like", s.op("equal", low, high), x)
        low, high = s.op("sub", low, margin), s.op("add", high, margin)
    else:
        low, high = s.like(min, x), s.like(max, x)
    inside = s.op("logical_and", s.op("less_equal", low, values), s.op("less_equal", values, high))
    offsets, span = s.op("sub", s.op("where", inside, values, low), low), s.op("sub", high, low)
    if is_inexact(s.dtype(x)):
        places = s.cast(s.rounded("div", s.math("mul", offsets, bins), span), "int64")
    else:
        places = s.op("div", s.math("mul", s.cast(offsets, "int64"), bins), s.cast(span, "int64"))
    amounts = s.cast(inside, "int64") if weights is None else s.cast(s.reshape(weights, -1), "float32")
    amounts, places = s.op("where", inside, amounts, s.like(0, amounts)), s.math("minimum", places, bins - 1)
    totals = s.op("scatter_elements", s.op("expand", s.like(0, amounts), [bins]), places, amounts, reduction="add")
    if not density:
        return totals
    totals = s.cast(totals, "float32")
    return s.op("div", s.math("mul", totals, bins), s.op("mul", s.op("reduce_sum", totals), s.cast(span, "float32")))

"""Pools."""

import math
from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.windows import AutoPad, Window, channels_first, in_layout, padded, window_attributes
from graphrt.errors import GraphrtError
from graphrt.ir import is_float
from graphrt.kernels.base import Ints
from graphrt.kernels.layers.window import per_axis


@lowers("MaxPool")
def read_max_pool(
    node: Node,
    x: str,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Literal[0, 1] = 0,
    strides: Ints = (),
) -> tuple[str, ...]:
    window = {"kernel": kernel_shape, **window_attributes(auto_pad, pads, strides, dilations, ceil_mode)}
    y = node.b.op("max_pool", x, **window)
    return (y, node.b.op("max_pool_indices", x, column_major=bool(storage_order), **window)) if node.wants(1) else (y,)


@writes("max_pool")
def write_max_pool(g: Writer, x: Value, *, layout: str, **attrs: Any) -> Value:
    x, window = channels_first(x, layout), Window.of(**attrs)
    if (named := _attributes(window, x)) is None:
        before, after = window.edges(x)
        lowest = -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
        x, named = padded(x, before, after + window.overhang(x), lowest), _unpadded(window)
    return in_layout(g.node("MaxPool", x, **named), layout)


def _attributes(window: Window, x: Value) -> dict[str, Any] | None:
    """Attributes that mean this window to every runtime and in every opset, if there are any.

    Readers disagree on whether `ceil_mode` keeps a window that starts in the padding.
    """
    spans = window.spans
    if window.padding != "explicit" and not x.fixed(2):
        is_usual = max(window.dilations) == 1 and all(np.less_equal(window.strides, window.kernel))
        return window.attributes() if is_usual else None
    before, after = (np.asarray(edge.data) for edge in window.edges(x))
    attrs = {}
    if window.rounding != "floor":
        if all(after + window.strides <= spans):
            attrs["ceil_mode"] = 1
        elif window.rounding == "ceil":
            after = np.maximum(after, np.minimum(after + window.strides, spans) - 1)
        elif x.fixed(2):
            after = after + window.overhang(x).apply("maximum", 0).data
        else:
            return None
    pads = np.concatenate([before, after])
    fits = pads.min() >= 0 and all(pads < np.tile(window.kernel, 2))
    return window.attributes(pads.tolist()) | attrs if fits else None


def _unpadded(window: Window) -> dict[str, Any]:
    return window.attributes([0] * len(window.pads))


@writes("max_pool_indices")
def write_max_pool_indices(g: Writer, x: Value, *, within: str, column_major: bool, **attrs: Any) -> Value:
    if (named := _attributes(Window.of(**attrs), x)) is None:
        raise GraphrtError("It has no ONNX form where a window may lie wholly in the padding.")
    indices = g.nodes("MaxPool", x, storage_order=int(column_major), outputs=2, **named)[1]
    return indices % x.dims(2).reduce("prod") if within == "channel" else indices


@lowers("AveragePool")
def read_average_pool(
    node: Node,
    x: str,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    window = window_attributes(auto_pad, pads, strides, dilations, ceil_mode)
    return node.b.op("avg_pool", x, kernel=kernel_shape, count_padding=bool(count_include_pad), **window)


@writes("avg_pool")
def write_avg_pool(g: Writer, x: Value, *, count_padding: bool, layout: str, **attrs: Any) -> Value:
    x, window = channels_first(x, layout), Window.of(**attrs)
    count_padding = count_padding and (any(window.pads) or window.padding != "explicit")
    named = _attributes(window, x)
    if named is not None and (window.rounding == "floor" or not count_padding):
        return in_layout(g.node("AveragePool", x, count_include_pad=int(count_padding), **named), layout)
    (before, after), overhang = window.edges(x), window.overhang(x)
    if count_padding:
        counted = padded(x.like(1).expand(1, 1, x.dims(2) + before + after), before * 0, overhang)
    else:
        counted = padded(x.like(1).expand(1, 1, x.dims(2)), before, after + overhang)
    means, shares = (
        g.node("AveragePool", y, **_unpadded(window)) for y in (padded(x, before, after + overhang), counted)
    )
    return in_layout(means / shares.apply("maximum", 1 / math.prod(window.kernel)), layout)


@lowers("LpPool")
def read_lp_pool(
    node: Node,
    x: str,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    return node.b.op(
        "lp_pool", x, kernel=kernel_shape, p=p, **window_attributes(auto_pad, pads, strides, dilations, ceil_mode)
    )


@writes("lp_pool")
def write_lp_pool(g: Writer, x: Value, *, p: float, layout: str, **attrs: Any) -> Value:
    x, window = channels_first(x, layout), Window.of(**attrs)
    if p == int(p) and window.rounding == "floor" and (named := _attributes(window, x)) is not None:
        return in_layout(g.node("LpPool", x, p=int(p), **named), layout)
    before, after = window.edges(x)
    powers = padded(x.widened().apply("abs").apply("pow", p), before, after + window.overhang(x))
    totals = g.node("AveragePool", powers, **_unpadded(window)) * math.prod(window.kernel)
    return in_layout(x.like(totals.apply("pow", 1 / p)), layout)


@lowers("GlobalAveragePool")
def read_global_average_pool(node: Node, x: str) -> str:
    return node.b.op("global_pool", x, mode="avg")


@lowers("GlobalMaxPool")
def read_global_max_pool(node: Node, x: str) -> str:
    return node.b.op("global_pool", x, mode="max")


@lowers("GlobalLpPool")
def read_global_lp_pool(node: Node, x: str, *, p: float = 2) -> str:
    return node.b.op("global_pool", x, mode="lp", p=p)


@writes("global_pool")
def write_global_pool(g: Writer, x: Value, *, mode: str, p: float, layout: str) -> Value:
    if layout == "nchw" and mode != "lp" and x.dtype != "float64":
        return g.node("GlobalAveragePool" if mode == "avg" else "GlobalMaxPool", x)
    axes = range(2, x.rank) if layout == "nchw" else range(1, x.rank - 1)
    if mode == "lp":
        return x.like(x.widened().apply("abs").apply("pow", p).reduce("sum", *axes, keepdims=True).apply("pow", 1 / p))
    return x.reduce("mean" if mode == "avg" else "max", *axes, keepdims=True)


@lowers("MaxUnpool")
def read_max_unpool(
    node: Node,
    x: str,
    indices: str,
    output_shape: str | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    return node.b.op("max_unpool", x, indices, output_shape, kernel=kernel_shape, pads=pads, strides=strides)


@writes("max_unpool")
def write_max_unpool(
    g: Writer, x: Value, indices: Value, size: Value | None = None, *, kernel: Any, strides: Any, pads: Any, within: str
) -> Value:
    from graphrt.convert.onnx.ops.slices import put

    rank, places = len(kernel), indices.cast("int64")
    strides, pads = per_axis(strides, rank, "strides"), per_axis(pads, 2 * rank, "pads", 0)
    dims = g.vector(size).cut(0, -rank) if size else (x.dims(2) - 1) * strides + kernel - pads[:rank] - pads[rank:]
    if within == "channel":
        channels = g.count(x.dims(0, 2).reduce("prod")).reshape(x.dims(0, 2)).unsqueeze(*range(2, 2 + rank))
        places = places + channels * dims.reduce("prod")
    return put(x.like(0).expand(x.dims(0, 2), dims), places, x)


@writes("adaptive_pool")
def write_adaptive_pool(g: Writer, x: Value, size: Value, *, mode: str, layout: str) -> Value:
    y, size = channels_first(x, layout), g.vector(size)
    if size.data is not None and (dims := y.fixed(2)) and not any(dims % size.data) and x.dtype != "float64":
        kernel = (dims // size.data).tolist()
        return g.op(f"{mode}_pool", x, kernel=kernel, strides=kernel, layout=layout)
    for axis in range(2, y.rank):
        count = size.take([axis - 2])
        if count.data == 1:
            y = y.reduce("mean" if mode == "avg" else "max", axis, keepdims=True)
            continue
        places, own = _cells(y.dim(axis), count)
        cells, own = y.take(places, axis), own.unsqueeze(*range(2, y.rank + 1 - axis))
        if mode == "max":
            y = cells.reduce("max", axis + 1)
        else:
            y = own.choose(cells, 0).reduce("sum", axis + 1) / y.like(own).reduce("sum", 1)
    return in_layout(y, layout)


def _cells(length: Value, count: Value) -> tuple[Value, Value]:
    """The places that each of `count` cells covers, as rows that repeat their last; and which are no repeats."""
    g = length.g
    numbers = g.count(count).unsqueeze(1)
    starts, ends = numbers * length / count, ((numbers + 1) * length + count - 1) / count
    places = starts + g.count((ends - starts).reduce("max"))
    return places.apply("minimum", ends - 1), places < ends


@writes("adaptive_pool_indices")
def write_adaptive_pool_indices(g: Writer, x: Value, size: Value) -> Value:
    """The last axis goes first, so that of equal values the first in row-major order wins."""
    indices = g.count(x.dims(2).reduce("prod")).reshape(x.dims(2)).expand(x.dims())
    for axis in reversed(range(2, x.rank)):
        places = _cells(x.dim(axis), g.vector(size).take([axis - 2]))[0]
        x, indices = x.take(places, axis), indices.take(places, axis)
        best = g.op("argmax", x, axis=axis + 1, keepdims=True)
        x, indices = (g.op("gather_elements", y, best, axis=axis + 1).squeeze(axis + 1) for y in (x, indices))
    return indices

"""Slices, pads, and other moves along an axis."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.shape import counted, dims_in
from graphrt.convert.onnx.registry import BEFORE_FIRST, LAST
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType
from graphrt.kernels.base import Ints

PadMode = Literal["constant", "reflect", "edge", "wrap"]


@lowers("TensorScatter")
def read_tensor_scatter(
    node: Node,
    cache: str,
    update: str,
    starts: str | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> str:
    return node.b.op("write_steps", cache, update, starts, axis=axis, wrap=mode == "circular")


@writes("write_steps")
def write_write_steps(
    g: Writer, cache: Value, update: Value, starts: Value | None = None, *, axis: int, wrap: bool
) -> Value:
    axis = cache.axis(axis)
    steps = g.count(update.dim(axis)).unsqueeze(*range(1, cache.rank - axis))
    if starts is not None:
        steps = steps + g.vector(starts).unsqueeze(*range(1, cache.rank))
        steps = steps % cache.dim(axis) if wrap else steps
    return g.op("scatter_elements", cache, steps.expand(update.dims()), update, axis=axis)


@lowers("Slice")
def read_slice_1(node: Node, x: str, *, starts: Ints, ends: Ints, axes: Ints = ()) -> str:
    return node.b.op("slice", x, starts, ends, axes or None)


@lowers("Slice", since=10)
def read_slice(node: Node, x: str, starts: str, ends: str, axes: str | None = None, steps: str | None = None) -> str:
    return node.b.op("slice", x, starts, ends, axes, steps)


@writes("slice")
def write_slice(
    g: Writer, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    starts, ends, axes, steps = g.vector(starts), g.vector(ends), axes and g.vector(axes), steps and g.vector(steps)
    if counted(starts) == 0:
        return x
    if steps is not None and steps.data is not None and ends.data is not None:  # Both ends stand for "to the end".
        ends = g.constant(np.where((steps.data < 0) & np.isin(ends.data, (2**31 - 1, LAST)), BEFORE_FIRST, ends.data))
    if (dims := dims_in(x)) and steps is None and starts.data is not None and ends.data is not None:
        chosen = dims[starts.data.item() : ends.data.item()]
        if all(isinstance(n, int) for n in chosen):
            return x.like(chosen)
    y = g.node("Slice", x, starts, ends, axes, steps)
    if x.type.shape is not None and axes is not None and axes.data is not None:
        cut = {x.axis(axis) for axis in axes.data.tolist()}
        y.refine(TensorType(tuple(None if axis in cut else n for axis, n in enumerate(x.shape))))
    return y


@lowers("Pad")
def read_pad_2(node: Node, x: str, *, pads: Ints, value: float = 0.0, mode: PadMode = "constant") -> str:
    return node.b.op("pad", x, pads, node.b.scalar(value, x) if value else None, mode=mode)


@lowers("Pad", since=11)
def read_pad(
    node: Node, x: str, pads: str, value: str | None = None, axes: str | None = None, *, mode: PadMode = "constant"
) -> str:
    node.untrainable(value)
    return node.b.op("pad", x, pads, value, axes, mode=mode)


@writes("pad")
def write_pad(
    g: Writer, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str
) -> Value:
    pads, axes = g.vector(pads), axes and g.vector(axes)
    if x.has_rank(0) or (pads.data is not None and not pads.data.any()):
        return x
    if axes is not None and axes.data is not None and x.type.shape is not None:
        listed = [x.axis(axis) for axis in axes.data.tolist()]
        order = [
            side * len(listed) + listed.index(axis) if axis in listed else -1
            for side in (0, 1)
            for axis in range(x.rank)
        ]
        pads, axes = g.vector(pads, 0).take(order), None
    if mode == "wrap":
        g.require(19, "ONNX's Pad with mode='wrap'")
    has_value = mode == "constant" and value is not None and 0 not in (value.type.shape or ())
    y = g.node("Pad", x, pads, x.like(value.scalar()) if value and has_value else None, axes=axes, mode=mode)
    if x.type.shape is not None:
        y.refine(TensorType((None,) * x.rank))
    return y


@lowers("CenterCropPad")
def read_center_crop_pad(node: Node, x: str, dims: str, *, axes: Ints = ()) -> str:
    b = node.b
    current = b.op("gather", b.op("shape", x), axes) if axes else b.op("shape", x)
    growth = b.op("sub", b.op("cast", dims, dtype="int64"), current)
    before = b.op("div", growth, 2)
    return b.op("pad", x, b.op("concat", before, b.op("sub", growth, before)), None, axes or None)


@lowers("ReverseSequence")
def read_reverse_sequence(node: Node, x: str, lengths: str, *, batch_axis: int = 1, time_axis: int = 0) -> str:
    return node.b.op("reverse_prefix", x, lengths, batch_axis=batch_axis, time_axis=time_axis)


@writes("reverse_prefix")
def write_reverse_prefix(g: Writer, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    batch, time = x.axis(batch_axis), x.axis(time_axis)
    if batch == time:
        raise GraphrtError(f"Its batch axis and its time axis are both {batch}.")
    perm = [*sorted((batch, time)), *(axis for axis in range(x.rank) if axis not in (batch, time))]
    attrs = {"batch_axis": int(batch > time), "time_axis": int(time > batch)}
    y = g.node("ReverseSequence", x.transpose(*perm), lengths.cast("int64"), **attrs)
    return y.transpose(*np.argsort(perm).tolist())


@writes("set_slice")
def write_set_slice(g: Writer, x: Value, value: Value, *bounds: Value | None) -> Value:
    return put(x, g.op("slice", places_in(x), *bounds), value)


def places_in(x: Value) -> Value:
    """The flat index of each element."""
    return x.g.count(x.g.op("size", x)).reshape(x.dims())


def put(x: Value, places: Value, updates: Value) -> Value:
    """`x` with `updates` broadcast into the flat `places`."""
    updates = x.like(updates).expand(places.dims())
    y = x.g.op("scatter_elements", x.flat(), places.flat(), updates.flat()).reshape(x.dims())
    y.refine(x.type)
    return y


@writes("flip")
def write_flip(g: Writer, x: Value, *, axes: Sequence[int]) -> Value:
    y = g.op("slice", x, [-1] * len(axes), [BEFORE_FIRST] * len(axes), axes, [-1] * len(axes))
    y.refine(x.type)
    return y


@writes("roll")
def write_roll(g: Writer, x: Value, shifts: Value, *, axes: Sequence[int]) -> Value:
    y, shifts = x if axes else x.flat(), g.vector(shifts)
    for index, axis in enumerate(axes or [0]):
        first = -shifts.take([0 if counted(shifts) == 1 else index]) % y.dim(axis).apply("maximum", 1)
        before, y = y, g.op("concat", y.cut(axis, first), y.cut(axis, 0, first), axis=axis)
        y.refine(before.type)
    return y if axes else y.reshape(x.dims())

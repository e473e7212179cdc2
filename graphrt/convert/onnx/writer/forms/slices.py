"""Slices, pads, and other moves along an axis."""

from collections.abc import Sequence

import numpy as np

from graphrt.convert.onnx.writer.forms.shape import counted, dims_in
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import BEFORE_FIRST, LAST, Value
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType


@writes("slice")
def slice_(
    g: Graph, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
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


def places_in(x: Value) -> Value:
    """The flat index of each element."""
    return x.g.count(x.g.op("size", x)).reshape(x.dims())


def put(x: Value, places: Value, updates: Value) -> Value:
    """`x` with `updates` broadcast into the flat `places`."""
    updates = x.like(updates).expand(places.dims())
    y = x.g.op("scatter_elements", x.flat(), places.flat(), updates.flat()).reshape(x.dims())
    y.refine(x.type)
    return y


@writes("set_slice")
def set_slice(g: Graph, x: Value, value: Value, *bounds: Value | None) -> Value:
    return put(x, g.op("slice", places_in(x), *bounds), value)


@writes("write_steps")
def write_steps(g: Graph, cache: Value, update: Value, starts: Value | None = None, *, axis: int, wrap: bool) -> Value:
    axis = cache.axis(axis)
    steps = g.count(update.dim(axis)).unsqueeze(*range(1, cache.rank - axis))
    if starts is not None:
        steps = steps + g.vector(starts).unsqueeze(*range(1, cache.rank))
        steps = steps % cache.dim(axis) if wrap else steps
    return g.op("scatter_elements", cache, steps.expand(update.dims()), update, axis=axis)


@writes("flip")
def flip(g: Graph, x: Value, *, axes: Sequence[int]) -> Value:
    y = g.op("slice", x, [-1] * len(axes), [BEFORE_FIRST] * len(axes), axes, [-1] * len(axes))
    y.refine(x.type)
    return y


@writes("roll")
def roll(g: Graph, x: Value, shifts: Value, *, axes: Sequence[int]) -> Value:
    y, shifts = x if axes else x.flat(), g.vector(shifts)
    for index, axis in enumerate(axes or [0]):
        first = -shifts.take([0 if counted(shifts) == 1 else index]) % y.dim(axis).apply("maximum", 1)
        before, y = y, g.op("concat", y.cut(axis, first), y.cut(axis, 0, first), axis=axis)
        y.refine(before.type)
    return y if axes else y.reshape(x.dims())


@writes("pad")
def pad(g: Graph, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: str) -> Value:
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


@writes("reverse_prefix")
def reverse_prefix(g: Graph, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    batch, time = x.axis(batch_axis), x.axis(time_axis)
    if batch == time:
        raise GraphrtError(f"Its batch axis and its time axis are both {batch}.")
    perm = [*sorted((batch, time)), *(axis for axis in range(x.rank) if axis not in (batch, time))]
    attrs = {"batch_axis": int(batch > time), "time_axis": int(time > batch)}
    y = g.node("ReverseSequence", x.transpose(*perm), lengths.cast("int64"), **attrs)
    return y.transpose(*np.argsort(perm).tolist())

"""Ops that make tensors, or give them another shape."""

import math
from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.types import dtype_of
from graphrt.ir import DTYPES, TensorType
from graphrt.kernels.base import Ints


@lowers("Shape")
def read_shape(node: Node, x: str, *, start: int = 0, end: int | None = None) -> str:
    return node.b.op("shape", x, start=start, end=end)


@writes("shape")
def write_shape(g: Writer, x: Value, *, start: int, end: int | None, dtype: str) -> Value:
    if (dims := x.fixed(start, end)) is not None:
        return g.constant(dims, dtype)
    if g.opset >= 15 or (start, end) == (0, None):
        return g.node("Shape", x, start=start or None, end=end).cast(dtype)
    return g.node("Slice", g.node("Shape", x), [start], [2**31 if end is None else end]).cast(dtype)


@lowers("Size")
def read_size(node: Node, x: str) -> str:
    return node.b.op("size", x)


@writes("size")
def write_size(g: Writer, x: Value) -> Value:
    return g.node("Size", x) if (dims := x.fixed()) is None else g.constant(math.prod(dims))


@lowers("ConstantOfShape")
def read_constant_of_shape(node: Node, dims: str, *, value: np.ndarray | None = None) -> str:
    return node.b.op("expand", np.float32(0) if value is None else value.reshape(()), dims)


@lowers("EyeLike")
def read_eye_like(node: Node, x: str, *, dtype: int | None = None, k: int = 0) -> str:
    b = node.b
    ones = b.op("expand", b.scalar(1, x) if dtype is None else b.constant(1, dtype_of(dtype)), b.op("shape", x))
    return b.op("triangle", b.op("triangle", ones, k), k, upper=True)


@writes("expand")
def write_expand(g: Writer, x: Value, dims: Value, *, keep_negative: bool) -> Value:
    dims = g.vector(dims)
    dims = (dims < 0).choose(1, dims) if keep_negative else dims
    if dims.data is not None and dims.data.tolist() == x.fixed():
        return x
    if x.data is not None and x.has_rank(0) and DTYPES[x.dtype].kind in "biuf":
        return g.node("ConstantOfShape", dims, value=x.data.reshape(1))
    return g.node("Expand", x, dims)


@lowers("Range")
def read_range(node: Node, start: str, limit: str, delta: str, *, stash_type: Literal[1, 11] = 1) -> str:
    return node.b.op("range", start, limit, delta)


@writes("range")
def write_range(g: Writer, start: Value, stop: Value, step: Value) -> Value:
    return g.node("Range", *(start.like(x).scalar() for x in (start, stop, step)))


@lowers("Reshape")
def read_reshape(node: Node, x: str, dims: str, *, allowzero: int = 0) -> str:
    return node.b.op("reshape", x, dims, allow_zero=bool(allowzero))


@writes("reshape")
def write_reshape(g: Writer, x: Value, dims: Value, *, allow_zero: bool) -> Value:
    dims = g.vector(dims)
    if dims.data is not None:
        if dims.data.tolist() == x.fixed():
            return x
        allow_zero = allow_zero and not dims.data.all()
    y = g.node("Reshape", x, dims, allowzero=1 if allow_zero else None)
    if (rank := counted(dims)) is not None:
        y.refine(TensorType((None,) * rank))
    return y


def counted(vector: Value) -> int | None:
    """The length of a vector, if it is the same in every run."""
    return vector.size(0)


@lowers("Flatten")
def read_flatten(node: Node, x: str, *, axis: int = 1) -> str:
    return node.b.op("as_matrix", x, axis=axis)


@writes("flatten")
def write_flatten(g: Writer, x: Value, *, start: int, stop: int) -> Value:
    if (start, stop) == (0, -1) or x.has_rank(0):
        return x.flat()
    start, stop = x.axis(start), x.axis(stop)
    if start == stop:
        return x
    if (start, stop) == (1, x.rank - 1):
        return g.node("Flatten", x)
    merged = x.fixed(start, stop + 1)
    return x.reshape(*[0] * start, math.prod(merged) if merged and all(merged) else -1, x.dims(stop + 1))


@writes("as_matrix")
def write_as_matrix(g: Writer, x: Value, *, axis: int) -> Value:
    return x if x.has_rank(2) and axis in (1, -1) else g.node("Flatten", x, axis=axis)


@lowers("Squeeze")
def read_squeeze_1(node: Node, x: str, *, axes: Ints = ()) -> str:
    return node.b.op("squeeze", x, axes or None)


@lowers("Squeeze", since=13)
def read_squeeze(node: Node, x: str, axes: str | None = None) -> str:
    return node.b.op("squeeze", x, axes)


@writes("squeeze")
def write_squeeze(g: Writer, x: Value, axes: Value | None = None, *, strict: bool) -> Value:
    if axes is None:
        return g.node("Squeeze", x)
    axes = g.vector(axes)
    if axes.data is not None:
        listed = sorted({axis if x.type.shape is None else x.axis(axis) for axis in axes.data.tolist()})
        if strict or all(x.size(axis) is not None for axis in listed):
            listed = [axis for axis in listed if strict or x.size(axis) == 1]
            return g.node("Squeeze", x, axes=listed) if listed else x
    if strict and counted(axes):
        return g.node("Squeeze", x, axes=axes)
    dims = x.dims()
    places = g.count(dims.dim(0)).unsqueeze(1)
    dropped = places.equals(axes % dims.dim(0)).reduce("any", 1) & dims.equals(1)
    return x.reshape(g.node("Compress", dims, ~dropped, axis=0))


@lowers("Unsqueeze")
def read_unsqueeze_1(node: Node, x: str, *, axes: Ints) -> str:
    return node.b.op("unsqueeze", x, axes)


@lowers("Unsqueeze", since=13)
def read_unsqueeze(node: Node, x: str, axes: str) -> str:
    return node.b.op("unsqueeze", x, axes)


@writes("unsqueeze")
def write_unsqueeze(g: Writer, x: Value, axes: Value) -> Value:
    axes = g.vector(axes)
    if counted(axes) == 0:
        return x
    if (call := x.made_by.get("gather")) and axes.data is not None and axes.data.tolist() == [0]:
        whole, index = call.operands
        if call.attrs["axis"] == 0 and whole.size(0) == 1 and index.data is not None and index.has_rank(0):
            return whole
    y = g.node("Unsqueeze", x, axes=axes)
    if x.type.shape is not None and (added := counted(axes)):
        y.refine(TensorType((None,) * (x.rank + added)))
    return y


@lowers("Expand", "Tile")
def read_repeat(node: Node, x: str, counts: str) -> str:
    return node.b.op(node.op_type.lower(), x, counts)


@writes("tile")
def write_tile(g: Writer, x: Value, repeats: Value) -> Value:
    repeats = g.vector(repeats)
    if x.type.shape is not None and (count := counted(repeats)) is not None:
        x, repeats = x.unsqueeze(*range(count - x.rank)), g.vector([1] * (x.rank - count), repeats)
    return x if x.has_rank(0) else g.node("Tile", x, repeats)


def dims_in(x: Value) -> tuple[int | str | None, ...] | None:
    """What is known of the elements of `x`, if it is a shape."""
    if (call := x.made_by.get("shape")) is None or call.operands[0].type.shape is None:
        return None
    return call.operands[0].shape[call.attrs["start"] : call.attrs["end"]]

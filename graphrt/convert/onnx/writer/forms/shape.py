"""Ops that make tensors, or rearrange them without arithmetic."""

import math
from collections.abc import Sequence

from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, TensorType
from graphrt.kernels.operands import axis_of


def counted(vector: Value) -> int | None:
    """The length of a vector, if it is the same in every run."""
    return vector.size(0)


@writes("shape")
def shape(g: Graph, x: Value, *, start: int, end: int | None, dtype: str) -> Value:
    if (dims := x.fixed(start, end)) is not None:
        return g.constant(dims, dtype)
    if g.opset >= 15 or (start, end) == (0, None):
        return g.node("Shape", x, start=start or None, end=end).cast(dtype)
    return g.node("Slice", g.node("Shape", x), [start], [2**31 if end is None else end]).cast(dtype)


def dims_in(x: Value) -> tuple[int | str | None, ...] | None:
    """What is known of the elements of `x`, if it is a shape."""
    if (call := x.made_by.get("shape")) is None or call.operands[0].type.shape is None:
        return None
    return call.operands[0].shape[call.attrs["start"] : call.attrs["end"]]


@writes("size")
def size(g: Graph, x: Value) -> Value:
    return g.node("Size", x) if (dims := x.fixed()) is None else g.constant(math.prod(dims))


@writes("range")
def range_(g: Graph, start: Value, stop: Value, step: Value) -> Value:
    return g.node("Range", *(start.like(x).scalar() for x in (start, stop, step)))


@writes("reshape")
def reshape(g: Graph, x: Value, dims: Value, *, allow_zero: bool) -> Value:
    dims = g.vector(dims)
    if dims.data is not None:
        if dims.data.tolist() == x.fixed():
            return x
        allow_zero = allow_zero and not dims.data.all()
    y = g.node("Reshape", x, dims, allowzero=1 if allow_zero else None)
    if (rank := counted(dims)) is not None:
        y.refine(TensorType((None,) * rank))
    return y


@writes("flatten")
def flatten(g: Graph, x: Value, *, start: int, stop: int) -> Value:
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
def as_matrix(g: Graph, x: Value, *, axis: int) -> Value:
    return x if x.has_rank(2) and axis in (1, -1) else g.node("Flatten", x, axis=axis)


@writes("squeeze")
def squeeze(g: Graph, x: Value, axes: Value | None = None, *, strict: bool) -> Value:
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


@writes("unsqueeze")
def unsqueeze(g: Graph, x: Value, axes: Value) -> Value:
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


@writes("transpose")
def transpose(g: Graph, x: Value, *, perm: Sequence[int] | None) -> Value:
    if perm is None:
        return g.node("Transpose", x)
    perm = [axis_of(axis, len(perm)) for axis in perm]
    return x if perm == sorted(perm) else g.node("Transpose", x, perm=perm)


@writes("move_axis")
def move_axis(g: Graph, x: Value, *, source: int, destination: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != x.axis(source)]
    perm.insert(x.axis(destination), x.axis(source))
    return x.transpose(*perm)


@writes("expand")
def expand(g: Graph, x: Value, dims: Value, *, keep_negative: bool) -> Value:
    dims = g.vector(dims)
    dims = (dims < 0).choose(1, dims) if keep_negative else dims
    if dims.data is not None and dims.data.tolist() == x.fixed():
        return x
    if x.data is not None and x.has_rank(0) and DTYPES[x.dtype].kind in "biuf":
        return g.node("ConstantOfShape", dims, value=x.data.reshape(1))
    return g.node("Expand", x, dims)


@writes("tile")
def tile(g: Graph, x: Value, repeats: Value) -> Value:
    repeats = g.vector(repeats)
    if x.type.shape is not None and (count := counted(repeats)) is not None:
        x, repeats = x.unsqueeze(*range(count - x.rank)), g.vector([1] * (x.rank - count), repeats)
    return x if x.has_rank(0) else g.node("Tile", x, repeats)


@writes("concat")
def concat(g: Graph, *parts: Value, axis: int) -> Value:
    filled = [part for part in parts if 0 not in (part.type.shape or ())] or parts
    if len(filled) == 1:
        return filled[0]
    call = filled[0].made_by.get("split")
    if call and call.attrs["axis"] == axis and call.results == tuple(filled):
        return call.operands[0]
    return g.node("Concat", *(_fitted(filled, axis) if _disagree(filled, axis) else filled), axis=axis)


def _disagree(parts: Sequence[Value], axis: int) -> bool:
    """Whether the parts differ in another dim. They can then be joined only when some turn out to be empty."""
    if any(part.type.shape is None for part in parts):
        return False
    others = set(range(parts[0].rank)) - {parts[0].axis(axis)}
    return any(len({part.size(other) for part in parts} - {None}) > 1 for other in others)


def _fitted(parts: Sequence[Value], axis: int) -> list[Value]:
    """Each empty part gets the other dims of those that are not."""
    g = parts[0].g
    shapes = [part.dims() * (g.op("size", part) > 0).cast("int64") for part in parts]
    common, is_joined = g.op("stack", *shapes).reduce("max", 0), g.count(parts[0].rank).equals(parts[0].axis(axis))
    return [part.reshape(is_joined.choose(dims, common)) for part, dims in zip(parts, shapes, strict=True)]


@writes("stack")
def stack(g: Graph, *parts: Value, axis: int) -> Value:
    return g.op("concat", *(part.unsqueeze(axis) for part in parts), axis=axis)


@writes("split")
def split(
    g: Graph, x: Value, sizes: Value | None = None, *, axis: int, count: int | None, outputs: int
) -> Sequence[Value]:
    if sizes is None:
        if not count:
            raise GraphrtError("A split needs either sizes or a count.")
        if g.opset >= 18 and x.size(axis) is None:
            return g.nodes("Split", x, axis=axis, num_outputs=count, outputs=count)
        part = (x.dim(axis) + (count - 1)) / count
        sizes = g.vector(*[part] * (count - 1), x.dim(axis) - part * (count - 1))
    else:
        sizes = g.vector(sizes)
        if sizes.data is None or (sizes.data < 0).any():
            sizes = (sizes < 0).choose(x.dim(axis) - sizes.reduce("sum") - 1, sizes)
    count = counted(sizes) or outputs
    if g.opset < 13 and sizes.data is None:
        ends = g.op("cumsum", sizes, 0)
        return [x.cut(axis, (ends - sizes).take(index), ends.take(index)) for index in range(count)]
    return g.nodes("Split", x, axis=axis, split=sizes, outputs=count)


@writes("unstack")
def unstack(g: Graph, x: Value, *, axis: int, outputs: int) -> list[Value]:
    return [x.take(index, axis) for index in range(outputs)]


@writes("triangle")
def triangle(g: Graph, x: Value, diagonal: Value | None = None, *, upper: bool) -> Value:
    diagonal = diagonal and diagonal.scalar().cast("int64")
    if g.opset >= 14:
        return g.node("Trilu", x, diagonal, upper=int(upper))
    ahead = g.count(x.dim(-1)) - g.count(x.dim(-2)).unsqueeze(1)
    return ahead.apply("greater_equal" if upper else "less_equal", diagonal or 0).choose(x, 0)


@writes("depth_to_space")
def depth_to_space(g: Graph, x: Value, *, block: int, order: str) -> Value:
    if "float" in x.dtype:
        return g.node("DepthToSpace", x, blocksize=block, mode=order)
    depth = x.dim(1) / block**2
    parts, perm = (
        ((block, block, depth), (3, 4, 1, 5, 2)) if order == "DCR" else ((depth, block, block), (1, 4, 2, 5, 3))
    )
    return x.reshape(x.dim(0), *parts, x.dims(2)).transpose(0, *perm).reshape(x.dim(0), depth, x.dims(2) * block)


@writes("space_to_depth")
def space_to_depth(g: Graph, x: Value, *, block: int, order: str) -> Value:
    if order == "DCR" and "float" in x.dtype:
        return g.node("SpaceToDepth", x, blocksize=block)
    height, width = x.dim(2) / block, x.dim(3) / block
    blocks = x.reshape(x.dims(0, 2), height, block, width, block)
    blocks = blocks.transpose(0, *((3, 5, 1) if order == "DCR" else (1, 3, 5)), 2, 4)
    return blocks.reshape(x.dim(0), x.dim(1) * block**2, height, width)

"""Ops that join, split or reorder tensors."""

from collections.abc import Sequence
from typing import Literal

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.shape import counted
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints
from graphrt.kernels.operands import axis_of


@lowers("Transpose")
def read_transpose(node: Node, x: str, *, perm: Ints = ()) -> str:
    return node.b.op("transpose", x, perm=perm or None)


@writes("transpose")
def write_transpose(g: Writer, x: Value, *, perm: Sequence[int] | None) -> Value:
    if perm is None:
        return g.node("Transpose", x)
    perm = [axis_of(axis, len(perm)) for axis in perm]
    return x if perm == sorted(perm) else g.node("Transpose", x, perm=perm)


@lowers("Concat")
def read_concat(node: Node, first: str, *others: str, axis: int) -> str:
    return node.b.op("concat", first, *others, axis=axis)


@writes("concat")
def write_concat(g: Writer, *parts: Value, axis: int) -> Value:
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


@lowers("Split")
def read_split_2(node: Node, x: str, *, axis: int = 0, split: Ints = ()) -> tuple[str, ...]:
    return read_split_13(node, x, node.b.constant(split) if split else None, axis=axis)


@lowers("Split", since=13)
def read_split_13(
    node: Node, x: str, sizes: str | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[str, ...]:
    if num_outputs not in (None, count := len(node.outputs)):
        raise GraphrtError(f"num_outputs is {num_outputs}, but it has {count} outputs.")
    return node.b.ops("split", x, sizes, axis=axis, count=None if sizes else count, outputs=count)


@writes("split")
def write_split(
    g: Writer, x: Value, sizes: Value | None = None, *, axis: int, count: int | None, outputs: int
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


@lowers("Trilu", "com.microsoft.Trilu")
def read_trilu(node: Node, x: str, k: str | None = None, *, upper: int = 1) -> str:
    return node.b.op("triangle", x, k, upper=bool(upper))


@writes("triangle")
def write_triangle(g: Writer, x: Value, diagonal: Value | None = None, *, upper: bool) -> Value:
    diagonal = diagonal and diagonal.scalar().cast("int64")
    if g.opset >= 14:
        return g.node("Trilu", x, diagonal, upper=int(upper))
    ahead = g.count(x.dim(-1)) - g.count(x.dim(-2)).unsqueeze(1)
    return ahead.apply("greater_equal" if upper else "less_equal", diagonal or 0).choose(x, 0)


@lowers("DepthToSpace", "SpaceToDepth")
def read_move_blocks(node: Node, x: str, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> str:
    kind = "depth_to_space" if node.op_type == "DepthToSpace" else "space_to_depth"
    return node.b.op(kind, x, block=blocksize, order=mode)


@writes("depth_to_space")
def write_depth_to_space(g: Writer, x: Value, *, block: int, order: str) -> Value:
    if "float" in x.dtype:
        return g.node("DepthToSpace", x, blocksize=block, mode=order)
    depth = x.dim(1) / block**2
    parts, perm = (
        ((block, block, depth), (3, 4, 1, 5, 2)) if order == "DCR" else ((depth, block, block), (1, 4, 2, 5, 3))
    )
    return x.reshape(x.dim(0), *parts, x.dims(2)).transpose(0, *perm).reshape(x.dim(0), depth, x.dims(2) * block)


@writes("space_to_depth")
def write_space_to_depth(g: Writer, x: Value, *, block: int, order: str) -> Value:
    if order == "DCR" and "float" in x.dtype:
        return g.node("SpaceToDepth", x, blocksize=block)
    height, width = x.dim(2) / block, x.dim(3) / block
    blocks = x.reshape(x.dims(0, 2), height, block, width, block)
    blocks = blocks.transpose(0, *((3, 5, 1) if order == "DCR" else (1, 3, 5)), 2, 4)
    return blocks.reshape(x.dim(0), x.dim(1) * block**2, height, width)


@writes("move_axis")
def write_move_axis(g: Writer, x: Value, *, source: int, destination: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != x.axis(source)]
    perm.insert(x.axis(destination), x.axis(source))
    return x.transpose(*perm)


@writes("stack")
def write_stack(g: Writer, *parts: Value, axis: int) -> Value:
    return g.op("concat", *(part.unsqueeze(axis) for part in parts), axis=axis)


@writes("unstack")
def write_unstack(g: Writer, x: Value, *, axis: int, outputs: int) -> list[Value]:
    return [x.take(index, axis) for index in range(outputs)]

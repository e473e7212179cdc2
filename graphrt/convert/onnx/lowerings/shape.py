"""Ops that make tensors, or rearrange them."""

from typing import Literal

import numpy as np

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.convert.onnx.types import dtype_of
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints

PadMode = Literal["constant", "reflect", "edge", "wrap"]


@lowers("Shape")
def shape(node: Node, x: str, *, start: int = 0, end: int | None = None) -> str:
    return node.b.op("shape", x, start=start, end=end)


@lowers("Size")
def size(node: Node, x: str) -> str:
    return node.b.op("size", x)


@lowers("ConstantOfShape")
def constant_of_shape(node: Node, dims: str, *, value: np.ndarray | None = None) -> str:
    return node.b.op("expand", np.float32(0) if value is None else value.reshape(()), dims)


@lowers("EyeLike")
def eye_like(node: Node, x: str, *, dtype: int | None = None, k: int = 0) -> str:
    b = node.b
    ones = b.op("expand", b.scalar(1, x) if dtype is None else b.constant(1, dtype_of(dtype)), b.op("shape", x))
    return b.op("triangle", b.op("triangle", ones, k), k, upper=True)


@lowers("Range")
def range_(node: Node, start: str, limit: str, delta: str, *, stash_type: Literal[1, 11] = 1) -> str:
    return node.b.op("range", start, limit, delta)


@lowers("Reshape")
def reshape(node: Node, x: str, dims: str, *, allowzero: int = 0) -> str:
    return node.b.op("reshape", x, dims, allow_zero=bool(allowzero))


@lowers("Flatten")
def flatten(node: Node, x: str, *, axis: int = 1) -> str:
    return node.b.op("as_matrix", x, axis=axis)


@lowers("Squeeze")
def squeeze_1(node: Node, x: str, *, axes: Ints = ()) -> str:
    return node.b.op("squeeze", x, axes or None)


@lowers("Squeeze", since=13)
def squeeze(node: Node, x: str, axes: str | None = None) -> str:
    return node.b.op("squeeze", x, axes)


@lowers("Unsqueeze")
def unsqueeze_1(node: Node, x: str, *, axes: Ints) -> str:
    return node.b.op("unsqueeze", x, axes)


@lowers("Unsqueeze", since=13)
def unsqueeze(node: Node, x: str, axes: str) -> str:
    return node.b.op("unsqueeze", x, axes)


@lowers("Transpose")
def transpose(node: Node, x: str, *, perm: Ints = ()) -> str:
    return node.b.op("transpose", x, perm=perm or None)


@lowers("Expand", "Tile")
def repeat(node: Node, x: str, counts: str) -> str:
    return node.b.op(node.op_type.lower(), x, counts)


@lowers("Concat")
def concat(node: Node, first: str, *others: str, axis: int) -> str:
    return node.b.op("concat", first, *others, axis=axis)


@lowers("Split")
def split_2(node: Node, x: str, *, axis: int = 0, split: Ints = ()) -> tuple[str, ...]:
    return split_13(node, x, node.b.constant(split) if split else None, axis=axis)


@lowers("Split", since=13)
def split_13(
    node: Node, x: str, sizes: str | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[str, ...]:
    if num_outputs not in (None, count := len(node.outputs)):
        raise GraphrtError(f"num_outputs is {num_outputs}, but it has {count} outputs.")
    return node.b.ops("split", x, sizes, axis=axis, count=None if sizes else count, outputs=count)


@lowers("Slice")
def slice_1(node: Node, x: str, *, starts: Ints, ends: Ints, axes: Ints = ()) -> str:
    return node.b.op("slice", x, starts, ends, axes or None)


@lowers("Slice", since=10)
def slice_(node: Node, x: str, starts: str, ends: str, axes: str | None = None, steps: str | None = None) -> str:
    return node.b.op("slice", x, starts, ends, axes, steps)


@lowers("Pad")
def pad_2(node: Node, x: str, *, pads: Ints, value: float = 0.0, mode: PadMode = "constant") -> str:
    return node.b.op("pad", x, pads, node.b.scalar(value, x) if value else None, mode=mode)


@lowers("Pad", since=11)
def pad(
    node: Node, x: str, pads: str, value: str | None = None, axes: str | None = None, *, mode: PadMode = "constant"
) -> str:
    node.untrainable(value)
    return node.b.op("pad", x, pads, value, axes, mode=mode)


@lowers("CenterCropPad")
def center_crop_pad(node: Node, x: str, dims: str, *, axes: Ints = ()) -> str:
    b = node.b
    current = b.op("gather", b.op("shape", x), axes) if axes else b.op("shape", x)
    growth = b.op("sub", b.op("cast", dims, dtype="int64"), current)
    before = b.op("div", growth, 2)
    return b.op("pad", x, b.op("concat", before, b.op("sub", growth, before)), None, axes or None)


@lowers("Trilu", "com.microsoft.Trilu")
def trilu(node: Node, x: str, k: str | None = None, *, upper: int = 1) -> str:
    return node.b.op("triangle", x, k, upper=bool(upper))


@lowers("DepthToSpace", "SpaceToDepth")
def move_blocks(node: Node, x: str, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> str:
    kind = "depth_to_space" if node.op_type == "DepthToSpace" else "space_to_depth"
    return node.b.op(kind, x, block=blocksize, order=mode)


@lowers("ReverseSequence")
def reverse_sequence(node: Node, x: str, lengths: str, *, batch_axis: int = 1, time_axis: int = 0) -> str:
    return node.b.op("reverse_prefix", x, lengths, batch_axis=batch_axis, time_axis=time_axis)

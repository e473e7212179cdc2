"""Ops that left the standard as experiments, or began in com.microsoft, and that onnxruntime still runs."""

from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, lowers

_END = 2**31 - 1


@lowers("Affine")
def read_affine(node: Node, x: str, *, alpha: float = 1.0, beta: float = 0.0) -> str:
    return node.b.op("affine", x, scale=alpha, shift=beta)


@lowers("Scale")
def read_scaled(node: Node, x: str, *, scale: float = 1.0) -> str:
    return node.b.op("affine", x, scale=scale)


@lowers("ImageScaler")
def read_image_scaler(node: Node, x: str, *, bias: tuple[float, ...] = (), scale: float = 1.0) -> str:
    b = node.b
    y = b.op("affine", x, scale=scale)
    return b.op("add", y, b.op("cast_like", np.reshape(bias, (-1, 1, 1)), x)) if bias else y


@lowers("ScaledTanh")
def read_scaled_tanh(node: Node, x: str, *, alpha: float = 1.0, beta: float = 1.0) -> str:
    return node.b.op("affine", node.b.op("tanh", node.b.op("affine", x, scale=beta)), scale=alpha)


@lowers("ParametricSoftplus")
def read_parametric_softplus(node: Node, x: str, *, alpha: float = 1.0, beta: float = 1.0) -> str:
    return node.b.op("affine", node.b.op("softplus", node.b.op("affine", x, scale=beta)), scale=alpha)


@lowers("Crop")
def read_crop(node: Node, x: str, *, border: tuple[int, int, int, int], scale: tuple[int, int] | None = None) -> str:
    """`scale` is a height and a width, which replace the bottom and right borders."""
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or _END, -right or _END]
    return node.b.op("slice", x, [top, left], ends, [2, 3])


@lowers("DynamicSlice")
def read_dynamic_slice(node: Node, x: str, starts: str, ends: str, axes: str | None = None) -> str:
    return node.b.op("slice", x, starts, ends, axes)


@lowers("com.microsoft.ExpandDims")
def read_expand_dims(node: Node, x: str, axis: str) -> str:
    return node.b.op("unsqueeze", x, axis)


@lowers("com.microsoft.GatherND")
def read_gather_nd(node: Node, x: str, indices: str) -> str:
    return node.b.op("gather_nd", x, indices)


@lowers("com.microsoft.Range")
def read_range(node: Node, start: str, limit: str, delta: str | None = None) -> str:
    b = node.b
    return b.op("range", *(b.op("reshape", value, []) for value in (start, limit, delta or b.scalar(1, start))))


@lowers("com.microsoft.Pad")
def read_pad(
    node: Node,
    x: str,
    pads: str,
    value: str | None = None,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
) -> str:
    node.untrainable(value)
    return node.b.op("pad", x, node.b.op("reshape", pads, [-1]), value, mode=mode)


@lowers("com.microsoft.Unique")
def read_unique(node: Node, x: str) -> tuple[str, ...]:
    first, inverse, counts = node.b.ops("unique", x, sorted=False, outputs=3)
    return node.b.op("gather", x, first), inverse, counts


@lowers("com.microsoft.MatMulInteger16")
def read_matmul_integer_16(node: Node, a: str, b: str) -> str:
    return node.b.op("matmul", *(node.b.op("cast", x, dtype="int32") for x in (a, b)))


@lowers("com.microsoft.CDist")
def read_distances(node: Node, x: str, y: str, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> str:
    b = node.b
    squares = b.op("squared_distances", x, y)
    return b.op("sqrt", squares) if metric == "euclidean" else squares

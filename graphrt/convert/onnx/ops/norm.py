"""The normalisations. `stash_type` is ignored: statistics have at least float32's precision."""

from collections.abc import Sequence
from typing import Literal

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.windows import channels_first, in_layout, per_channel
from graphrt.convert.onnx.types import dtype_of


@lowers("BatchNormalization")
def read_batch_normalization(
    node: Node,
    x: str,
    scale: str,
    bias: str,
    mean: str,
    variance: str,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
) -> tuple[str, ...]:
    b = node.b
    node.untrainable(mean, variance)
    if not training_mode and not (node.opset < 14 and node.wants(1)):
        return (b.op("batch_norm", x, scale, bias, mean, variance, epsilon=epsilon),)

    def blend(running: str, current: str) -> str:
        fresh = b.op("mul", b.op("cast_like", current, running), b.scalar(1 - momentum, running))
        return b.op("add", b.op("mul", running, b.scalar(momentum, running)), fresh)

    moments = b.ops("channel_moments", x, outputs=2)
    y = b.op("batch_norm", x, scale, bias, *moments, epsilon=epsilon)
    return y, blend(mean, moments[0]), blend(variance, moments[1])


@writes("batch_norm")
def write_batch_norm(
    g: Writer,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    layout: str,
) -> Value:
    given = [item for item in (scale, bias, mean, variance) if item is not None]
    if all(item.has_rank(1) for item in given) and not x.has_rank(0, 1):
        y = x if all(item.dtype == x.dtype for item in given) else x.widened()
        vectors = (scale or y.like(1).expand(mean.dims()), bias or y.like(0).expand(mean.dims()), mean, variance)
        y = g.node("BatchNormalization", channels_first(y, layout), *map(y.like, vectors), epsilon=epsilon)
        return x.like(in_layout(y, layout))
    wide = x.widened()

    def spread(values: Value) -> Value:
        return per_channel(wide.like(values), x.rank, layout) if values.rank <= 1 else wide.like(values)

    y = (wide - spread(mean)) / (spread(variance) + epsilon).apply("sqrt")
    return x.like(_affine(y, scale and spread(scale), bias and spread(bias)))


def _affine(y: Value, scale: Value | None, bias: Value | None) -> Value:
    y = y if scale is None else y * y.like(scale)
    return y if bias is None else y + y.like(bias)


@writes("channel_moments")
def write_channel_moments(g: Writer, x: Value, *, layout: str) -> tuple[Value, Value]:
    wide = channels_first(x.widened(), layout)
    axes = [axis for axis in range(x.rank) if axis != 1]
    mean = wide.reduce("mean", *axes, keepdims=True)
    return mean.flat(), (wide - mean).apply("pow", 2).reduce("mean", *axes)


@lowers("InstanceNormalization")
def read_instance_normalization(node: Node, x: str, scale: str, bias: str, *, epsilon: float = 1e-5) -> str:
    return node.b.op("group_norm", x, scale, bias, epsilon=epsilon)


@lowers("GroupNormalization")
def read_group_normalization(
    node: Node, x: str, scale: str, bias: str, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    return node.b.op("group_norm", x, scale, bias, groups=num_groups, epsilon=epsilon)


@writes("group_norm")
def write_group_norm(
    g: Writer,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int | None,
    epsilon: float,
    layout: str,
) -> Value:
    y = channels_first(x, layout)
    if groups is None and scale and bias and not y.has_rank(2) and x.dtype != "float64":
        return in_layout(g.node("InstanceNormalization", y, x.like(scale), x.like(bias), epsilon=epsilon), layout)
    count = y.dim(1) if groups is None else g.vector(groups)
    rows = y.widened().reshape(0, count, -1)
    if x.dtype == "float64":
        rows = _normalize(rows, [2], epsilon)[0]
    else:
        rows = g.node("InstanceNormalization", rows, *(rows.like(n).expand(count) for n in (1, 0)), epsilon=epsilon)

    def spread(values: Value) -> Value:
        if values.size(0) is None or values.size(0) == groups != y.size(1):
            values = values.unsqueeze(1).expand(1, y.dim(1) / values.dim(0))
        return per_channel(values, y.rank)

    return in_layout(x.like(_affine(rows.reshape(y.dims()), scale and spread(scale), bias and spread(bias))), layout)


def _normalize(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """In the order of operations that onnxruntime fuses."""
    mean = x.reduce("mean", *axes, keepdims=True)
    centred = x - mean
    deviation = (centred.apply("pow", 2).reduce("mean", *axes, keepdims=True) + epsilon).apply("sqrt")
    return centred / deviation, mean, deviation.apply("reciprocal")


@lowers("LayerNormalization")
def read_layer_normalization(
    node: Node,
    x: str,
    scale: str,
    bias: str | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[str, ...]:
    count = 3 if node.wants(1) or node.wants(2) else 1
    y, *statistics = node.b.ops("layer_norm", x, scale, bias, axis=axis, epsilon=epsilon, outputs=count)
    return y, *(node.b.op("cast", value, dtype=dtype_of(stash_type)) for value in statistics)


@writes("layer_norm")
def write_layer_norm(
    g: Writer,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float,
    outputs: int,
) -> Sequence[Value]:
    scale, bias = _spread(scale, x, axis), _spread(bias, x, axis)
    if g.opset >= 17 and outputs == 1 and x.dtype != "float64" and _covers(scale, x, axis) and _covers(bias, x, axis):
        scale = scale or x.like(1).expand(x.dims(axis))
        return [g.node("LayerNormalization", x, scale, bias, axis=axis, epsilon=epsilon)]
    y, mean, inverse = _normalize(x.widened(), _trailing(x, axis), epsilon)
    return x.like(_affine(y, scale, bias)), mean, inverse


def _trailing(x: Value, axis: int) -> range:
    return range(axis, 0) if axis < 0 else range(axis, x.rank)


def _spread(values: Value | None, x: Value, axis: int) -> Value | None:
    """A flat scale or bias with one value for each normalised element, in the shape of those."""
    if values is None or not values.has_rank(1) or len(_trailing(x, axis)) == 1 or values.size(0) in (1, x.size(-1)):
        return values
    inferred = (values.dim(0).equals(x.dims(axis).reduce("prod"))).choose(x.dims(axis), 1)
    return values.reshape(inferred.cut(0, 0, -1), -1) if inferred.data is None else values.reshape(x.dims(axis))


def _covers(values: Value | None, x: Value, axis: int) -> bool:
    """Whether `values` has exactly the normalised dims. Older runtimes do not broadcast it."""
    if values is None:
        return True
    axes = _trailing(x, axis)
    if values.dtype != x.dtype or not values.has_rank(len(axes)):
        return False
    return all(n != 1 or x.size(at) == 1 for n, at in zip(values.shape, axes, strict=True))


@lowers("RMSNormalization", "SimplifiedLayerNormalization")  # onnxruntime puts the second in the standard domain.
def read_rms_normalization(
    node: Node, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[str, ...]:
    y, *inverse = node.b.ops("rms_norm", x, scale, axis=axis, epsilon=epsilon, outputs=1 + node.wants(1))
    return node.b.op("cast_like", y, scale), *inverse


@writes("rms_norm")
def write_rms_norm(
    g: Writer, x: Value, scale: Value | None = None, *, axis: int, epsilon: float, outputs: int
) -> Sequence[Value]:
    scale, wide = _spread(scale, x, axis), x.widened()
    if g.opset >= 23 and outputs == 1 and x.dtype != "float64" and scale and _covers(scale, x, axis):
        return [g.node("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)]
    root = (wide.apply("pow", 2).reduce("mean", *_trailing(x, axis), keepdims=True) + epsilon).apply("sqrt")
    return x.like(_affine(wide / root, scale, None)), root.apply("reciprocal")


@lowers("LpNormalization")
def read_lp_normalization(node: Node, x: str, *, axis: int = -1, p: Literal[1, 2] = 2) -> str:
    return node.b.op("lp_normalize", x, axis=axis, p=p)


@writes("lp_normalize")
def write_lp_normalize(g: Writer, x: Value, *, axis: int, p: float) -> Value:
    if p in (1, 2):
        return x.like(g.node("LpNormalization", x.widened(), axis=axis, p=int(p)))
    norm = x.widened().apply("abs").apply("pow", p).reduce("sum", axis, keepdims=True).apply("pow", 1 / p)
    return x.like(norm.equals(0).choose(0, x.widened() / norm))


@lowers("MeanVarianceNormalization")
def read_mean_variance_normalization_1(
    node: Node, x: str, *, across_channels: int = 0, normalize_variance: int = 1
) -> str:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return node.b.op("standardize", x, axes=axes, epsilon=0.0)
    return node.b.op("sub", x, node.b.op("reduce_mean", x, axes, keepdims=True))


@lowers("MeanVarianceNormalization", since=9)
def read_mean_variance_normalization(
    node: Node, x: str, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> str:
    return node.b.op("standardize", x, axes=axes or None, epsilon=epsilon)


@writes("standardize")
def write_standardize(g: Writer, x: Value, *, axes: Sequence[int] | None, epsilon: float) -> Value:
    centred = x.widened() - x.widened().reduce("mean", *axes or (), keepdims=True)
    return x.like(centred / ((centred * centred).reduce("mean", *axes or (), keepdims=True).apply("sqrt") + epsilon))


@lowers("LRN")
def read_lrn(node: Node, x: str, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> str:
    return node.b.op("lrn", x, size=size, alpha=alpha, beta=beta, bias=bias)


@writes("lrn")
def write_lrn(g: Writer, x: Value, *, size: int, alpha: float, beta: float, bias: float, layout: str) -> Value:
    y = channels_first(x.widened(), layout)
    if y.has_rank(4) and size % 2 and min(alpha, beta) > 0 and y.dtype == "float32":  # All that onnxruntime's takes.
        return x.like(in_layout(g.node("LRN", y, size=size, alpha=alpha, beta=beta, bias=bias), layout))
    squares = g.op("pad", y * y, [(size - 1) // 2, size // 2], None, [1])
    totals = squares.take(g.count(y.dim(1)).unsqueeze(1) + range(size), 1).reduce("sum", 2)
    return x.like(in_layout(y / (totals * (alpha / size) + bias).apply("pow", beta), layout))

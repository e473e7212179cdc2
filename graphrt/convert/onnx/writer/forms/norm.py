"""Softmax, the normalisations and the losses."""

from collections.abc import Sequence

from graphrt.convert.onnx.writer.forms.windows import channels_first, in_layout, per_channel
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value

_SOFTMAXES = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "hardmax": "Hardmax"}


@writes(*_SOFTMAXES)
def softmax(g: Graph, x: Value, *, kind: str, axis: int, flatten: bool) -> Value:
    """Before opset 13, ONNX's always flatten."""
    if x.has_rank(0):
        return g.op(kind, x.flat()).scalar()
    if axis == -1 or x.has_rank(axis + 1):
        return g.node(_SOFTMAXES[kind], x, axis=-1)
    if flatten == (g.opset < 13):
        return g.node(_SOFTMAXES[kind], x, axis=axis)
    if flatten:
        return g.op(kind, g.op("as_matrix", x, axis=axis)).reshape(x.dims())
    return g.op(kind, x.move_axis(axis, -1)).move_axis(-1, axis)


@writes("batch_norm")
def batch_norm(
    g: Graph,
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


def _normalize(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """In the order of operations that onnxruntime fuses."""
    mean = x.reduce("mean", *axes, keepdims=True)
    centred = x - mean
    deviation = (centred.apply("pow", 2).reduce("mean", *axes, keepdims=True) + epsilon).apply("sqrt")
    return centred / deviation, mean, deviation.apply("reciprocal")


@writes("channel_moments")
def channel_moments(g: Graph, x: Value, *, layout: str) -> tuple[Value, Value]:
    wide = channels_first(x.widened(), layout)
    axes = [axis for axis in range(x.rank) if axis != 1]
    mean = wide.reduce("mean", *axes, keepdims=True)
    return mean.flat(), (wide - mean).apply("pow", 2).reduce("mean", *axes)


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


@writes("layer_norm")
def layer_norm(
    g: Graph,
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


@writes("rms_norm")
def rms_norm(
    g: Graph, x: Value, scale: Value | None = None, *, axis: int, epsilon: float, outputs: int
) -> Sequence[Value]:
    scale, wide = _spread(scale, x, axis), x.widened()
    if g.opset >= 23 and outputs == 1 and x.dtype != "float64" and scale and _covers(scale, x, axis):
        return [g.node("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)]
    root = (wide.apply("pow", 2).reduce("mean", *_trailing(x, axis), keepdims=True) + epsilon).apply("sqrt")
    return x.like(_affine(wide / root, scale, None)), root.apply("reciprocal")


@writes("group_norm")
def group_norm(
    g: Graph,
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


@writes("standardize")
def standardize(g: Graph, x: Value, *, axes: Sequence[int] | None, epsilon: float) -> Value:
    centred = x.widened() - x.widened().reduce("mean", *axes or (), keepdims=True)
    return x.like(centred / ((centred * centred).reduce("mean", *axes or (), keepdims=True).apply("sqrt") + epsilon))


@writes("lp_normalize")
def lp_normalize(g: Graph, x: Value, *, axis: int, p: float) -> Value:
    if p in (1, 2):
        return x.like(g.node("LpNormalization", x.widened(), axis=axis, p=int(p)))
    norm = x.widened().apply("abs").apply("pow", p).reduce("sum", axis, keepdims=True).apply("pow", 1 / p)
    return x.like(norm.equals(0).choose(0, x.widened() / norm))


@writes("lrn")
def lrn(g: Graph, x: Value, *, size: int, alpha: float, beta: float, bias: float, layout: str) -> Value:
    y = channels_first(x.widened(), layout)
    if y.has_rank(4) and size % 2 and min(alpha, beta) > 0 and y.dtype == "float32":  # All that onnxruntime's takes.
        return x.like(in_layout(g.node("LRN", y, size=size, alpha=alpha, beta=beta, bias=bias), layout))
    squares = g.op("pad", y * y, [(size - 1) // 2, size // 2], None, [1])
    totals = squares.take(g.count(y.dim(1)).unsqueeze(1) + range(size), 1).reduce("sum", 2)
    return x.like(in_layout(y / (totals * (alpha / size) + bias).apply("pow", beta), layout))


@writes("nll_loss")
def nll_loss(
    g: Graph, log_probs: Value, target: Value, weight: Value | None = None, *, ignore_index: int | None, reduction: str
) -> Value:
    target = target.cast("int64")
    counted = target.equals(target) if ignore_index is None else ~target.equals(ignore_index)
    labels = counted.choose(target, 0)
    picked = g.op("gather_elements", log_probs, labels.unsqueeze(1), axis=1).squeeze(1).widened()
    weights = picked.like(counted) if weight is None else picked.like(counted) * picked.like(weight.take(labels))
    losses = -counted.choose(picked, 0) * weights
    if reduction != "none":
        losses = losses.reduce("sum") / weights.reduce("sum") if reduction == "mean" else losses.reduce("sum")
    return log_probs.like(losses)

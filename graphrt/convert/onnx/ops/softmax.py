"""Softmax and the losses."""

from typing import Literal, TypeAlias

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes

Reduction: TypeAlias = Literal["none", "sum", "mean"]
_SOFTMAXES = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Hardmax": "hardmax"}
_SOFTMAX_NODES = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "hardmax": "Hardmax"}


@lowers(*_SOFTMAXES)
def read_flattened_softmax(node: Node, x: str, *, axis: int = 1) -> str:
    return node.b.op(_SOFTMAXES[node.op_type], x, axis=axis, flatten=axis != -1)


@lowers(*_SOFTMAXES, since=13)
def read_softmax(node: Node, x: str, *, axis: int = -1) -> str:
    return node.b.op(_SOFTMAXES[node.op_type], x, axis=axis)


@writes(*_SOFTMAX_NODES)
def write_softmax(g: Writer, x: Value, *, kind: str, axis: int, flatten: bool) -> Value:
    """Before opset 13, ONNX's always flatten."""
    if x.has_rank(0):
        return g.op(kind, x.flat()).scalar()
    if axis == -1 or x.has_rank(axis + 1):
        return g.node(_SOFTMAX_NODES[kind], x, axis=-1)
    if flatten == (g.opset < 13):
        return g.node(_SOFTMAX_NODES[kind], x, axis=axis)
    if flatten:
        return g.op(kind, g.op("as_matrix", x, axis=axis)).reshape(x.dims())
    return g.op(kind, x.move_axis(axis, -1)).move_axis(-1, axis)


@lowers("NegativeLogLikelihoodLoss")
def read_negative_log_likelihood_loss(
    node: Node,
    x: str,
    target: str,
    weight: str | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> str:
    node.untrainable(weight)
    return node.b.op("nll_loss", x, target, weight, ignore_index=ignore_index, reduction=reduction)


@writes("nll_loss")
def write_nll_loss(
    g: Writer, log_probs: Value, target: Value, weight: Value | None = None, *, ignore_index: int | None, reduction: str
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


@lowers("SoftmaxCrossEntropyLoss")
def read_softmax_cross_entropy_loss(
    node: Node,
    scores: str,
    labels: str,
    weight: str | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[str, str]:
    logs = node.b.op("log_softmax", scores, axis=1)
    return read_negative_log_likelihood_loss(
        node, logs, labels, weight, ignore_index=ignore_index, reduction=reduction
    ), logs

"""Softmax, the normalisations and the losses. `stash_type` is ignored: statistics have at least float32's precision."""

from typing import Literal, TypeAlias

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.convert.onnx.types import dtype_of

Reduction: TypeAlias = Literal["none", "sum", "mean"]

_SOFTMAXES = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Hardmax": "hardmax"}


@lowers(*_SOFTMAXES)
def flattened_softmax(node: Node, x: str, *, axis: int = 1) -> str:
    return node.b.op(_SOFTMAXES[node.op_type], x, axis=axis, flatten=axis != -1)


@lowers(*_SOFTMAXES, since=13)
def softmax(node: Node, x: str, *, axis: int = -1) -> str:
    return node.b.op(_SOFTMAXES[node.op_type], x, axis=axis)


@lowers("BatchNormalization")
def batch_normalization(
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


@lowers("InstanceNormalization")
def instance_normalization(node: Node, x: str, scale: str, bias: str, *, epsilon: float = 1e-5) -> str:
    return node.b.op("group_norm", x, scale, bias, epsilon=epsilon)


@lowers("GroupNormalization")
def group_normalization(
    node: Node, x: str, scale: str, bias: str, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    return node.b.op("group_norm", x, scale, bias, groups=num_groups, epsilon=epsilon)


@lowers("LayerNormalization")
def layer_normalization(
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


@lowers("RMSNormalization", "SimplifiedLayerNormalization")  # onnxruntime puts the second in the standard domain.
def rms_normalization(
    node: Node, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[str, ...]:
    y, *inverse = node.b.ops("rms_norm", x, scale, axis=axis, epsilon=epsilon, outputs=1 + node.wants(1))
    return node.b.op("cast_like", y, scale), *inverse


@lowers("LpNormalization")
def lp_normalization(node: Node, x: str, *, axis: int = -1, p: Literal[1, 2] = 2) -> str:
    return node.b.op("lp_normalize", x, axis=axis, p=p)


@lowers("MeanVarianceNormalization")
def mean_variance_normalization_1(node: Node, x: str, *, across_channels: int = 0, normalize_variance: int = 1) -> str:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return node.b.op("standardize", x, axes=axes, epsilon=0.0)
    return node.b.op("sub", x, node.b.op("reduce_mean", x, axes, keepdims=True))


@lowers("MeanVarianceNormalization", since=9)
def mean_variance_normalization(node: Node, x: str, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> str:
    return node.b.op("standardize", x, axes=axes or None, epsilon=epsilon)


@lowers("LRN")
def lrn(node: Node, x: str, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> str:
    return node.b.op("lrn", x, size=size, alpha=alpha, beta=beta, bias=bias)


@lowers("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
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


@lowers("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    node: Node,
    scores: str,
    labels: str,
    weight: str | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[str, str]:
    logs = node.b.op("log_softmax", scores, axis=1)
    return negative_log_likelihood_loss(
        node, logs, labels, weight, ignore_index=ignore_index, reduction=reduction
    ), logs

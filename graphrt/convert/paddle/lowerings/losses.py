"""Losses, which some models give beside their predictions."""

from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.registry import lowers


@lowers("cross_entropy_with_softmax", "softmax_with_cross_entropy(Logits, Label) -> Softmax, Loss")
def cross_entropy(
    s: BlockBuilder,
    x: Var,
    label: Var,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Var, Var]:
    probabilities = s.op("softmax", x, axis=axis) if use_softmax else x
    logs = s.op("log_softmax", x, axis=axis) if use_softmax else s.op("log", x)
    return probabilities, _expected_loss(s, logs, label, soft_label, ignore_index, axis)


def _expected_loss(s: BlockBuilder, logs: Var, label: Var, soft_label: bool, ignore_index: int, axis: int) -> Var:
    losses = s.op("neg", logs)
    if soft_label:
        return s.op("reduce_sum", s.op("mul", losses, label), [axis], keepdims=True)
    counts = s.math("not_equal", label, ignore_index)
    picked = s.op("gather_elements", losses, s.op("where", counts, label, s.like(0, label)), axis=axis)
    return s.op("where", counts, picked, s.like(0, logs))


@lowers("", "cross_entropy(X, Label) -> Y", "cross_entropy2(X, Label) -> Y")
def cross_entropy_of_probabilities(
    s: BlockBuilder, x: Var, label: Var, *, soft_label: bool = False, ignore_index: int = -100
) -> Var:
    """An infinite logarithm counts as -1e20."""
    column = label if s.rank(label) == s.rank(x) else s.op("unsqueeze", label, [-1])
    logs = s.math("maximum", s.op("log", x), -1e20)
    losses = _expected_loss(s, logs, column, soft_label, ignore_index, -1)
    return losses if column == label else s.op("squeeze", losses, [-1])


@lowers("nll_loss", "nll_loss(X, Label, Weight) -> Out, Total_weight")
def nll_loss(
    s: BlockBuilder,
    x: Var,
    label: Var,
    weight: Var | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> tuple[Var, Var]:
    """Where every label is ignored, the mean is 0."""
    if reduction == "none":
        return s.op("nll_loss", x, label, weight, ignore_index=ignore_index, reduction="none"), s.like(0, x)
    loss, total = (
        s.op("nll_loss", logs, label, weight, ignore_index=ignore_index, reduction="sum")
        for logs in (x, s.op("expand", s.like(-1, x), s.dims(x)))
    )
    if reduction == "mean":
        loss = s.op("div", loss, s.op("where", s.math("equal", total, 0), s.like(1, x), total))
    return s.scalar_as_declared(loss), total


def _binary_entropy(s: BlockBuilder, label: Var, log_yes: Var, log_no: Var) -> Var:
    return s.op("sub", s.op("mul", s.math("sub", label, 1), log_no), s.op("mul", label, log_yes))


@lowers("bce_loss", "bce_loss(X, Label)")
def bce_loss(s: BlockBuilder, x: Var, label: Var) -> Var:
    return _binary_entropy(s, label, *(s.math("maximum", s.op("log", p), -100) for p in (x, s.math("sub", 1, x))))


@lowers("log_loss", "log_loss(Predicted, Labels) -> Loss")
def log_loss(s: BlockBuilder, x: Var, label: Var, *, epsilon: float) -> Var:
    return _binary_entropy(s, label, *(s.op("log", s.math("add", p, epsilon)) for p in (x, s.math("sub", 1, x))))


@lowers("sigmoid_cross_entropy_with_logits", "sigmoid_cross_entropy_with_logits(X, Label, pos_weight)")
def sigmoid_cross_entropy(
    s: BlockBuilder, x: Var, label: Var, weight: Var | None = None, *, normalize: bool = False, ignore_index: int = -100
) -> Var:
    """`weight` scales the logarithm in the loss, which Paddle 2 and Paddle 3 write differently."""
    if weight is None:
        losses = _binary_entropy(s, label, s.op("log_sigmoid", x), s.op("log_sigmoid", s.op("neg", x)))
    else:
        linear = s.op("sub", s.op("relu", x) if s.is_legacy else x, s.op("mul", x, label))
        logarithm = s.op("softplus", s.op("neg", s.op("abs", x) if s.is_legacy else x))
        losses = s.op("add", linear, s.op("mul", weight, logarithm))
    counts = s.math("not_equal", s.op("trunc", label), ignore_index)
    losses = s.op("where", counts, losses, s.like(0, x))
    if not normalize:
        return losses
    return s.op("div", losses, s.math("maximum", s.op("reduce_sum", s.op("cast_like", counts, x)), 1e-5))


@lowers("kldiv_loss", "kldiv_loss(X, Target) -> Loss")
def kldiv_loss(
    s: BlockBuilder,
    x: Var,
    target: Var,
    *,
    reduction: Literal["none", "sum", "mean", "batchmean"] = "mean",
    log_target: bool = False,
) -> Var:
    if log_target:
        losses = s.op("mul", s.op("exp", target), s.op("sub", target, x))
    else:
        is_zero = s.math("less_equal", target, 0)
        gaps = s.op("sub", s.op("log", s.op("where", is_zero, s.like(1, x), target)), x)
        losses = s.op("where", is_zero, s.like(0, x), s.op("mul", target, gaps))
    if reduction == "none":
        return losses
    total = s.scalar_as_declared(s.op("reduce_mean" if reduction == "mean" else "reduce_sum", losses))
    return s.op("div", total, s.op("cast_like", s.dim(x, 0), x)) if reduction == "batchmean" else total


@lowers("huber_loss", "huber_loss -> Out, Residual")
def huber_loss(s: BlockBuilder, x: Var, label: Var, *, delta: float) -> tuple[Var, Var]:
    residual = s.op("sub", label, x)
    near = s.op("clip", residual, s.like(-delta, x), s.like(delta, x))
    return s.op("mul", near, s.op("sub", residual, s.math("mul", near, 0.5))), residual


@lowers("hinge_loss", "hinge_loss(Logits, Labels) -> Loss")
def hinge_loss(s: BlockBuilder, x: Var, label: Var) -> Var:
    return s.op("relu", s.math("sub", 1, s.op("mul", x, s.op("affine", label, scale=2, shift=-1))))

"""Losses that saved models hold as ops."""

from typing import Literal

from graphrt.ir.facts import Fact
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array
from graphrt.kernels.checks import require
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


def _nll_loss_type(log_probs: Fact, target: Fact, *, reduction: str) -> Fact:
    return Fact(log_probs.dtype, target.shape if reduction == "none" else ())


@op(types=_nll_loss_type)
def nll_loss(
    log_probs: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> Array:
    """Minus the log-probability (classes on axis 1) of each target, times its class's weight.

    The mean divides by the sum of those weights.
    """
    classes = log_probs.shape[1]
    counted = xp.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    labels = xp.where(counted, target, 0)
    require((labels >= 0) & (labels < classes), f"A target is outside the {classes} classes.")
    picked = widened(xp.take_along_axis(log_probs, labels[:, None], axis=1)[:, 0])
    weights = counted.astype(picked.dtype) * (1 if weight is None else weight[labels].astype(picked.dtype))
    losses = -xp.where(counted, picked, 0) * weights
    if reduction != "none":
        losses = losses.sum() / (weights.sum() if reduction == "mean" else 1)
    return losses.astype(log_probs.dtype)

"""What the binders of products share: a convolution's geometry, and what follows a product."""

import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.cpu.direct.binding import flat
from graphrt.cpu.direct.chains import Step, chain_of
from graphrt.kernels.layers.window import Padding, per_axis
from graphrt.native import kernels

_PADDINGS = typing.get_args(Padding)


class Ending(NamedTuple):
    """What follows a product: a factor for its weights, its bias, and the other steps."""

    factor: np.ndarray | None
    bias: np.ndarray | None
    chain: Any


def ending_of(
    steps: Sequence[Step], bias: np.ndarray | None, channels: int, rank: int | None, scales: bool = True
) -> Ending:
    """The first steps that scale or shift each channel by a constant are folded into the weights and the bias.

    A convolution's result has `rank` dims, and its channels second. Without a rank they are last. Weights of 16 bits
    have no room for a factor, which `scales` then says.
    """
    factor, least_rank, steps = None, 0, list(steps)
    bias = None if bias is None else flat(np.broadcast_to(bias.reshape(-1), channels))
    while steps and (vector := _per_channel(steps[0], channels, rank)) is not None:
        if steps[0].name == "mul" and not scales:
            break
        step: Any = steps.pop(0)
        least_rank = max(least_rank, step.operand.ndim)
        if step.name == "add":
            bias = vector if bias is None else bias + vector
        else:
            factor, bias = vector if factor is None else factor * vector, None if bias is None else bias * vector
    return Ending(factor, bias, chain_of(steps, least_rank, after_product=True))


def _per_channel(step: Step, channels: int, rank: int | None) -> np.ndarray | None:
    constant = step.operand
    if step.name not in ("add", "mul") or constant is None or (rank is None and step.axis != -1):
        return None
    shape = constant.shape
    if rank is not None:
        before = rank - len(shape) if step.axis == -1 else step.axis
        if not 0 <= before <= rank - len(shape):
            return None
        shape = ((1,) * before + shape + (1,) * rank)[1::-1]
    if constant.size != 1 and not constant.size == shape[0 if rank else -1] == channels:
        return None
    if step.name == "mul" and not np.isfinite(constant).all():
        return None
    return flat(constant) if constant.size == channels else np.full(channels, constant.item(), np.float32)


def geometry_of(w: np.ndarray, attrs: Mapping[str, Any], transposed: bool = False) -> tuple[np.ndarray, Any]:
    """A convolution's weights as [groups, outputs, inputs, *kernel], and its attributes as the kernels take them."""
    rank, groups = w.ndim - 2, attrs.get("groups", 1)
    if groups < 1:
        raise ValueError("There is no group.")
    grouped = w.reshape(groups, -1, *w.shape[1:])
    grouped = grouped.swapaxes(1, 2) if transposed else grouped
    strides, dilations = (per_axis(attrs.get(name, ()), rank, name) for name in ("strides", "dilations"))
    pads, padding = per_axis(attrs.get("pads", ()), 2 * rank, "pads", 0), attrs.get("padding", "explicit")
    return grouped, kernels.Geometry(grouped.shape, strides, dilations, pads, _PADDINGS.index(padding))

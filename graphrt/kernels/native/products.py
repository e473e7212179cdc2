"""Matrix products, convolutions and attention, each with the steps that follow it as its epilogue."""

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.ir import Program
from graphrt.ir.schema import attributes_of
from graphrt.kernels.conv import transpose_geometry
from graphrt.kernels.epilogue import PRODUCTS
from graphrt.kernels.native.binding import (
    LATER,
    UNSUITABLE,
    Absorbing,
    Call,
    Operand,
    channels_first,
    flat,
    is_float32,
    packing,
    stand_in,
    with_constants,
)
from graphrt.kernels.native.chains import RUNNING, Step, chain_of, start_chain, steps_of
from graphrt.kernels.table import native_kernel
from graphrt.kernels.window import Padding, per_axis
from graphrt.native import kernels

_PADDINGS = typing.get_args(Padding)


class Ending(NamedTuple):
    """What follows a product: a factor for its weights, its bias, and the other steps."""

    factor: np.ndarray | None
    bias: np.ndarray | None
    chain: Any


def ending_of(steps: Sequence[Step], bias: np.ndarray | None, channels: int, rank: int | None) -> Ending:
    """The first steps that scale or shift each channel by a constant are folded into the weights and the bias.

    A convolution's result has `rank` dims, and its channels second. Without a rank they are last.
    """
    factor, least_rank, steps = None, 0, list(steps)
    bias = None if bias is None else flat(np.broadcast_to(bias.reshape(-1), channels))
    while steps and (vector := _per_channel(steps[0], channels, rank)) is not None:
        step: Any = steps.pop(0)
        least_rank = max(least_rank, step.operand.ndim)
        if step.name == "add":
            bias = vector if bias is None else bias + vector
        else:
            factor, bias = vector if factor is None else factor * vector, None if bias is None else bias * vector
    return Ending(factor, bias, chain_of(steps, least_rank))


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


def _matmul(operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], inner: bool) -> Call | None:
    a, b = operands
    if a is LATER and is_float32(b) and b.ndim == 2 and not attrs["transpose_a"]:
        w = b.T if attrs["transpose_b"] else b
        return kernels.Linear(w, *ending_of(steps, None, w.shape[1], None)).run
    multiply = functools.partial(kernels.matmul, chain_of(steps))
    if not (attrs["transpose_a"] or attrs["transpose_b"]):
        return with_constants(multiply, operands)

    def transposed(a: np.ndarray, b: np.ndarray, *more: np.ndarray) -> Any:
        if min(a.ndim, b.ndim) < 2:
            return NotImplemented
        return multiply(a.mT if attrs["transpose_a"] else a, b.mT if attrs["transpose_b"] else b, *more)

    return with_constants(transposed, operands)


def _conv(operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], inner: bool) -> Call | None:
    def bind(w: np.ndarray, bias: np.ndarray | None = None) -> Call:
        rank, grouped = w.ndim - 2, w.reshape(_positive(attrs["groups"]), -1, *w.shape[1:])
        factor, bias, chain = ending_of(steps, bias, len(w), w.ndim)
        geometry = *_strides(attrs, rank), per_axis(attrs["pads"], 2 * rank, "pads", 0)
        layer = kernels.Conv(grouped, factor, bias, *geometry, _PADDINGS.index(attrs["padding"]), inner, chain)
        return channels_first(layer.run, attrs["layout"])

    return packing(bind, operands[0], operands[1:])


def _conv_transpose(
    operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], inner: bool
) -> Call | None:
    def bind(w: np.ndarray, bias: np.ndarray | None = None, size: np.ndarray | None = None) -> Call:
        grouped = w.reshape(_positive(attrs["groups"]), -1, *w.shape[1:]).swapaxes(1, 2)
        factor, bias, chain = ending_of(steps, bias, len(grouped) * w.shape[1], w.ndim)
        layer = kernels.ConvTranspose(grouped, factor, bias, *_strides(attrs, w.ndim - 2), chain)
        weights, settings = stand_in(w.shape), {**attrs, "layout": "nchw"}

        @functools.lru_cache(8)
        def crops_and_sizes(shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
            strides, dilations, edges = transpose_geometry(stand_in(shape), weights, size, **settings)
            crops, sizes = [], []
            for n, taps, stride, dilation, edge in zip(
                shape[2:], weights.shape[2:], strides, dilations, edges, strict=True
            ):
                crops.append((taps - 1) * dilation - edge[0])
                sizes.append((n - 1) * stride + 1 + edge[1] - crops[-1])
            return crops, sizes

        def run(x: np.ndarray, *more: np.ndarray) -> Any:
            try:
                return layer.run(*crops_and_sizes(x.shape), x, *more)
            except UNSUITABLE:
                return NotImplemented

        return channels_first(run, attrs["layout"])

    return packing(bind, operands[0], operands[1:])


def _positive(groups: int) -> int:
    if groups < 1:
        raise ValueError("There is no group.")
    return groups


def _strides(attrs: Mapping[str, Any], rank: int) -> list[tuple[int, ...]]:
    return [per_axis(attrs[name], rank, name) for name in ("strides", "dilations")]


HEADS: dict[str, Callable[..., Call | None]] = {"matmul": _matmul, "conv": _conv, "conv_transpose": _conv_transpose}
"""How each product is bound: to its operands, its attributes, the steps after it, and whether it is an inner layer."""


@native_kernel("_fused")
def fused(*operands: Operand, body: Program, inner: bool) -> Absorbing | None:
    given, (first, *rest) = iter(operands), body.ops
    own, running, steps = [next(given) for _ in first.inputs], first.outputs[0], []
    for op in rest:
        steps += steps_of(op.kind, [RUNNING if n == running else next(given) for n in op.inputs], attributes_of(op))
        running = op.outputs[0]
    if first.kind not in PRODUCTS:
        return Absorbing(chain_of(start_chain(first.kind, own, attributes_of(first)) + steps).run)
    call = HEADS[first.kind](own, attributes_of(first), steps, inner)
    return None if call is None else Absorbing(call)


@native_kernel("_attention")
def attention(*_: Operand, scale: float, replaces: bool, zero_nan: bool) -> Call:
    return functools.partial(kernels.attention, scale, replaces, zero_nan)


def _register(kind: str) -> None:
    def product(*operands: Operand, **attrs: Any) -> Absorbing | None:
        call = HEADS[kind](operands, attrs, (), False)
        return None if call is None else Absorbing(call)

    native_kernel(kind)(product)


for _kind in HEADS:
    _register(_kind)

"""Matrix products, convolutions and attention, each with the steps that follow it as its epilogue."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import (
    LATER,
    UNSUITABLE,
    Absorbing,
    Call,
    Operand,
    channels_first,
    packing,
    stand_in,
    with_constants,
)
from graphrt.cpu.direct.blocks import bind_block_product, bind_gguf_product
from graphrt.cpu.direct.chains import RUNNING, Step, chain_of, start_chain, steps_of
from graphrt.cpu.direct.endings import ending_of, geometry_of
from graphrt.cpu.direct.halves import as_float32, format_of
from graphrt.cpu.direct.integers import Link, bind_integer_product
from graphrt.cpu.direct.matrices import packed
from graphrt.cpu.emitted.epilogue import INTEGER_PRODUCTS, links_of
from graphrt.ir import Program
from graphrt.ir.schema import attributes_of
from graphrt.kernels.table import native_kernel
from graphrt.native import kernels


def _matmul(
    operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], inner: bool, weights: str
) -> Call | None:
    a, b = operands
    if a is LATER and b is not LATER and b.ndim == 2 and not attrs["transpose_a"]:
        w = b.T if attrs["transpose_b"] else b
        factor, bias, chain = ending_of(steps, None, w.shape[1], None, weights == "float32")
        return kernels.Linear(packed(w, factor, weights), bias, chain).run
    if weights != "float32":
        return None
    multiply = functools.partial(kernels.matmul, chain_of(steps, after_product=True))
    if not (attrs["transpose_a"] or attrs["transpose_b"]):
        return with_constants(multiply, operands)

    def transposed(a: np.ndarray, b: np.ndarray, *more: np.ndarray) -> Any:
        if min(a.ndim, b.ndim) < 2:
            return NotImplemented
        return multiply(a.mT if attrs["transpose_a"] else a, b.mT if attrs["transpose_b"] else b, *more)

    return with_constants(transposed, operands)


def _conv(
    operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], inner: bool, weights: str
) -> Call | None:
    def bind(w: np.ndarray, bias: np.ndarray | None = None) -> Call:
        grouped, geometry = geometry_of(as_float32(w, weights), attrs)
        ending = ending_of(steps, bias, len(w), w.ndim, weights == "float32")
        layer = kernels.Conv(geometry, grouped, *ending, inner, format_of(weights))
        return channels_first(layer.run, attrs["layout"])

    return packing(bind, operands[0], operands[1:])


def _conv_transpose(
    operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], inner: bool, weights: str
) -> Call | None:
    from graphrt.kernels.layers.conv import transpose_geometry

    def bind(w: np.ndarray, bias: np.ndarray | None = None, size: np.ndarray | None = None) -> Call:
        grouped, geometry = geometry_of(as_float32(w, weights), attrs, transposed=True)
        ending = ending_of(steps, bias, len(grouped) * w.shape[1], w.ndim, weights == "float32")
        layer = kernels.ConvTranspose(geometry, grouped, *ending, format_of(weights))
        kernel, settings = stand_in(w.shape), {**attrs, "layout": "nchw"}

        @functools.lru_cache(8)
        def crops_and_sizes(shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
            strides, dilations, edges = transpose_geometry(stand_in(shape), kernel, size, **settings)
            crops, sizes = [], []
            for n, taps, stride, dilation, edge in zip(
                shape[2:], kernel.shape[2:], strides, dilations, edges, strict=True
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


HEADS: dict[str, Callable[..., Call | None]] = {
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "_block_matmul": bind_block_product,
    "_gguf_matmul": bind_gguf_product,
}
"""How each product is bound: to its operands, its attributes, the steps after it, and two attributes of `_fused`."""


@native_kernel("_fused")
def fused(*operands: Operand, body: Program, inner: bool, weights: str) -> Absorbing | None:
    given, (first, *rest) = iter(operands), links_of(body, weights)
    own, attrs, links = [next(given) for _ in first.inputs], attributes_of(first), []
    for before, op in zip([first, *rest], rest, strict=False):
        others = [RUNNING if name == before.outputs[0] else next(given) for name in op.inputs]
        links.append(Link(op.kind, others, attributes_of(op)))
    if first.kind in INTEGER_PRODUCTS:
        call = bind_integer_product(first.kind, own, attrs, links)
    else:
        steps = [step for link in links for step in steps_of(*link)]
        if first.kind not in HEADS:
            return Absorbing(chain_of(start_chain(first.kind, own, attrs) + steps).run)
        call = HEADS[first.kind](own, attrs, steps, inner, weights)
    return None if call is None else Absorbing(call)


@native_kernel("_attention")
def attention(*_: Operand, scale: float, replaces: bool, zero_nan: bool, repeats: int) -> Call:
    return functools.partial(kernels.attention, scale, replaces, zero_nan, repeats)


def _register(kind: str) -> None:
    def product(*operands: Operand, **attrs: Any) -> Absorbing | None:
        call = HEADS[kind](operands, attrs, (), False, "float32")
        return None if call is None else Absorbing(call)

    native_kernel(kind)(product)


for _kind in HEADS:
    _register(_kind)

"""Matrix products, convolutions and attention, each with the steps that follow it as its epilogue."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import (
    LATER,
    Absorbing,
    Call,
    Operand,
    channels_first,
    packing,
    with_constants,
)
from graphrt.cpu.direct.blocks import bind_block_product, bind_gguf_product
from graphrt.cpu.direct.chains import RUNNING, Step, chain_of, start_chain, steps_of
from graphrt.cpu.direct.endings import ending_of, geometry_of
from graphrt.cpu.direct.halves import Form, widened
from graphrt.cpu.direct.integers import Link, bind_integer_product
from graphrt.cpu.direct.matrices import packed
from graphrt.cpu.direct.reductions import bind_group_norm
from graphrt.cpu.direct.transposed import bind_conv_transpose
from graphrt.cpu.emitted.epilogue import INTEGER_PRODUCTS, links_of
from graphrt.ir import Program
from graphrt.ir.schema import attributes_of
from graphrt.kernels.table import native_kernel
from graphrt.native import kernels


def _matmul(operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], form: Form) -> Call | None:
    a, b = operands
    if a is LATER and b is not LATER and b.ndim == 2 and not attrs["transpose_a"]:
        w = b.T if attrs["transpose_b"] else b
        format = form.format(w)
        factor, bias, chain = ending_of(steps, None, w.shape[1], None, form.has_room_for_factors(format))
        return kernels.Linear(packed(w, factor, form, format), bias, form.chain(chain)).run
    if form.weights != "float32":
        return None
    multiply = functools.partial(kernels.matmul, chain_of(steps, after_product=True))
    if not (attrs["transpose_a"] or attrs["transpose_b"]):
        return with_constants(multiply, operands)

    def transposed(a: np.ndarray, b: np.ndarray, *more: np.ndarray) -> Any:
        if min(a.ndim, b.ndim) < 2:
            return NotImplemented
        return multiply(a.mT if attrs["transpose_a"] else a, b.mT if attrs["transpose_b"] else b, *more)

    return with_constants(transposed, operands)


def _conv(operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], form: Form) -> Call | None:
    def bind(w: np.ndarray, bias: np.ndarray | None = None) -> Call:
        return channels_first(_conv_layer(attrs, steps, form, w, bias).run, attrs["layout"])

    return packing(bind, operands[0], operands[1:])


def _conv_layer(attrs: Mapping[str, Any], steps: Sequence[Step], form: Form, w: Any, bias: Any = None) -> Any:
    (grouped, geometry), format = geometry_of(form.as_float32(w), attrs), form.format(w)
    factor, bias, chain = ending_of(steps, bias, len(w), w.ndim, form.has_room_for_factors(format))
    return kernels.Conv(geometry, grouped, factor, bias, form.chain(chain), form.inner, format)


HEADS: dict[str, Callable[..., Call | None]] = {
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": bind_conv_transpose,
    "_block_matmul": bind_block_product,
    "_gguf_matmul": bind_gguf_product,
    "group_norm": bind_group_norm,
}
"""How each op that takes an epilogue is bound: to its operands, its attributes, the steps after it, and its form."""


@native_kernel("_fused")
def fused(*operands: Operand, body: Program, **form: Any) -> Absorbing | None:
    first, *links = _linked(operands, body)
    if first.kind in ("_fused", "concat"):
        links[-1] = links[-1]._replace(attrs={**links[-1].attrs, "narrows": Form(**form).narrows})
    if first.kind == "_fused":
        return Absorbing(_separable([first, *links]))
    if first.kind == "concat":
        return Absorbing(_joined(len(first.operands), links[0]))
    if first.kind in INTEGER_PRODUCTS:
        call = bind_integer_product(*first, links)
    elif first.kind in HEADS:
        call = HEADS[first.kind](first.operands, first.attrs, _steps(links), Form(**form))
    else:
        call = chain_of(start_chain(*first) + _steps(links)).run
    return None if call is None else Absorbing(call)


def _linked(operands: Sequence[Operand], body: Program) -> list[Link]:
    given, links, running = iter(operands), [], None
    for op in links_of(body):
        links.append(Link(op.kind, [RUNNING if n == running else next(given) for n in op.inputs], attributes_of(op)))
        running = op.outputs[0]
    return links


def _steps(links: Sequence[Link]) -> list[Step]:
    return [step for link in links for step in steps_of(*link)]


def _layer_of(stage: Link) -> tuple[Link, Any]:
    """The first link of a `_fused` op in the body of another, and its kernel."""
    form = dict(stage.attrs)
    first, *links = _linked([LATER, *stage.operands[1:]], form.pop("body"))
    if first.kind != "conv":
        return first, chain_of(start_chain(*first))
    return first, _conv_layer(first.attrs, _steps(links), Form(**form), *first.operands[1:])


def _joined(count: int, stage: Link) -> Call:
    """A convolution of the concatenation of `count` operands, which is made only if the kernel declines its parts."""
    _, layer = _layer_of(stage)

    def run(*args: np.ndarray) -> Any:
        y = layer.run_joined(args[:count], *args[count:])
        if y is not NotImplemented:
            return y
        return layer.run(
            kernels.concat(1, *map(widened, args[:count]) if stage.attrs["rounds"] else args[:count]), *args[count:]
        )

    return run


def _separable(stages: Sequence[Link]) -> Call:
    """The kernel takes the layers together where that is faster for the shape. Otherwise they run in turn."""
    layers: list[Any] = []
    for stage in stages:
        first, layer = _layer_of(stage)
        if first.kind == "conv" and first.attrs["groups"] > 1:
            middle = len(layers)
        layers.append(layer)
    before, after = layers[0] if middle else None, layers[-1] if middle + 1 < len(layers) else None
    ahead = (None, before) if isinstance(before, kernels.Chain) else (before, None)
    together, (*others, last) = functools.partial(layers[middle].run_between, *ahead, after), [x.run for x in layers]

    def run(x: np.ndarray, *more: np.ndarray) -> Any:
        if (y := together(x, *more)) is not NotImplemented:
            return y
        for layer in others:
            x = layer(x)
        return last(x, *more)  # A layer also declines NotImplemented.

    return run


@native_kernel("_attention")
def attention(*_: Operand, scale: float, replaces: bool, zero_nan: bool, repeats: int, half: bool) -> Call:
    return functools.partial(kernels.attention, scale, replaces, zero_nan, repeats, half)


def _register(kind: str) -> None:
    def product(*operands: Operand, **attrs: Any) -> Absorbing | None:
        call = HEADS[kind](operands, attrs, (), Form())
        return None if call is None else Absorbing(call)

    native_kernel(kind)(product)


for _kind in HEADS:
    _register(_kind)

"""Time each step of the direct executor, and count its arithmetic."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.cpu.direct import LATER, Call
from graphrt.cpu.direct.binding import stand_in
from graphrt.cpu.emitted.epilogue import links_of
from graphrt.ir import Op, Program
from graphrt.ir.schema import attributes_of
from graphrt.kernels.base import Value
from graphrt.kernels.layers.conv import conv_window


@dataclass
class Timer:
    op: Op
    is_native: bool
    seconds: float = 0
    flops: float = 0
    shapes: str = ""  # Those of the first two operands, in the last call.


class Timers:
    """An observer for `Settings`. Counting takes time, so it is done in other runs than timing."""

    def __init__(self) -> None:
        self.all: list[Timer] = []
        self.counting = True

    def __call__(self, op: Op, operands: Sequence[Value], call: Call, is_native: bool) -> Call:
        self.all.append(timer := Timer(op, is_native))

        def timed(*args: Value) -> Any:
            start = time.perf_counter()
            result = call(*args)
            if not self.counting:
                timer.seconds += time.perf_counter() - start
            elif result is NotImplemented:
                timer.is_native = False
            else:
                given = iter(args)
                full = args if len(args) == len(operands) else [next(given) if o is LATER else o for o in operands]
                layer, read = _layer(op, full)
                timer.flops += flops(layer, read)
                arrays = [item for item in read[: min(2, len(_first(layer).inputs))] if isinstance(item, np.ndarray)]
                timer.shapes = ", ".join("x".join(map(str, array.shape)) or "scalar" for array in arrays)
            return result

        return timed


def _layer(op: Op, args: Sequence[Value]) -> tuple[Op, Sequence[Value]]:
    """The op with its operands; or the convolution after its concatenation, as if that had been made."""
    if op.kind != "_fused" or (concat := links_of(op.attrs["body"])[0]).kind != "concat":
        return op, args
    count, (batch, _, *space) = len(concat.inputs), args[0].shape
    return op.attrs["body"].ops[-1], [stand_in((batch, sum(x.shape[1] for x in args[:count]), *space)), *args[count:]]


def _first(op: Op) -> Op:
    return _first(links_of(op.attrs["body"])[0]) if op.kind == "_fused" else op


def _fused_flops(body: Program, args: Sequence[Value]) -> float:
    """Only a body of layers has several products, each of which reads the one before."""
    if (first := links_of(body)[0]).kind != "_fused":
        return flops(first, args)
    x, given, total = args[0], iter(args[1:]), 0.0
    for layer in links_of(body):
        operands = [x, *(next(given) for _ in layer.inputs[1:])]
        total += flops(layer, operands)
        if (conv := _first(layer)).kind == "conv":
            x = stand_in((len(x), len(operands[1]), *conv_window(*operands[:2], **attributes_of(conv)).output))
    return total


def flops(op: Op, args: Sequence[Value]) -> float:
    """Two for each multiply-add of a product's plain form, whatever form it takes. Other ops count as none."""
    attrs = attributes_of(op)
    if op.kind == "_fused":
        return _fused_flops(attrs["body"], args)
    if op.kind in ("conv", "integer_conv"):
        return 2 * len(args[0]) * args[1].size * math.prod(conv_window(*args[:2], **{"layout": "nchw", **attrs}).output)
    if op.kind == "conv_transpose":
        return 2 * args[0].size * args[1][0].size
    if op.kind == "matmul":
        a, b = (
            x.mT if attrs[name] and x.ndim > 1 else x
            for x, name in zip(args, ("transpose_a", "transpose_b"), strict=False)
        )
        return _product(a.shape, b.shape)
    if op.kind == "integer_matmul":
        return _product(args[0].shape, args[1].shape)
    if op.kind in ("_block_matmul", "_gguf_matmul"):
        return 2 * args[0].size * (attrs["rows"] if "rows" in attrs else attrs["shape"][0])
    if op.kind == "_attention":
        q, k, v = (array.shape for array in args[:3])
        if attrs["repeats"] != 1:
            k, v = k[-2:], v[-2:]
        return _product(q, k) + _product((*q[:-1], k[-1]), v)
    if op.kind == "attention":
        return 2 * args[0].size * args[1].shape[2] * (1 + args[2].shape[3] / args[1].shape[3])
    if op.kind in ("rnn", "gru", "lstm"):
        return 2 * math.prod(args[0].shape[:2]) * (args[1].size + args[2].size)
    return 0


def _product(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return 2 * math.prod(np.broadcast_shapes(a[:-2], b[:-2])) * math.prod(a[-2:]) * (b[-1] if len(b) > 1 else 1)

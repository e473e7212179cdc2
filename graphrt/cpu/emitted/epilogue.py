"""Products with their epilogues, and chains of elementwise ops. Only the optimiser emits these ops."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from graphrt.ir import Op, Program
from graphrt.ir.schema import HOMES, SIGNATURES, Call
from graphrt.kernels.base import Context, Value
from graphrt.kernels.table import op
from graphrt.native import kernels

INTEGER_PRODUCTS = frozenset({"integer_conv", "integer_matmul"})
FLOAT_PRODUCTS = frozenset({"conv", "conv_transpose", "matmul"})
HEADS = INTEGER_PRODUCTS | FLOAT_PRODUCTS | {"_block_matmul", "_gguf_matmul", "group_norm"}
"""The ops that take the steps after them as an epilogue."""
STEPS_WITH_CONSTANTS = frozenset({"clip", "pow", "batch_norm", "quantize", "dequantize"})
"""These are steps only where all operands but the first are constants, and `pow` only as a square."""
STEPS = STEPS_WITH_CONSTANTS | {"_add_codes", *(filter(kernels.has_step, HOMES) if kernels else ())}
"""The ops that a native chain has steps for."""
MOST_STEPS = 10
"""A batch norm counts as three."""


@op(passes_on=lambda: 0)
def _fused(
    ctx: Context,
    *args: Value,
    body: Program,
    inner: bool = False,
    weights: str = "float32",
    rounds: bool = False,
    narrows: bool = False,
) -> tuple[Value, ...]:
    """Run `body`, in which each op reads the result of the one before. `args` are their other operands, in order.

    Casts before a product widen its operands, and `weights` is the dtype of its second. The other attributes permit
    things, and demand nothing. With `inner`, a convolution may use Winograd's form. With `rounds`, the product may
    round its operands to bfloat16, and its input and residual may be that already. With `narrows`, so may its result.

    A body of `_fused` ops is a depthwise convolution with its neighbours. One that starts with a `concat` has the
    convolution that reads it as a `_fused` op.
    """
    return tuple(ctx.call(body, args, None))


def has_bfloat16_unit() -> bool:
    return bool(kernels) and kernels.unit() != kernels.Unit.vectors


def is_wide(kind: str, shape: Sequence[Any], groups: int) -> bool:
    """Whether a product with weights of this shape can gain by rounding. A narrower one waits for memory.

    Dot products of pairs also pay in the narrow layers of a convolutional network, which would leave AMX's tiles
    empty. A layer that reads a waveform, or that gives a few numbers for each place, is not among those.
    """
    if kind == "conv_transpose" or not all(type(n) is int for n in shape):
        return False
    if not kernels or kernels.unit() != kernels.Unit.dots:
        return groups == 1 and min(shape[:2]) >= 64
    if kind == "matmul":
        return min(shape) >= 48
    return shape[0] >= 12 * groups and shape[1] >= (3 if len(shape) > 3 else 8) and math.prod(shape[1:]) >= 16


def is_step(op: Call) -> bool:
    """Whether the op can be part of a chain, by a step of its own or as a formula of steps."""
    if op.kind in STEPS or not SIGNATURES[op.kind].elementwise:
        return op.kind in STEPS
    from graphrt.cpu.emitted.formulas import formula_of

    return formula_of(op.kind, op.attrs) is not None


def links_of(body: Program) -> list[Op]:
    """The ops of a `_fused` op's body, without the casts before its product or its layers."""
    links = list(itertools.dropwhile(lambda item: item.kind == "cast", body.ops))
    return links if links and links[0].kind in (*FLOAT_PRODUCTS, "_fused", "concat") else list(body.ops)

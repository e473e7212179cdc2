"""Products with their epilogues, and chains of elementwise ops. Only the optimiser emits these ops."""

import itertools

from graphrt.ir import Op, Program
from graphrt.ir.schema import HOMES, SIGNATURES, Call
from graphrt.kernels.base import Context, Value
from graphrt.kernels.table import op
from graphrt.native import kernels

INTEGER_PRODUCTS = frozenset({"integer_conv", "integer_matmul"})
FLOAT_PRODUCTS = frozenset({"conv", "conv_transpose", "matmul"})
PRODUCTS = INTEGER_PRODUCTS | FLOAT_PRODUCTS | {"_block_matmul", "_gguf_matmul"}
STEPS_WITH_CONSTANTS = frozenset({"clip", "pow", "batch_norm", "quantize", "dequantize"})
"""These are steps only where all operands but the first are constants, and `pow` only as a square."""
STEPS = STEPS_WITH_CONSTANTS | {"_add_codes", *(filter(kernels.has_step, HOMES) if kernels else ())}
"""The ops that a native chain has steps for."""
MOST_STEPS = 10
"""A batch norm counts as three."""


@op(passes_on=lambda: 0)
def _fused(
    ctx: Context, *args: Value, body: Program, inner: bool = False, weights: str = "float32"
) -> tuple[Value, ...]:
    """Run `body`, in which each op reads the result of the one before. `args` are their other operands, in order.

    `inner` says that the first op is a convolution that may use Winograd's form. If `weights` is "float16" or
    "bfloat16", a cast before the first op widens its second operand. If it is "rounded", casts round both to bfloat16.
    """
    return tuple(ctx.call(body, args, None))


def is_step(op: Call) -> bool:
    """Whether the op can be part of a chain, by a step of its own or as a formula of steps."""
    if op.kind in STEPS or not SIGNATURES[op.kind].elementwise:
        return op.kind in STEPS
    from graphrt.cpu.emitted.formulas import formula_of

    return formula_of(op.kind, op.attrs) is not None


def links_of(body: Program, weights: str) -> list[Op]:
    """The ops of a `_fused` op's body, without those casts."""
    return list(itertools.dropwhile(lambda item: weights != "float32" and item.kind == "cast", body.ops))

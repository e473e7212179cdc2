"""The op that holds a product with its epilogue, or a chain of elementwise ops. Only the optimiser emits it."""

from graphrt.ir import Program
from graphrt.kernels.base import Context, Value
from graphrt.kernels.table import op

PRODUCTS = frozenset({"conv", "conv_transpose", "matmul"})
UNARY_STEPS = frozenset(
    {
        *("neg", "abs", "reciprocal", "sqrt", "rsqrt", "exp", "erf", "tanh", "affine"),
        *("relu", "leaky_relu", "elu", "sigmoid", "silu", "mish", "gelu", "hard_sigmoid", "hard_swish"),
    }
)
BINARY_STEPS = frozenset({"add", "sub", "mul", "div", "maximum", "minimum", "prelu"})
STEPS_WITH_CONSTANTS = frozenset({"clip", "pow", "batch_norm"})
"""These are steps only where all operands but the first are constants, and `pow` only as a square."""
MOST_STEPS = 10
"""A batch norm counts as three."""


@op
def _fused(ctx: Context, *args: Value, body: Program, inner: bool = False) -> tuple[Value, ...]:
    """Run `body`, in which each op reads the result of the one before. `args` are their other operands, in order.

    `inner` says that the first op is a convolution that may use Winograd's form.
    """
    return tuple(ctx.call(body, args, None))

"""Which convolutions are inner layers, and so may use a form that is not an ordinary sum, such as Winograd's.

Such a form turns an exact zero into noise, and spreads a NaN to its neighbours. A later product mixes those into other
sums. An output, a comparison, a cast, a root, a logarithm or a division would show them.
"""

from collections.abc import Collection

from graphrt.ir import Op, Program
from graphrt.ir.schema import SIGNATURES

_PRODUCTS = {"conv", "conv_transpose", "matmul"}
_CONTINUOUS = {
    *("add", "sub", "mul", "neg", "abs", "affine", "maximum", "minimum", "clip", "prelu", "stop_gradient", "identity"),
    *("relu", "leaky_relu", "elu", "celu", "gelu", "silu", "mish", "softplus", "softsign", "hard_swish"),
    *("sigmoid", "hard_sigmoid", "tanh", "erf", "exp", "sin", "cos", "concat", "stack"),
}
"""A small change of any operand changes the result a little."""
_CONTINUOUS_IN_FIRST = {
    *("batch_norm", "max_pool", "avg_pool", "global_pool", "adaptive_pool", "resize", "pad", "gather"),
    *("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "depth_to_space", "space_to_depth"),
    *("reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose", "move_axis", "expand", "tile"),
    *("slice", "split", "unstack", "flip", "roll"),
}


def inner_convolutions(program: Program, opaque: Collection[str] = ()) -> set[str]:
    """The results of the `conv` ops from which every path leads, through continuous ops alone, to another product.

    An op that is not listed here shows its operands. So does one with a sub-program, or whose kind is in `opaque`.
    """
    fixed = {param.name for param in program.params}
    fixed.update(name for op in program.ops if op.kind == "constant" for name in op.outputs)
    exposed = {output.value for output in program.outputs}
    for op in reversed(program.ops):
        hidden = () if op.kind in opaque else _hidden(op, not exposed.isdisjoint(op.outputs), fixed)
        exposed.update(name for index, name in enumerate(op.inputs) if name and index not in hidden)
    return {name for op in program.ops if op.kind == "conv" for name in op.outputs if name not in exposed}


def _hidden(op: Op, shown: bool, fixed: Collection[str]) -> Collection[int]:
    """The places of the operands whose noise the op does not show. `shown` says that one of its results is exposed."""
    if op.kind in _PRODUCTS:
        return (0, 1)
    if not shown and op.kind in _CONTINUOUS:
        return range(len(op.inputs))
    scales = op.kind == "div" and op.inputs[1] in fixed
    if not shown and (scales or (op.kind in _CONTINUOUS_IN_FIRST and op.attrs.get("mode") != "lp")):
        return (0,)
    return [index for index, role in enumerate(SIGNATURES[op.kind].roles(len(op.inputs))) if role == "shaped"]

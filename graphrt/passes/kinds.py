"""Families of built-in ops. An op that is not listed is merely optimised less."""

_UNARY = {
    *("abs", "affine", "cast", "ceil", "cos", "erf", "exp", "floor", "log", "neg", "reciprocal", "round", "rsqrt"),
    *("sign", "sin", "sqrt", "stop_gradient", "tanh", "celu", "elu", "gelu", "hard_sigmoid", "hard_swish"),
    *("leaky_relu", "log_sigmoid", "mish", "relu", "sigmoid", "silu", "softplus", "softsign"),
}
BINARY = {"add", "sub", "mul", "div", "pow", "maximum", "minimum", "equal", "greater", "less"}
"""These take `axis`."""
ELEMENTWISE = _UNARY | BINARY | {"clip", "prelu", "where"}
"""Each element of the result depends on the same element of each operand, after broadcasting."""
REDUCTIONS = {"reduce_mean", "reduce_sum", "reduce_max", "reduce_min", "reduce_l2"}
SPATIAL = {
    *("max_pool", "avg_pool", "lp_pool", "global_pool", "adaptive_pool"),
    *("resize", "batch_norm", "group_norm", "lrn"),
}
"""These take `layout`, which moves their first operand and their result."""

"""Families of built-in ops. An op that is not listed is merely optimised less."""

UNARY = frozenset(
    ["abs", "affine", "cast", "ceil", "celu", "cos", "elu", "erf", "exp", "floor", "gelu", "hard_sigmoid", "hard_swish", "leaky_relu", "log", "log_sigmoid", "mish", "neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sign", "silu", "sin", "softplus", "softsign", "sqrt", "stop_gradient", "tanh"]
)
BINARY = frozenset(["add", "sub", "mul", "div", "pow", "maximum", "minimum", "equal", "greater", "greater_equal", "less", "less_equal"])
"""These take `axis`."""
ELEMENTWISE = UNARY | BINARY | {"clip", "prelu", "where"}
"""Each element of the result depends on the same element of each operand, after broadcasting."""
REDUCTIONS = frozenset(["reduce_mean", "reduce_sum", "reduce_max", "reduce_min", "reduce_l2"])
SPATIAL = frozenset(["max_pool", "avg_pool", "lp_pool", "global_pool", "adaptive_pool", "resize", "batch_norm", "group_norm", "lrn"])
"""These take `layout`, which moves their first operand and their result."""

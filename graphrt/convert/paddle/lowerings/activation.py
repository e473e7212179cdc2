"""Activations, softmax and dropout."""

from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.arithmetic import unary
from graphrt.convert.paddle.lowerings.layouts import DataFormat, layout_of
from graphrt.convert.paddle.registry import lowers

for _name in ("relu", "sigmoid", "silu", "softsign"):
    unary(_name, _name, _name)
unary("log_sigmoid", "logsigmoid", "logsigmoid")


@lowers("relu6", "relu6")
def relu6(s: BlockBuilder, x: Var, *, threshold: float = 6.0) -> Var:
    return hardtanh(s, x, t_min=0.0, t_max=threshold)


@lowers("hardtanh", "brelu")
def hardtanh(s: BlockBuilder, x: Var, *, t_min: float = 0.0, t_max: float = 24.0) -> Var:
    return s.op("clip", x, s.like(t_min, x), s.like(t_max, x))


@lowers("leaky_relu", "leaky_relu(X, negative_slope=alpha)")
def leaky_relu(s: BlockBuilder, x: Var, *, negative_slope: float = 0.02) -> Var:
    return s.op("leaky_relu", x, alpha=negative_slope)


@lowers("rrelu", "rrelu")
def rrelu(s: BlockBuilder, x: Var, *, lower: float, upper: float, is_test: Literal[True]) -> Var:
    return s.op("leaky_relu", x, alpha=(lower + upper) / 2)


@lowers("prelu", "prelu(X, Alpha)")
def prelu(
    s: BlockBuilder,
    x: Var,
    alpha: Var,
    *,
    data_format: DataFormat = "NCHW",
    mode: Literal["all", "channel", "element"] = "all",
) -> Var:
    if mode == "element":
        return s.op("prelu", x, s.reshape(alpha, s.dims(x, 1)))
    if mode == "all":
        return s.op("prelu", x, s.reshape(alpha))
    return s.op("prelu", x, s.reshape(alpha, -1, [1] * (s.rank(x) - 2 if layout_of(data_format) == "nchw" else 0)))


@lowers("elu", "elu")
def elu(s: BlockBuilder, x: Var, *, alpha: float = 1.0) -> Var:
    return s.op("elu", x, alpha=alpha)


@lowers("celu", "celu")
def celu(s: BlockBuilder, x: Var, *, alpha: float = 1.0) -> Var:
    return s.op("celu", x, alpha=alpha)


@lowers("selu", "selu")
def selu(s: BlockBuilder, x: Var, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Var:
    return s.op("affine", s.op("elu", x, alpha=alpha), scale=scale)


@lowers("gelu", "gelu")
def gelu(s: BlockBuilder, x: Var, *, approximate: bool = False) -> Var:
    return s.op("gelu", x, approximate=approximate)


@lowers("hardsigmoid", "hard_sigmoid")
def hardsigmoid(s: BlockBuilder, x: Var, *, slope: float = 0.2, offset: float = 0.5) -> Var:
    return s.op("hard_sigmoid", x, alpha=slope, beta=offset)


@lowers("hardswish", "hard_swish")
def hardswish(s: BlockBuilder, x: Var, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0) -> Var:
    y = s.op("hard_swish", x, alpha=1 / threshold, beta=offset / threshold)
    return y if scale == threshold else s.op("affine", y, scale=threshold / scale)


@lowers("swish", "swish")
def swish(s: BlockBuilder, x: Var, *, beta: float = 1.0) -> Var:
    return s.op("silu", x) if beta == 1 else s.op("mul", x, s.op("sigmoid", s.op("affine", x, scale=beta)))


@lowers("swiglu")
def swiglu(s: BlockBuilder, x: Var, y: Var | None = None) -> Var:
    gate, value = s.ops("split", x, axis=-1, count=2, outputs=2) if y is None else (x, y)
    return s.op("mul", s.op("silu", gate), value)


@lowers("softplus", "softplus")
def softplus(s: BlockBuilder, x: Var, *, beta: float = 1.0, threshold: float = 20.0) -> Var:
    scaled = s.op("affine", x, scale=beta)
    return s.op("where", s.math("greater", scaled, threshold), x, s.math("div", s.op("softplus", scaled), beta))


@lowers("", "soft_relu")
def soft_relu(s: BlockBuilder, x: Var, *, threshold: float = 40.0) -> Var:
    return s.op("softplus", hardtanh(s, x, t_min=-threshold, t_max=threshold))


@lowers("mish", "mish", renames={"lambda": "threshold"})
def mish(s: BlockBuilder, x: Var, *, threshold: float = 20.0) -> Var:
    if threshold >= 20:  # Beyond that, tanh(softplus(x)) is 1 in any precision.
        return s.op("mish", x)
    return s.op("mul", x, s.op("tanh", softplus(s, x, threshold=threshold)))


@lowers("stanh", "stanh")
def stanh(s: BlockBuilder, x: Var, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Var:
    return s.op("affine", s.op("tanh", s.op("affine", x, scale=scale_a)), scale=scale_b)


@lowers("tanh_shrink", "tanh_shrink")
def tanh_shrink(s: BlockBuilder, x: Var) -> Var:
    return s.op("sub", x, s.op("tanh", x))


@lowers("hardshrink", "hard_shrink")
def hardshrink(s: BlockBuilder, x: Var, *, threshold: float = 0.5) -> Var:
    return s.op("where", s.math("less", s.op("abs", x), threshold), s.like(0, x), x)


@lowers("softshrink", "softshrink(X, threshold=lambda)")
def softshrink(s: BlockBuilder, x: Var, *, threshold: float = 0.5) -> Var:
    return s.op("mul", s.op("sign", x), s.op("relu", s.math("sub", s.op("abs", x), threshold)))


@lowers("thresholded_relu", "thresholded_relu")
def thresholded_relu(s: BlockBuilder, x: Var, *, threshold: float = 1.0, value: float = 0.0) -> Var:
    return s.op("where", s.math("greater", x, threshold), x, s.like(value, x))


@lowers("maxout", "maxout")
def maxout(s: BlockBuilder, x: Var, *, groups: int, axis: int = 1) -> Var:
    axis %= s.rank(x)
    return s.op("reduce_max", s.reshape(x, s.dims(x, 0, axis), -1, groups, s.dims(x, axis + 1)), [axis + 1])


@lowers("softmax", "softmax")
def softmax(s: BlockBuilder, x: Var, *, axis: int = -1, data_format: str = "") -> Var:
    """`data_format` is a hint for cuDNN."""
    return s.op("softmax", x, axis=axis)


@lowers("log_softmax", "log_softmax")
def log_softmax(s: BlockBuilder, x: Var, *, axis: int = -1) -> Var:
    return s.op("log_softmax", x, axis=axis)


@lowers("gumbel_softmax", "gumbel_softmax")
def gumbel_softmax(s: BlockBuilder, x: Var, *, temperature: float = 1.0, hard: bool = False, axis: int = -1) -> Var:
    """A `hard` result is one-hot, and has the gradient of the soft one."""
    waits = s.op("neg", s.op("log", s.op("random_uniform", s.dims(x), low=1e-5)))
    noisy = s.op("sub", x, s.op("cast_like", s.op("log", waits), x))
    soft = s.op("softmax", s.math("div", noisy, temperature), axis=axis)
    return s.straight_through(s.op("hardmax", soft, axis=axis), soft) if hard else soft


@lowers("dropout", "dropout(X, Seed, dropout_prob, mode=dropout_implementation)")
def dropout(
    s: BlockBuilder,
    x: Var,
    seed_tensor: Var | None,
    p: Var,
    *,
    is_test: bool = True,
    mode: Literal["downgrade_in_infer", "upscale_in_train"] = "downgrade_in_infer",
) -> Var:
    """A model may keep dropout on at inference, as speech synthesisers do."""
    if is_test and p in s.constants and 0 < (rate := s.number(p, "rate")) < 1:
        x = s.op("identity", x, dropout=rate)
    if is_test and mode == "upscale_in_train":
        return x
    kept = s.math("sub", 1, s.like(p, x))
    if is_test:
        return s.op("mul", x, kept)
    keep = s.op("less", s.op("cast_like", s.op("random_uniform", s.dims(x)), x), kept)
    return s.op("where", keep, s.op("div", x, kept) if mode == "upscale_in_train" else x, s.like(0, x))


@lowers("label_smooth", "label_smooth(X, PriorDist)")
def label_smooth(s: BlockBuilder, x: Var, prior: Var | None = None, *, epsilon: float = 0.0) -> Var:
    prior = prior or s.op("reciprocal", s.op("cast_like", s.dim(x, -1), x))
    return s.op("add", s.op("affine", x, scale=1 - epsilon), s.op("affine", prior, scale=epsilon))

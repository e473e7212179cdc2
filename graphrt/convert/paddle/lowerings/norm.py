"""Normalisations."""

from collections.abc import Sequence

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.layouts import DataFormat, layout_of
from graphrt.convert.paddle.registry import lowers
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType

_MAX_POWER_ITERS = 1000  # Each is written out as ops. Real models use one or two.
_BATCH_NORM = "(X, Mean, Variance, Scale, Bias, data_format=data_layout) -> Y"


@lowers("batch_norm sync_batch_norm", f"batch_norm{_BATCH_NORM}", f"sync_batch_norm{_BATCH_NORM}")
def batch_norm(
    s: BlockBuilder,
    x: Var,
    mean: Var,
    variance: Var,
    scale: Var | None = None,
    bias: Var | None = None,
    *,
    is_test: bool = True,
    epsilon: float = 1e-5,
    data_format: DataFormat = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Var:
    s.statistics.update((mean, variance))
    layout = layout_of(data_format)
    if not use_global_stats and (trainable_statistics or not is_test):
        mean, variance = s.ops("channel_moments", x, layout=layout, outputs=2)
    return s.op("batch_norm", x, scale, bias, mean, variance, epsilon=epsilon, layout=layout)


@lowers("layer_norm", "layer_norm(X, Scale, Bias) -> Y")
def layer_norm(
    s: BlockBuilder,
    x: Var,
    scale: Var | None = None,
    bias: Var | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Var:
    return s.op("layer_norm", x, scale, bias, axis=begin_norm_axis, epsilon=epsilon)


@lowers("rms_norm fused_rms_norm_ext fast_rms_norm")
def rms_norm(
    s: BlockBuilder, x: Var, scale: Var | None = None, *, normalized_shape: Sequence[int] = (), epsilon: float = 1e-5
) -> tuple[Var, Var]:
    """Also gives the inverse of each root mean square."""
    axis = -max(len(normalized_shape), 1)
    y, inverse = s.ops("rms_norm", x, scale, axis=axis, epsilon=epsilon, outputs=2)
    return y, _as_second_result(s, inverse, s.dims(x, 0, axis))


def _as_second_result(s: BlockBuilder, statistics: Var, shape: Var) -> Var:
    declared = s.node.types.get(s.node.results[-1], TensorType())
    return s.cast(s.reshape(statistics, -1 if len(declared.shape or ()) == 1 else shape), declared.dtype)


@lowers("fused_rms_norm_quant", "rms_norm(x, bias, residual, norm_weight, norm_bias) -> out, residual_out")
def fused_rms_norm(
    s: BlockBuilder,
    x: Var,
    bias: Var | None,
    residual: Var | None,
    scale: Var,
    shift: Var | None = None,
    *,
    epsilon: float,
    begin_norm_axis: int,
    quant_scale: float = -1.0,
    quant_round_type: int = 0,
    quant_max_bound: float = 0.0,
    quant_min_bound: float = 0.0,
) -> tuple[Var, Var | None]:
    """`bias` counts only beside `residual`. Their sum with `x` is the second result."""
    if quant_scale > 0:
        raise GraphrtError(f"Its attribute quant_scale={quant_scale} is not supported.")
    row = s.dims(x, begin_norm_axis)
    if residual is not None:
        x = s.op("add", x, residual)
        x = x if bias is None else s.op("add", x, s.reshape(bias, row))
    y = s.op("rms_norm", x, s.reshape(scale, row), axis=begin_norm_axis, epsilon=epsilon)
    return y if shift is None else s.op("add", y, s.reshape(shift, row)), None if residual is None else x


@lowers("group_norm", "group_norm(X, Scale, Bias) -> Y", renames={"data_layout": "data_format"})
def group_norm(
    s: BlockBuilder,
    x: Var,
    scale: Var | None = None,
    bias: Var | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: DataFormat = "NCHW",
) -> Var:
    return s.op("group_norm", x, scale, bias, groups=groups, epsilon=epsilon, layout=layout_of(data_format))


@lowers("instance_norm", "instance_norm(X, Scale, Bias) -> Y")
def instance_norm(
    s: BlockBuilder, x: Var, scale: Var | None = None, bias: Var | None = None, *, epsilon: float = 1e-5
) -> Var:
    return s.op("group_norm", x, scale, bias, epsilon=epsilon)


@lowers("", "lrn")
def lrn(
    s: BlockBuilder,
    x: Var,
    *,
    n: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: DataFormat = "NCHW",
) -> Var:
    return s.op("lrn", x, size=n, alpha=alpha * n, beta=beta, bias=k, layout=layout_of(data_format))


@lowers("norm", "norm -> Out, Norm")
def l2_normalize(s: BlockBuilder, x: Var, *, axis: int, epsilon: float = 1e-10) -> tuple[Var, Var]:
    norm = s.op("sqrt", s.math("add", s.op("reduce_sum", s.op("mul", x, x), [axis], keepdims=True), epsilon))
    return s.op("div", x, norm), norm


@lowers("affine_channel", "affine_channel(X, Scale, Bias)")
def affine_channel(s: BlockBuilder, x: Var, scale: Var, bias: Var, *, data_layout: DataFormat = "NCHW") -> Var:
    axis = 1 if layout_of(data_layout) == "nchw" else -1
    return s.op("add", s.op("mul", x, scale, axis=axis), bias, axis=axis)


@lowers("spectral_norm", "spectral_norm(Weight, U, V)")
def spectral_norm(
    s: BlockBuilder, weight: Var, u: Var, v: Var, *, dim: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> Var:
    """Divide by the largest singular value, as estimated from the stored singular vectors."""

    def unit(vector: Var) -> Var:
        return s.op("stop_gradient", s.op("div", vector, s.math("add", s.op("reduce_l2", vector), eps)))

    if power_iters > _MAX_POWER_ITERS:
        raise GraphrtError(f"power_iters={power_iters} is not supported. The limit is {_MAX_POWER_ITERS:,}.")
    s.statistics.update((u, v))
    order = [dim, *(axis for axis in range(s.rank(weight)) if axis != dim)]
    matrix = s.op("as_matrix", s.op("transpose", weight, perm=order), axis=1)
    for _ in range(power_iters):
        v = unit(s.op("matmul", u, matrix))
        u = unit(s.op("matmul", matrix, v))
    return s.op("div", weight, s.op("matmul", u, s.op("matmul", matrix, v)))


@lowers("clip_by_norm", "clip_by_norm")
def clip_by_norm(s: BlockBuilder, x: Var, *, max_norm: float) -> Var:
    return s.op("mul", x, s.math("div", max_norm, s.math("maximum", s.op("reduce_l2", x), max_norm)))


@lowers("renorm", "renorm")
def renorm(s: BlockBuilder, x: Var, *, p: float, axis: int, max_norm: float) -> Var:
    """Scale down each slice along `axis` whose norm is above `max_norm`."""
    others = [other for other in range(s.rank(x)) if other != axis % s.rank(x)]
    powers = s.op("reduce_sum", s.math("pow", s.op("abs", x), p), others, keepdims=True, empty_axes="none")
    return s.op("mul", x, s.math("div", max_norm, s.math("pow", s.math("maximum", powers, max_norm**p), 1 / p)))

"""Convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.layouts import DataFormat, PaddingAlgorithm, layout_of, padding_of, spatial_dims
from graphrt.convert.paddle.registry import Ints, lowers
from graphrt.errors import GraphrtError


@lowers(
    "conv2d conv3d depthwise_conv2d",
    *(f"{name}(Input, Filter, Bias) -> Output" for name in ("conv2d", "conv3d", "depthwise_conv2d")),
)
def conv(
    s: BlockBuilder,
    x: Var,
    weight: Var,
    bias: Var | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
    dilations: Sequence[int] = (),
    groups: int = 1,
    data_format: DataFormat = "NCHW",
) -> Var:
    padding = padding_of(paddings, padding_algorithm, len(strides))
    dilations = () if padding_algorithm == "SAME" else dilations  # Paddle drops them.
    layout = layout_of(data_format)
    return s.op("conv", x, weight, bias, strides=strides, dilations=dilations, groups=groups, layout=layout, **padding)


_TRANSPOSED = ("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")


@lowers(" ".join(_TRANSPOSED), *(f"{name}(Input, Filter, output_size, Bias) -> Output" for name in _TRANSPOSED))
def conv_transpose(
    s: BlockBuilder,
    x: Var,
    weight: Var,
    output_size: Ints | None = None,
    bias: Var | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    output_padding: Sequence[int] = (),
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
    groups: int = 1,
    dilations: Sequence[int] = (),
    data_format: DataFormat = "NCHW",
) -> Var:
    size = None if s.is_empty(output_size) else output_size
    if padding_algorithm == "SAME":  # Paddle crops what a forward convolution of `x` would pad.
        last, step = s.math("sub", spatial_dims(s, x, data_format), 1), s.vector(strides)
        tail = s.op("minimum", s.dims(weight, 2), s.math("add", s.op("mod", last, step), 1))
        dilations, size = (), size or s.op("add", s.op("mul", last, step), tail)
    return s.op(
        "conv_transpose",
        *(x, weight, bias, size),
        strides=strides,
        dilations=dilations,
        output_padding=output_padding,
        groups=max(groups, 1),
        layout=layout_of(data_format),
        **padding_of(paddings, padding_algorithm, len(strides)),
    )


@lowers(
    "deformable_conv",
    "deformable_conv(Input, Offset, Filter, Mask) -> Output",
    "deformable_conv_v1(Input, Offset, Filter) -> Output",
)
def deformable_conv(
    s: BlockBuilder,
    x: Var,
    offset: Var,
    weight: Var,
    mask: Var | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    deformable_groups: int = 1,
    groups: int = 1,
) -> Var:
    window = {"strides": strides, "dilations": dilations, **padding_of(paddings, "EXPLICIT", 2)}
    return s.op("deform_conv", x, weight, offset, None, mask, groups=groups, offset_groups=deformable_groups, **window)


@lowers("pool2d pool3d lp_pool2d", "pool2d(X, ksize)", "pool3d(X, ksize)")
def pool(
    s: BlockBuilder,
    x: Var,
    kernel_size: Ints,
    *,
    pooling_type: Literal["max", "avg", "lp"],
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: DataFormat = "NCHW",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
    norm_type: float = 2.0,
) -> Var:
    layout = layout_of(data_format)
    if pooling_type == "lp" and norm_type == math.inf:
        pooling_type = "max"
    if pooling_type == "lp" and (global_pooling or adaptive):
        raise GraphrtError("A global or adaptive pool with pooling_type='lp' is not supported.")
    if global_pooling or (adaptive and kernel_size in s.constants and (s.constants[kernel_size] == 1).all()):
        return s.op("global_pool", x, mode=pooling_type, layout=layout)
    if adaptive:
        return s.op("adaptive_pool", x, kernel_size, mode=pooling_type, layout=layout)
    kernel = s.ints(kernel_size, "kernel size")
    padding = padding_of(paddings, padding_algorithm, len(kernel))
    window: dict[str, Any] = {
        "kernel": kernel,
        "strides": strides,
        "rounding": "ceil_always" if ceil_mode else "floor",
        "layout": layout,
    }
    if pooling_type == "max":
        return s.op("max_pool", x, **window, **padding)
    if pooling_type == "lp":
        return _power_pool(s, x, norm_type, window | padding)
    pads = padding.get("pads", [])
    if not exclusive and (padding_algorithm == "SAME" or pads[: len(kernel)] != pads[len(kernel) :]):
        return _uneven_average(s, x, window, padding)
    return s.op("avg_pool", x, count_padding=not exclusive, **window, **padding)


def _power_pool(s: BlockBuilder, x: Var, p: float, window: dict[str, Any]) -> Var:
    """The p-th root of the sum of p-th powers. Unlike a norm, it takes no magnitudes."""
    if p > 0 and p % 2 == 0:
        return s.op("lp_pool", x, p=p, **window)
    powers = x if p == 1 else s.math("pow", x, p)
    is_negative, zero = s.math("less", powers, 0), s.like(0, x)
    parts = s.op("where", is_negative, zero, powers), s.op("where", is_negative, powers, zero)
    total = s.op("sub", *(s.op("lp_pool", part, p=1, **window) for part in parts))
    return total if p == 1 else s.math("pow", total, 1 / p)


def _uneven_average(s: BlockBuilder, x: Var, window: dict[str, Any], padding: dict[str, Any]) -> Var:
    """Of an axis's padding at the end, Paddle's divisor counts as much as there is at the start."""
    rank, data_format = len(window["kernel"]), window["layout"].upper()
    axes = [axis + (2 if data_format == "NCHW" else 1) for axis in range(rank)]
    if "pads" in padding:
        starts = s.vector(padding["pads"][:rank])
    else:
        covered = s.math(
            "add", s.op("mod", s.math("sub", spatial_dims(s, x, data_format), 1), s.vector(window["strides"])), 1
        )
        starts = s.math("div", s.math("maximum", s.op("sub", s.vector(window["kernel"]), covered), 0), 2)
    padded = s.op("pad", x, s.vector(starts, starts), None, axes)
    wanted = s.dims(s.op("avg_pool", x, **window, **padding))
    return s.op(
        "slice", s.op("avg_pool", padded, **window, pads=[0] * rank + window["kernel"]), [0] * (rank + 2), wanted
    )


@lowers(
    "max_pool2d_with_index max_pool3d_with_index",
    "max_pool2d_with_index(X, ksize) -> Out, Mask",
    "max_pool3d_with_index(X, ksize) -> Out, Mask",
)
def max_pool_with_index(
    s: BlockBuilder,
    x: Var,
    kernel_size: Ints,
    *,
    strides: Sequence[int] = (),
    paddings: Sequence[int] = (),
    global_pooling: Literal[False] = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
    pooling_type: Literal["max"] = "max",
) -> tuple[Var, Var]:
    if adaptive:
        y, indices = s.op("adaptive_pool", x, kernel_size, mode="max"), s.op("adaptive_pool_indices", x, kernel_size)
        return y, s.cast(indices, "int32")
    kernel = s.ints(kernel_size, "kernel size")
    window = padding_of(paddings, "EXPLICIT", len(kernel))
    window |= {"kernel": kernel, "strides": strides, "rounding": "ceil_always" if ceil_mode else "floor"}
    return s.op("max_pool", x, **window), s.cast(s.op("max_pool_indices", x, within="channel", **window), "int32")


@lowers(
    "unpool unpool3d",
    "unpool(X, Indices, output_size)",
    "unpool3d(X, Indices, output_size)",
    renames={"paddings": "padding"},
)
def unpool(
    s: BlockBuilder,
    x: Var,
    indices: Var,
    output_size: Ints,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    data_format: Literal["NCHW", "NCDHW"] = "NCHW",
    unpooling_type: Literal["max"] = "max",
) -> Var:
    window = {"kernel": ksize, "strides": strides, **padding_of(padding, "EXPLICIT", len(ksize))}
    return s.op("max_unpool", x, indices, output_size, within="channel", **window)


@lowers("unfold", "unfold -> Y")
def unfold(
    s: BlockBuilder,
    x: Var,
    *,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Var:
    return s.op("im2col", x, kernel=kernel_sizes, strides=strides, pads=paddings, dilations=dilations)


@lowers("fold", "fold -> Y")
def fold(
    s: BlockBuilder,
    x: Var,
    *,
    output_sizes: Sequence[int],
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Var:
    return s.op("col2im", x, output_sizes, kernel_sizes, strides=strides, pads=paddings, dilations=dilations)

"""Convolutions and pools."""

from typing import Any, Literal, TypeAlias

from graphrt.convert.onnx.registry import Node, lowers

Ints: TypeAlias = tuple[int, ...]
AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def window_attributes(
    auto_pad: AutoPad, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int = 0
) -> dict[str, Any]:
    """Our window attributes, without those that have their default value."""
    attrs = {
        "strides": strides if set(strides) != {1} else (),
        "pads": pads if any(pads) and auto_pad in ("NOTSET", "") else (),
        "dilations": dilations if set(dilations) != {1} else (),
        "padding": auto_pad.lower() if auto_pad.startswith("SAME") else "",
        "rounding": "ceil" if ceil_mode else "",
    }
    return {name: value for name, value in attrs.items() if value}


@lowers("Conv")
def conv(
    node: Node,
    x: str,
    w: str,
    bias: str | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    return node.b.op("conv", x, w, bias, groups=group, **window_attributes(auto_pad, pads, strides, dilations))


@lowers("ConvTranspose")
def conv_transpose(
    node: Node,
    x: str,
    w: str,
    bias: str | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    if output_shape and auto_pad != "SAME_UPPER":  # The pads then follow from the shape.
        auto_pad = "SAME_LOWER"
    window = window_attributes(auto_pad, pads, strides, dilations)
    size = output_shape or None
    return node.b.op("conv_transpose", x, w, bias, size, groups=group, output_padding=output_padding, **window)


@lowers("DeformConv")
def deform_conv(
    node: Node,
    x: str,
    w: str,
    offset: str,
    bias: str | None = None,
    mask: str | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    window = window_attributes("NOTSET", pads, strides, dilations)
    return node.b.op("deform_conv", x, w, offset, bias, mask, groups=group, offset_groups=offset_group, **window)


@lowers("CausalConvWithState", "com.microsoft.CausalConvWithState")
def causal_conv(
    node: Node,
    x: str,
    w: str,
    bias: str | None = None,
    state: str | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: Literal[0, 1] = 0,
    dilation: int = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> tuple[str, str]:
    b = node.b

    def first(value: str) -> str:
        """[batch, time, *channels] -> [batch, channels, time]."""
        return b.op("transpose", b.op("flatten", value, start=2), perm=(0, 2, 1)) if channels_last else value

    def last(value: str) -> str:
        if not channels_last:
            return value
        dims = b.op("concat", [0, 0], b.op("shape", x, start=2))
        return b.op("reshape", b.op("transpose", value, perm=(0, 2, 1)), dims)

    y, present = b.ops("causal_conv", first(x), w, bias, state and first(state), dilation=dilation, outputs=2)
    return last(y if activation == "none" else b.op("mul", y, b.op("sigmoid", y))), last(present)


@lowers("Col2Im")
def col2im(
    node: Node, x: str, image_shape: str, block_shape: str, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> str:
    return node.b.op("col2im", x, image_shape, block_shape, **window_attributes("NOTSET", pads, strides, dilations))


@lowers("MaxPool")
def max_pool(
    node: Node,
    x: str,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Literal[0, 1] = 0,
    strides: Ints = (),
) -> tuple[str, ...]:
    window = {"kernel": kernel_shape, **window_attributes(auto_pad, pads, strides, dilations, ceil_mode)}
    y = node.b.op("max_pool", x, **window)
    return (y, node.b.op("max_pool_indices", x, column_major=bool(storage_order), **window)) if node.wants(1) else (y,)


@lowers("AveragePool")
def average_pool(
    node: Node,
    x: str,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    window = window_attributes(auto_pad, pads, strides, dilations, ceil_mode)
    return node.b.op("avg_pool", x, kernel=kernel_shape, count_padding=bool(count_include_pad), **window)


@lowers("LpPool")
def lp_pool(
    node: Node,
    x: str,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    return node.b.op(
        "lp_pool", x, kernel=kernel_shape, p=p, **window_attributes(auto_pad, pads, strides, dilations, ceil_mode)
    )


@lowers("GlobalAveragePool")
def global_average_pool(node: Node, x: str) -> str:
    return node.b.op("global_pool", x, mode="avg")


@lowers("GlobalMaxPool")
def global_max_pool(node: Node, x: str) -> str:
    return node.b.op("global_pool", x, mode="max")


@lowers("GlobalLpPool")
def global_lp_pool(node: Node, x: str, *, p: float = 2) -> str:
    return node.b.op("global_pool", x, mode="lp", p=p)


@lowers("MaxUnpool")
def max_unpool(
    node: Node,
    x: str,
    indices: str,
    output_shape: str | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    return node.b.op("max_unpool", x, indices, output_shape, kernel=kernel_shape, pads=pads, strides=strides)

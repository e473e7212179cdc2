"""Convolutions, and the patches that they see."""

from collections.abc import Sequence
from typing import Any, Literal

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.windows import (
    AutoPad,
    Window,
    channels_first,
    in_layout,
    padded,
    per_channel,
    split_padding,
    window_attributes,
)
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints
from graphrt.kernels.layers.window import per_axis


@lowers("Conv")
def read_conv(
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


@writes("conv")
def write_conv(g: Writer, x: Value, w: Value, bias: Value | None = None, *, layout: str, **attrs: Any) -> Value:
    x, attrs = conv_arguments(channels_first(x, layout), w, **attrs)
    return in_layout(g.node("Conv", x, w, bias and bias.flat(), **attrs), layout)


def conv_arguments(x: Value, w: Value, fill: Value | None = None, *, groups: int, **attrs: Any) -> tuple[Value, Any]:
    """The input and attributes for one of ONNX's convolutions. Padding that those cannot say is done first."""
    if (kernel := w.fixed(2)) is None:
        if attrs["padding"] != "explicit" and max(attrs["dilations"], default=1) > 1:
            raise GraphrtError("With dilations and 'same' padding it has an ONNX form only for a kernel of fixed size.")
        named = {name: attrs[name] or None for name in ("strides", "dilations", "pads")}
        named |= {} if attrs["padding"] == "explicit" else {"pads": None, "auto_pad": attrs["padding"].upper()}
        return x, {"group": groups, **named}
    window = Window.of(kernel, **attrs)
    if window.padding != "explicit" and max(window.dilations) == 1 and max(window.strides) > 1 and not x.fixed(2):
        return x, {"group": groups, **window.attributes()}
    before, after = window.edges(x)
    pads = x.g.vector(before, after).data
    if pads is None or pads.min() < 0:
        return padded(x, before, after, fill), {"group": groups, **window.attributes([0] * 2 * len(kernel))}
    return x, {"group": groups, **window.attributes(pads.tolist())}


@lowers("ConvTranspose")
def read_conv_transpose(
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


@writes("conv_transpose")
def write_conv_transpose(
    g: Writer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    size: Value | None = None,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    padding: str,
    layout: str,
) -> Value:
    """The whole result is cropped at both ends. What ConvTranspose's attributes cannot say is left to a Pad."""
    x, rank = channels_first(x, layout), w.rank - 2
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads, extra = per_axis(pads, 2 * rank, "pads", 0), per_axis(output_padding, rank, "output_padding", 0)
    spare = (w.dims(2) - 1) * dilations + 1 - strides  # The whole result is this much larger than size * stride.
    excess = spare if size is None else x.dims(2) * strides + spare - g.vector(size).cut(0, -rank)
    before, after = g.vector(pads[:rank]), g.vector(pads[rank:])
    if padding != "explicit":
        before, after = split_padding((excess + extra).apply("maximum", 0), padding)
    after = after - extra if size is None else excess - before
    attrs = {"group": groups, "kernel_shape": w.fixed(2), "strides": strides, "dilations": dilations}
    if before.data is not None and after.data is not None and before.data.min() >= 0 and all(-after.data < strides):
        grown = (-after.data).clip(0).tolist()
        attrs |= {"pads": [*before.data.tolist(), *after.data.clip(0).tolist()]}
        y = g.node("ConvTranspose", x, w, bias and bias.flat(), output_padding=grown if any(grown) else None, **attrs)
    else:
        y = padded(g.node("ConvTranspose", x, w, **attrs), -before, -after)
        y = y if bias is None else y + per_channel(bias, rank + 2)
    return in_layout(y, layout)


@lowers("DeformConv")
def read_deform_conv(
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


@writes("deform_conv")
def write_deform_conv(
    g: Writer, x: Value, w: Value, *others: Value | None, groups: int, offset_groups: int, **window: Sequence[int]
) -> Value:
    named = {name: value or None for name, value in window.items()}
    return g.node(
        "DeformConv", x, w, *others, group=groups, offset_group=offset_groups, kernel_shape=w.fixed(2), **named
    )


@lowers("CausalConvWithState", "com.microsoft.CausalConvWithState")
def read_causal_conv(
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


@writes("causal_conv")
def write_causal_conv(
    g: Writer, x: Value, w: Value, bias: Value | None = None, state: Value | None = None, *, dilation: int
) -> tuple[Value, Value]:
    if (channels := w.size(0)) is None:
        raise GraphrtError("It has an ONNX form only where the number of channels is fixed.")
    history = (w.dim(2) - 1) * dilation
    joined = padded(x, history, g.vector(0)) if state is None else g.op("concat", state, x, axis=2)
    y = x if x.size(2) == 0 else g.op("conv", joined, w, bias, dilations=(dilation,), groups=channels)
    return y, joined.cut(2, x.dim(2))


@lowers("Col2Im")
def read_col2im(
    node: Node, x: str, image_shape: str, block_shape: str, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> str:
    return node.b.op("col2im", x, image_shape, block_shape, **window_attributes("NOTSET", pads, strides, dilations))


@writes("col2im")
def write_col2im(g: Writer, columns: Value, size: Value, kernel: Value, **window: Sequence[int]) -> Value:
    named = {name: value or None for name, value in window.items()}
    return g.node("Col2Im", columns, g.vector(size), g.vector(kernel), **named)


@writes("im2col")
def write_im2col(g: Writer, x: Value, **attrs: Any) -> Value:
    window = Window.of(**attrs)
    counts, y, rank = window.counts(x), padded(x, *window.edges(x)), len(window.kernel)
    for axis in reversed(range(rank)):
        offsets = g.count(window.kernel[axis]).unsqueeze(1) * window.dilations[axis]
        y = y.take(offsets + g.count(counts.take(axis)) * window.strides[axis], 2 + axis)
    y = y.transpose(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))
    return y.reshape(x.dim(0), x.dim(1) * g.vector(window.kernel).reduce("prod"), counts.reduce("prod"))

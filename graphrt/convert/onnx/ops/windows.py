"""Sliding windows and layouts: what convolutions and pools share."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from graphrt.convert.onnx.ops import Value
from graphrt.kernels.base import Ints
from graphrt.kernels.layers.window import per_axis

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


def channels_first(x: Value, layout: str) -> Value:
    return x if layout == "nchw" or x.rank < 3 else x.move_axis(-1, 1)


def in_layout(y: Value, layout: str) -> Value:
    return y if layout == "nchw" or y.rank < 3 else y.move_axis(1, -1)


def per_channel(values: Value, rank: int, layout: str = "nchw") -> Value:
    return values.reshape(-1, *[1] * (rank - 2)) if layout == "nchw" and rank > 2 else values.flat()


def split_padding(total: Value, padding: str) -> tuple[Value, Value]:
    half = total / 2
    return (half, total - half) if padding == "same_upper" else (total - half, half)


def padded(x: Value, before: Value, after: Value, fill: Any = None) -> Value:
    """Pad the spatial dims of a channels-first tensor."""
    return x.g.op("pad", x, x.g.vector(0, 0, before, 0, 0, after), None if fill is None else x.like(fill))


class Window(NamedTuple):
    """The attributes of a window, each with one item per spatial axis, or two for `pads`."""

    kernel: Sequence[int]
    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]
    padding: str
    rounding: str

    @staticmethod
    def of(
        kernel: Sequence[int],
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int] = (),
        padding: str = "explicit",
        rounding: str = "floor",
    ) -> "Window":
        rank = len(kernel)
        strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
        pads = per_axis(pads if padding == "explicit" else (), 2 * rank, "pads", 0)
        rounding = "floor" if padding != "explicit" and rounding == "ceil" else rounding
        return Window(kernel, strides, pads, dilations, padding, rounding)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def attributes(self, pads: Sequence[int] | None = None) -> dict[str, Any]:
        """As ONNX names them. `pads` replaces the window's own."""
        attrs: dict[str, Any] = {"kernel_shape": self.kernel, "strides": self.strides}
        attrs["dilations"] = self.dilations if max(self.dilations) > 1 else None
        if pads is None and self.padding != "explicit":
            return attrs | {"auto_pad": self.padding.upper()}
        return attrs | {"pads": self.pads if pads is None else pads}

    def edges(self, x: Value) -> tuple[Value, Value]:
        """The padding before and after the spatial dims of `x`."""
        g, rank = x.g, len(self.kernel)
        if self.padding == "explicit":
            return g.vector(self.pads[:rank]), g.vector(self.pads[rank:])
        last = g.vector([0] * rank) if max(self.strides) == 1 else (x.dims(2) - 1) % self.strides
        return split_padding((self.spans - last - 1).apply("maximum", 0), self.padding)

    def counts(self, x: Value) -> Value:
        """The number of windows along each axis."""
        before, after = self.edges(x)
        room = x.dims(2) + before + after - self.spans
        steps = room / self.strides if self.rounding == "floor" else -(-room).apply("floor_div", self.strides)
        if self.rounding == "ceil":
            steps = steps - steps.like((steps > 0) & (steps * self.strides >= x.dims(2) + before))
        return steps + 1

    def overhang(self, x: Value) -> Value:
        """How far the last window reaches past the padding. It is negative where that window ends earlier."""
        before, after = self.edges(x)
        return (self.counts(x) - 1) * self.strides + self.spans - x.dims(2) - before - after

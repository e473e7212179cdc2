"""Sliding windows and layouts: the geometry that convolutions and pools share."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact, Shape
from graphrt.ir.sizes import Size, derived
from graphrt.kernels.arrays import lax
from graphrt.kernels.base import Array, Ints, Layout

T = TypeVar("T")

Padding: TypeAlias = Literal["explicit", "same_upper", "same_lower"]
"""Use `pads`, or pad so that the output size is ceil(size / stride), with the odd element at the end or the start."""
Rounding: TypeAlias = Literal["floor", "ceil", "ceil_always"]
"""Whether a last, partial window counts. "ceil" drops it if it starts in the padding; "ceil_always" keeps it."""


class Window(NamedTuple):
    """A window placed on an input. Every field has one item per spatial axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    pads: tuple[tuple[int, int], ...]  # Before and after, including what a partial window overhangs.
    overhang: Ints
    output: Ints

    def offsets(self) -> Iterator[Ints]:
        """Where each element of the first window lies in the padded input, in row-major order."""
        return itertools.product(*(range(0, k * d, d) for k, d in zip(self.kernel, self.dilations, strict=True)))


def spatial_axes(rank: int, layout: Layout) -> Ints:
    if rank < 3:
        raise GraphrtError(f"Expected a batch axis, a channel axis and spatial axes, but the input has rank {rank}.")
    return tuple(range(2, rank) if layout == "nchw" else range(1, rank - 1))


def spatial_shape(x: Array, layout: Layout) -> Ints:
    return tuple(x.shape[axis] for axis in spatial_axes(x.ndim, layout))


def channel_axis(rank: int, layout: Layout) -> int:
    return min(1, rank - 1) if layout == "nchw" else rank - 1


def in_layout(batch: T, channel: T, spatial: Sequence[T], layout: Layout) -> tuple[T, ...]:
    """One item per axis, in the layout's order."""
    return (batch, channel, *spatial) if layout == "nchw" else (batch, *spatial, channel)


def per_channel(values: Array, rank: int, layout: Layout) -> Array:
    """Shape one value per channel so that it broadcasts against a tensor of `rank`."""
    return values.reshape([-1 if axis == channel_axis(rank, layout) else 1 for axis in range(rank)])


def per_axis(values: Sequence[int], count: int, name: str, default: int = 1) -> Ints:
    """An attribute with `count` items. An empty one means `default` for each."""
    if len(values) not in (0, count):
        raise GraphrtError(f"`{name}` needs {count} values for this input, but is {list(values)}.")
    return tuple(values) or (default,) * count


def place_window(
    sizes: Ints,
    kernel: Sequence[int],
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    padding: Padding = "explicit",
    rounding: Rounding = "floor",
) -> Window:
    """Resolve window attributes against the input's spatial `sizes`. `pads` lists every start, then every end."""
    rank = len(sizes)
    kernel, pads = per_axis(kernel, rank, "kernel"), per_axis(pads, 2 * rank, "pads", 0)
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    if min(*kernel, *strides, *dilations) < 1:
        raise GraphrtError(f"The kernel {kernel}, strides {strides} and dilations {dilations} must be positive.")
    pairs, overhangs, output = [], [], []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[axis + rank]
        if padding != "explicit":
            before, after = split_padding(max(0, (-(-size // stride) - 1) * stride + span - size), padding)
        room = size + before + after - span
        # onnxruntime and Paddle round towards zero, so an input a little smaller than the window gives one output.
        count = (room // stride if rounding == "floor" and room >= 0 else -(-room // stride)) + 1
        if rounding == "ceil" and count > 1 and (count - 1) * stride >= size + before:
            count -= 1
        if count < 1 and size > 0:
            raise GraphrtError(f"The input's spatial size {sizes} is too small for the window {kernel}.")
        overhang = max(0, (count - 1) * stride - room)
        pairs.append((before, after + overhang))
        overhangs.append(overhang)
        output.append(max(count, 0))
    return Window(kernel, strides, dilations, tuple(pairs), tuple(overhangs), tuple(output))


def window_counts(sizes: Ints, window: Window, count_padding: bool) -> np.ndarray:
    """How many elements each window averages. An axis along which that does not vary has size 1."""
    counts = []
    for size, kernel, stride, dilation, (before, after), overhang, output in zip(sizes, *window, strict=True):
        places = np.arange(output)[:, None] * stride + np.arange(kernel) * dilation - before
        low, high = (-before, size + after - overhang) if count_padding else (0, size)
        count = np.maximum(((places >= low) & (places < high)).sum(1), 1)
        counts.append(count[:1] if len(set(count)) == 1 else count)
    return functools.reduce(np.multiply.outer, counts)


def split_padding(total: int, padding: Padding) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if padding == "same_upper" else (total - half, half)


def pad_for(x: Array, window: Window, layout: Layout, fill: float = 0) -> Array:
    config = in_layout((0, 0, 0), (0, 0, 0), [(*pair, 0) for pair in window.pads], layout)
    return lax.pad(x, x.dtype.type(fill), config)


def taps(padded: Array, window: Window, layout: Layout) -> Iterator[Array]:
    """For each element of the window, the strided slice of the padded input that it meets."""
    for offset in window.offsets():
        slices = [
            slice(start, start + (count - 1) * stride + 1, stride)
            for start, count, stride in zip(offset, window.output, window.strides, strict=True)
        ]
        yield padded[in_layout(slice(None), slice(None), slices, layout)]


def parts_of(x: Fact, layout: Any, rank: int) -> tuple[Size, Size, tuple[Size, ...]]:
    """The batch, the channels and the spatial dims. `rank` stands in if that of `x` is open."""
    shape = x.shape or (None,) * rank
    return (shape[0], shape[1], shape[2:]) if layout == "nchw" else (shape[0], shape[-1], shape[1:-1])


def window_sizes(
    sizes: Shape, kernel: Shape, strides: Any, pads: Any, dilations: Any, padding: Any, rounding: Any = "floor"
) -> list[Size]:
    rank = len(sizes)
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads = per_axis(pads, 2 * rank, "pads", 0)
    axes = zip(sizes, kernel, strides, pads[:rank], pads[rank:], dilations, strict=True)
    return [_window_count(*axis, padding, rounding) for axis in axes]


@functools.lru_cache(1024)
def _window_count(n: Size, width: Size, stride: int, before: int, after: int, dilation: int, *how: Any) -> Size:
    if type(width) is not int:
        return None
    if type(n) is int:
        return place_window((n,), (width,), (stride,), (before, after), (dilation,), *how).output[0]
    lost = (width - 1) * dilation - before - after
    if stride == 1 and (how[0] != "explicit" or (lost == 0 and min(before, after) >= 0)):
        return n
    return derived("windows", n, width, stride, before, after, dilation, *how)


def pool_type(x: Fact, *, kernel: Any, layout: Any = "nchw", **attrs: Any) -> Fact:
    batch, channels, sizes = parts_of(x, layout, len(kernel) + 2)
    window = (attrs[name] for name in ("strides", "pads", "dilations", "padding", "rounding"))
    return Fact(x.dtype, in_layout(batch, channels, window_sizes(sizes, kernel, *window), layout))

"""Sampling and rearranging images."""

from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.layouts import DataFormat, layout_of
from graphrt.convert.paddle.registry import Ints, lowers


@lowers("grid_sample", "grid_sampler(X, Grid) -> Output")
def grid_sample(
    s: BlockBuilder,
    x: Var,
    grid: Var,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = True,
) -> Var:
    ours = "linear" if mode == "bilinear" else mode
    return s.op("grid_sample", x, grid, mode=ours, padding=padding_mode, align_corners=align_corners)


@lowers("affine_grid", "affine_grid(Theta, OutputShape|output_shape) -> Output")
def affine_grid(s: BlockBuilder, theta: Var, output_shape: Ints, *, align_corners: bool = True) -> Var:
    return s.op("affine_grid", theta, output_shape, align_corners=align_corners)


def _channels_first(s: BlockBuilder, x: Var, data_format: str) -> Var:
    return x if layout_of(data_format) == "nchw" else s.op("transpose", x, perm=[0, 3, 1, 2])


def _in_format(s: BlockBuilder, x: Var, data_format: str) -> Var:
    return x if layout_of(data_format) == "nchw" else s.op("transpose", x, perm=[0, 2, 3, 1])


@lowers("pixel_shuffle", "pixel_shuffle")
def pixel_shuffle(s: BlockBuilder, x: Var, *, upscale_factor: int = 1, data_format: DataFormat = "NCHW") -> Var:
    x, factor = _channels_first(s, x, data_format), upscale_factor
    blocks = s.op("transpose", s.reshape(x, s.dim(x, 0), -1, factor, factor, s.dims(x, 2)), perm=[0, 1, 4, 2, 5, 3])
    return _in_format(s, s.reshape(blocks, s.dims(blocks, 0, 2), s.math("mul", s.dims(x, 2), factor)), data_format)


@lowers("pixel_unshuffle", "pixel_unshuffle")
def pixel_unshuffle(s: BlockBuilder, x: Var, *, downscale_factor: int = 1, data_format: DataFormat = "NCHW") -> Var:
    x, factor = _channels_first(s, x, data_format), downscale_factor
    blocks = s.reshape(x, s.dims(x, 0, 2), s.math("div", s.dim(x, 2), factor), factor, -1, factor)
    moved = s.op("transpose", blocks, perm=[0, 1, 3, 5, 2, 4])
    return _in_format(s, s.op("flatten", moved, start=1, stop=3), data_format)


@lowers("channel_shuffle shuffle_channel", "channel_shuffle", "shuffle_channel", renames={"group": "groups"})
def channel_shuffle(s: BlockBuilder, x: Var, *, groups: int = 1, data_format: DataFormat = "NCHW") -> Var:
    x = _channels_first(s, x, data_format)
    swapped = s.op("transpose", s.reshape(x, s.dim(x, 0), groups, -1, s.dims(x, 2)), perm=[0, 2, 1, 3, 4])
    return _in_format(s, s.op("flatten", swapped, start=1, stop=2), data_format)


@lowers("temporal_shift", "temporal_shift")
def temporal_shift(
    s: BlockBuilder, x: Var, *, seg_num: int, shift_ratio: float = 0.25, data_format: DataFormat = "NCHW"
) -> Var:
    """One share of the channels comes from the frame before, and one from the frame after."""
    x = _channels_first(s, x, data_format)
    frames = s.op("pad", s.reshape(x, -1, seg_num, s.dims(x, 1)), [1, 1], None, [1])
    channels = s.cast(s.dim(x, 1), "float32")
    edges: list[Var | int] = [
        0,
        *(s.cast(s.math("mul", channels, n * shift_ratio), "int64") for n in (1, 2)),
        s.dim(x, 1),
    ]
    parts = [
        s.op("slice", frames, s.vector(first, edges[i]), s.vector(first + seg_num, edges[i + 1]), [1, 2])
        for i, first in enumerate((0, 2, 1))
    ]
    return _in_format(s, s.reshape(s.op("concat", *parts, axis=2), s.dims(x)), data_format)

"""Transposed convolutions, with the steps that follow them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import UNSUITABLE, Call, Operand, channels_first, packing, stand_in
from graphrt.cpu.direct.chains import Step
from graphrt.cpu.direct.endings import Ending, ending_of, geometry_of
from graphrt.cpu.direct.halves import Form
from graphrt.native import kernels


def bind_conv_transpose(
    operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], form: Form
) -> Call | None:
    def bind(w: np.ndarray, bias: np.ndarray | None = None, size: np.ndarray | None = None) -> Call:
        format, outputs = form.format(w), attrs["groups"] * w.shape[1]
        ending = ending_of(steps, bias, outputs, w.ndim, form.has_room_for_factors(format))
        if size is None and _taps_lie_apart(w, attrs) and not ending.chain.has_operands():
            return channels_first(_with_taps_as_channels(form.as_float32(w), attrs, ending, format), attrs["layout"])
        return channels_first(_by_phases(form.as_float32(w), size, attrs, ending, format), attrs["layout"])

    return packing(bind, operands[0], operands[1:])


def _by_phases(w: np.ndarray, size: np.ndarray | None, attrs: Mapping[str, Any], ending: Ending, format: Any) -> Call:
    from graphrt.kernels.layers.conv import transpose_geometry

    grouped, geometry = geometry_of(w, attrs, transposed=True)
    layer = kernels.ConvTranspose(geometry, grouped, *ending, format)
    kernel, settings = stand_in(w.shape), {**attrs, "layout": "nchw"}

    @functools.lru_cache(8)
    def crops_and_sizes(shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
        strides, dilations, edges = transpose_geometry(stand_in(shape), kernel, size, **settings)
        crops, sizes = [], []
        for n, taps, stride, dilation, edge in zip(shape[2:], kernel.shape[2:], strides, dilations, edges, strict=True):
            crops.append((taps - 1) * dilation - edge[0])
            sizes.append((n - 1) * stride + 1 + edge[1] - crops[-1])
        return crops, sizes

    def run(x: np.ndarray, *more: np.ndarray) -> Any:
        try:
            return layer.run(*crops_and_sizes(x.shape), x, *more)
        except UNSUITABLE:
            return NotImplemented

    return run


def _taps_lie_apart(w: np.ndarray, attrs: Mapping[str, Any]) -> bool:
    """Whether each input fills a block of outputs of its own, and nothing is cropped or added."""
    is_plain = attrs["groups"] == 1 and attrs["padding"] == "explicit" and set(attrs["dilations"]) <= {1}
    return (
        is_plain
        and w.ndim > 2
        and tuple(attrs["strides"]) == w.shape[2:]
        and not any((*attrs["pads"], *attrs["output_padding"]))
    )


def _with_taps_as_channels(w: np.ndarray, attrs: Mapping[str, Any], ending: Ending, format: Any) -> Call:
    """With the channels innermost, an input's outputs along the last axis are one row of a wider product."""
    outputs, taps = w.shape[1], w.shape[-1]
    wide = np.moveaxis(w, -1, 1).reshape(len(w), taps * outputs, *w.shape[2:-1], 1)
    factor, bias = (None if vector is None else np.tile(vector, taps) for vector in ending[:2])
    settings = {**attrs, "strides": wide.shape[2:]}
    layer = _by_phases(wide, None, settings, Ending(factor, bias, ending.chain), format)

    def run(x: np.ndarray) -> Any:
        if (y := layer(x)) is NotImplemented:
            return y
        return np.moveaxis(np.moveaxis(y, 1, -1).reshape(len(y), *y.shape[2:-1], -1, outputs), -1, 1)

    return run

"""Ops that move elements."""

import functools
from typing import Any

import numpy as np

from graphrt.kernels.native.binding import LATER, Call, Operand, planned
from graphrt.kernels.resize import stages
from graphrt.kernels.shape import pad_widths
from graphrt.kernels.table import ANY, native_kernel
from graphrt.native import kernels

_BORDERS = ("constant", "reflect", "edge", "wrap")


@native_kernel("reshape", ANY)
def reshape(x: Operand, shape: Operand, *, allow_zero: bool) -> Call:
    return functools.partial(kernels.reshape, allow_zero)


@native_kernel("concat", ANY)
def concat(*parts: Operand, axis: int) -> Call:
    return functools.partial(kernels.concat, axis)


@native_kernel("pad")
def pad(x: Operand, pads: Operand, value: Operand = None, axes: Operand = None, *, mode: str) -> Call | None:
    if value is LATER:
        return None
    fill = 0.0 if value is None or not value.size else float(value.astype(np.float32).item())

    def plan(shape: tuple[int, ...], pads: np.ndarray, _: Any = None, axes: np.ndarray | None = None) -> Call:
        widths = [width for pair in pad_widths(len(shape), pads, axes) for width in pair]
        return functools.partial(kernels.pad, widths, _BORDERS.index(mode), fill)

    return planned(plan)


@native_kernel("resize")
def resize(*_: Operand, **attrs: Any) -> Call | None:
    if attrs["coordinates"] == "tf_crop_and_resize":
        return None
    del attrs["extrapolation"]

    def plan(shape: tuple[int, ...], *statics: np.ndarray | None) -> Call:
        tables = []
        for axis, indices, weights, _ in stages(shape, np.float32, *(*statics, None, None, None)[:3], **attrs):
            sources = np.clip(indices, 0, shape[axis] - 1).astype(np.int32).reshape(len(indices), -1)
            tables.append((axis, sources, None if weights is None else weights.astype(np.float32)))
        return functools.partial(_resample, tables)

    return planned(plan)


def _resample(tables: list[tuple[Any, ...]], x: Any) -> Any:
    for table in tables:
        x = kernels.resample(x, *table)  # It declines NotImplemented too.
    return x

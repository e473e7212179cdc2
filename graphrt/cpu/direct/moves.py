"""Ops that move elements."""

import functools
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import LATER, Call, Operand, planned
from graphrt.kernels.table import ANY, KERNELS, Key, native_kernel
from graphrt.native import kernels

_BORDERS = ("constant", "reflect", "edge", "wrap")


@native_kernel("reshape", ANY)
def reshape(x: Operand, shape: Operand, *, allow_zero: bool) -> Call:
    return functools.partial(kernels.reshape, allow_zero)


@native_kernel("concat", ANY)
def concat(*parts: Operand, axis: int) -> Call:
    return functools.partial(kernels.concat, axis)


def _register_view(kind: str) -> None:
    def view(*_: Operand, **attrs: Any) -> Call:
        return kernels.Views(functools.partial(KERNELS[kind][Key()].function, **attrs)).run

    native_kernel(kind, ANY)(view)


for _kind in ("squeeze", "unsqueeze", "slice", "split", "unstack", "expand", "split_heads"):
    _register_view(_kind)


@native_kernel("gather", ANY)
def gather(x: Operand, indices: Operand, *, axis: int) -> Call | None:
    """One index picks a view. A loop computes its own in each step."""

    def pick(x: np.ndarray, index: np.ndarray) -> Any:
        if index.ndim or index.dtype.kind != "i" or not -x.ndim <= axis < x.ndim:
            return NotImplemented
        size, at = x.shape[axis], index.item()
        return x[(*[slice(None)] * (axis % x.ndim), at, ...)] if -size <= at < size else NotImplemented

    if indices is LATER:
        return pick if x is LATER else None
    return kernels.Views(pick).run if not indices.ndim and indices.dtype.kind == "i" else None


@native_kernel("pad")
def pad(x: Operand, pads: Operand, value: Operand = None, axes: Operand = None, *, mode: str) -> Call | None:
    from graphrt.kernels.tensors.slices import pad_widths

    if value is LATER:
        return None
    fill = 0.0 if value is None or not value.size else float(value.astype(np.float32).item())

    def plan(shape: tuple[int, ...], pads: np.ndarray, _: Any = None, axes: np.ndarray | None = None) -> Call:
        widths = [width for pair in pad_widths(len(shape), pads, axes) for width in pair]
        return functools.partial(kernels.pad, widths, _BORDERS.index(mode), fill)

    return planned(plan)


@native_kernel("resize", ANY)
def resize(*_: Operand, **attrs: Any) -> Call | None:
    from graphrt.kernels.images.resize import stages

    if attrs["coordinates"] == "tf_crop_and_resize":
        return None
    del attrs["extrapolation"]

    def plan(shape: tuple[int, ...], scales: Operand = None, sizes: Operand = None, roi: Operand = None) -> Call:
        tables = []
        for axis, indices, weights, _ in stages(shape, np.float32, scales, sizes, roi, **attrs):
            sources = np.clip(indices, 0, shape[axis] - 1).astype(np.int32).reshape(len(indices), -1)
            tables.append((axis, sources, None if weights is None else weights.astype(np.float32)))
        return functools.partial(_resample, tables)

    return planned(plan)


def _resample(tables: list[tuple[Any, ...]], x: Any) -> Any:
    for table in tables:
        x = kernels.resample(x, *table)  # It declines NotImplemented too.
    return x

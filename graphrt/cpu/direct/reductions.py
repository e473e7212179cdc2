"""Reductions, pools, softmax and the normalisations."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import LATER, Call, Operand, channels_first, planned, with_constants
from graphrt.cpu.direct.chains import Step, chain_of
from graphrt.cpu.direct.halves import Form
from graphrt.kernels.layers.window import Window, place_window, window_counts
from graphrt.kernels.operands import ints
from graphrt.kernels.table import ANY, native_kernel
from graphrt.native import kernels

_REDUCTIONS = {"sum": 0, "mean": 1, "avg": 1, "max": 2}


def _register_reduction(name: str) -> None:
    def reduce(x: Operand, axes: Operand = None, *, keepdims: bool, empty_axes: str) -> Call:
        if axes is not None and axes is not LATER and axes.size:
            along = functools.partial(kernels.reduce, _REDUCTIONS[name], ints(axes), keepdims)
            return lambda x, _: along(x)

        def plan(shape: tuple[int, ...], axes: np.ndarray | None = None) -> Call:
            everything = axes is None or (not axes.size and empty_axes == "all")
            listed = list(range(len(shape))) if axes is None or everything else ints(axes)
            return functools.partial(kernels.reduce, _REDUCTIONS[name], listed, keepdims)

        return planned(plan)

    native_kernel(f"reduce_{name}")(reduce)


def _register_pool(mode: str) -> None:
    def pool(x: Operand, *, layout: str, count_padding: bool = False, **attrs: Any) -> Call:
        def plan(shape: tuple[int, ...]) -> Call:
            return _pooling(mode, shape[2:], place_window(shape[2:], **attrs), count_padding)

        return channels_first(planned(plan), layout)

    native_kernel(f"{mode}_pool", ANY if mode == "max" else "float32")(pool)


def _pooling(mode: str, sizes: tuple[int, ...], window: Window, count_padding: bool) -> Call:
    axes, counts = [], []
    for size, *fields in zip(sizes, *window, strict=True):
        kernel, stride, dilation, (before, _), _, outputs = fields
        axes.append((kernel, stride, dilation, before, outputs))
        if mode == "avg":
            count = window_counts((size,), Window(*((field,) for field in fields)), count_padding)
            counts.append(np.full(outputs, count, np.float32))
    return functools.partial(kernels.pool, _REDUCTIONS[mode], axes, tuple(counts))


for _name in ("sum", "mean", "max"):
    _register_reduction(_name)
for _name in ("avg", "max"):
    _register_pool(_name)


@native_kernel("global_pool")
def global_pool(x: Operand, *, mode: str, p: float, layout: str) -> Call:
    reduction = _REDUCTIONS[mode]

    def call(x: np.ndarray) -> Any:
        return kernels.reduce(reduction, range(2, x.ndim), True, x) if x.ndim > 2 else NotImplemented

    return channels_first(call, layout)


@native_kernel("adaptive_pool")
def adaptive_pool(x: Operand, size: Operand, *, mode: str, layout: str) -> Call:
    def plan(shape: tuple[int, ...], size: np.ndarray) -> Call | None:
        sizes, cells = shape[2:], ints(size)
        if not sizes or any(n % count for n, count in zip(sizes, cells, strict=True)):
            return None
        if set(cells) == {1}:
            return functools.partial(kernels.reduce, _REDUCTIONS[mode], range(2, len(shape)), True)
        kernel = tuple(n // count for n, count in zip(sizes, cells, strict=True))
        return _pooling(mode, sizes, place_window(sizes, kernel, kernel), False)

    return channels_first(planned(plan), layout)


def _softmax(logarithm: bool, axis: int, flatten: bool) -> Call:
    along = functools.partial(kernels.softmax, logarithm, axis)
    if not flatten or axis == -1:
        return along

    def flattened(x: np.ndarray) -> Any:
        if not (x.size and -x.ndim <= axis < x.ndim):
            return NotImplemented
        y = kernels.softmax(logarithm, -1, x.reshape(*x.shape[:axis], -1))
        return y if y is NotImplemented else y.reshape(x.shape)

    return flattened


@native_kernel("softmax")
def softmax(x: Operand, *, axis: int, flatten: bool) -> Call:
    return _softmax(False, axis, flatten)


@native_kernel("log_softmax")
def log_softmax(x: Operand, *, axis: int, flatten: bool) -> Call:
    return _softmax(True, axis, flatten)


@native_kernel("layer_norm")
def layer_norm(*_: Operand, axis: int, epsilon: float) -> Call:
    return functools.partial(kernels.normalize, True, axis, epsilon)


@native_kernel("rms_norm")
def rms_norm(*_: Operand, axis: int, epsilon: float) -> Call:
    return functools.partial(kernels.normalize, False, axis, epsilon)


def bind_group_norm(operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], form: Form) -> Call:
    operands, epsilon = (*operands, None, None)[:3], attrs["epsilon"]
    affine = [Step(name, axis=1) for name, given in zip(("mul", "add"), operands[1:], strict=True) if given is not None]
    ending, affine_only = form.chain(chain_of(steps, after_product=True)), chain_of(affine)

    def call(x: np.ndarray, scale: np.ndarray | None, bias: np.ndarray | None, *more: np.ndarray) -> Any:
        given = [vector for vector in (scale, bias) if vector is not None]
        if x.ndim < 2 or not x.size or any(vector.shape != x.shape[1:2] for vector in given):
            return NotImplemented
        if (count := x.shape[1] if attrs["groups"] is None else attrs["groups"]) < 1 or x.shape[1] % count:
            return NotImplemented
        if x.ndim > 2 and x.shape[1] >= 8 and x.strides[1] == x.itemsize:
            return kernels.normalize_groups(ending, count, epsilon, x, scale, bias, *more)
        y = kernels.normalize(True, -1, epsilon, kernels.reshape(False, x, np.array([len(x), count, -1], np.int64)))
        return y if y is NotImplemented else ending.run(affine_only.run(y.reshape(x.shape), *given), *more)

    return with_constants(channels_first(call, attrs["layout"]), operands)

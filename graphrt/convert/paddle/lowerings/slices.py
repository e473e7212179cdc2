"""Reading and assigning slices.

A slice's bounds decide a shape, so each new value of them is compiled anew. An index that drops its axis does not:
where the model computes one, as a loop does with its counter, it becomes a gather.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.arithmetic import add_n
from graphrt.convert.paddle.lowerings.create import count_to, listed_values
from graphrt.convert.paddle.registry import DType, Ints, Vars, lowers

_BEFORE_THE_FIRST = -(2**62)


class _Selection(NamedTuple):
    bounds: tuple[Var | None, ...]  # The operands of `slice`: starts, ends, axes, steps.
    indices: dict[int, Var]  # The computed index of an axis, as a vector of one element.


def _select(
    s: BlockBuilder, starts: Var, ends: Var, steps: Var | None, axes: Sequence[int], dropped: Sequence[int]
) -> _Selection:
    if s.is_legacy and steps is not None and (steps not in s.constants or (s.constants[steps] < 0).any()):
        # Going backwards, Paddle 2 takes -1 to lie before the first element.
        is_open = s.op("logical_and", s.math("less", steps, 0), s.math("equal", ends, -1))
        ends = s.op("where", is_open, _BEFORE_THE_FIRST, ends)
    if starts in s.constants and not dropped:
        return _Selection((starts, ends, s.vector(axes), steps), {})
    firsts, lasts = s.elements(starts, len(axes)), s.elements(ends, len(axes))
    indices = {}
    for i, axis in enumerate(axes):
        if axis in dropped and firsts[i] not in s.constants:
            indices[axis], firsts[i], lasts[i] = firsts[i], s.vector(0), s.vector(1)
        elif axis in dropped and s.ints(firsts[i], "start") == [-1]:  # Its end may be written as 0.
            lasts[i] = s.vector(-_BEFORE_THE_FIRST)
    return _Selection((s.vector(*firsts), s.vector(*lasts), s.vector(axes), steps), indices)


def _bounds(name: str) -> str:
    return f"{name.title()}Tensor|{name.title()}TensorList|{name}"


@lowers(
    "slice strided_slice",
    f"slice(Input, {_bounds('starts')}, {_bounds('ends')})",
    f"strided_slice(Input, {_bounds('starts')}, {_bounds('ends')}, {_bounds('strides')})",
)
def slice_(
    s: BlockBuilder,
    x: Var,
    starts: Ints,
    ends: Ints,
    strides: Ints | None = None,
    *,
    axes: Sequence[int],
    decrease_axis: Sequence[int] = (),
) -> Var:
    if s.is_array(x):
        if s.result.sequence:
            return s.op("sequence_slice", x, starts, ends, strides)
        return s.op("sequence_at", x, s.reshape(starts))
    selection = _select(s, starts, ends, strides, axes, decrease_axis)
    for axis, index in selection.indices.items():
        x = _range_item(s, x, index) if x in s.ranges else s.op("gather", x, index, axis=axis)
    x = s.op("slice", x, *selection.bounds)
    return s.scalar_as_declared(s.op("squeeze", x, list(decrease_axis))) if decrease_axis else x


def _range_item(s: BlockBuilder, x: Var, index: Var) -> Var:
    first, stride, length = s.ranges[x]
    inside = s.op("logical_and", s.op("less", index, length), s.op("greater_equal", index, s.op("neg", length)))
    index = s.op("gather", index, s.cast(s.op("logical_not", inside), "int64"))  # An error unless it is inside.
    place = s.op("where", s.math("less", index, 0), s.op("add", index, length), index)
    return s.cast(s.op("add", first, s.op("mul", place, stride)), s.dtype(x))


@lowers("crop", "crop_tensor(X, ShapeTensor|Shape|shape, OffsetsTensor|Offsets|offsets)")
def crop(s: BlockBuilder, x: Var, shape: Ints, offsets: Ints | None = None) -> Var:
    offsets = s.vector([0] * s.rank(x)) if offsets is None or s.is_empty(offsets) else offsets
    return s.op("slice", x, offsets, s.op("where", s.math("less", shape, 0), s.dims(x), s.op("add", offsets, shape)))


@lowers("", "crop(X, Y, Offsets|offsets)")
def crop_like(
    s: BlockBuilder, x: Var, y: Var | None = None, offsets: Ints | None = None, *, shape: Sequence[int] = ()
) -> Var:
    return crop(s, x, s.vector(shape) if y is None else s.dims(y), offsets)


def _columns(s: BlockBuilder, parts: Vars, start: int, length: int) -> list[Var]:
    tails = [s.op("slice", part, [start], [-_BEFORE_THE_FIRST], [1]) for part in parts]
    return tails if length < 0 else [s.op("slice", tail, [0], [length], [1]) for tail in tails]


@lowers("", "partial_concat")
def partial_concat(s: BlockBuilder, parts: Vars, *, start_index: int = 0, length: int = -1) -> Var:
    return s.op("concat", *_columns(s, parts, start_index, length), axis=1)


@lowers("", "partial_sum")
def partial_sum(s: BlockBuilder, parts: Vars, *, start_index: int = 0, length: int = -1) -> Var:
    return add_n(s, _columns(s, parts, start_index, length))


@lowers("set_value_with_tensor")
def set_value_with_tensor(
    s: BlockBuilder,
    x: Var,
    value: Var,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Var:
    selection = _select(s, starts, ends, None if s.is_empty(steps) else steps, axes, decrease_axes)
    parts = [x]
    for axis, index in selection.indices.items():
        parts.append(s.op("gather", parts[-1], index, axis=axis))
    # `value` broadcasts against the slice as the user wrote it: without the dropped axes, and with those of None.
    window = s.op("slice", parts[-1], *selection.bounds)
    new_axes = [axis + i - sum(other < axis for other in decrease_axes) for i, axis in enumerate(none_axes)]
    view = s.op("unsqueeze", s.op("squeeze", window, list(decrease_axes)), new_axes)
    filling = s.reshape(s.op("expand", value, s.dims(view)), s.dims(window))
    result = s.op("set_slice", parts.pop(), filling, *selection.bounds)
    for axis, index in reversed(selection.indices.items()):
        size = s.dim(x, axis)
        is_place = s.op("equal", count_to(s, size), s.op("mod", index, size))
        result = s.op("where", s.reshape(is_place, -1, [1] * (s.rank(x) - 1 - axis)), result, parts.pop())
    return result


@lowers("set_value", f"set_value(Input, {_bounds('starts')}, {_bounds('ends')}, {_bounds('steps')}, ValueTensor)")
def set_value(
    s: BlockBuilder,
    x: Var,
    starts: Ints,
    ends: Ints,
    steps: Ints | None = None,
    value: Var | None = None,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    dtype: DType = None,
    values: Sequence[Any] = (),
    bool_values: Sequence[int] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
    fp32_values: Sequence[float] = (),
    fp64_values: Sequence[float] = (),
) -> Var:
    if value is None:
        data = listed_values(values, bool_values, int32_values, int64_values, fp32_values, fp64_values)
        value = s.op("cast_like", np.array(data).reshape(shape), x)
    return set_value_with_tensor(
        s, x, value, starts, ends, steps or s.vector(), axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )

"""Ops that rearrange tensors."""

from collections.abc import Sequence
from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.lowerings.layouts import DataFormat, layout_of
from graphrt.convert.paddle.registry import Ints, Vars, lowers
from graphrt.errors import GraphrtError


@lowers("builtin.combine")
def combine(s: BlockBuilder, parts: Vars = ()) -> list[Var]:
    return list(parts)


@lowers("builtin.split")
def unpack(s: BlockBuilder, parts: Vars) -> tuple[Var, ...]:
    return tuple(parts)


@lowers("builtin.slice")
def pick(s: BlockBuilder, parts: Vars, *, index: int) -> Var:
    return parts[index]


@lowers("shape", "shape(Input)")
def shape(s: BlockBuilder, x: Var) -> Var:
    return s.cast(s.dims(x), "int32") if x in s.ranges else s.op("shape", x, dtype="int32")


@lowers("shape64")
def shape64(s: BlockBuilder, x: Var) -> Var:
    return s.dims(x)


@lowers("numel", "size(Input)")
def numel(s: BlockBuilder, x: Var) -> Var:
    return s.scalar_as_declared(s.op("size", x))


@lowers("is_empty", "is_empty")
def is_empty(s: BlockBuilder, x: Var) -> Var:
    return s.scalar_as_declared(s.math("equal", s.op("size", x), 0))


@lowers(
    "reshape view_shape",
    "reshape(X, ShapeTensor|Shape|shape)",
    "reshape2(X, ShapeTensor|Shape|shape)",
    renames={"dims": "shape"},
)
def reshape(s: BlockBuilder, x: Var, shape: Ints) -> Var:
    return s.op("reshape", x, shape)


@lowers("flatten", "flatten_contiguous_range")
def flatten(s: BlockBuilder, x: Var, *, start_axis: int = 1, stop_axis: int = 1) -> Var:
    return s.op("flatten", x, start=start_axis, stop=stop_axis)


@lowers("", "flatten", "flatten2")
def as_matrix(s: BlockBuilder, x: Var, *, axis: int = 1) -> Var:
    return s.op("as_matrix", x, axis=axis)


@lowers("squeeze", "squeeze(X, axes)", "squeeze2(X, axes)")
def squeeze(s: BlockBuilder, x: Var, axis: Ints | None = None) -> Var:
    if s.type(x).shape == ():
        return x
    return s.scalar_as_declared(s.op("squeeze", x, None if s.is_empty(axis) else axis, strict=False))


@lowers("unsqueeze", "unsqueeze(X, AxesTensorList|AxesTensor|axes)", "unsqueeze2(X, AxesTensorList|AxesTensor|axes)")
def unsqueeze(s: BlockBuilder, x: Var, axis: Ints) -> Var:
    """Paddle inserts the axes one after the other."""
    count = s.constants[axis].size if axis in s.constants else len(s.result.shape or ()) - s.rank(x)
    for position in s.elements(axis, count):
        x = s.op("unsqueeze", x, position)
    return x


@lowers("transpose", "transpose(X, perm=axis)", "transpose2(X, perm=axis)")
def transpose(s: BlockBuilder, x: Var, *, perm: Sequence[int], data_format: str = "") -> Var:
    """`data_format` is a hint for oneDNN."""
    return s.op("transpose", x, perm=[axis % len(perm) for axis in perm])


@lowers("expand", "expand_v2(X, Shape|expand_shapes_tensor|shape)")
def expand(s: BlockBuilder, x: Var, shape: Ints) -> Var:
    return s.op("expand", x, shape, keep_negative=True)


@lowers("expand_as", "expand_as_v2(X, Y|target_tensor)")
def expand_as(s: BlockBuilder, x: Var, y: Var | None = None, *, target_shape: Sequence[int] = ()) -> Var:
    return expand(s, x, s.vector(target_shape) if y is None else s.dims(y))


@lowers("broadcast_tensors", "broadcast_tensors")
def broadcast_tensors(s: BlockBuilder, parts: Vars) -> list[Var]:
    widest = parts[0]
    for part in parts[1:]:
        widest = s.op("expand", widest, s.dims(part))
    return [s.op("expand", part, s.dims(widest)) for part in parts]


@lowers("shape_broadcast")
def shape_broadcast(s: BlockBuilder, x: Var, y: Var) -> Var:
    return s.op("cast_like", s.dims(s.op("expand", s.op("expand", False, x), y)), x)


@lowers(
    "tile",
    "tile(X, RepeatTimes|repeat_times_tensor|repeat_times)",
    "expand(X, ExpandTimes|expand_times_tensor|expand_times)",
)
def tile(s: BlockBuilder, x: Var, repeat_times: Ints) -> Var:
    return s.op("tile", x, repeat_times)


@lowers("concat", "concat(X, AxisTensor|axis)")
def concat(s: BlockBuilder, parts: Vars, axis: Var) -> Var:
    if s.is_legacy:  # Before Paddle 2.5, a scalar had shape [1].
        parts = [s.reshape(part, 1) if s.type(part).shape == () else part for part in parts]
    joined = s.op("concat", *parts, axis=s.number(axis, "axis"))
    if s.number(axis, "axis") == 0 and all(part in s.counts for part in parts):
        s.counts[joined] = s.op("concat", *(s.counts[part] for part in parts))
    return joined


@lowers("stack", "stack -> Y")
def stack(s: BlockBuilder, parts: Vars, *, axis: int = 0) -> Var:
    result = s.op("stack", *parts, axis=axis)
    if all(s.type(part).shape == () for part in parts):
        s.pieces[result] = list(parts)
    return result


@lowers("split", "split(X, SectionsTensorList|sections, AxisTensor|axis)")
def split(s: BlockBuilder, x: Var, sections: Ints, axis: Var, *, num: int = 0) -> list[Var]:
    if num:
        return split_with_num(s, x, axis, num=num)
    return list(s.ops("split", x, sections, axis=s.number(axis, "axis"), outputs=s.result_count))


@lowers("split_with_num")
def split_with_num(s: BlockBuilder, x: Var, axis: Var, *, num: int) -> list[Var]:
    if num != s.result_count:
        raise GraphrtError(f"It has num={num}, but {s.result_count} results.")
    return list(s.ops("split", x, axis=s.number(axis, "axis"), count=num, outputs=num))


@lowers("unstack unbind", "unstack -> Y", "unbind")
def unstack(s: BlockBuilder, x: Var, *, axis: int = 0, num: int = 0) -> list[Var]:
    return list(s.ops("unstack", x, axis=axis, outputs=s.result_count))


@lowers("flip reverse", "flip(X, axis)", "reverse(X, axis)")
def flip(s: BlockBuilder, x: Var, axis: Ints) -> Var:
    return s.op("flip", x, axes=s.ints(axis, "axis"))


@lowers("roll", "roll(X, ShiftsTensor|shifts)")
def roll(s: BlockBuilder, x: Var, shifts: Ints, *, axis: Sequence[int] = ()) -> Var:
    return s.op("roll", x, shifts, axes=axis)


@lowers(
    "repeat_interleave repeat_interleave_with_tensor_index", "repeat_interleave(X, RepeatsTensor|Repeats, axis=dim)"
)
def repeat_interleave(s: BlockBuilder, x: Var, repeats: Ints, *, axis: int = 0, output_size: int = -1) -> Var:
    """`output_size` only announces the total."""
    if repeats in s.constants and s.constants[repeats].size == 1:
        sources = s.op("floor_div", count_to(s, s.op("mul", s.dim(x, axis), repeats)), repeats)
    else:
        counts = s.op("expand", repeats, s.vector(s.dim(x, axis)))
        sources = owners(s, counts, s.op("reduce_sum", counts))
    return s.op("gather", x, sources, axis=axis)


def owners(s: BlockBuilder, counts: Var, total: Var) -> Var:
    """For each of `total` items, the index of the group that it is in, where the groups have these `counts`."""
    passed = s.op("greater_equal", s.op("unsqueeze", count_to(s, total), [1]), s.op("cumsum", s.vector(counts), 0))
    return s.op("reduce_sum", s.cast(passed, "int64"), [1])


@lowers("pad", "pad(X, pad_value)")
def pad(s: BlockBuilder, x: Var, pad_value: Var, *, paddings: Sequence[int]) -> Var:
    return s.op("pad", x, s.vector(paddings[::2], paddings[1::2]), s.like(pad_value, x))


@lowers("pad3d", "pad3d(X, Paddings|paddings, pad_value=value)")
def pad3d(
    s: BlockBuilder,
    x: Var,
    paddings: Ints,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    pad_value: float = 0.0,
    data_format: DataFormat = "NCDHW",
) -> Var:
    """`paddings` starts with the last axis."""
    axes = [2, 3, 4] if layout_of(data_format) == "nchw" else [1, 2, 3]
    ours = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return s.op("pad", x, s.op("gather", paddings, [4, 2, 0, 5, 3, 1]), s.like(pad_value, x), axes, mode=ours)


@lowers("", "pad2d(X, Paddings|paddings)")
def pad2d(
    s: BlockBuilder,
    x: Var,
    paddings: Ints,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
    pad_value: float = 0.0,
    data_format: DataFormat = "NCHW",
) -> Var:
    axes = [2, 3] if layout_of(data_format) == "nchw" else [1, 2]
    return s.op("pad", x, s.op("gather", paddings, [0, 2, 1, 3]), s.like(pad_value, x), axes, mode=mode)

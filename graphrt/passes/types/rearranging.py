"""Rules for the ops that make tensors or rearrange them."""

import math
from typing import Any

from graphrt.ir import Tensor
from graphrt.ir.facts import (
    MOST_VALUES,
    Fact,
    Shape,
    broadcast,
    dim,
    inserted,
    open_dims,
    rule,
    single,
    with_dim,
)
from graphrt.ir.sizes import (
    Size,
    Symbol,
    derived,
    is_natural,
    plus,
    product,
    quotient,
    terms,
    total,
    unless_zero,
)
from graphrt.passes.types.elementwise import FLOATS, INTEGERS, fitted

_FOLLOWED = {"bool", *INTEGERS, *FLOATS}
_TO_THE_END = (2**31 - 1, 2**63 - 1)


def sizes_in(shape: Fact) -> Shape:
    """The shape that a tensor lists, with None for an entry that may be negative."""
    entries = shape.elements
    return None if entries is None else tuple(n if type(n) is not float and is_natural(n) else None for n in entries)


def _reshaped(x: Fact, shape: Shape) -> Fact:
    fixed = x.values is not None and shape is not None and all(type(n) is int for n in shape)
    return Fact(x.dtype, shape, x.values if fixed and math.prod(shape) == len(x.values or ()) else None)


@rule()
def constant(*, value: Tensor) -> Fact:
    """A NaN is left open, since Python's `max` and `min` may drop it."""
    if value.dtype not in _FOLLOWED or math.prod(value.shape) > MOST_VALUES:
        return Fact(value.dtype, value.shape)
    return Fact(value.dtype, value.shape, tuple([n if n == n else None for n in value.array.ravel().tolist()]))


@rule()
def identity(x: Fact, *, dropout: float) -> Fact:
    return x


@rule()
def shape_(x: Fact, *, start: int, end: int | None, dtype: str) -> Fact:
    if x.shape is None:
        return Fact(dtype, (None,))
    dims = x.shape[start:end]
    return Fact(dtype, (len(dims),), dims if dtype == "int64" else tuple([fitted(n, dtype) for n in dims]))


@rule()
def size(x: Fact) -> Fact:
    return Fact("int64", (), None if x.shape is None else (fitted(product(x.shape), "int64"),))


@rule()
def range_(start: Fact, stop: Fact, step: Fact) -> Fact:
    first, last, stride = bounds = single(start), single(stop), single(step)
    if all(type(n) is int for n in bounds):
        items = range(first, last, stride)
        return Fact(start.dtype, (len(items),), tuple(items) if len(items) <= MOST_VALUES else None)
    if all(type(n) is float for n in bounds):
        return Fact(start.dtype, (max(math.ceil((last - first) / stride), 0),))
    counts_up = first == 0 and stride == 1 and type(last) is Symbol and last.natural
    return Fact(start.dtype, (last if counts_up else derived("range", *bounds),))


@rule()
def reshape(x: Fact, shape: Fact, *, allow_zero: bool) -> Fact:
    if (entries := shape.elements) is None:
        return Fact(x.dtype)
    dims = [_reshaped_dim(x, entries, index, allow_zero) for index in range(len(entries))]
    if -1 in entries and x.shape is not None:
        at = entries.index(-1)
        dims[at] = quotient(x.shape, dims[:at] + dims[at + 1 :])
    return _reshaped(x, tuple(dims))


def _reshaped_dim(x: Fact, entries: tuple[Size, ...], index: int, allow_zero: bool) -> Size:
    """A symbol that turns out to be 0 keeps the size of `x`, as a written 0 does."""
    n = entries[index]
    if type(n) is int:
        return None if n < 0 else n if n or allow_zero else dim(x, index)
    if type(n) is not Symbol or not n.natural or (x.shape is None and not allow_zero):
        return None
    if allow_zero or index >= len(x.shape) or x.shape[index] is n or quotient([x.shape[index]], [n]) is not None:
        return n
    others = entries[:index] + entries[index + 1 :]
    if all(type(m) is int and m > 0 for m in others) and set(terms([n])[1]) <= set(terms(x.shape)[1]):
        return n  # If it is 0, `x` is empty, and only a 0 here can make the result so.
    return unless_zero(n, x.shape[index])


@rule()
def flatten(x: Fact, *, start: int, stop: int) -> Fact:
    if x.shape is None:
        return Fact(x.dtype, (None,) if (start, stop) == (0, -1) else None)
    dims = x.shape or (1,)
    start, stop = range(len(dims))[start], range(len(dims))[stop]
    return _reshaped(x, (*dims[:start], product(dims[start : stop + 1]), *dims[stop + 1 :]))


@rule()
def as_matrix(x: Fact, *, axis: int) -> Fact:
    return _reshaped(x, (None, None) if x.shape is None else (product(x.shape[:axis]), product(x.shape[axis:])))


@rule()
def squeeze(x: Fact, axes: Fact | None, *, strict: bool) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    if axes is not None and axes.numbers is None:
        return Fact(x.dtype, (None,) * (len(x.shape) - 1) if strict and axes.count == 1 else None)
    every = range(len(x.shape))
    listed = set(every) if axes is None else {every[axis] for axis in axes.numbers}
    if axes is None or not strict:
        if any(type(x.shape[axis]) is not int for axis in listed):
            return Fact(x.dtype)
        listed = {axis for axis in listed if x.shape[axis] == 1}
    return _reshaped(x, tuple([n for axis, n in enumerate(x.shape) if axis not in listed]))


@rule()
def unsqueeze(x: Fact, axes: Fact) -> Fact:
    if x.shape is None or axes.elements is None:
        return Fact(x.dtype)
    every, dims = range(len(x.shape) + len(axes.elements)), list(x.shape)
    if (listed := axes.numbers) is None:
        return Fact(x.dtype, (None,) * len(every))
    for axis in sorted([every[axis] for axis in listed]):
        dims.insert(axis, 1)
    return Fact(x.dtype, tuple(dims), x.values)


@rule()
def transpose(x: Fact, *, perm: tuple[int, ...] | None) -> Fact:
    if x.shape is None:
        return Fact(x.dtype, open_dims(perm))
    shape = x.shape[::-1] if perm is None else tuple([x.shape[axis] for axis in perm])
    if x.values is not None and shape == x.shape[::-1] and len(shape) == 2 and perm in (None, (1, 0)):
        return Fact(x.dtype, shape, tuple(n for column in range(shape[0]) for n in x.values[column :: shape[0]]))
    return Fact(x.dtype, shape)


@rule()
def move_axis(x: Fact, *, source: int, destination: int) -> Fact:
    return Fact(x.dtype, inserted(with_dim(x.shape, source), destination, dim(x, source)))


@rule()
def expand(x: Fact, shape: Fact, *, keep_negative: bool) -> Fact:
    dims = sizes_in(shape)
    if keep_negative and dims:
        dims = tuple(
            1 if type(entry) is int and entry < 0 else n for entry, n in zip(shape.elements, dims, strict=True)
        )
    dims = broadcast(x.shape, dims)
    if x.values is not None and len(x.values) == 1 and dims is not None and all(type(n) is int for n in dims):
        return Fact(x.dtype, dims, x.values * math.prod(dims) if math.prod(dims) <= MOST_VALUES else None)
    return Fact(x.dtype, dims)


@rule()
def tile(x: Fact, repeats: Fact) -> Fact:
    if x.shape is None or (times := sizes_in(repeats)) is None:
        return Fact(x.dtype)
    extra = len(times) - len(x.shape)
    return Fact(x.dtype, tuple(map(product, zip((1,) * extra + x.shape, (1,) * -extra + times, strict=True))))


def common_dtype(parts: tuple[Fact, ...]) -> str | None:
    """Unpacking fails if there are several, as the op does."""
    (dtype,) = {part.dtype for part in parts} - {None} or {None}
    return dtype


@rule()
def concat(*parts: Fact, axis: int) -> Fact:
    """A part without elements is left out, whatever its shape. So sizes add up only if none can be such a part."""
    dtype = common_dtype(parts)
    shapes: list[Shape] = [part.shape for part in parts if part.shape is None or 0 not in part.shape] or [
        p.shape for p in parts
    ]
    if None in shapes or len(set(map(len, shapes))) > 1:
        filled = (shape for shape in shapes if shape and all(type(n) is int and n for n in shape))
        return Fact(dtype, with_dim(next(filled, None), axis, None))
    rests = {with_dim(shape, axis, None) for shape in shapes}
    if len(rests) > 1:
        return Fact(dtype, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*rests, strict=True)))
    count = total([shape[axis] for shape in shapes])
    if len(shapes) < len(parts) and any(type(n) is Symbol for shape in shapes for n in with_dim(shape, axis)):
        count = None  # If all turn out empty, none is left out.
    shape = with_dim(shapes[0], axis, count)
    if len(shape) == 1 and type(count) is int and count <= MOST_VALUES:
        return Fact(dtype, shape, tuple([n for part in parts for n in part.elements or ()]))
    return Fact(dtype, shape)


@rule()
def stack(*parts: Fact, axis: int) -> Fact:
    shape = inserted(next((part.shape for part in parts if part.shape is not None), None), axis, len(parts))
    followed = shape is not None and product(shape) == len(parts) <= MOST_VALUES and None not in shape
    return Fact(common_dtype(parts), shape, tuple(map(single, parts)) if followed else None)


@rule()
def split(x: Fact, sizes: Fact | None, *, axis: int, count: int | None) -> list[Fact]:
    whole = dim(x, axis)
    if sizes is not None:
        if (listed := sizes_in(sizes)) is None:
            return [Fact(x.dtype, with_dim(x.shape, axis, None))] * MOST_VALUES
        parts = list(listed)
        if sizes.numbers and -1 in sizes.numbers and type(whole) is int:
            parts[sizes.numbers.index(-1)] = whole - sum(sizes.numbers) - 1
    elif count is None or count > 4096:
        return []
    elif type(whole) is int:
        parts = [-(-whole // count)] * (count - 1)
        parts.append(whole - sum(parts))
    else:
        parts = [quotient([whole], [count])] * count
    results, start = [], 0
    for part in parts:
        followed = x.values is not None and len(x.shape) == 1 and all(type(n) is int for n in parts)
        values = x.values[start : (start := start + part)] if followed and x.values else None
        results.append(Fact(x.dtype, with_dim(x.shape, axis, part), values))
    return results


@rule()
def unstack(x: Fact, *, axis: int) -> list[Fact]:
    if x.values is not None and len(x.shape) == 1:
        return [Fact(x.dtype, (), (n,)) for n in x.values]
    count = dim(x, axis)
    return [Fact(x.dtype, with_dim(x.shape, axis))] * (min(count, 4096) if type(count) is int else MOST_VALUES)


@rule()
def slice_(x: Fact, starts: Fact, ends: Fact, axes: Fact | None, steps: Fact | None) -> Fact:
    chosen = axes.numbers if axes is not None else None if starts.count is None else range(starts.count)
    if x.shape is None or chosen is None or len(chosen) > len(x.shape):
        return Fact(x.dtype, open_dims(x.shape))
    unknown = (None,) * len(chosen)
    strides = (1,) * len(chosen) if steps is None else steps.values or unknown
    dims, values = list(x.shape), x.values if len(chosen) == 1 else None
    for axis, start, end, step in zip(chosen, starts.values or unknown, ends.values or unknown, strides, strict=True):
        n = x.shape[axis]
        if type(n) is type(start) is type(end) is type(step) is int:
            taken = range(n)[max(start, -n) : None if end in _TO_THE_END else end : step]
            dims[axis] = len(taken)
            if values is not None and axis in (0, -len(dims)):
                row = math.prod(dims[1:])
                values = tuple([item for at in taken for item in values[at * row : (at + 1) * row]])
                continue
        elif not (start == 0 and step == 1 and (end in _TO_THE_END or end is n)):
            dims[axis] = derived("slice", n, start, end, step)
        else:
            dims[axis] = n
        values = None
    return Fact(x.dtype, tuple(dims), values)


@rule()
def pad(x: Fact, pads: Fact, value: Fact | None, axes: Fact | None, **_: Any) -> Fact:
    if x.shape is None or pads.values is None or (axes is not None and axes.numbers is None):
        return Fact(x.dtype, open_dims(x.shape))
    chosen, dims = range(len(x.shape)) if axes is None else axes.numbers, list(x.shape)
    for axis, before, after in zip(chosen, pads.values[: len(chosen)], pads.values[len(chosen) :], strict=True):
        n = plus(x.shape[axis], plus(before, after))
        dims[axis] = n if is_natural(n) else derived("cropped", n)
    return Fact(x.dtype, tuple(dims))


@rule("set_slice", "flip", "roll", "triangle", "scatter_elements", "scatter_nd", "cumsum", "cumprod", "logcumsumexp")
@rule("reverse_prefix", "write_steps", "inverse", "softmax", "log_softmax", "hardmax", "standardize", "lp_normalize")
@rule("lrn", "group_norm", "rotary_embedding", "trace_beams")
def like_the_first(x: Fact, *_: Any, **__: Any) -> Fact:
    return Fact(x.dtype, x.shape)


@rule()
def depth_to_space(x: Fact, *, block: int, **_: Any) -> Fact:
    n, depth, h, w = x.shape or (None,) * 4
    return Fact(x.dtype, (n, quotient([depth], [block**2]), product((h, block)), product((w, block))))


@rule()
def space_to_depth(x: Fact, *, block: int, **_: Any) -> Fact:
    n, depth, h, w = x.shape or (None,) * 4
    return Fact(x.dtype, (n, product((depth, block**2)), quotient([h], [block]), quotient([w], [block])))

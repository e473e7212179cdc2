"""Sequences, which are lists of tensors, and optionals, which may be None."""

import itertools

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Context, NeedsValue, Shaped, Static, Value
from graphrt.kernels.operands import axis_of, ints, on_device
from graphrt.kernels.table import op
from graphrt.kernels.tensors.index import gather


def _listed(items: Value) -> list[Array]:
    if not isinstance(items, list):
        raise GraphrtError(f"Expected a sequence, but got {'an empty optional' if items is None else 'a tensor'}.")
    return items


def _position(ctx: Context, position: Array, length: int, last: int) -> int:
    """`position` as a number from 0 to `last`. A negative one counts from `length`."""
    if (known := ctx.known(position)) is None:
        raise NeedsValue("The position in the sequence depends on data.")
    if not -length <= (index := int(known.item())) <= last:
        raise GraphrtError(f"Position {index} is out of range for a sequence of {length}.")
    return index + length if index < 0 else index


@op
def sequence(*items: Array) -> list[Array]:
    return list(items)


@op(folds=True)
def sequence_length(items: Shaped) -> np.ndarray:
    return np.array(len(_listed(items)), np.int64)


@op
def sequence_at(ctx: Context, items: Value, position: Array) -> Array:
    if ctx.known(position) is None and len({item.shape for item in _listed(items)}) == 1:
        return gather(xp.stack(on_device(items)), position.reshape(()))
    return items[_position(ctx, position, len(_listed(items)), len(items) - 1)]


@op
def sequence_insert(ctx: Context, items: Value, item: Array, position: Array | None = None) -> list[Array]:
    """Without `position`, the item is appended."""
    length = len(_listed(items))
    index = length if position is None else _position(ctx, position, length, length)
    return [*items[:index], item, *items[index:]]


@op
def sequence_erase(ctx: Context, items: Value, position: Array | None = None) -> list[Array]:
    """Without `position`, the last item goes."""
    length = len(_listed(items))
    if not length:
        raise GraphrtError("The sequence is empty, so nothing can be erased from it.")
    index = length - 1 if position is None else _position(ctx, position, length, length - 1)
    return items[:index] + items[index + 1 :]


@op
def sequence_concat(items: Value, *, axis: int = 0, new_axis: bool = False) -> Array:
    return (xp.stack if new_axis else xp.concatenate)(on_device(_listed(items)), axis)


@op
def split_to_sequence(x: Array, sizes: Static | None = None, *, axis: int = 0, keepdims: bool = True) -> list[Array]:
    """Cut into `sizes`, or into pieces of one size if that is a scalar. `keepdims` applies only without `sizes`."""
    total = x.shape[axis_of(axis, x.ndim)]
    if sizes is None and not keepdims:
        return list(xp.unstack(x, axis=axis))
    if sizes is None or not sizes.ndim:
        if (step := 1 if sizes is None else int(sizes)) < 1:
            raise GraphrtError(f"A piece cannot have size {step}.")
        parts = [min(step, total - start) for start in range(0, total, step)]
    elif sum(parts := ints(sizes)) != total or min(parts, default=0) < 0:
        raise GraphrtError(f"An axis of size {total} cannot be split into {parts}.")
    return xp.split(x, list(itertools.accumulate(parts[:-1])), axis) if parts else []


@op
def sequence_map(ctx: Context, *args: Value, body: Program, mapped: int) -> tuple[list[Array], ...]:
    """Run `body` once per item of the first sequence. Other sequences among the first `mapped` args go in step."""
    length = len(_listed(args[0]))
    in_step = [index < mapped and isinstance(arg, list) for index, arg in enumerate(args)]
    if lengths := {len(arg) for arg in itertools.compress(args, in_step)} - {length}:
        raise GraphrtError(f"The sequences must have one length, but have {length} and {min(lengths)}.")
    rows = [
        ctx.call(body, [arg[i] if steps else arg for arg, steps in zip(args, in_step, strict=True)], i)
        for i in range(length)
    ]
    return tuple([row[k] for row in rows] for k in range(len(body.outputs)))


@op
def none() -> Value:
    """An empty optional. One that is not empty is just its value."""
    return None


@op(folds=True)
def has_value(optional: Shaped) -> np.ndarray:
    return np.array(optional is not None)


@op
def unwrap(optional: Value) -> Value:
    if optional is None:
        raise GraphrtError("The optional is empty, but its value is read.")
    return optional

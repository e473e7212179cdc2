"""Sequences, which are lists of tensors, and optionals, which may be None."""

import functools
import itertools

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program
from graphrt.ir.facts import UNKNOWN, Fact, either, inserted, with_dim
from graphrt.ir.inference import Inner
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


def _sequence_of(*items: Fact | None) -> Fact:
    known = [item for item in items if item]
    return Fact(holder="sequence", item=functools.reduce(either, known, known[0]) if known else None)


@op(types=_sequence_of)
def sequence(*items: Array) -> list[Array]:
    return list(items)


@op(folds=True, types=lambda: Fact("int64", ()))
def sequence_length(items: Shaped) -> np.ndarray:
    return np.array(len(_listed(items)), np.int64)


def _item_of(items: Fact) -> Fact | None:
    return items.item if items.holder == "sequence" else UNKNOWN


@op(types=lambda items: _item_of(items) or UNKNOWN)
def sequence_at(ctx: Context, items: Value, position: Array) -> Array:
    if ctx.known(position) is None and len({item.shape for item in _listed(items)}) == 1:
        return gather(xp.stack(on_device(items)), position.reshape(()))
    return items[_position(ctx, position, len(_listed(items)), len(items) - 1)]


def _sequence_insert_type(items: Fact, item: Fact) -> Fact:
    return _sequence_of(_item_of(items), item)


@op(types=_sequence_insert_type)
def sequence_insert(ctx: Context, items: Value, item: Array, position: Array | None = None) -> list[Array]:
    """Without `position`, the item is appended."""
    length = len(_listed(items))
    index = length if position is None else _position(ctx, position, length, length)
    return [*items[:index], item, *items[index:]]


def _sequence_erase_type(items: Fact) -> Fact:
    return _sequence_of(_item_of(items))


@op(types=_sequence_erase_type)
def sequence_erase(ctx: Context, items: Value, position: Array | None = None) -> list[Array]:
    """Without `position`, the last item goes."""
    length = len(_listed(items))
    if not length:
        raise GraphrtError("The sequence is empty, so nothing can be erased from it.")
    index = length - 1 if position is None else _position(ctx, position, length, length - 1)
    return items[:index] + items[index + 1 :]


@op(types=_sequence_insert_type)
def sequence_put(ctx: Context, items: Value, item: Array, position: Array) -> list[Array]:
    """Replace the item at `position`, or append one if that is the length."""
    if (known := ctx.known(position)) is None:
        raise NeedsValue("The position in the sequence depends on data.")
    if not 0 <= (index := int(known.item())) <= len(items):
        raise GraphrtError(f"Position {index} is out of range for a sequence of {len(items)}.")
    return [*items[:index], item, *items[index + 1 :]]


@op(types=_sequence_erase_type)
def sequence_slice(items: Value, start: Static, end: Static, step: Static | None = None) -> list[Array]:
    return items[start.item() : end.item() : 1 if step is None else step.item()]


def _sequence_concat_type(items: Fact, *, axis: int, new_axis: bool) -> Fact:
    item = _item_of(items) or UNKNOWN
    return Fact(item.dtype, (inserted if new_axis else with_dim)(item.shape, axis, None))


@op(types=_sequence_concat_type)
def sequence_concat(items: Value, *, axis: int = 0, new_axis: bool = False) -> Array:
    return (xp.stack if new_axis else xp.concatenate)(on_device(_listed(items)), axis)


def _split_to_sequence_type(x: Fact, sizes: Fact | None, *, axis: int, keepdims: bool) -> Fact:
    dims = [None] if sizes is not None else [1] * keepdims
    return _sequence_of(Fact(x.dtype, with_dim(x.shape, axis, *dims)))


@op(types=_split_to_sequence_type)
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


def _map_type(inner: Inner, *args: Fact, mapped: int) -> list[Fact]:
    """A symbol that was made inside the body stands for another size at each step."""
    items = [arg.item or UNKNOWN if arg.holder == "sequence" else UNKNOWN if arg.holder else arg for arg in args]
    return [
        _sequence_of(Fact(fact.dtype, fact.shape and tuple(n if type(n) is int else None for n in fact.shape)))
        for fact in inner.call("body", [*items[:mapped], *args[mapped:]])
    ]


@op(passes_on=lambda *, mapped: mapped, types=_map_type)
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


@op(types=lambda: Fact(holder="optional"))
def none() -> Value:
    """An empty optional. One that is not empty is just its value."""
    return None


@op(folds=True, types=lambda: Fact("bool", ()))
def has_value(optional: Shaped) -> np.ndarray:
    return np.array(optional is not None)


def _unwrap_type(optional: Fact) -> Fact:
    return optional.item or UNKNOWN if optional.holder == "optional" else optional


@op(types=_unwrap_type)
def unwrap(optional: Value) -> Value:
    if optional is None:
        raise GraphrtError("The optional is empty, but its value is read.")
    return optional

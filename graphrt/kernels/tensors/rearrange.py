"""Rearrangements that need their operand's rank or sizes."""

from typing import Literal

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact, inserted, like_first, with_dim
from graphrt.ir.lanes import Lane, rows
from graphrt.ir.sizes import product, quotient
from graphrt.kernels.arrays import at, xp
from graphrt.kernels.base import Array
from graphrt.kernels.checks import require
from graphrt.kernels.operands import axis_of
from graphrt.kernels.table import op

BlockOrder = Literal["DCR", "CRD"]
"""DCR: a channel's number is (row in the block, column in the block, depth). CRD: depth comes first."""


def _move_axis_type(x: Fact, *, source: int, destination: int) -> Fact:
    return Fact(x.dtype, inserted(with_dim(x.shape, source), destination, x.dim(source)))


def _move_axis_lanes(x: Fact, *, source: int, destination: int) -> list[Lane]:
    axes = tuple(range(len(x.shape)))
    order = inserted(with_dim(axes, source), destination, axes[source])
    return [Lane({0: own}, axis) for axis, own in enumerate(order)]


@op(folds=True, moves=True, types=_move_axis_type, batch=_move_axis_lanes)
def move_axis(x: Array, *, source: int, destination: int) -> Array:
    return xp.moveaxis(x, source, destination)


def _depth_to_space_type(x: Fact, *, block: int) -> Fact:
    n, depth, h, w = x.shape or (None,) * 4
    return Fact(x.dtype, (n, quotient([depth], [block**2]), product((h, block)), product((w, block))))


@op(moves=True, types=_depth_to_space_type, batch=rows(0))
def depth_to_space(x: Array, *, block: int, order: BlockOrder = "DCR") -> Array:
    n, channels, h, w = x.shape
    depth = channels // block**2
    if order == "DCR":
        blocks = x.reshape(n, block, block, depth, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, depth, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, depth, h * block, w * block)


def _space_to_depth_type(x: Fact, *, block: int) -> Fact:
    n, depth, h, w = x.shape or (None,) * 4
    return Fact(x.dtype, (n, product((depth, block**2)), quotient([h], [block]), quotient([w], [block])))


@op(moves=True, types=_space_to_depth_type, batch=rows(0))
def space_to_depth(x: Array, *, block: int, order: BlockOrder = "DCR") -> Array:
    n, depth, h, w = x.shape
    blocks = x.reshape(n, depth, h // block, block, w // block, block)
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if order == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(n, depth * block**2, h // block, w // block)


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([vector.size if i == axis else 1 for i in range(rank)])


@op(
    moves="x",
    types=like_first,
    batch=lambda x, *, batch_axis: [Lane({0: batch_axis % len(x.shape), 1: 0}, batch_axis % len(x.shape))],
)
def reverse_prefix(x: Array, lengths: Array, *, batch_axis: int = 0, time_axis: int = 1) -> Array:
    """Reverse the first `lengths[i]` steps of batch item i, and keep the rest."""
    batch, time = axis_of(batch_axis, x.ndim), axis_of(time_axis, x.ndim)
    if batch == time or lengths.shape != (x.shape[batch],):
        raise GraphrtError(f"Lengths of shape {lengths.shape} do not fit axis {batch} of a batch of shape {x.shape}.")
    require((lengths >= 0) & (lengths <= x.shape[time]), f"A length is not between 0 and {x.shape[time]}.")
    steps, ends = _along(xp.arange(x.shape[time]), time, x.ndim), _along(lengths, batch, x.ndim)
    return xp.take_along_axis(x, xp.where(steps < ends, ends - 1 - steps, steps), time)


@op(moves="cache update", types=like_first, batch=rows(0, 1, 2))
def write_steps(cache: Array, update: Array, starts: Array | None = None, *, axis: int, wrap: bool = False) -> Array:
    """Put `update` into `cache` along `axis`, from position `starts[i]` for batch item i."""
    axis = axis_of(axis, cache.ndim)
    room, count = cache.shape[axis], update.shape[axis]
    if axis == 0 or count > room or update.shape != (*cache.shape[:axis], count, *cache.shape[axis + 1 :]):
        raise GraphrtError(f"An update of shape {update.shape} does not fit axis {axis} of shape {cache.shape}.")
    *before, steps = xp.indices(update.shape[: axis + 1], sparse=True)
    if starts is not None:
        steps = steps + _along(starts, 0, axis + 1)
        steps = steps % room if wrap else steps
        require((steps >= 0) & (steps < room), f"An update does not fit inside the cache's {room} positions.")
    return at(cache)[(*before, steps)].set(update, mode="drop")

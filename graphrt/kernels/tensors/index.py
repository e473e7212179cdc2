"""Gathers, scatters and sorts. A negative index counts from the end; one that is out of range is an error."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Builder, is_float, is_integer
from graphrt.ir.facts import Fact, fitted, inserted, like_first, open_dims, with_dim
from graphrt.ir.lanes import Lane, apart, beside_axis, widening
from graphrt.ir.sizes import is_natural
from graphrt.kernels.arrays import ON_NUMPY, at, jax, lax, on_accelerators, xp
from graphrt.kernels.arrays.basics import FEW
from graphrt.kernels.base import Array, DType, Static
from graphrt.kernels.checks import require
from graphrt.kernels.operands import axis_of, dtype_for, widened
from graphrt.kernels.table import op

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def in_range(indices: Array, size: int) -> Array:
    """`indices`, checked against an axis. Left alone, XLA would clamp them or fill in a value."""
    if not is_integer(indices.dtype):
        raise GraphrtError(f"Indices must be integers, but these are {indices.dtype}.")
    if indices.dtype.itemsize < 4 or indices.dtype.kind == "u":
        indices = indices.astype(dtype_for("int64"))
    few = indices.ravel().tolist() if ON_NUMPY.get() and indices.size <= FEW else None
    if not (few and -size <= min(few) and max(few) < size):
        require((indices >= -size) & (indices < size), f"An index is out of range for an axis of size {size}.")
    return indices


def _gather_type(x: Fact, indices: Fact, *, axis: int) -> Fact:
    if x.shape is None or indices.shape is None:
        return Fact(x.dtype)
    followed = x.values is not None and len(x.shape) == 1 and indices.numbers is not None
    values = tuple([x.values[at] for at in indices.numbers]) if followed and x.values else None
    return Fact(x.dtype, with_dim(x.shape, axis, *indices.shape), values)


def index_lanes(x: Fact, indices: Fact, axis: int) -> list[Lane]:
    return [Lane({1: own}, axis % len(x.shape) + own) for own in range(len(indices.shape))]


def _gather_lanes(x: Fact, indices: Fact, *, axis: int) -> list[Lane]:
    axis, more = axis % len(x.shape), len(indices.shape) - 1
    others = [Lane({0: own}, own + more * (own > axis)) for own in range(len(x.shape)) if own != axis]
    return index_lanes(x, indices, axis) + others


def _stacked_gather(b: Builder, names: Sequence[str], x: Fact, indices: Fact, *, axis: int) -> str:
    axis, count = axis % len(x.shape), len(indices.shape)
    table = b.op("move_axis", names[0], source=axis + 1, destination=1) if axis else names[0]
    y = b.op("gather_nd", table, b.op("unsqueeze", b.op("cast", names[1], dtype="int64"), [-1]), batch_dims=1)
    axes = range(1, len(x.shape) + count)
    order = (0, *axes[count : count + axis], *axes[:count], *axes[count + axis :])
    return b.op("transpose", y, perm=order) if axis and count else y


@op(folds=True, moves="x", types=_gather_type, batch=_gather_lanes, stacked=_stacked_gather)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    """As numpy.take: the dims of `indices` replace `axis`."""
    axis = axis_of(axis, x.ndim)
    indices = in_range(indices, x.shape[axis])
    if not x.shape[axis]:  # JAX's `take` loses dims here.
        return xp.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return xp.take(x, indices, axis)


def _along(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != x.ndim or any(
        m > n for i, (m, n) in enumerate(zip(indices.shape, x.shape, strict=True)) if i != axis
    ):
        raise GraphrtError(f"Indices of shape {indices.shape} do not fit data of shape {x.shape}.")
    grid = xp.indices(indices.shape, sparse=True)
    return (*grid[:axis], in_range(indices, x.shape[axis]), *grid[axis + 1 :])


def _coordinates(x: Array, indices: Array, first: int = 0) -> tuple[Array, ...]:
    return tuple(in_range(indices[..., i], x.shape[first + i]) for i in range(indices.shape[-1]))


def _read(x: Array, index: tuple[Array, ...]) -> Array:
    return at(x)[index].get(mode="fill")


def _write(x: Array, index: tuple[Array, ...], updates: Array, reduction: Reduction) -> Array:
    place = at(x)[index]
    if reduction == "mean":  # Of the old value and its updates. Integers round down.
        wide = widened(x) if is_float(x.dtype) else x.astype(dtype_for("uint64" if x.dtype.kind == "u" else "int64"))
        total, count = at(wide)[index].add(updates.astype(wide.dtype)), at(xp.ones_like(wide))[index].add(1)
        return (total / count if is_float(x.dtype) else total // count).astype(x.dtype)
    if reduction == "mul" and is_float(x.dtype) and not ON_NUMPY.get():
        return x * _scattered_product(x, index, updates)
    if reduction == "none" and not ON_NUMPY.get():
        return on_accelerators(lambda: last_updates(x, index, updates), place.set(updates, mode="drop"))
    method: Any = {"none": place.set, "add": place.add, "mul": place.multiply, "max": place.max, "min": place.min}
    return method[reduction](updates, mode="drop")


def last_updates(x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    """Where an index repeats, a CPU keeps the last update and a GPU any one. So all but the last are dropped."""
    if not index:
        return x.at[index].set(updates)
    index = tuple(xp.broadcast_arrays(*index))
    turns = xp.arange(index[0].size, dtype=np.int32).reshape(index[0].shape)
    last = xp.zeros(x.shape[: len(index)], np.int32).at[*index].max(turns)
    return x.at[xp.where(last[*index] == turns, index[0], len(x)), *index[1:]].set(updates, mode="drop")


def _scattered_product(x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    """The product of the updates at each place. JAX cannot differentiate a multiplying scatter whose indices repeat."""
    places = xp.arange(x.size).reshape(x.shape)[index]
    if not places.size:
        return xp.ones_like(x)
    order = xp.argsort(places.ravel())
    places, values = places.ravel()[order], xp.broadcast_to(updates, places.shape).ravel()[order]

    def combine(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], xp.where(left[0] == right[0], left[1] * right[1], right[1])

    products = jax.lax.associative_scan(combine, (places, values))[1]
    last = xp.append(places[1:] != places[:-1], True)
    return xp.ones(x.size, x.dtype).at[xp.where(last, places, x.size)].set(products, mode="drop").reshape(x.shape)


def _gather_elements_type(x: Fact, indices: Fact) -> Fact:
    return Fact(x.dtype, open_dims(x.shape) if indices.shape is None else indices.shape)


def _element_lanes(*operands: Fact, axis: int) -> list[Lane]:
    uneven = [own for own, sizes in enumerate(zip(*(x.shape for x in operands), strict=True)) if len(set(sizes)) > 1]
    return apart(operands[0], [axis, *uneven], range(len(operands)))


@op(moves="x", types=_gather_elements_type, batch=_element_lanes)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    """The result has the shape of `indices`, which replace each element's coordinate on `axis`."""
    return _read(x, _along(x, indices, axis_of(axis, x.ndim)))


def _overwrites(*, reduction: Reduction) -> bool:
    return reduction == "none"


@op(moves="x updates", only_if=_overwrites, continuous="x updates", types=like_first, batch=_element_lanes)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    return _write(x, _along(x, indices, axis_of(axis, x.ndim)), updates, reduction)


def _gather_nd_type(x: Fact, indices: Fact, *, batch_dims: int) -> Fact:
    if x.shape is None or type(depth := indices.dim(-1)) is not int:
        return Fact(x.dtype)
    return Fact(x.dtype, indices.shape[:-1] + x.shape[batch_dims + depth :])


def _gather_nd_lanes(x: Fact, indices: Fact, *, batch_dims: int) -> list[Lane]:
    return [Lane({0: own, 1: own} if own < batch_dims else {1: own}, own) for own in range(len(indices.shape) - 1)]


@op(
    moves="x",
    types=_gather_nd_type,
    batch=_gather_nd_lanes,
    stacked=lambda b, names, *, batch_dims: b.op("gather_nd", *names, batch_dims=batch_dims + 1),
)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    """The last dim of `indices` holds coordinates into the dims of `x` that follow the shared `batch_dims`."""
    if not indices.shape[-1] and not batch_dims:
        return xp.broadcast_to(x, indices.shape[:-1] + x.shape)
    batch = xp.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return _read(x, (*batch, *_coordinates(x, indices, batch_dims)))


@op(moves="x updates", only_if=_overwrites, continuous="x updates", types=like_first)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    return _write(x, _coordinates(x, indices), updates, reduction)


def _one_hot_type(indices: Fact, depth: Fact, *, axis: int) -> Fact:
    count = depth.single
    return Fact("bool", inserted(indices.shape, axis, fitted(count, "int64") if is_natural(count) else None))


@op(types=_one_hot_type, batch=lambda indices, *, axis: widening(indices, [axis]))
def one_hot(indices: Array, depth: Static, *, axis: int = -1) -> Array:
    """Booleans, with a new axis of size `depth`. An index outside [-depth, depth) gives a row without a true."""
    size, indices = int(depth.item()), xp.astype(indices, dtype_for("int64"))
    hot = xp.where(indices < 0, indices + size, indices)[..., None] == xp.arange(size)
    return xp.moveaxis(hot, -1, axis)


@op(
    types=lambda tokens, ngrams: Fact("float32", with_dim(tokens.shape, -1, ngrams.dim(0))),
    batch=lambda tokens: apart(tokens, [-1]),
)
def count_ngrams(tokens: Array, ngrams: Array, *, max_skip: int = 0) -> Array:
    """How often each row of `ngrams` occurs along the last dim, evenly spaced with gaps of up to `max_skip`."""
    (count, length), size = ngrams.shape, tokens.shape[-1]
    found = xp.zeros((*tokens.shape[:-1], count), np.float32)
    for stride in range(1, min(max_skip + 1, (size - 1) // (length - 1)) + 1) if length > 1 else [1]:
        windows = tokens[..., xp.arange(size - (length - 1) * stride)[:, None] + stride * xp.arange(length)]
        found += (windows[..., None, :] == ngrams).all(-1).sum(-2, np.float32)
    return found


@op(picks="x", types=lambda x: (Fact(x.dtype, x.shape), Fact("int64", x.shape)), batch=beside_axis)
def sort(x: Array, *, axis: int = -1, descending: bool = False) -> tuple[Array, Array]:
    """The sorted values and their int64 positions. Equal values keep their order."""
    order = xp.argsort(x, axis, stable=True, descending=descending)
    return xp.take_along_axis(x, order, axis), order.astype(dtype_for("int64"))


def _top_k_type(x: Fact, k: Fact, *, axis: int) -> tuple[Fact, Fact]:
    shape = with_dim(x.shape, axis, k.first_size)
    return Fact(x.dtype, shape), Fact("int64", shape)


@op(picks="x", types=_top_k_type, batch=beside_axis)
def top_k(x: Array, k: Static, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` best values, best first, and their int64 positions. Of equal values, the earlier comes first."""
    count, rows = int(k.item()), xp.moveaxis(x, axis, -1)
    if not 0 <= count <= rows.shape[-1]:
        raise GraphrtError(f"k is {count}, but the axis has {rows.shape[-1]} elements.")
    if is_float(x.dtype):  # NaN of either sign is the largest value, as it is in `sort`.
        rows = xp.where(xp.isnan(rows), np.nan, rows)
    keys: Any = rows if largest else -rows if is_float(x.dtype) else ~rows
    keys = xp.where(keys == 0, 0, keys)  # top_k ranks -0.0 below 0.0.
    order = xp.moveaxis(lax.top_k(lax.stop_gradient(keys), count)[1], -1, axis)
    return xp.take_along_axis(x, order, axis), order.astype(dtype_for("int64"))


def _arg(search: Any, x: Array, axis: int | None, keepdims: bool, last: bool, dtype: str) -> Array:
    found = search(xp.flip(x, axis) if last else x, axis, keepdims=keepdims)
    size = x.size if axis is None else x.shape[axis]
    return (size - 1 - found if last else found).astype(dtype_for(dtype))


def _arg_extreme_type(x: Fact, *, axis: int | None, keepdims: bool, dtype: str) -> Fact:
    if axis is None:
        return Fact(dtype, () if not keepdims else None if x.shape is None else (1,) * len(x.shape))
    return Fact(dtype, with_dim(x.shape, axis, *[1] * keepdims))


def _arg_lanes(x: Fact, *, axis: int | None, keepdims: bool) -> list[Lane]:
    return [] if axis is None else apart(x, [axis], removed=not keepdims)


@op(types=_arg_extreme_type, batch=_arg_lanes)
def argmax(
    x: Array, *, axis: int | None = None, keepdims: bool = False, last: bool = False, dtype: DType = "int64"
) -> Array:
    """Of equal values the first wins, or the `last`."""
    return _arg(xp.argmax, x, axis, keepdims, last, dtype)


@op(types=_arg_extreme_type, batch=_arg_lanes)
def argmin(
    x: Array, *, axis: int | None = None, keepdims: bool = False, last: bool = False, dtype: DType = "int64"
) -> Array:
    return _arg(xp.argmin, x, axis, keepdims, last, dtype)

"""Categories, maps and support vectors, as classical machine learning uses them."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Tensor, dtype_name
from graphrt.ir.facts import UNKNOWN, Fact
from graphrt.ir.lanes import apart, rows
from graphrt.kernels.arrays import ON_NUMPY, at, jax, lax, xp
from graphrt.kernels.base import Array, Context, Host, NeedsValue, Value
from graphrt.kernels.checks import require
from graphrt.kernels.elementwise.arithmetic import same_dtype
from graphrt.kernels.operands import dtype_for, on_device
from graphrt.kernels.table import op

COUPLING_ROUNDS, COUPLING_TOLERANCE = 100, 0.005  # As in LIBSVM. The tolerance is divided by the number of classes.


@functools.lru_cache(256)
def _positions(keys: Tensor) -> dict[Any, int]:
    return {key: index for index, key in reversed(list(enumerate(keys.array.ravel().tolist())))}


@functools.lru_cache(256)
def _sorted(keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(keys.array, return_index=True)


@op(types=lambda x: Fact("int64", x.shape), batch=lambda x: apart(x))
def find(x: Array, *, keys: Tensor, strict: bool = False) -> Array:
    """Where each element first is in `keys`. NaN finds NaN. An absent one gives their count, or fails if `strict`."""
    count = math.prod(keys.shape)
    if (x.dtype.kind == "O") != (keys.dtype == "string"):
        raise GraphrtError(f"Its keys are {keys.dtype}, but the values to find are {dtype_name(x.dtype)}.")
    found: Any
    if keys.dtype == "string":
        positions = map(_positions(keys).get, np.asarray(x).flat, itertools.repeat(count))
        found = np.fromiter(positions, np.int64, x.size).reshape(x.shape)
    elif not count:
        found = xp.zeros(x.shape, dtype_for("int64"))
    else:
        distinct, first = on_device(_sorted(keys))
        same_dtype(x, distinct)
        place = xp.minimum(xp.searchsorted(distinct, x), len(distinct) - 1)
        key = distinct[place]
        found = xp.where((key == x) | (xp.isnan(key) & xp.isnan(x)), first[place], count)
    if strict:
        require(found < count, "A value is none of the categories that the model knows.")
    return found


@op(types=lambda x: Fact(x.dtype and ("int64" if x.dtype == "string" else "string"), x.shape), batch=lambda x: apart(x))
def swap_labels(x: Host, *, names: Tensor, numbers: Tensor, default_name: str, default_number: int) -> np.ndarray:
    """Strings give the numbers that they are paired with, and integers the names. Of repeated ones, the last counts."""
    if names.shape != numbers.shape or (names.dtype, numbers.dtype) != ("string", "int64"):
        raise GraphrtError("It needs as many names as int64 numbers.")
    if x.dtype.kind not in "Oi":
        raise GraphrtError("It takes strings or integers.")
    keys, values, default = (names, numbers, default_number) if x.dtype.kind == "O" else (numbers, names, default_name)
    labels = map(_paired(keys, values).get, x.ravel().tolist(), itertools.repeat(default))
    return np.fromiter(labels, values.array.dtype, x.size).reshape(x.shape)


@functools.lru_cache(256)
def _paired(keys: Tensor, values: Tensor) -> dict[Any, Any]:
    return dict(zip(keys.array.ravel().tolist(), values.array.ravel().tolist(), strict=True))


@op(types=lambda: Fact(holder="sequence", item=UNKNOWN), batch=lambda scores: apart(scores, [-1]))
def zip_map(ctx: Context, scores: Host, *, labels: Tensor) -> Value:
    """A list with a dict of label -> score for each row. The dicts are in the order of their labels."""
    if ctx.mode == "segment":
        raise NeedsValue("Dicts are made by the host.")
    if scores.ndim not in (1, 2) or scores.shape[-1:] != labels.shape:
        raise GraphrtError(f"It takes rows of {math.prod(labels.shape)} scores, one for each label.")
    order = np.argsort(labels.array, kind="stable")
    rows = np.atleast_2d(scores)[:, order].tolist()
    return list(map(dict, map(zip, itertools.repeat(labels.array[order].tolist()), rows)))


@op(types=lambda keys, values, *, wanted: Fact(values.dtype, wanted.shape))
def look_up(keys: Host, values: Host, *, wanted: Tensor) -> np.ndarray:
    """The value of each `wanted` key of a map. One that the map lacks gives 0, or the empty string."""
    entries = dict(zip(keys.tolist(), values.tolist(), strict=True))
    found = map(entries.get, wanted.array.ravel().tolist(), itertools.repeat("" if values.dtype.kind == "O" else 0))
    return np.fromiter(found, values.dtype).reshape(wanted.shape)


@op(types=lambda x, y: Fact(x.dtype, (x.dim(0), y.dim(0))), batch=rows(0))
def squared_distances(x: Array, y: Array) -> Array:
    """Between each row of `x` and each row of `y`."""
    same_dtype(x, y)
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
        raise GraphrtError("It takes two matrices with rows of one length.")
    if not ON_NUMPY.get():  # XLA sums the differences without storing them.
        return xp.sum(xp.square(x[:, None] - y), -1)
    centre = np.nan_to_num(y[:1].astype(np.float64), posinf=0, neginf=0).sum(0)  # Less cancels in the sum below.
    a, b = x - centre, y - centre
    total = a @ (-2 * b.T)
    total += np.square(a).sum(1, keepdims=True)
    total += np.square(b).sum(1)
    for row in np.flatnonzero(~np.isfinite(total).all(1)):  # Infinity minus infinity is not what was meant.
        total[row] = np.square(a[row] - b).sum(1)
    return xp.astype(np.maximum(total, 0, out=total), x.dtype)


def pairs_of(classes: int) -> np.ndarray:
    """For classes i and j, the index of their pair in (0, 1), (0, 2), ..., (1, 2), ... It is 0 where i is j."""
    index = np.zeros((classes, classes), np.int64)
    index[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    return index + index.T


@op(types=lambda wins, *, classes: Fact(wins.dtype, (wins.dim(0), classes)), batch=rows(0))
def couple_pairs(wins: Array, *, classes: int) -> Array:
    """Each class's probability, from the chance that the first of each pair of classes beats the second.

    It is the second method of Wu, Lin and Weng (2004), iterated as far as LIBSVM does.
    """
    if classes < 2 or wins.shape[1:] != (classes * (classes - 1) // 2,):
        raise GraphrtError(f"It takes rows with a number for each pair of {classes} classes.")
    above, same = np.triu(np.ones((classes, classes), bool), 1), np.eye(classes, dtype=bool)
    chances = wins[:, pairs_of(classes)]
    beats = xp.where(same, 0, xp.where(above, chances, 1 - chances))
    q = xp.where(same, xp.sum(beats * beats, 1)[:, None], -beats * xp.swapaxes(beats, 1, 2))

    def slopes(p: Array) -> Array:
        pulls = xp.einsum("nij,nj->ni", q, p)
        return pulls - xp.sum(p * pulls, 1, keepdims=True)

    def improve_class(i: Any, p: Array) -> Array:
        change = -slopes(p)[:, i] / q[:, i, i]
        return at(p)[:, i].set(p[:, i] + change) / (1 + change[:, None])

    def is_settled(p: Array) -> Array:
        return ~(xp.max(xp.abs(slopes(p)), 1, keepdims=True) >= COUPLING_TOLERANCE / classes)

    def improve(p: Array) -> Array:
        return xp.where(is_settled(p), p, lax.fori_loop(0, classes, improve_class, p))

    p = xp.full((len(wins), classes), 1 / classes, wins.dtype)
    if ON_NUMPY.get():
        for _ in range(COUPLING_ROUNDS):
            if is_settled(p).all():
                break
            p = improve(p)
    else:  # A loop that ends early has no gradient.
        p = lax.fori_loop(
            0, COUPLING_ROUNDS, lambda _, p: jax.lax.cond(is_settled(p).all(), lambda p: p, improve, p), p
        )
    return xp.where(xp.any(xp.isnan(wins), 1, keepdims=True), np.nan, p)

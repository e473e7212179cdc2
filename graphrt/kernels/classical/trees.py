"""Ensembles of decision trees."""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Tensor
from graphrt.ir.facts import Fact
from graphrt.ir.lanes import rows
from graphrt.kernels.arrays import at, lax, xp
from graphrt.kernels.base import Array
from graphrt.kernels.operands import dtype_for
from graphrt.kernels.table import op

TESTS = ("<=", "<", ">=", ">", "==", "!=")
MOST_TARGETS = 1 << 20
NEUTRAL = {"sum": 0.0, "mean": 0.0, "min": np.inf, "max": -np.inf}
"""What a leaf holds for a target that it says nothing about."""

_HOLDS = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1]], bool)  # Below, at and above.
_MOST_WALKS = 1 << 18  # Leaf values that are looked for at once.


class Forest(NamedTuple):
    """A place is a node's index, or ~index for a leaf. Children come after their parents, so every walk ends."""

    roots: np.ndarray  # A place for each tree.
    features: np.ndarray  # For each node: the column that it tests,
    tests: np.ndarray  # how, as an index into TESTS,
    thresholds: np.ndarray  # against what,
    missing: np.ndarray  # whether NaN passes (it always passes "!="),
    children: np.ndarray  # and the places for rows that pass, and that fail.
    leaves: np.ndarray  # For each leaf: a row of values,
    columns: np.ndarray  # and the first of the neighbouring targets that they are for.
    bias: np.ndarray  # For each target.

    @staticmethod
    def of(tables: dict[str, Any]) -> "Forest":
        return Forest(*(tables[name].array for name in Forest._fields))


def _validate(**tables: Any) -> None:
    _check(*(tables[name] for name in Forest._fields))


@functools.lru_cache(2)  # A program is verified again after each pass.
def _check(*tables: Tensor) -> None:
    forest = Forest(*(table.array for table in tables))
    if forest.leaves.ndim != 2 or forest.thresholds.dtype not in (np.float32, np.float64):
        raise GraphrtError("Its leaves must be a matrix, and its thresholds float32 or float64.")
    nodes, (count, width), real = forest.features.size, forest.leaves.shape, forest.thresholds.dtype.name
    shapes = [(forest.roots.size,), *[(nodes,)] * 4, (nodes, 2), (count, width), (count,), (forest.bias.size,)]
    dtypes = ["int32", "int32", "uint8", real, "bool", "int32", real, "int32", real]
    for name, table, shape, dtype in zip(Forest._fields, tables, shapes, dtypes, strict=True):
        if (table.dtype, table.shape) != (dtype, shape):
            raise GraphrtError(f"Its {name} are {table.dtype}{list(table.shape)}, but must be {dtype}{list(shape)}.")
    if not (forest.roots.size and 1 <= width <= forest.bias.size <= MOST_TARGETS):
        raise GraphrtError(f"It needs a tree, and 1 to {MOST_TARGETS:,} targets, which its leaves must fit.")
    ranges = {"roots": (-count, nodes), "children": (-count, nodes), "features": (0, 2**31 - 1)}
    ranges |= {"tests": (0, len(TESTS)), "columns": (0, forest.bias.size - width + 1)}
    for name, (low, end) in ranges.items():
        require_within(getattr(forest, name), low, end, f"Its {name}")
    if (backwards := (forest.children >= 0) & (forest.children <= np.arange(nodes)[:, None])).any():
        raise GraphrtError(f"Node {backwards.argmax() // 2} leads back to itself or to an earlier one, as in a cycle.")


def require_within(indices: np.ndarray, low: int, end: int, what: str) -> None:
    if indices.size and not low <= indices.min() <= indices.max() < end:
        wrong = indices[(indices < low) | (indices >= end)][0]
        raise GraphrtError(f"{what} hold {wrong}, which is out of range: they go from {low} to {end - 1}.")


@op(validate=_validate, types=lambda x, *, bias, dtype: Fact(dtype or x.dtype, (x.dim(0), *bias.shape)), batch=rows(0))
def tree_ensemble(
    x: Array,
    *,
    roots: Tensor,
    features: Tensor,
    tests: Tensor,
    thresholds: Tensor,
    missing: Tensor,
    children: Tensor,
    leaves: Tensor,
    columns: Tensor,
    bias: Tensor,
    aggregate: Literal["sum", "mean", "min", "max"] = "sum",
    dtype: Literal["float32"] | None = None,
) -> Array:
    """For each row of `x`, the leaves that it reaches, combined, plus `bias`. Without `dtype`, that of `x` is kept.

    It computes in float64 if `x` or the tables are, and else in float32. A minimum or maximum of nothing is 0.
    """
    tables = roots, features, tests, thresholds, missing, children, leaves, columns, bias
    forest = Forest(*(table.array for table in tables))
    if x.ndim != 2 or x.shape[1] <= forest.features.max(initial=-1):
        raise GraphrtError(f"The trees take rows of at least {forest.features.max(initial=-1) + 1} features.")
    real = dtype_for(working_dtype(forest, x))
    total = _combined(forest, lax.stop_gradient(xp.astype(x, real)), aggregate)
    return xp.astype(finished(forest, total, aggregate), np.dtype(dtype or x.dtype))


def working_dtype(forest: Forest, x: Array) -> np.dtype:
    return x.dtype if x.dtype == np.float64 else forest.thresholds.dtype


def finished(forest: Forest, total: Any, aggregate: str) -> Any:
    """The result, from the sum or the extreme of the leaves."""
    if aggregate == "mean":
        total = total / len(forest.roots)
    elif aggregate != "sum":
        total = xp.where(total == NEUTRAL[aggregate], 0, total)
    return total + forest.bias


def _combined(forest: Forest, x: Array, aggregate: str) -> Array:
    """The trees are taken in groups, as many as fit in memory. A place past the last leaf fills the last group."""
    (count, width), rows = forest.leaves.shape, len(x)
    size = min(max(_MOST_WALKS // max(rows * width, 1), 1), len(forest.roots))
    groups = np.pad(forest.roots, (0, -len(forest.roots) % size), constant_values=~count).reshape(-1, size)
    leaves, columns = xp.asarray(forest.leaves, x.dtype), xp.asarray(forest.columns)

    def add_group(total: Array, roots: Any) -> tuple[Array, None]:
        reached = ~_walked(forest, x, xp.broadcast_to(roots, (rows, size)))
        leaf = xp.minimum(reached, count - 1)
        values = xp.where((reached < count)[..., None], leaves[leaf], NEUTRAL[aggregate])
        place = at(total)[xp.arange(rows)[:, None, None], columns[leaf][..., None] + xp.arange(width)]
        return getattr(place, aggregate if NEUTRAL[aggregate] else "add")(values), None

    return lax.scan(add_group, xp.full((rows, len(forest.bias)), NEUTRAL[aggregate], x.dtype), groups)[0]


def _walked(forest: Forest, x: Array, places: Array) -> Array:
    """The leaves that the rows reach from these places, which are [rows, trees]."""
    if not forest.features.size:
        return places
    features, tests, thresholds, missing, children = map(xp.asarray, forest[1:6])

    def descend(places: Array) -> Array:
        node = xp.maximum(places, 0)
        value, threshold, test = xp.take_along_axis(x, features[node], 1), thresholds[node], tests[node]
        side = xp.where(value < threshold, 0, xp.where(value > threshold, 2, 1))
        unordered = (test == TESTS.index("!=")) | (xp.isnan(value) & missing[node])
        passes = xp.where(xp.isnan(value) | xp.isnan(threshold), unordered, xp.asarray(_HOLDS)[test, side])
        return xp.where(places < 0, places, children[node, xp.where(passes, 0, 1)])

    return lax.while_loop(lambda places: xp.any(places >= 0), descend, places)

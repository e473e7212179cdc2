"""ONNX's two ways of listing the nodes and leaves of trees, as the tables of the `tree_ensemble` op."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.kernels.classical.trees import MOST_TARGETS, NEUTRAL, TESTS, Forest, require_within

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")  # In the order of TESTS.
MOST_LEAF_VALUES = 1 << 28
_MEMBER = _LEAF = len(MODES)  # The code after those: opset 5's for a set, and ours for a leaf.
_ID_BITS = 31


class Lists:
    """A node's attributes as vectors. One that is left out is empty."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self.attrs = attrs
        self._read = {"nodes_hitrates", "nodes_hitrates_as_tensor"}  # They are only hints.

    def get(self, name: str) -> Any:
        self._read.add(name)
        return self.attrs.get(name, ())

    def integers(self, name: str, count: int | None = None, *, optional: bool = False) -> np.ndarray:
        items = np.array(self.get(name))
        if items.size and items.dtype.kind not in "iu":
            raise GraphrtError(f"Its {name} must be integers.")
        return (
            np.zeros(count or 0, np.int64)
            if optional and not items.size
            else _sized(name, items, count).astype(np.int64)
        )

    def reals(self, name: str, count: int | None = None) -> np.ndarray:
        """float64 if the file has that, and else float32."""
        listed, tensor = self.get(name), self.get(f"{name}_as_tensor")
        items = tensor if len(tensor) else listed
        is_wide = isinstance(items, np.ndarray) and items.dtype == np.float64
        return _sized(name, np.array(items, np.float64 if is_wide else np.float32), count)

    def refuse_unread(self) -> None:
        if unknown := self.attrs.keys() - self._read:
            raise GraphrtError(f"The attribute {min(unknown)!r} is not supported.")


def _sized(name: str, items: np.ndarray, count: int | None) -> np.ndarray:
    if items.ndim != 1 or count not in (None, items.size):
        raise GraphrtError(f"Its {name} has {items.size:,} items, but the lists that go with it have {count}.")
    return items


def by_ids(lists: Lists, prefix: str, targets: int, aggregate: str) -> Forest:
    """Before opset 5, nodes and leaves share one list, and are named by a tree's id and an id within it."""
    trees = lists.integers("nodes_treeids")
    count, codes = len(trees), dict(zip((*MODES, "LEAF"), itertools.count()))
    names = lists.get("nodes_modes")
    if unknown := set(names) - codes.keys():
        raise GraphrtError(f"The mode {min(unknown)!r} is not supported. The modes are {', '.join(codes)}.")
    modes = _sized("nodes_modes", np.fromiter(map(codes.__getitem__, names), np.uint8), count)
    is_node = modes != _LEAF
    ids = _joined(trees, lists.integers("nodes_nodeids", count), "nodes_nodeids")
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    if not count or (ids[1:] == ids[:-1]).any():
        raise GraphrtError("It has no nodes, or two nodes of one tree with the same id.")
    places = np.where(is_node, np.cumsum(is_node) - 1, -np.cumsum(~is_node))

    def places_of(owners: np.ndarray, name: str, chosen: Any) -> np.ndarray:
        wanted = _joined(owners[chosen], lists.integers(name, len(owners))[chosen], name)
        found = np.minimum(np.searchsorted(ids, wanted), count - 1)
        if (absent := ids[found] != wanted).any():
            tree, node = divmod(int(wanted[absent][0]), 1 << _ID_BITS)
            raise GraphrtError(f"Its {name} hold {node}, which is out of range: tree {tree} has no such node.")
        return places[order[found]]

    children = np.stack([places_of(trees, f"nodes_{side}nodeids", is_node) for side in ("true", "false")], 1)
    owners = ~places_of(lists.integers(f"{prefix}_treeids"), f"{prefix}_nodeids", slice(None))
    columns, weights = lists.integers(f"{prefix}_ids", len(owners)), lists.reals(f"{prefix}_weights", len(owners))
    counted = owners >= 0  # Old converters gave inner nodes weights too, which count for nothing.
    if (prefix, targets) == ("target", 1):  # As in onnxruntime, only a leaf's first weight counts. skl2onnx repeats it.
        counted &= np.isin(np.arange(len(owners)), np.unique(owners, return_index=True)[1])
    leaves = _leaves(count - len(children), owners[counted], columns[counted], weights[counted], targets, aggregate)
    nodes = (
        lists.integers("nodes_featureids", count)[is_node],
        modes[is_node],
        lists.reals("nodes_values", count)[is_node],
        lists.integers("nodes_missing_value_tracks_true", count, optional=True)[is_node],
    )
    lists.refuse_unread()
    return _forest(places[np.sort(np.unique(trees, return_index=True)[1])], nodes, children, leaves, targets)


def _joined(trees: np.ndarray, ids: np.ndarray, name: str) -> np.ndarray:
    require_within(trees, 0, 1 << _ID_BITS, "Its trees' ids")
    require_within(ids, 0, 1 << _ID_BITS, f"Its {name}")
    return trees << _ID_BITS | ids


def by_positions(lists: Lists, targets: int, aggregate: str) -> Forest:
    """From opset 5 on, nodes and leaves have a list each."""
    modes, columns, roots = (
        lists.integers("nodes_modes"),
        lists.integers("leaf_targetids"),
        lists.integers("tree_roots"),
    )
    count, sides = len(modes), []
    require_within(modes, 0, _MEMBER + 1, "Its nodes_modes")
    require_within(roots, 0, count, "Its tree_roots")
    for side in ("true", "false"):
        index, is_leaf = lists.integers(f"nodes_{side}nodeids", count), lists.integers(f"nodes_{side}leafs", count) != 0
        require_within(index[is_leaf], 0, len(columns), f"Its nodes_{side}nodeids")
        require_within(index[~is_leaf], 0, count, f"Its nodes_{side}nodeids")
        sides.append(np.where(is_leaf, ~index, index))
    weights = lists.reals("leaf_weights", len(columns))
    leaves = _leaves(len(columns), np.arange(len(columns)), columns, weights, targets, aggregate)
    missing = lists.integers("nodes_missing_value_tracks_true", count, optional=True)
    nodes = lists.integers("nodes_featureids", count), modes, lists.reals("nodes_splits", count), missing
    nodes, children, moved = _without_sets(nodes, np.stack(sides, 1), lists.reals("membership_values"))
    lists.refuse_unread()
    return _forest(moved[roots], nodes, children, leaves, targets)


def _without_sets(nodes: Any, children: np.ndarray, members: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """A test for membership becomes a chain of tests for equality. Also gives where each old node now is."""
    is_set = nodes[1] == _MEMBER
    members = np.append(members, members.dtype.type(np.nan)) if members.size and not np.isnan(members[-1]) else members
    ends = np.flatnonzero(np.isnan(members))
    if len(ends) != is_set.sum():
        raise GraphrtError(f"Its membership_values hold {len(ends)} sets, but {is_set.sum()} nodes need one.")
    sizes, is_kept = np.diff(ends, prepend=-1) - 1, ~np.isnan(members)
    is_kept[ends[sizes == 0]] = True  # An empty set is a test against NaN.
    lengths = np.ones(len(children), np.int64)
    lengths[is_set] = np.maximum(sizes, 1)
    moved = np.cumsum(lengths) - lengths
    features, modes, thresholds, missing = (np.repeat(table, lengths) for table in nodes)
    thresholds[modes == _MEMBER] = members[is_kept]
    children = np.repeat(_renumbered(children, moved), lengths, 0)
    goes_on = np.setdiff1d(np.arange(len(children)), moved + lengths - 1)
    children[goes_on, 1] = goes_on + 1
    return (features, np.where(modes == _MEMBER, TESTS.index("=="), modes), thresholds, missing), children, moved


def _renumbered(places: np.ndarray, moved: np.ndarray) -> np.ndarray:
    return np.where(places < 0, places, moved[np.maximum(places, 0)])


def _leaves(
    count: int, owners: np.ndarray, columns: np.ndarray, weights: np.ndarray, targets: int, aggregate: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each leaf's values and first column: one value if no leaf has more, and else one for every target."""
    if not 1 <= targets <= MOST_TARGETS:
        raise GraphrtError(f"It has {targets} targets. That goes from 1 to {MOST_TARGETS:,}.")
    require_within(columns, 0, targets, "Its leaves' targets")
    first, width = np.zeros(count, np.int32), targets if np.bincount(owners).max(initial=0) > 1 else 1
    if count * width > MOST_LEAF_VALUES:
        raise GraphrtError(f"Its leaves have {count * width:,} values in all, and the limit is {MOST_LEAF_VALUES:,}.")
    if width == 1:
        first[owners] = columns
    values = np.full((count, width), NEUTRAL[aggregate], weights.dtype)
    {"min": np.minimum, "max": np.maximum}.get(aggregate, np.add).at(values, (owners, columns - first[owners]), weights)
    return values, first


def _forest(roots: np.ndarray, nodes: Any, children: np.ndarray, leaves: Any, targets: int) -> Forest:
    require_within(nodes[0], 0, 2**31 - 1, "Its nodes_featureids")
    if ((children >= 0) & (children <= np.arange(len(children))[:, None])).any():
        order = _parents_first(children)
        moved = np.argsort(order)
        roots, children = _renumbered(roots, moved), _renumbered(children[order], moved)
        nodes = [table[order] for table in nodes]
    real = np.result_type(nodes[2], leaves[0])
    tables = roots, *nodes, children, *leaves, np.zeros(targets)
    dtypes: tuple[Any, ...] = np.int32, np.int32, np.uint8, real, bool, np.int32, real, np.int32, real
    return Forest(*(table.astype(dtype) for table, dtype in zip(tables, dtypes, strict=True)))


def _parents_first(children: np.ndarray) -> list[int]:
    parents = np.bincount(children[children >= 0], minlength=len(children))
    order, waiting, pairs = np.flatnonzero(parents == 0).tolist(), parents.tolist(), children.tolist()
    for node in order:  # It grows meanwhile.
        for child in pairs[node]:
            if child >= 0:
                waiting[child] -= 1
                if not waiting[child]:
                    order.append(child)
    if len(order) < len(children):
        raise GraphrtError("One of its trees has a cycle: a node leads back to itself.")
    return order

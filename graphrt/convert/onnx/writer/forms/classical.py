"""Trees, categories, maps and support vectors."""

from typing import Any

import numpy as np

from graphrt.convert.onnx.trees import MODES
from graphrt.convert.onnx.writer import flow
from graphrt.convert.onnx.writer.graph import CLASSICAL, Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.errors import GraphrtError
from graphrt.ir import Tensor, TensorType
from graphrt.kernels.classical.features import COUPLING_ROUNDS, COUPLING_TOLERANCE, pairs_of
from graphrt.kernels.classical.trees import NEUTRAL, Forest

_PLURALS = {"string": "strings", "int64": "int64s", "float32": "floats"}
_MOST_COPIES = 64  # Of each node, on average, where branches or trees share some.


def _node(op_type: str, x: Value, type_: TensorType, **attrs: Any) -> Value:
    return x.g.add(op_type, [x], [type_], attrs, CLASSICAL)[0]


@writes("as_float")
def as_float(g: Graph, x: Value) -> Value:
    return x if x.dtype == "float64" else x.cast("float32")


@writes("tree_ensemble")
def tree_ensemble(g: Graph, x: Value, *, aggregate: str, dtype: str | None, **tables: Any) -> Value:
    forest = Forest.of(tables)
    if (dtype or x.dtype) == "float64":
        raise GraphrtError("Its result is float64, and ONNX's TreeEnsembleRegressor gives only float32.")
    trees, ids, places, children = _listed(forest)
    is_leaf, nodes = places < 0, np.where(places < 0, -1, places)
    values = forest.leaves[~places[is_leaf]]
    is_written = values != NEUTRAL[aggregate]
    is_written[:1, :1] |= not is_written.any()  # The lists cannot be empty.
    leaf, offset = np.nonzero(is_written)
    lists = {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_featureids": np.append(forest.features, 0)[nodes],
        "nodes_modes": np.array([*MODES, "LEAF"], object)[np.append(forest.tests, len(MODES))[nodes]],
        "nodes_missing_value_tracks_true": np.append(forest.missing, 0)[nodes],
        "nodes_truenodeids": children[:, 0],
        "nodes_falsenodeids": children[:, 1],
        "target_treeids": trees[is_leaf][leaf],
        "target_nodeids": ids[is_leaf][leaf],
        "target_ids": forest.columns[~places[is_leaf]][leaf] + offset,
    }
    reals = {"nodes_values": np.append(forest.thresholds, 0.0)[nodes], "target_weights": values[is_written]}
    is_wide = forest.bias.dtype == np.float64
    attrs: dict[str, Any] = {name: items.tolist() for name, items in (lists if is_wide else lists | reals).items()}
    attrs |= {f"{name}_as_tensor": items for name, items in reals.items() if is_wide}
    attrs |= {"n_targets": len(forest.bias), "aggregate_function": aggregate.replace("mean", "average").upper()}
    rows = x.cast("float64") if is_wide else g.op("as_float", x)
    y = _node("TreeEnsembleRegressor", rows, TensorType((None, len(forest.bias)), "float32"), **attrs)
    y = y + forest.bias if forest.bias.any() else y  # onnxruntime drops base_values where no leaf has a weight.
    return y.cast(dtype or x.dtype)


def _listed(forest: Forest) -> tuple[np.ndarray, ...]:
    """For each entry of ONNX's list: its tree, its id, the place that it stands for, and its children's ids.

    onnxruntime lets nodes share a child only if it is the one for passing their tests, so others are copied.
    """
    pairs, entries = forest.children.tolist(), list[list[int]]()
    most = _MOST_COPIES * (len(pairs) + len(forest.leaves) + len(forest.roots))
    for tree, root in enumerate(forest.roots.tolist()):
        first, shared, pending = len(entries), dict[int, int](), [(root, [0], 0)]
        while pending:
            place, parent, field = pending.pop()
            new = len(entries) - first
            parent[field] = shared.setdefault(place, new) if field == 3 else new
            if parent[field] == new:
                entries.append(entry := [tree, new, place, 0, 0])
                pending += [(pairs[place][0], entry, 3), (pairs[place][1], entry, 4)] if place >= 0 else []
            if len(entries) > most:
                raise GraphrtError("Its trees share so many nodes that ONNX's list of them would be too long.")
    table = np.array(entries)
    return *table[:, :3].T, table[:, 3:]


@writes("find")
def find(g: Graph, x: Value, *, keys: Tensor, strict: bool) -> Value:
    count = keys.array.size
    dtype = "int64" if "int" in keys.dtype else keys.dtype
    if dtype in _PLURALS and count:
        distinct, first = np.unique(keys.array, return_index=True)
        pairs = {f"keys_{_PLURALS[dtype]}": distinct.tolist(), "values_int64s": first.tolist()}
        found = _node("LabelEncoder", x.cast(dtype), TensorType(x.type.shape, "int64"), default_int64=count, **pairs)
        if dtype == "float32" and np.isnan(distinct[-1]):  # Before its version 4, LabelEncoder need not find NaN.
            found = x.apply("isnan").choose(int(first[-1]), found)
    else:
        wide, row = x.unsqueeze(-1), g.constant(keys.array.ravel())
        is_key = wide.equals(row) | (wide.apply("isnan") & row.apply("isnan"))
        found = is_key.choose(g.constant(range(count)), count).reduce("min", -1)
    return g.constant(range(count)).take(found) if strict else found  # An index out of range is an error.


@writes("swap_labels")
def swap_labels(g: Graph, x: Value, *, names: Tensor, numbers: Tensor, default_name: str, default_number: int) -> Value:
    type_ = TensorType(x.type.shape, "int64" if x.dtype == "string" else "string")
    pairs = {"cats_strings": names.array.tolist(), "cats_int64s": numbers.array.tolist()}
    x = x if x.dtype == "string" else x.cast("int64")
    return _node("CategoryMapper", x, type_, default_string=default_name, default_int64=default_number, **pairs)


@writes("zip_map")
def zip_map(g: Graph, scores: Value, *, labels: Tensor) -> Value:
    if labels.dtype not in ("int64", "string") or scores.dtype != "float32":
        raise GraphrtError("ONNX's ZipMap takes float32 scores, and int64 or string labels.")
    type_ = TensorType(None, "float32", sequence=True, keys=labels.dtype)
    return _node("ZipMap", scores, type_, **{f"classlabels_{_PLURALS[labels.dtype]}": labels.array.tolist()})


@writes("squared_distances")
def squared_distances(g: Graph, x: Value, y: Value) -> Value:
    a, b = x.cast("float64"), y.cast("float64")
    centre = b.reduce("mean", 0)
    a, b = a - centre, b - centre
    squares = (a * a).reduce("sum", 1, keepdims=True) + (b * b).reduce("sum", 1)
    return (squares - a @ (2 * b).transpose(1, 0)).apply("maximum", 0).cast(x.dtype)


@writes("couple_pairs")
def couple_pairs(g: Graph, wins: Value, *, classes: int) -> Value:
    same, above = np.eye(classes), np.triu(np.ones((classes, classes)), 1)
    beats = wins.take(pairs_of(classes), 1) * (above - above.T) + above.T
    q = (beats * beats).reduce("sum", 1, keepdims=True) * same - beats * beats.transpose(0, 2, 1)

    def slopes(p: Value) -> Value:
        pulls = (q * p.unsqueeze(1)).reduce("sum", 2)
        return pulls - (p * pulls).reduce("sum", 1, keepdims=True)

    def improve_class(i: Value, p: Value) -> list[Value]:
        change = -(slopes(p).take(i, 1) / q.take(i, 1).take(i, 1)).unsqueeze(1)
        return [(p + change * wins.like(same).take(i)) / (1 + change)]

    def improve(_: Value, p: Value) -> list[Value]:
        is_open = slopes(p).apply("abs").reduce("max", 1, keepdims=True) >= COUPLING_TOLERANCE / classes
        (better,) = flow.repeat(g.constant(classes), [p], improve_class)
        return [is_open.cast("int64").reduce("sum") > 0, is_open.choose(better, p)]

    start = wins.like(1 / classes).expand(wins.dim(0), [classes])
    return flow.loop(g, g.constant(COUPLING_ROUNDS), g.constant(True), [start], improve)[0]

"""The tree ensembles of ai.onnx.ml. Their lists are long, so NumPy checks them, and not their annotations."""

from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.encoders import Strings, classical_node, one_of
from graphrt.convert.onnx.ops.predictors import Transform, best_label, for_both_classes, label_above, transformed
from graphrt.convert.onnx.trees import MODES, Lists, by_ids, by_positions
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType
from graphrt.kernels.base import Ints
from graphrt.kernels.classical.trees import NEUTRAL, Forest

_AGGREGATES = {"AVERAGE": "mean", "SUM": "sum", "MIN": "min", "MAX": "max"}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_MOST_COPIES = 64  # Of each node, on average, where branches or trees share some.


@lowers("ai.onnx.ml.TreeEnsemble")
def read_tree_ensemble(
    node: Node,
    x: str,
    *,
    n_targets: int,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
    **lists: Any,
) -> str:
    aggregate, transform = list(_AGGREGATES.values())[aggregate_function], _TRANSFORMS[post_transform]
    scores = _scores(node, x, by_positions(Lists(lists), n_targets, aggregate), aggregate=aggregate)
    return transformed(node.b, scores, transform) if n_targets > 1 or transform == "PROBIT" else scores


def _scores(node: Node, x: str, forest: Forest, **attrs: Any) -> str:
    return node.b.op("tree_ensemble", node.b.op("expand", x, [1, 1]), **forest._asdict(), **attrs)


@writes("tree_ensemble")
def write_tree_ensemble(g: Writer, x: Value, *, aggregate: str, dtype: str | None, **tables: Any) -> Value:
    forest = Forest.of(tables)
    if (dtype or x.dtype) == "float64":
        raise GraphrtError("Its result is float64, and ONNX's TreeEnsembleRegressor gives only float32.")
    trees, ids, places, children = _tree_lists(forest)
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
    y = classical_node("TreeEnsembleRegressor", rows, TensorType((None, len(forest.bias)), "float32"), **attrs)
    y = y + forest.bias if forest.bias.any() else y  # onnxruntime drops base_values where no leaf has a weight.
    return y.cast(dtype or x.dtype)


def _tree_lists(forest: Forest) -> tuple[np.ndarray, ...]:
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


@lowers("ai.onnx.ml.TreeEnsembleRegressor")
def read_tree_ensemble_regressor(
    node: Node,
    x: str,
    *,
    n_targets: int,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    post_transform: Transform = "NONE",
    **attrs: Any,
) -> str:
    lists, aggregate = Lists(attrs), _AGGREGATES[aggregate_function]
    bias = lists.reals("base_values")
    forest = _with_bias(by_ids(lists, "target", n_targets, aggregate), bias)
    scores = _scores(node, x, forest, aggregate=aggregate, dtype="float32")
    return transformed(node.b, scores, post_transform) if n_targets > 1 or post_transform == "PROBIT" else scores


def _with_bias(forest: Forest, bias: np.ndarray) -> Forest:
    if bias.size not in (0, forest.bias.size):
        raise GraphrtError(f"It has {bias.size} base_values for {forest.bias.size} targets.")
    return forest._replace(bias=bias.astype(forest.bias.dtype)) if bias.size else forest


@lowers("ai.onnx.ml.TreeEnsembleClassifier")
def read_tree_ensemble_classifier(
    node: Node,
    x: str,
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: Transform = "NONE",
    **attrs: Any,
) -> tuple[str, str]:
    b, labels = node.b, one_of("labels", int64=classlabels_int64s, string=classlabels_strings)
    lists = Lists(attrs)
    bias = lists.reals("base_values")
    columns = np.unique(lists.integers("class_ids")).tolist()
    is_chance = bool((lists.reals("class_weights") >= 0).all())  # If one score stands for two classes; else a margin.
    if len(labels) == 2 and columns == [0]:
        score = _scores(node, x, _with_bias(by_ids(lists, "class", 1, "sum"), bias[:1]), dtype="float32")
        return label_above(b, score, 0.5 * is_chance, labels), for_both_classes(b, score, post_transform, is_chance)
    bias = np.append(bias, 0) if (len(labels), len(bias)) == (2, 1) else bias
    scores = _scores(node, x, _with_bias(by_ids(lists, "class", len(labels), "sum"), bias), dtype="float32")
    if len(labels) == 2 and columns == [1]:
        label = label_above(b, b.op("gather", scores, [1], axis=1), 0.5 * is_chance, labels)
    else:
        label = best_label(b, scores, labels)
    return label, transformed(b, scores, post_transform)

"""The tree ensembles of ai.onnx.ml. Their lists are long, so NumPy checks them, and not their annotations."""

from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.lowerings.encoders import Strings, one_of
from graphrt.convert.onnx.lowerings.predictors import Transform, best_label, for_both_classes, label_above, transformed
from graphrt.convert.onnx.registry import Node, lowers
from graphrt.convert.onnx.trees import Lists, by_ids, by_positions
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints
from graphrt.kernels.classical.trees import Forest

_AGGREGATES = {"AVERAGE": "mean", "SUM": "sum", "MIN": "min", "MAX": "max"}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def _scores(node: Node, x: str, forest: Forest, **attrs: Any) -> str:
    return node.b.op("tree_ensemble", node.b.op("expand", x, [1, 1]), **forest._asdict(), **attrs)


def _with_bias(forest: Forest, bias: np.ndarray) -> Forest:
    if bias.size not in (0, forest.bias.size):
        raise GraphrtError(f"It has {bias.size} base_values for {forest.bias.size} targets.")
    return forest._replace(bias=bias.astype(forest.bias.dtype)) if bias.size else forest


@lowers("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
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


@lowers("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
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


@lowers("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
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

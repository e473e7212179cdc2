"""Linear models and support vector machines of ai.onnx.ml, and what all its predictors do with their scores.

The standard says little about a classifier that has one score for two classes. There, this follows onnxruntime.
"""

import math
from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.encoders import Floats, Strings, one_of
from graphrt.errors import GraphrtError
from graphrt.ir import Builder
from graphrt.kernels.base import Ints
from graphrt.kernels.classical.features import COUPLING_ROUNDS, COUPLING_TOLERANCE, pairs_of

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
_LEAST_CHANCE = np.float32(1e-7)
_WINITZKI = 0.147  # The constant in his approximation of erf.


def transformed(b: Builder, scores: str, transform: str) -> str:
    if transform == "SOFTMAX_ZERO":  # Scores of zero take no part.
        counts = b.op("greater", b.op("abs", scores), b.scalar(1e-7, scores))
        return b.op("softmax", b.op("where", counts, scores, b.scalar(-math.inf, scores)))
    if transform == "PROBIT":
        return _probit(b, scores)
    return scores if transform == "NONE" else b.op("softmax" if transform == "SOFTMAX" else "sigmoid", scores)


def for_both_classes(b: Builder, score: str, transform: str, is_chance: bool) -> str:
    """Two columns from that of the second class, which holds probabilities or margins. Only LOGISTIC changes them."""
    if transform == "PROBIT":
        raise GraphrtError("PROBIT of one score for two classes is not supported.")
    other = b.op("affine", score, scale=-1, shift=int(is_chance and transform != "LOGISTIC"))
    both = b.op("concat", other, score, axis=1)
    return b.op("sigmoid", both) if transform == "LOGISTIC" else both


def best_label(b: Builder, scores: str, labels: np.ndarray) -> str:
    return b.op("gather", labels, b.op("argmax", scores, axis=1))


def label_above(b: Builder, score: str, threshold: float, labels: np.ndarray) -> str:
    """The second label where the one column of scores is above the threshold, and else the first."""
    above = b.op("greater", b.op("squeeze", score, [1]), np.float32(threshold))
    return b.op("gather", labels, b.op("cast", above, dtype="int64"))


@lowers("ai.onnx.ml.LinearRegressor")
def read_linear_regressor(
    node: Node,
    x: str,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: Transform = "NONE",
) -> str:
    y = _linear(node, x, coefficients, targets)
    y = node.b.op("add", y, _vector(node, "intercepts", intercepts, targets)) if intercepts else y
    return transformed(node.b, y, post_transform) if targets > 1 or post_transform == "PROBIT" else y


def _vector(node: Node, name: str, items: Floats, size: int) -> str:
    if len(items) != size:
        raise GraphrtError(f"It has {len(items)} {name}, but needs {size}.")
    return node.fitted(name)


def _linear(node: Node, x: str, coefficients: Floats, rows: int) -> str:
    return node.b.op("matmul", _rows(node.b, x), _matrix(node, "coefficients", coefficients, rows), transpose_b=True)


def _rows(b: Builder, x: str) -> str:
    """A float32 matrix. A vector is one row."""
    return b.op("as_matrix", b.op("expand", b.op("cast", x, dtype="float32"), [1, 1]))


def _matrix(node: Node, name: str, items: Floats, rows: int) -> str:
    if rows < 1 or not items or len(items) % rows:
        raise GraphrtError(f"Its {len(items)} {name} do not make {rows} rows.")
    return node.b.op("reshape", node.fitted(name), [rows, len(items) // rows])


@lowers("ai.onnx.ml.LinearClassifier")
def read_linear_classifier(
    node: Node,
    x: str,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,  # It tells how the model was trained.
    post_transform: Transform = "NONE",
) -> tuple[str, str]:
    b, labels = node.b, one_of("labels", int64=classlabels_ints, string=classlabels_strings)
    count = len(intercepts) or len(labels)
    scores = read_linear_regressor(node, x, coefficients=coefficients, intercepts=intercepts, targets=count)
    if count == len(labels) > 1:
        return best_label(b, scores, labels), transformed(b, scores, post_transform)
    if count != 1 or len(labels) != 2:
        raise GraphrtError(f"Its {count} scores do not fit its {len(labels)} labels.")
    return label_above(b, scores, 0, labels), for_both_classes(b, scores, post_transform, True)


@lowers("ai.onnx.ml.SVMRegressor")
def read_svm_regressor(
    node: Node,
    x: str,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: tuple[float, float, float] = (0, 0, 0),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Literal["NONE"] = "NONE",
    support_vectors: Floats = (),
) -> str:
    b = node.b
    if n_supports:
        x = _similarities(node, x, support_vectors, n_supports, kernel_type, kernel_params)
    y = b.op("add", _linear(node, x, coefficients, 1), _vector(node, "rho", rho, 1))
    return b.op("where", b.op("greater", y, np.float32(0)), np.float32(1), np.float32(-1)) if one_class else y


def _similarities(node: Node, x: str, vectors: Floats, count: int, kernel: str, params: Floats) -> str:
    """The kernel function of each row with each support vector."""
    b, (gamma, shift, degree) = node.b, params
    x, support = _rows(b, x), _matrix(node, "support_vectors", vectors, count)
    node.untrainable(node.fitted("support_vectors"))
    if kernel == "RBF":
        return b.op("exp", b.op("affine", b.op("squared_distances", x, support), scale=-gamma))
    products = b.op("matmul", x, support, transpose_b=True)
    if kernel == "LINEAR":
        return products
    products = b.op("affine", products, scale=gamma, shift=shift)
    return b.op("tanh", products) if kernel == "SIGMOID" else b.op("pow", products, np.float32(degree))


@lowers("ai.onnx.ml.SVMClassifier")
def read_svm_classifier(
    node: Node,
    x: str,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    kernel_params: tuple[float, float, float] = (0, 0, 0),
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[str, str]:
    b, labels = node.b, one_of("labels", int64=classlabels_ints, string=classlabels_strings)
    classes, pairs = len(labels), len(labels) * (len(labels) - 1) // 2
    if not any(vectors_per_class):
        scores = b.op("add", _linear(node, x, coefficients, classes), b.op("slice", node.fitted("rho"), [0], [1]))
        label = best_label(b, scores, labels)
        if classes == 2 and not prob_a:  # Any high score counts for the second class.
            least = np.float32(0.5) if min(coefficients) >= 0 else np.nextafter(np.float32(0), np.float32(1))
            is_high = b.op("greater_equal", b.op("reduce_max", scores, [1]), least)
            label = b.op("where", is_high, labels[1:], label)
        return label, transformed(b, scores, post_transform)
    if classes < 2 or len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise GraphrtError(f"Its vectors_per_class, {list(vectors_per_class)}, do not fit its {classes} labels.")
    offsets = _vector(node, "rho", rho, pairs)
    similarities = _similarities(node, x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    weights = _matrix(node, "coefficients", coefficients, classes - 1)
    scores = b.op("add", _duels(b, similarities, weights, vectors_per_class), offsets)
    label = best_label(b, _votes(b, scores, classes), labels)
    if prob_a:
        slope, shift = _vector(node, "prob_a", prob_a, pairs), _vector(node, "prob_b", prob_b, pairs)
        node.untrainable(slope, shift)
        wins = b.op("sigmoid", b.op("neg", b.op("add", b.op("mul", scores, slope), shift)))
        scores = b.op("couple_pairs", b.op("clip", wins, _LEAST_CHANCE, 1 - _LEAST_CHANCE), classes=classes)
    elif classes == 2:
        return label, for_both_classes(b, scores, post_transform, post_transform != "NONE")
    return label, transformed(b, scores, post_transform)


def _duels(b: Builder, similarities: str, weights: str, sizes: Ints) -> str:
    """The score of each pair of classes. A class's vectors have a row of `weights` for each other class."""
    classes = len(sizes)
    parts = [b.ops("split", value, list(sizes), axis=1, outputs=classes) for value in (similarities, weights)]
    sums = b.op("concat", *(b.op("matmul", *pair, transpose_b=True) for pair in zip(*parts, strict=True)), axis=1)
    first, second = np.triu_indices(classes, 1)
    shares = first * (classes - 1) + second - 1, second * (classes - 1) + first
    return b.op("add", *(b.op("gather", sums, share, axis=1) for share in shares))


def _votes(b: Builder, scores: str, classes: int) -> str:
    """How many duels each class wins. A positive score is a win for the first of its pair."""
    is_positive = b.op("cast", b.op("greater", scores, np.float32(0)), dtype="float32")
    signs = np.sign(np.arange(classes) - np.arange(classes)[:, None]).astype(np.float32)
    balance = b.op("reduce_sum", b.op("mul", b.op("gather", is_positive, pairs_of(classes), axis=1), signs), [2])
    return b.op("add", balance, np.arange(classes, dtype=np.float32))


@writes("couple_pairs")
def write_couple_pairs(g: Writer, wins: Value, *, classes: int) -> Value:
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
        (better,) = g.repeat(g.constant(classes), [p], improve_class)
        return [is_open.cast("int64").reduce("sum") > 0, is_open.choose(better, p)]

    start = wins.like(1 / classes).expand(wins.dim(0), [classes])
    return g.loop(g.constant(COUPLING_ROUNDS), g.constant(True), [start], improve)[0]


@writes("squared_distances")
def write_squared_distances(g: Writer, x: Value, y: Value) -> Value:
    a, b = x.cast("float64"), y.cast("float64")
    centre = b.reduce("mean", 0)
    a, b = a - centre, b - centre
    squares = (a * a).reduce("sum", 1, keepdims=True) + (b * b).reduce("sum", 1)
    return (squares - a @ (2 * b).transpose(1, 0)).apply("maximum", 0).cast(x.dtype)


def _probit(b: Builder, p: str) -> str:
    """As onnxruntime and ONNX's reference approximate it, to about 0.2%."""
    x = b.op("affine", p, scale=2, shift=-1)
    log = b.op("log1p", b.op("neg", b.op("mul", x, x)))
    v = b.op("affine", log, scale=0.5, shift=2 / (math.pi * _WINITZKI))
    scaled = b.op("affine", log, scale=-1 / _WINITZKI)
    square = b.op("sub", b.op("sqrt", b.op("add", b.op("mul", v, v), scaled)), v)
    return b.op("mul", b.op("sign", x), b.op("sqrt", b.op("affine", b.op("relu", square), scale=2)))

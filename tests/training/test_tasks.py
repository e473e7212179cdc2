"""Which task a model and its targets mean, and its figures against NumPy's."""

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.training.dataset import dataset_for
from graphrt.training.tasks import task_for

RNG = np.random.default_rng(0)
X = RNG.normal(size=(7, 3, 3)).astype("float32") * 3
LABELS = RNG.integers(0, 3, (7, 3))
BITS = RNG.integers(0, 2, (7, 3, 3))


def figures(ops, targets, asked=None, x=X):
    """Those of the model that applies `ops` to its input. Batches of 4 do not divide the 7 examples."""
    b = graphrt.Builder()
    value = b.op("mul", b.input("x", None, "float32"), b.param("w", [1], "float32"))
    for kind, attrs in ops:
        value = b.op(kind, value, **attrs)
    b.output("y", value)
    model = graphrt.Model(b.build(), {"w": np.ones(1, "float32")})
    data = dataset_for(model.program, {"x": x, "y": targets}, None)
    task = task_for(model, "y", data, 4, asked)
    return list(task.figures(task.model, data, 4).values())


def cross_entropy(logits, axis):
    logits = np.moveaxis(logits.astype("float64"), axis, -1)
    chosen = np.take_along_axis(logits, LABELS[..., None], -1)[..., 0]
    return [np.mean(np.logaddexp.reduce(logits, -1) - chosen), np.mean(logits.argmax(-1) == LABELS)]


@pytest.mark.parametrize(
    ("ops", "axis"),
    [
        ([], -1),
        ([("softmax", {})], -1),
        ([("softmax", {"axis": 1}), ("identity", {})], 1),
        ([("log_softmax", {"axis": 1})], 1),
        ([("softmax", {"axis": 1}), ("transpose", {"perm": (0, 2, 1)})], 1),
    ],
)
def test_class_numbers_are_scored_on_the_logits(ops, axis):
    x = X * 100  # Many probabilities round to 0.
    np.testing.assert_allclose(figures(ops, LABELS, x=x), cross_entropy(x, axis), rtol=1e-5)


@pytest.mark.parametrize(
    ("ops", "targets", "asked"),
    [
        ([("softmax", {})], np.eye(3)[LABELS], None),
        ([], np.eye(3, dtype=int)[LABELS], None),
        ([], LABELS[..., None].astype("uint8"), None),
        ([], LABELS.astype(float), "classification"),
    ],
)
def test_labels_in_other_forms_give_the_same_figures(ops, targets, asked):
    np.testing.assert_allclose(figures(ops, targets, asked), cross_entropy(X, -1), rtol=1e-5)


@pytest.mark.parametrize(("ops", "dtype"), [([], bool), ([("sigmoid", {})], int), ([("sigmoid", {})], float)])
def test_yes_or_no_targets(ops, dtype):
    expected = [np.mean(np.logaddexp(0, np.where(BITS, -X, X))), np.mean((X > 0) == BITS)]
    np.testing.assert_allclose(figures(ops, BITS.astype(dtype)), expected, rtol=1e-5)


def test_booleans_are_the_labels_of_two_classes():
    x, labels = X[:, 0, :2], BITS[:, 0, 0]
    np.testing.assert_equal(figures([], labels.astype(bool), x=x), figures([], labels, x=x))


def test_regression_does_not_broadcast_a_column_against_a_row():
    x, y = X[:, 0, :1], X[:, 1, 0]
    np.testing.assert_allclose(figures([], y, x=x), [np.mean((x[:, 0] - y) ** 2), np.mean(abs(x[:, 0] - y))], rtol=1e-5)


@pytest.mark.parametrize(
    ("ops", "targets", "message"),
    [
        ([], LABELS + 1, "has the label 3, but the model's classes are 0 to 2"),
        ([], LABELS - 1, "has the label -1"),
        ([("softmax", {})], LABELS + 0.5, r"has the label \d\.5"),
        ([], LABELS[:, :2], "without the axis of the classes"),
        ([], LABELS.astype(float), "use --task classification"),
        ([], BITS * 5, "use --task regression"),
        ([("softmax", {})], BITS, "must sum to 1"),
        ([("cast", {"dtype": "int32"})], LABELS, "int32, which has no gradient"),
    ],
)
def test_targets_that_do_not_fit_are_explained(ops, targets, message):
    with pytest.raises(GraphrtError, match=message):
        figures(ops, targets)

"""Which task a model and its targets mean, and its figures against NumPy's."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.tasks import embeddings, recognition
from graphrt.tasks.arrays import table_of
from graphrt.tasks.fits import fit_for, giving_logits

RNG = np.random.default_rng(0)
X = RNG.normal(size=(7, 3, 3)).astype("float32") * 3
LABELS = RNG.integers(0, 3, (7, 3))
BITS = RNG.integers(0, 2, (7, 3, 3))


def model_and_data(ops, targets, x=X):
    """The model applies `ops` to its input."""
    b = graphrt.Builder()
    value = b.op("mul", b.input("x", None, "float32"), b.param("w", [1], "float32"))
    for kind, attrs in ops:
        value = b.op(kind, value, **attrs)
    b.output("y", value)
    model = graphrt.Model(b.build(), {"w": np.ones(1, "float32")})
    return model, table_of(model.program, {"x": x, "y": targets}, None, None).dataset(np.arange(len(x)))


def figures(ops, targets, asked=None, x=X):
    """As in training. Batches of 4 do not divide the 7 examples."""
    model, data = model_and_data(ops, targets, x)
    fit = fit_for(model, "y", model.run({"x": x})["y"], targets, asked)
    return list(replace(fit, squashed=False).figures(giving_logits(model, "y"), data, 4).values())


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


def test_an_ignored_label_counts_for_nothing_and_classes_weigh_as_asked():
    labels = np.where(BITS[..., 0], LABELS, -100)
    model, data = model_and_data([], labels)
    task, kept = fit_for(model, "y", X, labels, None, -100), labels >= 0
    balanced = (task := task.weighted(labels, "balanced")).class_weights
    np.testing.assert_allclose(balanced * np.bincount(labels[kept]), kept.sum() / 3)
    losses = (np.logaddexp.reduce(X, -1) - np.take_along_axis(X, LABELS[..., None], -1)[..., 0])[kept]
    expected = np.average(losses, weights=balanced[labels[kept]]), np.mean((X.argmax(-1) == LABELS)[kept])
    np.testing.assert_allclose(list(task.figures(model, data, 4).values()), expected, rtol=1e-5)
    loss, metrics = jax.jit(task.loss)({"y": X}, labels)
    np.testing.assert_allclose([loss, metrics["accuracy"]], expected, rtol=1e-5)


def test_a_lines_loss_sums_over_its_alignments_and_its_accuracy_is_of_the_whole_text():
    logits = (
        RNG.normal(size=(4, 4, 3)).astype("float32")
        + 9 * np.eye(3)[[[1, 0, 1, 0], [1, 1, 0, 0], [0, 2, 2, 1], [2] * 4]]
    )
    texts, chances = [[1, 1], [1, 1], [2, 1], [2]], np.zeros(4)
    logs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    for path in itertools.product(range(3), repeat=4):
        read = [best for best, _ in itertools.groupby(path) if best]
        chances += np.exp(logs[:, range(4), path].sum(1)) * [read == text for text in texts]
    loss, metrics = jax.jit(recognition._loss)(logits, np.array([[1, 1], [1, 1], [2, 1], [2, 0]]))
    assert loss == pytest.approx(-np.log(chances).mean(), rel=1e-4) and metrics == {"line accuracy": 0.75}


def test_pairs_that_share_a_text_are_not_rivals():
    angles = np.array([0, 0.1, 0.5, 0.2, 0.2, 1.5])  # The first two pairs have the same second text.
    vectors = np.stack([np.cos(angles), np.sin(angles)], 1) * np.arange(1, 7)[:, None]
    loss, metrics = jax.jit(embeddings._loss)(vectors.astype("float32"), np.array([[0, 3], [1, 3], [2, 4]]))
    scores = np.exp(20 * np.cos(angles[:3, None] - angles[3:])) * [[1, 0, 1], [0, 1, 1], [1, 1, 1]]
    expected = -np.log([scores.diagonal() / scores.sum(axis) for axis in (0, 1)]).mean()
    assert (loss, metrics["recall at 1"]) == pytest.approx((expected, 2 / 3), rel=1e-4)

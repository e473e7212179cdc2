"""Epochs: held-out figures, the best weights, stopping early, and all of those over a resume."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.training.batches import held_apart
from graphrt.training.history import History, direction
from graphrt.training.state import model_weights
from tests.training.models import classifier, cross_entropy, line_batch, linear, squared_error, token_batch
from tests.training.test_loop import descend

BATCHES = [line_batch(0), line_batch(1)]
# Training passes through these targets, at about half of its way.
HELD_OUT = [(inputs, targets / 2) for inputs, targets in (line_batch(2, size=40), line_batch(3, size=3))]


def with_metric(outputs, targets):
    return squared_error(outputs, targets), {"error": jnp.abs(outputs["y"] - targets).mean()}


def train(**options):
    options = {"steps": 60, "validation": HELD_OUT, "progress": False} | options
    return graphrt.train(linear(), with_metric, BATCHES, optax.sgd(0.1), **options)


def test_the_best_epoch_is_kept_and_a_resumed_run_remembers_it(tmp_path):
    x, y = np.concatenate([inputs["x"] for inputs, _ in HELD_OUT]), np.concatenate([y for _, y in HELD_OUT])
    fits = [descend(BATCHES * epoch, 0.1) for epoch in range(1, 31)]
    losses = [np.mean((x @ w + b - y) ** 2) for w, b, _ in fits]
    best, seen, path = int(np.argmin(losses)), [], tmp_path / "run"
    assert 0 < best < 20

    first = train(patience=3, checkpoint=path, callback=lambda row: seen.append(row) or row["epoch"] == best + 2)
    assert len(first.losses) == 2 * (best + 2)
    trained = train(patience=3, checkpoint=path, callback=seen.append)
    assert seen == trained.epochs and len(seen) == best + 4 and trained.best == seen[best]
    np.testing.assert_allclose([row["validation_loss"] for row in seen], losses[: best + 4], rtol=1e-5)
    w, b, steps = fits[best]
    assert trained.best["validation_error"] == pytest.approx(np.abs(x @ w + b - y).mean(), rel=1e-5)
    assert trained.best["loss"] == pytest.approx(np.mean(steps[-2:]), rel=1e-5)
    np.testing.assert_allclose(trained.params["w"], w, rtol=1e-5)
    np.testing.assert_equal(model_weights(path, lambda: (linear().program, {})), trained.params)
    assert train(patience=3, checkpoint=path).losses == trained.losses


def test_a_share_is_scored_and_not_trained_on():
    trained = train(validation=0.5, steps=3)
    w, b, _ = descend(BATCHES[:1] * 3, 0.1)
    expected = np.mean((BATCHES[1][0]["x"] @ w + b - BATCHES[1][1]) ** 2)
    assert trained.epochs[-1]["validation_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("labels", [np.arange(50) // 10, np.arange(50) % 5, np.arange(50).clip(45)])
def test_a_share_leaves_every_class_to_train_on(labels):
    kept, held = held_apart([({}, np.full(4, label)) for label in labels], 0.2, spread=True)
    assert len(held) == 10 and {targets[0] for _, targets in kept} == set(labels)


def test_a_share_that_would_take_a_whole_class_is_refused():
    with pytest.raises(GraphrtError, match="Shuffle the examples"):
        held_apart([({}, np.full(4, label)) for label in range(5)], 0.2, spread=True)


def test_a_direction_is_known_or_given():
    assert [direction(name, None) for name in ("mse", "word_error_rate", "top5_accuracy", "f1")] == [
        *["lower"] * 2,
        *["higher"] * 2,
    ]
    assert direction("neg_loss", "higher") == "higher"
    for name in ("neg_loss", "accuracy_drop", "score"):
        with pytest.raises(GraphrtError, match="Say which way"):
            direction(name, None)


def test_a_frozen_front_follows_batches_that_are_reordered_and_changed():
    def run(kind):
        batches = [token_batch(step) for step in range(3)]

        def change(_):
            batches.reverse()
            for array in (batches[0][0]["ids"], batches[0][1]):
                array[:] = np.roll(array, 1)

        given = batches if kind is list else lambda step: batches[step % 3]
        options = {"steps": 9, "epoch_steps": 3, "fetch": ["logits"], "freeze": "body.*", "progress": False}
        return graphrt.train(classifier(), cross_entropy, given, optax.sgd(0.5), callback=change, **options).losses

    np.testing.assert_allclose(run(list), run("a function, which has no front"), rtol=1e-5)


def test_an_accuracy_is_best_when_highest_and_the_loss_breaks_ties():
    history = History("accuracy", better="higher")
    for accuracy, loss in [(np.nan, 0), (0.5, 1), (0.9, 3), (0.9, 2), (1, np.inf), (0.8, 0)]:
        history.losses.append(0)
        history.add_epoch({"step": history.steps}, {"loss": loss, "accuracy": accuracy}, {"w": history.steps})
    assert history.best == {"w": 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": iter(HELD_OUT)}, "read again in each epoch"),
        ({"validation": 0.9}, "leaves none to train on"),
        ({"validation": None, "patience": 2}, "need `validation`"),
        ({"monitor": "accuracy"}, "the figures are 'error', 'loss'"),
        ({"lora": 0}, "`lora` must be a positive integer"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(GraphrtError, match=message):
        train(**options)

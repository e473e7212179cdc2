import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import graphrt
from graphrt import GraphrtError
from tests.training.models import classifier, cross_entropy, line_batch, linear, squared_error, token_batch


def train(*args, **options):
    return graphrt.train(*args, **{"progress": False} | options)


def descend(batches, rate):
    """Gradient descent on the linear model, in NumPy."""
    w, b, losses = np.zeros((3, 2)), np.zeros(2), []
    for inputs, targets in batches:
        error = inputs["x"] @ w + b - targets
        losses.append(np.mean(error**2))
        w, b = w - rate * 2 * inputs["x"].T @ error / error.size, b - rate * 2 * error.sum(0) / error.size
    return w, b, losses


@pytest.mark.parametrize("device", ["cpu", "cpu:1", "mesh"])
def test_steps_are_those_of_gradient_descent(device):
    batches = [line_batch(0), line_batch(1), line_batch(2, size=5)]  # Two devices do not divide the last.
    model = linear(device=Mesh(jax.devices("cpu"), "data") if device == "mesh" else device)
    trained = train(model, squared_error, batches, optax.sgd(0.1), steps=7)
    w, b, losses = descend((batches * 3)[:7], 0.1)
    np.testing.assert_allclose(trained.params["w"], w, rtol=1e-5)
    np.testing.assert_allclose(trained.params["b"], b, rtol=1e-5)
    np.testing.assert_allclose(trained.losses, losses, rtol=1e-5)


def test_on_a_mesh_the_batch_is_split():
    seen = []

    def loss(outputs, targets):
        jax.debug.inspect_array_sharding(outputs["y"], callback=seen.append)
        return squared_error(outputs, targets)

    train(linear(device=Mesh(jax.devices("cpu"), "data")), loss, [line_batch(0)], optax.sgd(0.1))
    assert seen[0].shard_shape((8, 2)) == (8 // len(jax.devices("cpu")), 2)


def test_the_callers_arrays_and_the_model_are_left_alone():
    model = classifier()
    model.params["head.w"] = jnp.asarray(model.params["head.w"])
    head, (inputs, labels) = jnp.ones(2), jax.tree.map(jnp.asarray, token_batch())
    before, output = jax.tree.map(np.array, model.params), model.run(inputs)["p"]

    def loss(outputs, labels, extra):
        return cross_entropy({"logits": outputs["logits"] * extra["scale"]}, labels)

    # This optimiser's state starts as the parameters themselves, so each buffer could be donated twice.
    optimizer = optax.contrib.schedule_free_adamw(0.1)
    trained = train(model, loss, [(inputs, labels)], optimizer, steps=3, fetch=["logits"], extra={"scale": head})
    assert not np.array_equal(trained.params["head.w"], before["head.w"])
    np.testing.assert_equal(jax.tree.map(np.array, model.params), before)
    np.testing.assert_array_equal(model.run(inputs)["p"], output)
    np.testing.assert_array_equal(head, [1, 1])


@pytest.mark.parametrize(
    ("freeze", "changed"),
    [((), {"body.table", "body.w[0]", "head.w"}), ("body.*", {"head.w"}), (["body.w[0]", "*.w"], {"body.table"})],
)
def test_only_trainable_parameters_that_are_not_frozen_change(freeze, changed):
    model = classifier()
    trained = train(model, cross_entropy, [token_batch()], optax.adamw(0.1), fetch=["logits"], freeze=freeze)
    assert list(trained.params) == list(model.params)
    assert {name for name, value in model.params.items() if (trained.params[name] != value).any()} == changed


def test_a_new_head_learns_on_an_intermediate_value():
    def loss(outputs, labels, extra):
        return cross_entropy({"logits": outputs["features"] @ extra["new"]}, labels)

    model, ids = classifier(), np.arange(10)
    batches, extra = [({"ids": ids}, ids % 3)], {"new": np.zeros((4, 3))}
    trained = train(model, loss, batches, optax.adamw(0.05), steps=80, fetch=["features"], extra=extra)
    features = graphrt.Model(model.program, trained.params).run({"ids": ids}, ["features"])["features"]
    np.testing.assert_array_equal((features @ trained.extra["new"]).argmax(1), ids % 3)
    np.testing.assert_array_equal(trained.params["head.w"], model.params["head.w"])  # Unused, so it does not decay.


def test_the_loss_gets_the_parameters_and_a_new_key_each_step():
    def loss(outputs, targets, params, key):
        return params["b"][0] + jax.random.uniform(key)

    first, second = (train(linear(), loss, line_batch, optax.sgd(1.0), steps=3, seed=seed) for seed in (0, 1))
    np.testing.assert_array_equal(first.params["b"], [-3, 0])
    assert len({round(value + step, 4) for run in (first, second) for step, value in enumerate(run.losses)}) == 6


def test_float16_weights_take_updates_too_small_for_float16():
    model = linear("float16")
    model.params["b"] = np.ones(2, "float16")
    batches = [({"x": np.zeros((1, 3), "float16")}, None)]
    trained = train(model, lambda outputs, _: outputs["y"].sum(), batches, optax.adam(1e-4), steps=100)
    assert trained.params["b"].dtype == np.float16
    np.testing.assert_allclose(trained.params["b"], 0.99, atol=1e-3)


def test_float64_needs_the_callers_flag():
    batches = [({"x": np.ones((1, 3))}, np.full((1, 2), 1 + 2.0**-40))]
    with pytest.raises(GraphrtError, match="64-bit mode is off"):
        train(linear("float64"), squared_error, batches, optax.sgd(1.0))
    with jax.enable_x64(True):
        trained = train(linear("float64"), squared_error, batches, optax.sgd(1.0))
    np.testing.assert_array_equal(trained.params["b"], [1 + 2.0**-40] * 2)


def test_the_bar_shows_the_loss(capsys):
    trained = graphrt.train(linear(), squared_error, [line_batch(0)], optax.sgd(0.1))
    shown = capsys.readouterr()
    assert "1/1" in shown.err and f"loss={trained.losses[0]:.4g}" in shown.err and not shown.out


def test_an_iterator_that_ends_early_warns_and_keeps_the_work():
    with pytest.warns(UserWarning, match="after 2 of 5 steps"):
        trained = train(linear(), squared_error, map(line_batch, range(2)), optax.sgd(0.1), steps=5)
    assert len(trained.losses) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"freeze": "bodi.*"}, r"'bodi\.\*' freezes nothing.*'body"),
        ({"freeze": "*"}, "nothing to train"),
        ({"fetch": ["logit"]}, "Close names: 'logits'"),
        ({"extra": {"head.w": np.ones(2)}}, "cannot name an extra parameter"),
        ({"extra": {"new": np.ones(2, int)}}, "Only floats"),
        ({"extra": {"new": np.ones(2)}}, "no argument named `extra`"),
        ({"steps": 0}, "positive integer"),
        ({"optimizer": optax.adam}, "must be an optax optimiser"),
        ({"loss": lambda outputs: 0}, r"must take \(outputs, targets\)"),
        ({"loss": lambda outputs, _: outputs["logits"]}, r"one float.*float32\[10, 2\]"),
        ({"batches": token_batch}, "Pass `steps`"),
        ({"batches": token_batch()}, "is a dict, not a pair"),
        ({"batches": [], "steps": 3}, "is empty"),
        ({"batches": [({"tokens": [1]}, [1])]}, "no input 'tokens'"),
        ({"batches": [({"ids": np.ones(2, "float32")}, [1, 1])]}, "'ids' must be int64"),
        ({"batches": [({"ids": np.array([2**32 + 1])}, [1])]}, "'ids' holds 4294967297, which does not fit int32"),
        ({"batches": [({"ids": [1]}, np.array([2**32 + 1]))]}, "target holds 4294967297"),
        ({"batches": [({"ids": [1]}, [1]), ({"ids": [10]}, [1])]}, "step 1: gather op .* out of range"),
        ({"batches": [({"ids": [10]}, [1])], "recompute": True}, "step 0: gather op .* out of range"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"loss": cross_entropy, "batches": [token_batch()], "optimizer": optax.sgd(0.1), "fetch": ["logits"]}
    with pytest.raises(GraphrtError, match=message):
        train(classifier(), **arguments | change)


def test_a_shape_that_depends_on_data_is_refused_by_op():
    b = graphrt.Builder()
    y = b.op("mul", b.input("x", [4], "float32"), b.param("w", [4], "float32"))
    b.output("y", b.op("gather", y, b.op("nonzero", y)))
    model = graphrt.Model(b.build(), {"w": np.ones(4, "float32")})
    with pytest.raises(GraphrtError, match=r"nonzero op.*Pass `fetch`"):
        train(model, squared_error, [({"x": np.ones(4)}, 0.0)], optax.sgd(0.1))

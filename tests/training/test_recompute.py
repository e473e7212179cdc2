"""Recomputation and donation, judged by XLA's own account of a compiled step's memory."""

import jax
import numpy as np
import optax
import pytest

import graphrt
from graphrt.runtime.plan import seed_data
from graphrt.training.state import initial
from graphrt.training.step import Step
from tests.training.models import squared_error

LAYERS = 25
BATCH = {"x": np.random.default_rng(0).normal(size=(2048, 16)).astype("float32")}, 1.0


@pytest.fixture(scope="module")
def model():
    """Residual layers. The last op needs a shape that the first one computed, so a constant crosses every cut."""
    b, rng = graphrt.Builder(), np.random.default_rng(0)
    x = b.input("x", ["batch", 16], "float32")
    shape = b.op("shape", x)
    for i in range(LAYERS):
        x = b.op("add", x, b.op("tanh", b.op("matmul", x, b.param(f"w{i}", [16, 16], "float32"))))
    b.output("y", b.op("reshape", x, shape))
    return graphrt.Model(b.build(), {f"w{i}": rng.normal(0, 0.05, (16, 16)) for i in range(LAYERS)})


def memory(model, recompute):
    step = Step(model.program, model._options, squared_error, optax.sgd(0.1), frozenset(), recompute)
    state = initial(model.params, {}, step.optimizer, seed_data(0), step.options.device)
    return step.compile(state, {}, *step.arguments(BATCH)).memory_analysis()


def test_recomputing_halves_the_memory_and_the_state_is_donated(model):
    plain, recomputing = memory(model, False), memory(model, True)
    assert recomputing.temp_size_in_bytes < plain.temp_size_in_bytes / 2
    assert plain.alias_size_in_bytes >= sum(value.nbytes for value in model.params.values())


def test_recomputing_gives_the_gradient(model):
    gradients = jax.jit(jax.grad(lambda params: squared_error(model.apply(params, BATCH[0]), 1.0)))(model.params)
    trained = graphrt.train(model, squared_error, [BATCH], optax.sgd(1.0), recompute=True, progress=False)
    for name, value in model.params.items():
        np.testing.assert_allclose(value - trained.params[name], gradients[name], atol=1e-6)

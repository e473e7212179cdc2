"""Off the CPU, the fusions run too, and 16-bit sums do not overflow. The CPU stands in, with a GPU's passes."""

import jax
import numpy as np
import pytest

import graphrt
from graphrt.passes.pipeline import Goal, optimize
from tests.passes.formulas import FORMULAS, Writer, written
from tests.passes.fusing import kinds


@pytest.fixture
def as_gpu(registries):
    graphrt.register_device("as-gpu", jax.devices("cpu")[0], fallback="gpu")
    return "as-gpu"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("kind", FORMULAS)
def test_every_formula_is_fused(kind, dtype):
    for formula in FORMULAS[kind]:
        assert kinds(optimize(written(formula, dtype).b.build(), Goal(target="gpu")))[kind], formula.__name__


@pytest.mark.parametrize("optimized", [True, False])
def test_a_norm_whose_numbers_are_parameters_does_not_overflow(as_gpu, optimized):
    b, params = graphrt.Builder(), {"two": np.float16(2), "epsilon": np.float16(1e-5), "w": np.eye(4, dtype="float16")}
    two, epsilon, w = (b.param(name, value.shape, "float16") for name, value in params.items())
    x = b.input("x", [1, 4], "float16")
    mean = b.op("unsqueeze", b.op("reduce_mean", b.op("pow", x, two), [-1]), [-1])
    b.output("y", b.op("matmul", b.op("div", x, b.op("sqrt", b.op("add", mean, epsilon))), w))
    x = np.array([[900, 1, -2, 3]])
    found = graphrt.Model(b.build(), params, as_gpu, optimize=optimized).run({"x": x})["y"]
    np.testing.assert_allclose(found, x / np.sqrt(np.mean(x**2)), rtol=2e-3)
    product = optimize(b.build(), Goal(target="gpu")).ops[-1]
    assert (product.kind, product.inputs[1], found.dtype) == ("matmul", "w", np.float16)


def test_attention_keeps_its_scores_in_float32(as_gpu):
    w = Writer("float16")
    q, k, v, mask = w.input(2, 3, 4), w.input(2, 4, 5), w.input(2, 5, 4), w.input(5)
    w.b.output("y", (w.softmax(q @ k / 2.0 + mask) @ v).name)
    inputs = w.inputs | {name: w.inputs[name] * 300 for name in (q.name, k.name)}
    q, k, v, mask = (value.astype(float) for value in inputs.values())
    assert np.abs(q @ k).max() > 65504
    expected = np.asarray(jax.nn.softmax(q @ k / 2 + mask)) @ v
    np.testing.assert_allclose(graphrt.Model(w.b.build(), {}, as_gpu).run(inputs)["y"], expected, atol=5e-3)

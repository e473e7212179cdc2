"""Every op's gradient against central differences in float64. The rows are in gradient_rows.py."""

import jax
import numpy as np
import pytest

import graphrt
from graphrt.ir.schema import every_signature
from tests.kernels.gradient_rows import EDGES, NO_GRADIENT, ROWS, TIES, fixed

STEP = 1e-7  # Where the second derivative jumps, as in softsign at 0, the difference is off by about this.
REWRITTEN = {"conv", "conv_transpose", "max_pool", "avg_pool", "batch_norm", "matmul", "resize"}


def build(row, real=np.float64):
    """A program of the row's op, and its inputs."""
    b, inputs = graphrt.Builder(), {}

    def narrowed(array):
        return array.astype(real) if array.dtype.kind == "f" else array

    def operand(item):
        if isinstance(item, fixed):
            return b.constant(narrowed(item.value))
        if isinstance(item, tuple):
            return b.op("sequence", *map(operand, item))
        if not isinstance(item, np.ndarray):
            return item
        name = f"in{len(inputs)}"
        inputs[name] = narrowed(item)
        return b.input(name, item.shape, inputs[name].dtype)

    for index, value in enumerate(b.ops(row.kind, *map(operand, row.operands), outputs=row.outputs, **row.attrs)):
        b.output(f"out{index}", value)
    return b.build(), inputs


def noise_like(array, rng):
    noise = rng.normal(size=(2, *array.shape))
    return np.asarray(noise[0] + 1j * noise[1] if array.dtype.kind == "c" else noise[0], array.dtype)


def differentiate(program, inputs):
    """Random cotangents, and the gradient of each float input for them."""
    rng = np.random.default_rng(1)
    cotangents = jax.tree.map(lambda y: noise_like(y, rng), graphrt.run_program(program, inputs))
    return cotangents, graphrt.run_program_grad(program, inputs, {}, cotangents)


def test_every_op_has_a_row_or_a_reason():
    builtin = {kind for kind, signature in every_signature().items() if signature.builtin}
    public = {kind for kind in builtin if not kind.startswith("_")}  # The others are reached through REWRITTEN.
    covered = {row.kind for row in ROWS}
    assert public - covered - NO_GRADIENT.keys() == set(), "Add a row or a reason to gradient_rows.py."
    assert (covered | NO_GRADIENT.keys()) - public == set()
    assert covered & NO_GRADIENT.keys() == set()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.kind)
def test_gradient_matches_finite_differences(row):
    program, inputs = build(row)
    cotangents, gradients = differentiate(program, inputs)
    assert gradients.keys() == {name for name, value in inputs.items() if value.dtype.kind in "fc"}
    assert any(gradient.any() for gradient in gradients.values())

    def loss(name, change):
        outputs = graphrt.run_program(program, inputs | {name: np.asarray(inputs[name] + change)})
        return sum(jax.tree.leaves(jax.tree.map(lambda y, weight: np.sum(y * weight).real, outputs, cotangents)))

    rng = np.random.default_rng(2)
    for name, gradient in gradients.items():
        for _ in range(3):
            direction = noise_like(gradient, rng)
            slope = (loss(name, STEP * direction) - loss(name, -STEP * direction)) / (2 * STEP)
            assert np.sum(gradient * direction).real == pytest.approx(slope, rel=1e-6, abs=1e-6), name


@pytest.mark.parametrize("row", [row for row in ROWS if row.kind in REWRITTEN], ids=lambda row: row.kind)
def test_the_optimisers_float32_forms_have_the_same_gradient(row):
    expected = differentiate(*build(row))[1]
    for name, gradient in differentiate(*build(row, np.float32))[1].items():
        assert gradient.dtype == np.float32
        np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("row", EDGES, ids=lambda row: row.kind)
def test_gradient_is_finite_at_the_edges(row):
    gradients = differentiate(*build(row, np.float32))[1]
    assert gradients
    assert {name: value for name, value in gradients.items() if not np.isfinite(value).all()} == {}


@pytest.mark.parametrize("row", TIES, ids=lambda row: row.kind)
def test_ties_share_the_whole_gradient(row):
    """Raising every input by 1 raises every output by 1, so the gradients add up to the cotangents."""
    cotangents, gradients = differentiate(*build(row, np.float32))
    total = sum(gradient.sum() for gradient in gradients.values())
    assert total == pytest.approx(cotangents["out0"].sum(), abs=1e-5)

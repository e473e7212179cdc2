"""The optimiser changes speed, and nothing else."""

import os
from dataclasses import replace

import jax
import numpy as np
import pytest

import graphrt
from graphrt.ir import Input, TensorType
from graphrt.ir.claims import Claims
from graphrt.passes.hoist import hoist
from graphrt.passes.pipeline import Goal, optimize
from tests.passes.fusing import kinds
from tests.passes.random_programs import RandomProgram

PROGRAMS = int(os.environ.get("GRAPHRT_RANDOM_PROGRAMS", 15))


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-4 * max(1, np.abs(value).max()), err_msg=name)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_programs_keep_their_results_and_gradients(seed):
    case = RandomProgram(seed)
    args = case.program, case.inputs, case.params
    expected = graphrt.run_program(*args, optimize=False)
    assert_same(graphrt.run_program(*args), expected)
    if seed % 3 == 0:
        cotangents = {name: case.rng.standard_normal(value.shape, np.float32) for name, value in expected.items()}
        gradients = [graphrt.run_program_grad(*args, cotangents, optimize=choice) for choice in (True, False)]
        assert_same(*gradients)


def network(dtype="float32", c=16):
    """A stem, a residual block with a gate, a pool and a classifier."""
    b, params, rng = graphrt.Builder(), {}, np.random.default_rng(0)

    def weight(*shape, offset=0.0):
        name = f"w{len(params)}"
        params[name] = (rng.uniform(-0.3, 0.3, shape) + offset).astype(dtype)
        return b.param(name, shape, dtype)

    y = b.op("conv", b.input("x", ["batch", 3, None, None], dtype), weight(c, 3, 3, 3), pads=[1] * 4)
    y = b.op("relu", b.op("batch_norm", y, weight(c, offset=1), weight(c), weight(c), weight(c, offset=1)))
    z = b.op("add", b.op("conv", y, weight(c, 1, 3, 3), pads=[1] * 4, groups=c), weight(c), axis=1)
    z = b.op("mul", z, b.op("sigmoid", b.op("global_pool", z, mode="avg")))
    y = b.op("max_pool", b.op("add", y, b.op("conv", z, weight(c, c, 3, 3), pads=[1] * 4)), kernel=[2, 2])
    y = b.op("flatten", b.op("global_pool", y, mode="avg"), start=1)
    b.output("y", b.op("matmul", y, weight(c, c), transpose_b=True))
    return b.build(), {"x": rng.standard_normal((2, 3, 12, 14)).astype(dtype)}, params


def test_activations_change_layout_once_each_way_and_weights_are_prepared_apart():
    _, main = hoist(optimize(network()[0], Goal()))
    found = kinds(main)
    assert (found["_channels_last"], found["_channels_first"], found["_conv"]) == (1, 1, 3)
    assert found.keys().isdisjoint({"conv", "batch_norm", "relu", "add", "_pack", "_fold_norm"})


def test_a_mask_that_many_layers_read_changes_layout_once():
    b, rng = graphrt.Builder(), np.random.default_rng(0)
    y, mask = b.input("x", [1, 4, None], "float32"), b.input("mask", [1, 1, None], "float32")
    for _ in range(3):
        y = b.op("mul", b.op("conv", y, rng.standard_normal((4, 4, 1), np.float32)), mask)
    b.output("y", y)
    assert kinds(optimize(b.build(), Goal()))["_channels_last"] == 2
    inputs = {"x": rng.standard_normal((1, 4, 3), np.float32), "mask": np.float32([[[1, 0, 1]]])}
    assert_same(*(graphrt.run_program(b.build(), inputs, optimize=choice) for choice in (True, False)))


@pytest.mark.parametrize("axis", [1, -3, 3])
def test_codes_between_convolutions_stay_channels_last(axis):
    b, rng = graphrt.Builder(), np.random.default_rng(0)
    w, scale = rng.integers(-3, 4, (4, 4, 1, 1)).astype(np.float32), np.float32([1, 2, 4, 8])
    codes = b.op("quantize", b.op("conv", b.input("x"), w), scale, np.int8([0, 1, 2, 3]), axis=axis)
    b.output("y", b.op("conv", b.op("dequantize", codes, scale, axis=axis), w))
    assert kinds(optimize(b.build(), Goal()))["_channels_last"] == 1
    inputs = {"x": rng.integers(-9, 9, (2, 4, 4, 4)).astype(np.float32)}
    assert_same(*(graphrt.run_program(b.build(), inputs, optimize=choice) for choice in (True, False)))


def test_ops_with_a_users_kernel_are_left_as_they_were():
    program, inputs, params = network()
    opaque = {"batch_norm", "max_pool", "add", "matmul"}
    changed = optimize(program, Goal(), Claims.on(*opaque))
    before, after = ([(op.kind, op.attrs) for op in item.ops if op.kind in opaque] for item in (program, changed))
    assert before == after
    assert_same(*(graphrt.run_program(item, inputs, params, optimize=False) for item in (changed, program)))


def test_a_sub_program_is_optimised_and_keeps_the_arguments_that_it_does_not_read():
    inner, inputs, params = network()
    inner = replace(inner, inputs=(Input("unused", TensorType()), *inner.inputs))
    b = graphrt.Builder()
    x, weights = b.input("x"), [b.param(name, value.shape, "float32") for name, value in params.items()]
    b.output("y", b.op("run_program", x, x, *weights, program=inner))
    assert kinds(optimize(b.build(), Goal()))["_conv"] == 3
    assert_same(*(graphrt.run_program(b.build(), inputs, params, optimize=choice) for choice in (True, False)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float64", 1e-13)])
def test_other_floats_keep_their_dtype_and_precision(dtype, tolerance):
    found, expected = (graphrt.run_program(*network(dtype), optimize=choice)["y"] for choice in (True, False))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_an_empty_batch():
    program, inputs, params = network()
    assert graphrt.run_program(program, {"x": inputs["x"][:0]}, params)["y"].shape == (0, 16)


def test_a_wrong_operand_is_described_in_the_models_own_layout():
    b = graphrt.Builder()
    b.origin = "stem"
    b.output("y", b.op("conv", b.input("x"), np.ones((8, 3, 1, 2), np.float32)))
    with pytest.raises(graphrt.GraphrtError, match=r"'stem'.*\(8, 3, 1, 2\).*3 channels.*\(1, 4, 5, 6\)"):
        graphrt.run_program(b.build(), {"x": np.ones((1, 4, 5, 6), np.float32)})


def test_max_pool_gives_the_gradient_of_a_tie_to_the_first_element():
    b = graphrt.Builder()
    y = b.op("conv", b.input("x"), np.ones((1, 1, 1, 1), np.float32))
    b.output("y", b.op("max_pool", y, kernel=[2, 2], strides=[2, 2]))
    x = np.array([[[[1, 1, 0, 2], [1, 1, 2, 2]]]], np.float32)
    gradient = graphrt.run_program_grad(b.build(), {"x": x}, {}, {"y": np.ones((1, 1, 1, 2), np.float32)})["x"]
    np.testing.assert_array_equal(gradient[0, 0], [[1, 0, 0, 1], [0, 0, 0, 0]])
    x[0, 0, 0, 1] = np.nan
    np.testing.assert_array_equal(graphrt.run_program(b.build(), {"x": x})["y"].ravel(), [np.nan, 2])


def test_per_example_gradients_under_the_callers_transforms():
    program, inputs, params = network()

    def gradients(choice):
        model = graphrt.Model(program, params, optimize=choice)
        gradient = jax.grad(lambda params, x: (model.apply(params, {"x": x[None]})["y"] ** 2).sum())
        return jax.jit(jax.vmap(gradient, (None, 0)))(params, inputs["x"])

    assert_same(gradients(True), gradients(False))


def test_an_optimised_model_can_be_exported_by_jax():
    program, inputs, params = network()
    exported = jax.export.export(jax.jit(graphrt.Model(program, params, "cpu").apply), platforms=["cpu"])(
        params, inputs
    )
    with jax.default_device(jax.devices("cpu")[0]):
        found = exported.call(params, inputs)
    assert_same(found, graphrt.run_program(program, inputs, params, optimize=False))


def test_bfloat16_is_refused_where_nothing_would_apply_it():
    with pytest.raises(graphrt.GraphrtError, match="bfloat16.*CPU"):
        optimize(network()[0], Goal(target="gpu", precision="bfloat16"))


def test_a_pass_that_breaks_the_program_is_named(monkeypatch):
    def forgetful(g):
        g.nodes[0].live = False

    monkeypatch.setattr("graphrt.passes.layout.keep_channels_last", forgetful)
    b = graphrt.Builder()
    b.output("y", b.op("neg", b.op("exp", b.input("x"))))
    with pytest.raises(graphrt.GraphrtError, match="The pass layout.keep_channels_last broke"):
        optimize(b.build(), Goal())

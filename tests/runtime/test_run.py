import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.runtime.compiled import driver
from tests.programs import assert_same, dense, dense_reference, numeric_gradient, one_op, run_op

PROGRAM, PARAMS = dense()
X = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)


def test_a_program_is_compiled_once_per_signature(compiles):
    program, _ = one_op("exp", X)
    for rows in (5, 2, 5, 2):
        np.testing.assert_allclose(graphrt.run_program(program, {"in0": X[:rows]})["out0"], np.exp(X[:rows]), 1e-6)
    graphrt.Model(one_op("exp", X)[0]).run({"in0": X + 1})
    assert len(compiles) == 2


def test_the_cache_of_executables_is_bounded(compiles, monkeypatch):
    monkeypatch.setattr(driver, "SHAPES_PER_SEGMENT", 2)
    program, _ = one_op("exp", X)
    for rows in (1, 2, 1, 3, 1, 2):
        graphrt.run_program(program, {"in0": X[:rows]})
    assert len(compiles) == 4  # The third shape pushed out the second, which was used least recently.


def test_shape_arithmetic_folds_into_one_executable(compiles):
    b = graphrt.Builder()
    x = b.input("x", ["rows", "columns"], "float32")
    root = b.op("cast", b.op("sqrt", b.op("cast", b.op("size", x), dtype="float32")), dtype="int64")
    b.output("y", b.op("neg", b.op("reshape", x, b.op("stack", root, root))))
    program = b.build()
    for shape in [(2, 8), (1, 9)]:
        data = np.arange(np.prod(shape), dtype=np.float32)
        side = int(data.size**0.5)
        assert_same(graphrt.run_program(program, {"x": data.reshape(shape)})["y"], -data.reshape(side, side))
    assert len(compiles) == 2


def test_an_input_that_decides_a_shape_is_keyed_by_value(compiles):
    program, _ = one_op("reshape", X, np.array([0, 0]))
    for shape in ([3, 5], [15, 1], [3, 5]):
        assert_same(graphrt.run_program(program, {"in0": X, "in1": shape})["out0"], X.reshape(shape))
    assert len(compiles) == 2


def test_fetch_takes_any_value_and_prunes():
    model = graphrt.Model(PROGRAM, PARAMS)
    got = model.run({"x": X}, fetch=["linear", "y", "x"])
    assert list(got) == ["linear", "y", "x"]
    np.testing.assert_allclose(got["linear"], X @ PARAMS["w"] + PARAMS["b"], atol=1e-6)
    assert_same(model.run({}, fetch=["w"])["w"], PARAMS["w"])
    with pytest.raises(GraphrtError, match="no value named 'liner'.*'linear'"):
        model.run({"x": X}, fetch=["liner"])


def test_results_belong_to_the_caller():
    program, inputs = one_op("identity", X.copy())
    result = graphrt.run_program(program, inputs)["out0"]
    result += 1
    assert type(result) is np.ndarray
    assert_same(inputs["in0"], X)


def test_64_bit_values_are_exact_and_the_configuration_is_untouched():
    assert run_op("add", np.array([2**62]), np.array([1])).tolist() == [2**62 + 1]
    assert run_op("add", np.array([1.0]), np.array([2.0**-50])).tolist() == [1 + 2.0**-50]
    assert not jax.config.jax_enable_x64
    assert jnp.zeros(1).dtype == np.float32


def test_the_applications_strict_settings_do_not_reach_the_program():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        np.testing.assert_allclose(run_op("add", X[:4], X[0]), X[:4] + X[0])


def test_threads_share_a_model(compiles):
    program, _ = one_op("add", np.zeros(1, np.int64), 2**40)
    model, barrier = graphrt.Model(program, executor="compiled"), threading.Barrier(6)

    def work(thread):
        barrier.wait()
        for i in range(30):
            x = np.full(1 + i % 3, thread)
            assert_same(model.run({"in0": x})["out0"], x + 2**40)
        return jax.config.jax_enable_x64

    with ThreadPoolExecutor(6) as pool:
        assert not any(pool.map(work, range(6)))
    assert len(compiles) == 3


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", [1, 2.5]),
        ("float16", np.array([1.0, np.inf])),
        ("float32", np.array([1, 2])),
        ("float32", np.array([1, 2], ">f4")),
        ("float32", np.arange(4, dtype=np.float32)[::-2]),
        ("float32", jnp.ones(2)),
        ("int8", np.array([-128, 127])),
        ("int64", np.array([1, 2], np.int32)),
        ("int64", jnp.arange(2)),
        ("int32", []),
        ("bool", [1, 0]),
        ("complex64", [1j, 2]),
    ],
)
def test_inputs_that_are_taken(dtype, value):
    program, _ = one_op("identity", np.zeros(2, dtype))
    assert_same(graphrt.run_program(program, {"in0": value})["out0"], np.asarray(value).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("int64", [1.0, 2.0], "must be int64, but is float64"),
        ("int32", np.array([2**31]), "cannot hold its value 2147483648"),
        ("uint8", [-1], "cannot hold its value -1"),
        ("int64", [2**63], "cannot hold its value"),
        ("int64", [2**70], "not a regular array"),
        ("bool", [2], "cannot hold its value 2"),
        ("float32", [1e300], "cannot hold its value 1e"),
        ("float32", np.zeros(2, np.uint8), "must be float32, but is uint8"),
        ("float32", [1j], "but is complex128"),
        ("float32", ["a"], "not a regular array"),
        ("float32", [[1], [2, 3]], "not a regular array"),
        ("float32", [[1]], r"has shape \[1, 1\]"),
        ("float32", None, "is missing"),
    ],
)
def test_inputs_that_are_refused(dtype, value, message):
    program, _ = one_op("identity", np.zeros(2, dtype))
    with pytest.raises(GraphrtError, match=f"'in0'.*{message}"):
        graphrt.run_program(program, {"in0": value})


def test_names_and_dims_are_checked():
    b = graphrt.Builder()
    b.output(
        "y", b.op("concat", b.input("a", ["n", 3, None, None], "float32"), b.input("b", ["n", 3, 2, 2], "float32"))
    )
    program, a = b.build(), np.zeros((1, 3, 2, 2))
    for inputs, message in [
        ({"a": a, "b": a, "c": a}, "no input 'c'. It has: 'a', 'b'"),
        ({"a": np.zeros((1, 8, 8, 3)), "b": a}, "looks like NHWC"),
        ({"a": a[0], "b": a}, "batch of one"),
        ([a, a], "must be a dict"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            graphrt.run_program(program, inputs)
    with pytest.raises(GraphrtError, match="parameters are missing: 'b'"):
        graphrt.run_program(PROGRAM, {"x": X}, {"w": PARAMS["w"]})
    with pytest.raises(GraphrtError, match=r"Parameter 'w' must be float32\[3, 4\]"):
        graphrt.run_program(PROGRAM, {"x": X}, {**PARAMS, "w": PARAMS["w"].T})
    with pytest.raises(GraphrtError, match="Expected a Program"):
        graphrt.run_program("model.grt", {})


def test_an_override_replaces_a_parameter_or_a_constant():
    b = graphrt.Builder()
    b.output("y", b.op("reshape", b.param("w", [4], "float32"), b.constant([2, 2], name="shape")))
    b.override("w", [None], "float32")
    b.override("shape", [2], "int64")
    model = graphrt.Model(b.build(), {"w": [1, 2, 3, 4]})
    assert model.run({})["y"].tolist() == [[1, 2], [3, 4]]
    assert model.run({"w": [5, 6], "shape": [2, 1]})["y"].tolist() == [[5], [6]]
    assert model.run({"shape": [1, 4]})["y"].tolist() == [[1, 2, 3, 4]]


def tied():
    b = graphrt.Builder()
    x, w = b.input("x", [2, 3], "float64"), b.param("w", [3, 3], "float64")
    b.input("ids", [1], "int64")
    b.param("unused", [2], "float64")
    hidden = b.op("tanh", b.op("matmul", x, w), name="hidden")
    b.output(
        "y", b.op("mul", b.op("matmul", hidden, w, transpose_b=True), b.param("scale", [], "float64", trainable=False))
    )
    b.output("z", b.op("exp", hidden))
    b.output("best", b.op("argmax", hidden))
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(3, 3)), "unused": np.ones(2), "scale": np.array(2.0)}
    return b.build(), {"x": rng.normal(size=(2, 3)), "ids": [0]}, params, rng.normal(size=(2, 3))


def test_gradients_with_tied_weights(compiles):
    program, inputs, params, cot = tied()

    def total(x=inputs["x"], w=params["w"], scale=2.0):
        return (np.tanh(x @ w) @ w.T * scale * cot).sum()

    for _ in range(2):
        got = graphrt.run_program_grad(program, inputs, params, {"y": cot})
    assert list(got) == ["x", "w", "unused"]
    assert len(compiles) == 1
    np.testing.assert_allclose(got["x"], numeric_gradient(total, inputs["x"]), rtol=1e-6)
    np.testing.assert_allclose(got["w"], numeric_gradient(lambda w: total(w=w), params["w"]), rtol=1e-6)
    assert_same(got["unused"], np.zeros(2))
    (scale,) = graphrt.run_program_grad(program, inputs, params, {"y": cot}, wrt=["scale"]).values()
    np.testing.assert_allclose(scale, total() / 2)
    assert not any(g.any() for g in graphrt.run_program_grad(program, inputs, params, {}).values())


@pytest.mark.parametrize(
    ("cotangents", "wrt", "message"),
    [
        ({"nope": 1.0}, None, "no value named 'nope'"),
        ({"y": np.ones(3)}, None, r"cotangent of 'y' is float64\[3\], but that output is float64\[2, 3\]"),
        ({"best": 1}, None, "'best' is not a float"),
        ({"y": np.ones((2, 3))}, ["ids"], "'ids' is not a float"),
        ({"y": np.ones((2, 3))}, ["hidden"], "no input or parameter 'hidden'"),
    ],
)
def test_gradient_mistakes(cotangents, wrt, message):
    with pytest.raises(GraphrtError, match=message):
        graphrt.run_program_grad(*tied()[:3], cotangents, wrt)


def test_a_cotangent_may_be_a_list_of_rows():
    got = graphrt.run_program_grad(*one_op("neg", X), {}, {"out0": list(X)})
    assert_same(got["in0"], -X)


def test_the_seed_decides_random_numbers():
    b = graphrt.Builder()
    x = b.input("x", [4], "float32")
    b.output("a", b.op("mul", x, b.op("random_uniform", [4], dtype="float32")))
    b.output("b", b.op("random_uniform", [4], dtype="float32"))
    model, inputs = graphrt.Model(b.build()), {"x": np.ones(4)}
    first = model.run(inputs, seed=7)
    assert not np.array_equal(first["a"], first["b"])
    assert not np.array_equal(model.run(inputs)["a"], model.run(inputs)["a"])
    assert_same(model.run(inputs, ["a"], seed=7)["a"], first["a"])
    assert_same(model.apply({}, inputs, seed=7)["a"], first["a"])
    assert_same(graphrt.run_program_grad(model.program, inputs, {}, {"a": np.ones(4)}, seed=7)["x"], first["a"])


def test_one_warning_names_the_dim_that_keeps_changing(compiles):
    model = graphrt.Model(PROGRAM, PARAMS, executor="compiled")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in range(1, 11):
            x = np.ones((rows, 3))
            np.testing.assert_allclose(model.run({"x": x})["y"], dense_reference(x, PARAMS), atol=1e-6)
    (warning,) = caught
    assert warning.category is graphrt.RecompileWarning
    assert "'batch' keeps changing" in str(warning.message) and "buckets=" in str(warning.message)
    assert warning.filename == __file__

import copy

import jax
import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from tests.programs import assert_same, dense, dense_reference, one_op

PROGRAM, PARAMS = dense()
X = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)


def prepared_model(**options):
    """exp(w) depends only on a parameter, so it is computed once."""
    b = graphrt.Builder()
    b.output("y", b.op("mul", b.input("x", [3], "float32"), b.op("exp", b.param("w", [3], "float32"))))
    w = np.zeros(3, np.float32)
    return graphrt.Model(b.build(), {"w": w}, **options), w


def test_a_changed_weight_never_meets_a_stale_copy():
    model, given = prepared_model()

    def value():
        return model.run({"x": np.ones(3)})["y"][0]

    assert value() == 1
    given += 5  # The model has a copy of its own.
    assert value() == 1 and model.params["w"][0] == 0
    with pytest.raises(ValueError, match="read-only"):
        model.params["w"][0] = 1
    model.params["w"] = np.ones(3)
    assert value() == pytest.approx(np.e)
    with pytest.raises(ValueError, match="read-only"):
        model.params["w"][0] = 1
    model.params = {"w": jax.numpy.full(3, 2.0)}
    assert value() == pytest.approx(np.e**2)
    model.params["W"] = np.ones(3)
    with pytest.raises(GraphrtError, match="no parameter 'W'"):
        value()


def test_run_program_sees_a_weight_changed_in_place():
    model, w = prepared_model()
    for step in range(2):
        assert graphrt.run_program(model.program, {"x": np.ones(3)}, {"w": w})["y"][0] == pytest.approx(np.e**step)
        w += 1


def test_a_saved_model_holds_its_current_weights(tmp_path):
    model = graphrt.Model(PROGRAM, PARAMS)
    model.params["b"] = PARAMS["b"] + 1
    model.save(tmp_path / "m.grt")
    again = graphrt.load(str(tmp_path / "m.grt"))
    assert again.program == PROGRAM and again.trainable == ["w", "b"]
    assert_same(again.run({"x": X})["y"], model.run({"x": X})["y"])


def test_apply_under_jit_grad_and_vmap():
    model = graphrt.Model(PROGRAM, PARAMS)
    got = jax.jit(jax.vmap(model.apply, (None, 0)))(model.params, {"x": X[:, None]})["y"]
    np.testing.assert_allclose(got[:, 0], dense_reference(X, PARAMS), atol=1e-6)
    gradient = jax.jit(jax.grad(lambda p: model.apply(p, {"x": X}, ["linear"])["linear"].sum()))({"w": PARAMS["w"]})
    np.testing.assert_allclose(gradient["w"], X.T @ np.ones((5, 4)), atol=1e-5)
    with pytest.raises(GraphrtError, match="no parameter 'head'"):
        model.apply({**PARAMS, "head": 0}, {"x": X})
    with pytest.raises(GraphrtError, match="no parameter 'W'"):
        model.apply({"W": PARAMS["w"]}, {"x": X})
    with pytest.raises(GraphrtError, match="use `Model.apply`"):
        jax.jit(model.run)({"x": X})


def test_apply_follows_the_callers_x64_flag():
    small = np.array([[3, 9, 4]])
    b = graphrt.Builder()
    x = b.input("x", [1, None], "int64")
    b.output("y", b.op("argmax", b.op("slice", b.op("add", x, 1), [1], [2**63 - 1], [1]), axis=1))
    model = graphrt.Model(b.build())
    assert_same(jax.jit(model.apply)({}, {"x": small})["y"], np.array([0], np.int32))
    with pytest.raises(GraphrtError, match="1099511627776 does not fit int32"):
        model.apply({}, {"x": [[0, 2**40]]})
    with pytest.raises(GraphrtError, match="does not fit int32"):
        graphrt.Model(one_op("add", small, 2**40)[0]).apply({}, {"in0": small})
    wide = graphrt.Model(*dense("float64"))
    with pytest.raises(GraphrtError, match="float64.*64-bit mode is off"):
        wide.apply(wide.params, {"x": X.astype(float)})
    with pytest.raises(GraphrtError, match="64-bit mode is off"):
        jax.jit(wide.apply)(wide.params, {"x": X})
    with jax.enable_x64(True):
        assert jax.jit(wide.apply)(wide.params, {"x": X.astype(float)})["y"].dtype == np.float64


def test_warm_up_compiles_ahead(compiles):
    model = graphrt.Model(PROGRAM, PARAMS, executor="compiled")
    model.warm_up([{"batch": 2}, {"x": (5, 3)}])
    count = len(compiles)
    model.run({"x": X})
    model.run({"x": X[:2]})
    assert len(compiles) == count > 0
    with pytest.raises(GraphrtError, match="without a shape"):
        model.warm_up([{}])


def test_buckets_pad_inputs_and_crop_outputs(compiles):
    model = graphrt.Model(PROGRAM, PARAMS, executor="compiled", buckets={"batch": [4]})
    model.run({"x": X[:4]})
    count = len(compiles)
    for rows in (1, 2, 3, 5):
        np.testing.assert_allclose(model.run({"x": X[:rows]})["y"], dense_reference(X[:rows], PARAMS), atol=1e-6)
    assert len(compiles) == count + 1  # Only 5 has no bucket.


def test_buckets_on_an_unnamed_dim_with_a_pad_value():
    model = graphrt.Model(one_op("reduce_sum", X, [1])[0], buckets={"in0:1": [8, 4]}, pad_values={"in0": 7})
    np.testing.assert_allclose(model.run({"in0": X})["out0"], X.sum(1) + 7, atol=1e-5)
    with pytest.raises(GraphrtError, match="no dynamic dim 'width'. It has: 'in0:0', 'in0:1'"):
        graphrt.Model(model.program, buckets={"width": [8]})


def test_options_are_checked():
    with pytest.raises(GraphrtError, match="precision='int8'"):
        graphrt.Model(PROGRAM, PARAMS, precision="int8")


@pytest.mark.parametrize("dim", ["batch", "x:0"])
def test_buckets_crop_values_that_declare_no_shape(dim):
    model = graphrt.Model(PROGRAM, PARAMS, buckets={dim: [4]})  # 4 is the number of columns too.
    for rows in (3, 1):
        got = model.run({"x": X[:rows]}, ["linear", "y"])
        np.testing.assert_allclose(got["linear"], X[:rows] @ PARAMS["w"] + PARAMS["b"], atol=1e-6)
        assert got["y"].shape == (rows, 4)


def test_buckets_tell_two_dims_apart():
    model = graphrt.Model(one_op("transpose", X, perm=[1, 0])[0], buckets={"in0:0": [8], "in0:1": [8]})
    for x in (X[:3], X, X[:2]):
        assert_same(model.run({"in0": x})["out0"], x.T)


def test_buckets_go_by_the_declared_dim_after_a_shape_that_depends_on_data():
    b = graphrt.Builder()
    x = b.input("x", ["n"], "float32")
    found = b.op("cast", b.op("reduce_sum", b.op("nonzero", x)), dtype="float32")
    b.output("y", b.op("add", x, found), ["n"])
    assert graphrt.Model(b.build(), buckets={"x:0": [8]}).run({"x": [0, 1, 1]})["y"].tolist() == [3, 4, 4]


def test_a_run_under_the_callers_jit_leaves_the_model_usable():
    model, _ = prepared_model()
    for x in (np.ones(3, np.float32), np.ones(3, np.int32)):
        with pytest.raises(GraphrtError, match="use `Model.apply`|must be float32"):
            jax.jit(model.run)({"x": x})
    with pytest.raises(GraphrtError, match="use `Model.apply`"):
        jax.grad(lambda w: graphrt.run_program(model.program, {"x": np.ones(3)}, {"w": w})["y"][0])(model.params["w"])
    fixed = jax.numpy.ones(3)
    assert jax.jit(lambda k: k * model.run({"x": fixed})["y"])(2.0).tolist() == [2, 2, 2]
    assert model.run({"x": np.ones(3)})["y"].tolist() == [1, 1, 1]


def test_a_donated_weight_is_named():
    model, _ = prepared_model(executor="compiled")
    model.params["w"] = jax.numpy.ones(3)
    model.run({"x": np.ones(3)})
    updated = jax.jit(lambda w: w - 1, donate_argnums=0)(model.params["w"])
    with pytest.raises(GraphrtError, match="'w' was deleted"):
        model.run({"x": np.ones(3)})
    model.params["w"] = updated
    assert model.run({"x": np.ones(3)})["y"].tolist() == [1, 1, 1]


def test_apply_refuses_a_misspelt_statistic():
    b = graphrt.Builder()
    b.output("y", b.op("sub", b.input("x"), b.param("mean", [], "float32", trainable=False)))
    with pytest.raises(GraphrtError, match="no parameter 'maen'"):
        graphrt.Model(b.build(), {"mean": 0}).apply({"maen": 1.0}, {"x": X})


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_its_own_weights(copier):
    model, _ = prepared_model()
    best = copier(model)
    model.params["w"] = np.ones(3)
    assert [item.run({"x": np.ones(3)})["y"][0] for item in (model, best)] == pytest.approx([np.e, 1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.run({"x": X}, 0), "`fetch` must be a list of names"),
        (lambda model: model.warm_up(8), "shapes must be a dict"),
        (lambda _: graphrt.Model(PROGRAM, PARAMS, executor="fast"), "executor='fast'"),
        (lambda _: graphrt.Model(PROGRAM, PARAMS, threads=0), "threads=0"),
        (lambda _: graphrt.Model(PROGRAM, PARAMS, pad_values={"x": 1}), "no effect without `buckets`"),
        (lambda _: graphrt.Model(PROGRAM, PARAMS, buckets={"batch": [4]}, pad_values={"x": "a"}), "'x' is not a reg"),
        (lambda _: graphrt.Builder().constant(300, "uint8"), "fit its dtype"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(GraphrtError, match=message):
        mistake(graphrt.Model(PROGRAM, PARAMS))

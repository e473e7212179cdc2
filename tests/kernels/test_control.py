"""Branches, loops and calls, under `run`, `run_program_grad` and the caller's transforms."""

import jax
import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from tests.programs import dense, dense_reference, numeric_gradient, one_op

X = np.array([0.3, -0.7, 1.1])
W = np.array([0.9, 1.2, -0.5])


def function(*names):
    """A decorator that builds a sub-program from `body(b, *inputs) -> outputs`."""

    def build(body):
        b = graphrt.Builder()
        for i, value in enumerate(body(b, *map(b.input, names))):
            b.output(f"out{i}", value)
        return b.build()

    return build


def model_of(body, executor="auto"):
    b = graphrt.Builder()
    x, n, w = b.input("x", [None], "float64"), b.input("n", [], "int64"), b.param("w", [3], "float64")
    b.output("y", body(b, x, n, w))
    return graphrt.Model(b.build(), {"w": W}, executor=executor)


def branch(b, x, n, w):
    then = function("x", "w")(lambda b, x, w: [b.op("mul", x, w)])
    otherwise = function("x", "w")(lambda b, x, w: [b.op("sin", x)])
    return b.op("if", b.op("greater", n, 2), x, w, then=then, otherwise=otherwise)


def counted(b, x, n, w):
    body = function("i", "go", "x", "w")(lambda b, i, go, x, w: [go, b.op("sin", b.op("mul", x, w))])
    return b.op("loop", n, None, x, w, body=body, carried=1)


def counted_reference(x, n, w):
    for _ in range(n):
        x = np.sin(x * w)
    return x


def nested(b, x, n, w):
    """While the sum of squares is below 50: branch, then run a fixed inner loop."""

    @function("i", "go", "x", "n", "w")
    def body(b, i, go, x, n, w):
        x = b.op("add", b.op("affine", x, scale=1.5), counted(b, branch(b, x, b.op("add", i, n), w), b.constant(2), w))
        return [b.op("less", b.op("reduce_sum", b.op("mul", x, x)), 50.0), x]

    return b.op("loop", None, True, x, n, w, body=body, carried=1)


def nested_reference(x, n, w):
    for i in range(100):
        x = 1.5 * x + counted_reference(x * w if i + n > 2 else np.sin(x), 2, w)
        if (x * x).sum() >= 50:
            return x


def scanned(b, x, n, w):
    body = function("s", "row", "w")(lambda b, s, row, w: [new := b.op("add", b.op("mul", s, w), row), new])
    return b.ops("scan", w, x, w, outputs=2, body=body, carried=1, scanned=1)[1]


def scanned_reference(x, n, w):
    return np.array([w := W_ * w + row for W_ in [w] for row in x])


def unequal_branches(b, x, n, w):
    then = function("x", "w")(lambda b, x, w: [b.op("concat", x, w)])
    return b.op("if", b.op("greater", n, 2), x, w, then=then, otherwise=function("x", "w")(lambda b, x, w: [x]))


def growing(b, x, n, w):
    body = function("i", "go", "x", "w")(lambda b, i, go, x, w: [go, b.op("concat", b.op("sin", x), w)])
    return b.op("loop", n, None, x, w, body=body, carried=1)


def growing_reference(x, n, w):
    return x if n == 0 else np.concatenate([np.sin(growing_reference(x, n - 1, w)), w])


def positives(b, x, n, w):
    y = b.op("mul", x, w)
    return b.op("exp", b.op("gather", y, b.op("squeeze", b.op("nonzero", b.op("greater", x, 0.0)), [0])))


def computed_range(b, x, n, w):
    steps = b.op("cast", b.op("range", 0, b.op("mul", n, 2), 1), dtype="float64")
    return b.op("mul", b.op("unsqueeze", steps, [1]), b.op("mul", x, w))


FIXED_SHAPES = [
    (branch, lambda x, n, w: x * w if n > 2 else np.sin(x)),
    (counted, counted_reference),
    (nested, nested_reference),
    (scanned, scanned_reference),
]
VARYING_SHAPES = [
    (unequal_branches, lambda x, n, w: np.concatenate([x, w]) if n > 2 else x, "if op"),
    (growing, growing_reference, "loop op"),
    (positives, lambda x, n, w: np.exp((x * w)[x > 0]), "nonzero op"),
    (computed_range, lambda x, n, w: np.arange(2 * n)[:, None] * (x * w), "range op"),
]


def ids(cases):
    return [case[0].__name__ for case in cases]


@pytest.mark.parametrize("case", FIXED_SHAPES + VARYING_SHAPES, ids=ids(FIXED_SHAPES + VARYING_SHAPES))
def test_run_and_gradient(case):
    model, reference = model_of(case[0]), case[1]
    for n, x in [(0, X), (3, -X)]:
        want = reference(x, n, W)
        np.testing.assert_allclose(model.run({"x": x, "n": n})["y"], want, rtol=1e-12, strict=True)
        cot = np.random.default_rng(0).normal(size=want.shape)
        got = graphrt.run_program_grad(model.program, {"x": x, "n": n}, model.params, {"y": cot})
        by_x = numeric_gradient(lambda v, n=n, cot=cot: (reference(v, n, W) * cot).sum(), x)
        by_w = numeric_gradient(lambda v, n=n, x=x, cot=cot: (reference(x, n, v) * cot).sum(), W)
        np.testing.assert_allclose([got["x"], got["w"]], [by_x, by_w], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("case", FIXED_SHAPES, ids=ids(FIXED_SHAPES))
def test_apply_under_jit_grad_and_vmap(case):
    model, reference = model_of(case[0]), case[1]
    with jax.enable_x64(True):
        total = jax.value_and_grad(lambda w, n: model.apply({"w": w}, {"x": X, "n": n})["y"].sum())
        values, gradients = jax.jit(jax.vmap(total, (None, 0)))(W, np.array([0, 3]))
    for n, value, gradient in zip([0, 3], np.asarray(values), np.asarray(gradients), strict=True):
        np.testing.assert_allclose(value, reference(X, n, W).sum(), rtol=1e-12)
        np.testing.assert_allclose(gradient, numeric_gradient(lambda w, n=n: reference(X, n, w).sum(), W), atol=1e-6)


@pytest.mark.parametrize("case", VARYING_SHAPES, ids=ids(VARYING_SHAPES))
def test_a_shape_that_depends_on_data_is_named_under_jit(case):
    model = model_of(case[0])
    with jax.enable_x64(True):
        with pytest.raises(GraphrtError, match=case[2]):
            jax.jit(model.apply)(model.params, {"x": X, "n": np.array(3)})
        got = model.apply(model.params, {"x": X, "n": np.array(3)})["y"]
    np.testing.assert_allclose(got, case[1](X, 3, W), rtol=1e-12)


def test_a_loop_is_not_compiled_again_for_another_count(compiles):
    model = model_of(counted)
    model.run({"x": X, "n": 2})
    count = len(compiles)
    np.testing.assert_allclose(model.run({"x": X, "n": 300})["y"], counted_reference(X, 300, W), atol=1e-12)
    assert len(compiles) == count


def test_a_counter_and_a_growing_list_do_not_compile_the_body_again(compiles):
    @function("i", "go", "items", "x")
    def body(b, i, go, items, x):
        start = b.op("unsqueeze", i, [0])
        return [go, b.op("sequence_insert", items, b.op("exp", b.op("slice", x, start, b.op("add", start, 1))))]

    model = model_of(
        lambda b, x, n, w: b.op("sequence_concat", b.op("loop", n, None, b.op("sequence"), x, body=body, carried=1)),
        "compiled",
    )
    x = np.linspace(0, 1, 20)
    model.run({"x": x, "n": 1})
    count = len(compiles)
    np.testing.assert_allclose(model.run({"x": x, "n": 20})["y"], np.exp(x))
    assert len(compiles) == count + 1  # Only the concatenation after the loop.
    gradient = graphrt.run_program_grad(model.program, {"x": x, "n": 4}, model.params, {"y": np.ones(4)})["x"]
    np.testing.assert_allclose(gradient, np.exp(x) * (np.arange(20) < 4))


def test_a_check_inside_a_compiled_loop_fails_the_run():
    body = function("i", "go", "x")(lambda b, i, go, x: [go, b.op("gather", x, i)])
    model = model_of(lambda b, x, n, w: b.op("loop", 4, None, x, body=body, carried=0))
    assert model.run({"x": [1, 2, 3, 4], "n": 0})["y"].tolist() == [1, 2, 3, 4]
    with pytest.raises(GraphrtError, match="gather op .* out of range"):
        model.run({"x": X, "n": 0})


@pytest.mark.parametrize("device", ["cpu", "cpu:1", "npu", "strict"])
def test_the_four_ops_come_with_every_device(device, tmp_path, registries):
    graphrt.register_device("npu", jax.devices("cpu")[1])
    graphrt.register_device("strict", jax.devices("cpu")[1], fallback=None)
    graphrt.kernel("sin", target="strict")(jax.numpy.sin)
    inner, inputs = one_op("sin", X)
    b = graphrt.Builder()
    x = b.input("in0", [3], "float64")
    y = b.op("run_program", x, program=inner)
    slope = b.op("run_program_grad", x, W, program=inner)
    b.ops("save_combine", y, slope, outputs=0, path="state.safetensors", names=["y", "slope"])
    b.output("slope", b.op("load_combine", path="state.safetensors", names=["slope"]))
    got = graphrt.run_program(b.build(), inputs, {}, device, folder=tmp_path)
    np.testing.assert_allclose(got["slope"], np.cos(X) * W)
    np.testing.assert_allclose(graphrt.load_combine(tmp_path / "state.safetensors")["y"], np.sin(X))


def test_a_gradient_op_can_be_differentiated():
    inner, inputs = one_op("sin", X)
    program, _ = one_op("run_program_grad", X, [1.0, 1.0, 1.0], program=inner)
    np.testing.assert_allclose(graphrt.run_program_grad(program, inputs, {}, {"out0": W})["in0"], -np.sin(X) * W)


def test_a_sub_program_takes_its_parameters_after_its_inputs():
    inner, params = dense("float64")
    program, inputs = one_op("run_program", X[None], params["w"], params["b"], program=inner)
    np.testing.assert_allclose(graphrt.run_program(program, inputs)["out0"], dense_reference(X[None], params))


@pytest.mark.parametrize("path", ["../out.safetensors", "link/out.safetensors", "ABSOLUTE", "."])
def test_file_ops_stay_below_the_folder(path, tmp_path):
    folder = tmp_path / "allowed"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path)
    path = str(folder / "out.safetensors") if path == "ABSOLUTE" else path
    program, inputs = one_op("save_combine", X, outputs=0, path=path, names=["x"])
    with pytest.raises(GraphrtError, match="does not lie below"):
        graphrt.run_program(program, inputs, folder=folder)
    with pytest.raises(GraphrtError, match="pass `folder=`"):
        graphrt.run_program(program, inputs)
    assert not list(tmp_path.glob("**/*.safetensors"))
